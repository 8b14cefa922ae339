"""Clean a recording with the course's denoiser, using only NumPy and ONNX Runtime."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
import numpy as np
import onnxruntime as ort


def denoise(model_path, audio):
    """`audio` is mono at 16 kHz, between -1 and 1. The model is data/denoiser/denoiser.onnx."""
    audio = np.asarray(audio)
    if audio.ndim != 1 or audio.dtype.kind != "f" or not np.all(np.abs(audio) <= 32):
        raise ValueError("Give mono floats of shape (n,), with no NaN. Divide int16 by 32768.")
    # 1. Cut frames. The zeros at both ends put every sample in two frames.
    padded = np.pad(audio, (256, 512))
    starts = range(0, len(padded) - 511, 256)
    window = np.sin(np.pi * np.arange(512) / 512)
    spectra = np.fft.rfft([padded[start : start + 512] * window for start in starts])
    # 2. Ask the model how much of each frequency to keep.
    power = np.abs(spectra[None]).astype(np.float32) ** 2  # [1, frames, 257]
    feeds = {"power": power, "state": np.zeros((2, 1, 96), np.float32)}
    mask, _ = ort.InferenceSession(model_path).run(None, feeds)
    # 3. Turn the spectra back into frames, and add those up where they overlap.
    cleaned = np.zeros(len(padded), np.float32)
    for start, frame in zip(starts, np.fft.irfft(spectra * mask[0]), strict=True):
        cleaned[start : start + 512] += frame * window
    return cleaned[256 : 256 + len(audio)]
