"""The front ends, held to torchaudio in every runtime."""

import numpy as np
import onnx
import pytest
import torch
import torchaudio

import audionnx as ax
from audionnx.core.runtimes import RUNTIMES
from audionnx.core.session import Session


def torch_whisper(audio, n_mels):
    transform = torchaudio.transforms.MelSpectrogram(
        16000, 400, hop_length=160, n_mels=n_mels, norm="slaney", mel_scale="slaney"
    )
    logs = transform(torch.from_numpy(audio))[:, :-1].clamp(min=1e-10).log10()
    return ((torch.maximum(logs, logs.max() - 8) + 4) / 4).numpy()[None]


def torch_kaldi(audio, n_mels, rate=16000):
    samples = torch.from_numpy(audio)[None] * 32768
    fbank = torchaudio.compliance.kaldi.fbank
    return fbank(samples, num_mel_bins=n_mels, sample_frequency=rate).numpy()[None]


def recordings(speech):
    silence = np.zeros(4000, np.float32)
    words = speech[16000:48000]
    pieces = [words[:400], words[:559], words[:560], words[:16001], silence, words / 1000]
    return [*pieces, np.concatenate([silence, words, silence]), words + np.float32(0.2)]


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    ("make", "reference", "settings"),
    [
        (ax.whisper_features, torch_whisper, (80,)),
        (ax.whisper_features, torch_whisper, (128,)),
        (ax.kaldi_fbank, torch_kaldi, (80,)),
        (ax.kaldi_fbank, torch_kaldi, (23, 8000)),
        (ax.kaldi_fbank, torch_kaldi, (64, 11025)),
    ],
)
def test_graph_matches_torchaudio(make, reference, settings, runtime, speech):
    model = make(*settings)
    onnx.checker.check_model(model, full_check=True)
    with Session(model, runtime) as session:
        for audio in recordings(speech):
            got = session.run({"audio": audio[None]})["features"]
            assert ax.snr(reference(audio, *settings), got) > 90, len(audio)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_pad_to_fills_up_or_cuts(runtime, speech):
    with Session(ax.whisper_features(pad_to=32000), runtime) as session:
        for length in (100, 20000, 50000):
            audio = speech[16000 : 16000 + length]
            wanted = torch_whisper(np.pad(audio, (0, 32000))[:32000], 80)
            assert ax.snr(wanted, session.run({"audio": audio[None]})["features"]) > 90


@pytest.mark.parametrize("n_mels", [0, 80.5, "80", True, 10**9])
def test_a_wrong_number_of_bins_is_refused(n_mels):
    for make in (ax.whisper_features, ax.kaldi_fbank):
        with pytest.raises(ax.InputError, match="n_mels"):
            make(n_mels)
