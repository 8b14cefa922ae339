"""The snippets that export from PyTorch, and those that are checked against torchaudio."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torchaudio import transforms

from helpers import fetched, runtime, snippet

pytestmark = pytest.mark.filterwarnings("ignore")  # the TorchScript exporter has many
START = torch.zeros(2, 1, 16)


class Flat(torch.nn.Module):
    """A stock layer, with its state as plain arguments and results."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, chunk, *state):
        result, state = self.layer(chunk, state if len(state) > 1 else state[0])
        return result, *(state if isinstance(state, tuple) else [state])


def test_only_layers_that_stream_are_accepted(tmp_path):
    def export(layer, state, steps=30):
        path, example = str(tmp_path / "model.onnx"), torch.randn(steps, 1, 8)
        snippet("export_streaming").export_streaming(Flat(layer), path, example, state, 0)

    export(torch.nn.LSTM(8, 16, num_layers=2), [START, START.clone()])
    export(torch.nn.GRU(8, 16, num_layers=2), [START])
    with pytest.raises(ValueError, match="Chunks of 1 differ"):
        export(torch.nn.GRU(8, 16, bidirectional=True), [START])
    with pytest.raises(ValueError, match="One chunk proves nothing"):
        export(torch.nn.GRU(8, 16, bidirectional=True), [START], steps=1)


def test_durations_expand_in_tract_at_any_length(tmp_path):
    expand, path = snippet("expand_by_duration").expand_by_duration, tmp_path / "model.onnx"

    class TimeFirst(torch.nn.Module):
        def forward(self, hidden, durations):
            return expand(hidden, durations, 1)

    example = torch.ones(1, 2, 3), torch.ones(1, 2)
    names = {"input_names": ["h", "d"], "dynamic_axes": {"h": {1: "N"}, "d": {1: "N"}}}
    torch.onnx.export(TimeFirst(), example, path, dynamo=False, **names)
    model = runtime("tract").onnx().load(path)
    model.set_output_fact(0, None)
    runnable = model.into_model().into_runnable()
    for counts in ([1, 0, 4, 2, 5], [0, 3, -2], [2]):
        hidden = np.arange(3 * len(counts), dtype="f").reshape(1, -1, 3)
        found = runnable.run([hidden, np.float32([counts])])[0].to_numpy()
        assert np.array_equal(found, hidden.repeat(np.maximum(counts, 0), axis=1))
    with pytest.raises(ValueError, match="a sentence at a time"):
        expand(torch.ones(2, 2, 3), torch.ones(2, 2), 1)


@pytest.mark.parametrize(
    ("window", "size", "hop"), [(torch.hamming_window, 400, 160), (torch.hann_window, 255, 64)]
)
def test_the_exported_stft_equals_torchaudios_at_a_new_length(window, size, hop, speech, tmp_path):
    class Compressor(snippet("conv_stft").ConvStft):
        def forward(self, x):
            pairs = super().forward(x)
            gain = (pairs.square().sum(-1, keepdim=True) + 1).rsqrt()
            return self.inverse(pairs * gain, x.shape[1])

    clip, path = torch.tensor(speech[None, :32_123]), tmp_path / "model.onnx"
    names = {"input_names": ["x"], "dynamic_axes": {"x": {1: "samples"}}}
    torch.onnx.export(Compressor(window(size), hop), (clip[:, :999],), path, dynamo=False, **names)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": clip.numpy()})

    framing = {"n_fft": size, "hop_length": hop, "window_fn": window}
    bins = transforms.Spectrogram(power=None, **framing)(clip)
    invert = transforms.InverseSpectrogram(**framing)
    assert found.shape == clip.shape
    assert np.allclose(found, invert(bins / (bins.abs() ** 2 + 1).sqrt(), 32_123), atol=1e-5)
    assert not np.allclose(found, invert(bins, 32_123), atol=1e-5)


@pytest.fixture(scope="module")
def encode():
    """Whisper's encoder, on torchaudio's features of audio that is padded to 30 s."""
    session = onnxruntime.InferenceSession(fetched("whisper_tiny_encoder"))

    def encode(audio, scale="slaney"):
        settings = {"hop_length": 160, "n_mels": 80, "norm": "slaney", "mel_scale": scale}
        mel = transforms.MelSpectrogram(16_000, 400, **settings)(torch.from_numpy(padded(audio)))
        logs = mel[None, :, :-1].clamp(min=1e-10).log10()
        features = (torch.maximum(logs, logs.max() - 8) + 4) / 4
        return session.run(["last_hidden_state"], {"input_features": features.numpy()})[0]

    return encode


def padded(audio):
    return np.pad(audio, (0, 480_000 - len(audio)))


def test_the_front_end_gives_whispers_features(encode, speech):
    encoder = onnx.load(fetched("whisper_tiny_encoder"))
    joined = snippet("whisper_features").with_whisper_features(encoder, "input_features")
    session = onnxruntime.InferenceSession(joined.SerializeToString())
    (found,) = session.run(["last_hidden_state"], {"audio": padded(speech)[None]})
    right, control = encode(speech), encode(speech, "htk")
    assert np.linalg.norm(found - right) < 1e-3 * np.linalg.norm(right)
    assert np.linalg.norm(found - control) > 1e-3 * np.linalg.norm(control)


def test_cached_decoding_gives_the_tokens_of_no_cache(encode, speech):
    hidden, prompt, end = encode(speech[136_000:184_000]), [50258, 50259, 50359, 50363], 50257
    session = onnxruntime.InferenceSession(fetched("whisper_tiny_decoder"))
    found = snippet("greedy_decode").greedy_decode(session, hidden, prompt, end)

    # One call with no cache scores every position. Each best token must be the one that follows.
    feeds = {given.name: np.zeros((1, 6, 0, 64), "f") for given in session.get_inputs()}
    feeds |= {"input_ids": np.int64([prompt + found]), "encoder_hidden_states": hidden}
    (logits,) = session.run(["logits"], feeds | {"use_cache_branch": np.array([False])})
    assert len(found) > 5 and logits[0, 3:].argmax(axis=1).tolist() == [*found, end]


def test_check_export_passes_a_right_file_and_names_the_input_that_shows_a_wrong_one(tmp_path):
    class Net(torch.nn.Module):
        def __init__(self, finish):
            super().__init__()
            self.rnn, self.finish = torch.nn.GRU(2, 3), finish

        def forward(self, x):
            y, state = self.rnn(x)
            return self.finish(x, y), state

    def check(finish):
        module, path = Net(finish), str(tmp_path / "model.onnx")
        axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "steps"}}}
        torch.onnx.export(module, (torch.ones(21, 1, 2),), path, dynamo=False, **axes)
        check_export = snippet("check_export").check_export
        return check_export(module, path, lambda n: (torch.randn(n, 1, 2),), 21, hop=100)

    assert check(lambda x, y: y) > 100
    with pytest.raises(ValueError, match="length 100 "):
        check(lambda x, y: y if x.shape[0] % 100 else -y)
    with pytest.raises(ValueError, match="gain 0"):
        check(lambda x, y: y if x.any() else -y)
