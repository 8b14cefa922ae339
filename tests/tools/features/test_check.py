"""Features made wrongly with torchaudio, which shares no code with the check."""

import numpy as np
import pytest
import torch
import torchaudio

import audionnx as ax


@pytest.fixture(scope="module")
def audio(speech):
    return np.concatenate([speech[20000:52000], np.zeros(3000, np.float32), speech[60000:70003]])


def whisper(audio, log=torch.log10, floor=1e-10, clamp=8, last=-1, rescale=True, **changes):
    settings = {"n_fft": 400, "hop_length": 160, "n_mels": 80, "norm": "slaney"}
    settings |= {"mel_scale": "slaney"} | changes
    mels = torchaudio.transforms.MelSpectrogram(16000, **settings)(torch.from_numpy(audio))
    logs = log(mels[:, :last].clamp(min=floor))
    logs = torch.maximum(logs, logs.max() - clamp)
    return ((logs + 4) / 4 if rescale else logs).numpy()


def kaldi(audio, scale=32768, **changes):
    torch.manual_seed(0)
    samples = torch.from_numpy(audio)[None] * scale
    return torchaudio.compliance.kaldi.fbank(samples, **{"num_mel_bins": 80} | changes).numpy()


def steps(features, audio, kind, **settings):
    found = ax.check_features(features, audio, kind, **settings)
    assert found.explained, found.detail
    assert found.ok == (not found.mistakes)
    return {mistake.step for mistake in found.mistakes}


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({}, ""),
        ({"window_fn": torch.hamming_window}, "window"),
        ({"wkwargs": {"periodic": False}}, "window"),
        ({"mel_scale": "htk"}, "mel scale"),
        ({"norm": None}, "mel normalisation"),
        ({"log": torch.log}, "log base"),
        ({"floor": 1e-5}, "log floor"),
        ({"power": 1}, "power"),
        ({"center": False}, "edge frames"),
        ({"pad_mode": "constant"}, "edge frames"),
        ({"last": None}, "edge frames"),
        ({"n_mels": 128}, "mel bins"),
        ({"n_fft": 512, "win_length": 400}, "FFT size"),
        ({"clamp": 99}, "dynamic range"),
        ({"rescale": False}, "final scaling"),
        ({"hop_length": 200}, "hop"),
        (
            {"mel_scale": "htk", "norm": None, "log": torch.log},
            "mel scale,mel normalisation,log base",
        ),
    ],
)
def test_mistakes_in_whispers_features_are_named(changes, wanted, audio):
    assert steps(whisper(audio, **changes), audio, "whisper") == set(
        filter(None, wanted.split(","))
    )


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({}, ""),
        ({"scale": 1}, "sample scale"),
        ({"preemphasis_coefficient": 0}, "pre-emphasis"),
        ({"snip_edges": False}, "edge frames"),
        ({"dither": 1}, "dither"),
        ({"dither": 0.1}, "dither"),
        ({"window_type": "hanning"}, "window"),
        ({"remove_dc_offset": False}, "DC offset"),
        ({"high_freq": -400}, "frequency range"),
        ({"use_log_fbank": False}, "log base"),
        ({"subtract_mean": True}, "normalisation"),
        ({"window_type": "hamming", "dither": 1}, "window,dither"),
        (
            {"scale": 1, "snip_edges": False, "low_freq": 0},
            "sample scale,edge frames,frequency range",
        ),
    ],
)
def test_mistakes_in_kaldis_features_are_named(changes, wanted, audio):
    assert steps(kaldi(audio, **changes), audio, "kaldi") == set(filter(None, wanted.split(",")))


def test_torchaudios_defaults_and_a_plain_logarithm(audio):
    transform = torchaudio.transforms.MelSpectrogram(16000, 400, hop_length=160, n_mels=80)
    features = torch.log(transform(torch.from_numpy(audio)) + 1e-6).numpy()
    wanted = (
        "edge frames,mel scale,mel normalisation,log floor,log base,dynamic range,final scaling"
    )
    assert steps(features, audio, "whisper") == set(wanted.split(","))


def test_layout_and_padding(audio):
    right = whisper(audio)
    assert steps(right.T, audio, "whisper") == {"axes"}
    assert steps(right.T.reshape(right.shape), audio, "whisper") == {"axes"}
    assert steps(kaldi(audio).T[None], audio, "kaldi") == {"axes"}
    assert steps(whisper(audio * 32768), audio, "whisper") == {"sample scale"}
    assert not steps(whisper(np.pad(audio, (0, 480000 - len(audio))))[None], audio, "whisper")
    filled = np.pad(right, [(0, 0), (0, 3000 - right.shape[1])])
    assert steps(filled, audio, "whisper") == {"padding"}
    assert steps(kaldi(audio), audio, "whisper") >= {"axes", "window", "log base"}


def test_other_rates_and_bins_pass(audio):
    assert not steps(whisper(audio, n_mels=128), audio, "whisper", n_mels=128)
    features = kaldi(audio, sample_frequency=8000, num_mel_bins=23)
    assert not steps(features, audio, "kaldi", n_mels=23, sample_rate=8000)


def test_what_no_usual_mistake_gives_is_not_named(audio):
    one_frame = kaldi(audio)
    one_frame[101] += 0.1
    noisy = kaldi(audio) + np.random.default_rng(0).normal(0, 0.02, one_frame.shape)
    others = [kaldi(audio, vtln_warp=1.1), kaldi(np.roll(audio, 7)), one_frame, noisy]
    for features in [*others, np.zeros_like(noisy), np.full_like(noisy, -np.inf)]:
        found = ax.check_features(features, audio, "kaldi")
        assert (found.ok, found.explained, found.mistakes) == (False, False, [])


def test_a_recording_with_no_silence_says_that_the_floor_is_untested(audio):
    assert "log floor" in ax.check_features(kaldi(audio[:32000]), audio[:32000], "kaldi").untested


def test_bad_arguments(audio):
    features = kaldi(audio)
    for arguments, message in [
        ((features, audio * 0, "kaldi"), "silent"),
        ((features, audio, "nemo"), "'whisper', 'kaldi'"),
        ((features.ravel(), audio, "kaldi"), "axis of bins"),
        ((np.stack([features] * 2), audio, "kaldi"), "one recording"),
    ]:
        with pytest.raises(ax.AudionnxError, match=message):
            ax.check_features(*arguments)
