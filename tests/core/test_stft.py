import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import audionnx as ax
from audionnx.core import report
from helpers import fetched

NOISE = np.random.default_rng(0).uniform(-1, 1, 2000).astype(np.float32)


def streamed(stft, audio, sizes=()):
    pieces = [stft.push(piece) for piece in np.split(audio, np.cumsum(sizes, dtype=int))]
    return np.concatenate([*pieces, stft.flush()])


def tilt(spectra):
    return spectra * np.linspace(1, 0.1, spectra.shape[1])


layouts = st.sampled_from([(16, 8), (16, 4), (15, 5), (20, 7), (64, 1)])
cuts = st.lists(st.integers(0, 40), max_size=12)


@settings(max_examples=200)
@given(layouts, st.booleans(), st.integers(0, 200), cuts)
def test_cutting_anywhere_gives_the_same_samples(layout, centre, length, sizes):
    audio = NOISE[:length]
    stft = ax.StreamingStft(tilt, *layout, centre=centre)
    np.testing.assert_allclose(streamed(stft, audio, sizes), streamed(stft, audio), atol=1e-6)
    unchanged = ax.StreamingStft(n_fft=layout[0], hop=layout[1], centre=centre)
    np.testing.assert_allclose(streamed(unchanged, audio, sizes), audio, atol=1e-5)


@given(layouts, st.booleans(), cuts)
def test_constant_delay_returns_each_piece_s_length(layout, centre, sizes):
    stft = ax.StreamingStft(n_fft=layout[0], hop=layout[1], centre=centre, constant_delay=True)
    pieces = np.split(NOISE[:300], np.cumsum(sizes, dtype=int))
    results = [stft.push(piece) for piece in pieces]
    assert list(map(len, results)) == list(map(len, pieces))
    late = np.concatenate([*results, stft.flush()])
    np.testing.assert_allclose(late, np.pad(NOISE[:300], (stft.latency, 0)), atol=1e-5)


@pytest.mark.parametrize("centre", [False, True])
def test_the_latency_is_the_longest_wait(centre):
    stft, returned, waits = ax.StreamingStft(n_fft=16, hop=4, centre=centre), 0, []
    for count in range(1, 100):
        returned += len(stft.push(NOISE[:1]))
        waits.append(count - returned)
    assert max(waits) == stft.latency


def test_centred_frames_are_torch_s():
    window = torch.hann_window(64).sqrt()
    spectra = torch.stft(torch.from_numpy(NOISE), 64, 16, window=window, return_complex=True)
    tilted = torch.from_numpy(tilt(spectra.numpy().T).T)
    wanted = torch.istft(tilted, 64, 16, window=window.double(), length=len(NOISE))
    got = streamed(ax.StreamingStft(tilt, 64, 16, centre=True), NOISE, [5, 700])
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_failed_push_consumes_nothing():
    stft = ax.StreamingStft(tilt, 16, 8)
    first = stft.push(NOISE[:50])
    stft.process = lambda spectra: spectra[:, :3]
    with pytest.raises(ax.InputError, match="process must return"):
        stft.push(NOISE[50:])
    stft.process = tilt
    got = np.concatenate([first, streamed(stft, NOISE[50:])])
    np.testing.assert_allclose(got, streamed(stft, NOISE), atol=1e-6)


def test_windows_with_gaps_are_refused():
    with pytest.raises(ax.InputError, match="gaps"):
        ax.StreamingStft(n_fft=16, hop=16)


def test_long_work_shows_progress(speech, monkeypatch, capsys):
    monkeypatch.delenv("AUDIONNX_NO_PROGRESS", raising=False)
    monkeypatch.setattr(report, "QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    ax.StreamingStft().push(speech)
    ax.SileroVad().probabilities(speech)
    shown = capsys.readouterr().err
    assert "Processing" in shown and "Finding speech" in shown


def test_gtcrn_matches_its_authors():
    stream = ax.Stream(fetched("gtcrn"))

    def enhance(spectra):
        pairs = spectra.astype(np.complex64).view(np.float32).reshape(-1, 1, 257, 1, 2)
        cleaned = np.array([stream.step({"mix": pair})["enh"] for pair in pairs])
        return cleaned.view(np.complex64).reshape(spectra.shape)

    wanted = ax.load_audio(fetched("gtcrn_enh_stream.wav"))
    got = streamed(ax.StreamingStft(enhance, centre=True), ax.load_audio(fetched("gtcrn_mix.wav")))
    assert ax.snr(wanted, got[: len(wanted)]) > 50


@pytest.mark.parametrize("slope", [0, -0.5], ids=["white", "pink"])
def test_our_denoiser_gains_6_db_on_real_speech(slope, speech):
    spectrum = np.fft.rfft(np.random.default_rng(99).standard_normal(len(speech)))
    noise = np.fft.irfft(spectrum * np.maximum(np.fft.rfftfreq(len(speech)), 1e-3) ** slope)
    noisy = speech + noise * speech.std() / noise.std()
    stream = ax.Stream(ax.data_path("denoiser") / "denoiser.onnx")

    def denoise(spectra):
        return spectra * stream.step({"power": np.abs(spectra[None]) ** 2})["mask"][0]

    gain = ax.si_sdr(speech, streamed(ax.StreamingStft(denoise), noisy)) - ax.si_sdr(speech, noisy)
    assert gain > 6
