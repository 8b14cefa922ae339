"""The orientation's snippet."""

import numpy as np
import pytest

import audionnx as ax
from helpers import snippet

MODEL = ax.data_path("denoiser/denoiser.onnx")


@pytest.mark.parametrize("length", [100, 16_384, 20_123])
def test_denoise_equals_the_streamed_denoiser_at_any_length(length, speech):
    audio, stream = speech[16_000 : 16_000 + length], ax.Stream(MODEL)
    stft = ax.StreamingStft(
        lambda spectra: spectra * stream.step({"power": abs(spectra[None]) ** 2})["mask"][0],
        n_fft=512,
        hop=256,
    )
    wanted = np.concatenate([stft.push(audio), stft.flush()])
    found = snippet("denoise_recording").denoise(MODEL, audio)
    assert found.shape == audio.shape
    assert ax.snr(wanted, found) > 90 > ax.snr(wanted, audio)


def test_denoise_refuses_what_is_not_mono_floats(speech):
    for wrong in (np.int16(speech * 32767), speech * 32767, speech[:, None], speech * np.nan):
        with pytest.raises(ValueError, match="mono floats"):
            snippet("denoise_recording").denoise(MODEL, wrong)
