"""`repair --features`, held to the original model on features that torchaudio made."""

import numpy as np
import onnx
import pytest
import soundfile
from onnx import numpy_helper

import audionnx as ax
from helpers import parse
from tools.features.test_graphs import torch_kaldi, torch_whisper
from tools.repair.test_folder import repair, script


def model_of(text, opset=17, **shapes):
    model, random = parse(text, opset=opset), np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = random.standard_normal(shape).astype(np.float32) / 50
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    return model


def linear(shape, bins=80, opset=17, name="x"):
    return model_of(
        f"g (float[{shape}] {name}) => (float[] y) {{ y = MatMul({name}, w) }}", opset, w=(bins, 3)
    )


CONV = "g (float[b, c, t] x) => (float[b, 3, t] y) { y = Conv <kernel_shape = [1]> (x, w) }"
STREAMING = """g (float[1, FRAMES, 80] x, float[1, 1, 3] h)
    => (float[1, 1, 3] y, float[1, 1, 3] h_next) {
    p = MatMul(x, w)  m = ReduceMean <axes = [1]> (p)  h_next = Add(h, m)  y = Neg(h_next) }"""


@pytest.fixture(scope="module")
def audio(speech):
    return speech[20000:52000]


@pytest.mark.parametrize(
    ("model", "kind", "runtime", "reference"),
    [
        (linear("b, t, 80", opset=11), "kaldi", "tract", lambda a: torch_kaldi(a, 80)),
        (linear("t, 40", 40, 21, "audio"), "kaldi", "openvino", lambda a: torch_kaldi(a, 40)[0]),
        (linear("b, 1, t, 64", 64), "kaldi", "tract", lambda a: torch_kaldi(a, 64)[None]),
        (
            linear("t, batch, 80"),
            "kaldi",
            "onnxruntime",
            lambda a: torch_kaldi(a, 80).swapaxes(0, 1),
        ),
        (linear("1, 200, 80"), "whisper", "onnxruntime", lambda a: torch_whisper(a, 80).mT),
        (model_of(CONV, w=(3, 128, 1)), "whisper", "openvino", lambda a: torch_whisper(a, 128)),
        (model_of(CONV, w=(3, 23, 1)), "kaldi", "onnxruntime", lambda a: torch_kaldi(a, 23).mT),
    ],
)
def test_bins_and_axes_come_from_the_model(model, kind, runtime, reference, audio):
    result = ax.repair(model, runtime, audio=audio, features=kind, sample_rate=16000)
    assert result.verified, result
    assert "your word" in str(result)
    wanted = ax.run(model, {model.graph.input[0].name: reference(audio)})["y"]
    (given,) = result.model.graph.input
    assert ax.snr(wanted, ax.run(result.model, {given.name: audio[None]}, runtime)["y"]) > 80


def test_the_length_and_the_mask_count_frames(audio):
    model = model_of(
        """g (float[b, t, 80] x, int32[b] x_lens, int64[b, t] attention_mask)
        => (float[b, t, 3] y, int32[b] n, int64[b, t] m) {
        y = MatMul(x, w)  n = Neg(x_lens)  m = Neg(attention_mask) }""",
        w=(80, 3),
    )
    result = ax.repair(model, "onnxruntime", audio=audio, features="kaldi")
    outputs = ax.run(result.model, {"audio": audio[None, :16000]})
    assert (outputs["n"].tolist(), outputs["m"].tolist()) == ([-98], [[-1] * 98])


def test_an_encoder_with_a_table_of_positions_gets_30_seconds_at_a_time(audio, tmp_path):
    text = CONV.replace("y = Conv", "p = Conv").replace(" }", " y = Add(p, places) }")
    onnx.save(model := model_of(text, w=(3, 80, 1), places=(3000,)), tmp_path / "a.onnx")
    soundfile.write(wav := tmp_path / "a.wav", long := np.tile(audio, 16), 16000, "FLOAT")
    flags = "--features", "whisper", "--audio", wav
    assert repair(tmp_path / "a.onnx", "tract", tmp_path / "out", *flags) == 0
    assert script(tmp_path / "out", wav, tmp_path / "y.npz").returncode == 0
    windows = np.pad(long, (0, -len(long) % 480000)).reshape(2, -1)
    wanted = [ax.run(model, {"x": torch_whisper(window, 80)})["y"] for window in windows]
    assert ax.snr(np.stack(wanted), np.load(tmp_path / "y.npz")["y"]) > 80


@pytest.mark.parametrize(("frames", "chunk"), [("t", 1600), ("10", 1600), ("10", None)])
def test_a_streaming_model_gets_every_frame_once(frames, chunk, audio):
    model = model_of(STREAMING.replace("FRAMES", frames), w=(80, 3))
    result = ax.repair(
        model, "onnxruntime", audio=audio, features="kaldi", chunk=chunk, sample_rate=16000
    )
    assert result.verified == bool(chunk), result
    how, ours, theirs = result.script.waveform, ax.Stream(result.model), ax.Stream(model)
    got = [ours.step({"audio": c})["y"] for c in ax.split_chunks(audio, how.chunk, how.context)]
    whole = torch_kaldi(np.pad(audio, (240, 0)), 80)
    assert ax.snr([theirs.step({"x": x})["y"] for x in np.split(whole, 20, axis=1)], got) > 80


def test_axes_that_the_graph_does_not_tell_apart_are_a_guess(audio):
    model = parse("g (float[1, 80, 80] x) => (float[1, 80, 80] y) { y = Neg(x) }")
    result = ax.repair(model, "onnxruntime", audio=audio, features="kaldi")
    assert not result.verified and "Axis 2 of 'x'" in result.assumed[0]


def test_open_bins_are_asked_for(audio):
    model = parse("g (float[b, t, f] x) => (float[b, t, f] y) { y = Neg(x) }")
    with pytest.raises(ax.InputError, match="--shape"):
        ax.repair(model, "onnxruntime", audio=audio, features="kaldi")
    shapes = {"x": [1, "frames", 40]}
    result = ax.repair(model, "onnxruntime", audio=audio, features="kaldi", shapes=shapes)
    assert ax.run(result.model, {"audio": audio[None]})["y"].shape == (1, 198, 40)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (linear("b, t, 80"), {"cmvn": "am.mvn"}, "belongs to a front end"),
        (linear("b, t, 80"), {"features": "nemo"}, "'whisper', 'kaldi'"),
        (linear("b, t, 80"), {"features": "whisper", "sample_rate": 8000}, "16000 Hz"),
        (linear("b, t, 80", opset=9), {"features": "kaldi"}, "opset 11"),
        (linear("b, t, 257", 257), {"features": "kaldi"}, "No input takes"),
        (linear("4, t, 80"), {"features": "kaldi"}, "No input takes"),
        (model_of(STREAMING.replace("FRAMES", "t"), w=(80, 3)), {"features": "whisper"}, "streams"),
        (
            model_of(STREAMING.replace("FRAMES", "t"), w=(80, 3)),
            {"features": "kaldi", "chunk": 512},
            "multiple of 160",
        ),
    ],
)
def test_refusals(model, arguments, message, audio):
    with pytest.raises(ax.InputError, match=message):
        ax.repair(model, "onnxruntime", audio=audio, **arguments)


def with_inputs(inputs):
    names = [text.split()[-1] for text in inputs]
    outputs = "".join(f", float[] {name}_out" for name in names)
    casts = " ".join(f"{name}_out = Cast <to = 1> ({name})" for name in names)
    signature = f"(float[b, t, 80] x, {', '.join(inputs)}) => (float[] y{outputs})"
    return parse(f"g {signature} {{ y = Neg(x) {casts} }}")


@pytest.mark.filterwarnings("ignore:.*does not respond")
@pytest.mark.parametrize("other", ["int64[b] processed_lens", "bool[b, 1, t] key_mask"])
def test_a_length_or_mask_of_unclear_meaning_is_a_guess(other, audio):
    result = ax.repair(with_inputs([other]), "onnxruntime", audio=audio, features="kaldi", state={})
    assert not result.verified and other.split()[-1] in result.assumed[0]
    assert [given.name for given in result.model.graph.input] == ["audio"]


@pytest.mark.filterwarnings("ignore:.*does not respond")
@pytest.mark.parametrize("other", ["int64[b] cache_len", "bool[b, s] chunk_mask"])
def test_another_length_or_mask_is_asked_for(other, audio):
    model, name = with_inputs(["int64[b] x_lens", other]), other.split()[-1]
    arguments = {"audio": audio, "features": "kaldi", "state": {}, "sample_rate": 16000}
    with pytest.raises(ax.InputError, match=f"needs '{name}'"):
        ax.repair(model, "onnxruntime", **arguments)
    if name == "cache_len":
        result = ax.repair(model, "onnxruntime", values={name: [7]}, **arguments)
        outputs = ax.run(result.model, {"audio": audio[None]})
        assert result.verified and [outputs["x_lens_out"], outputs["cache_len_out"]] == [198, 7]


def test_with_no_front_end_a_recording_is_never_verified(audio, tmp_path, capsys):
    onnx.save(with_inputs(["int64[b] x_lens"]), tmp_path / "a.onnx")
    soundfile.write(wav := tmp_path / "a.wav", audio, 16000)
    assert repair(tmp_path / "a.onnx", "tract", tmp_path / "out", "--audio", wav) == 3
    assert "loads and matches on made-up" in " ".join(capsys.readouterr().out.split())
    assert "No input takes a recording" in script(tmp_path / "out", wav, tmp_path / "y.npz").stderr
