"""Every choice that goes into log-mel features, and those that Whisper and Kaldi made."""

import functools
import numbers
from dataclasses import dataclass

import numpy as np

from audionnx.core.errors import InputError

FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
WHISPER_SAMPLES = 30 * 16000
# What turns a natural logarithm into each other kind.
LOG_FACTORS = {
    "ln": 1.0,
    "log10": 1 / np.log(10),
    "log2": 1 / np.log(2),
    "10 log10": 10 / np.log(10),
    "20 log10": 20 / np.log(10),
}


@dataclass(frozen=True)
class Recipe:
    """The steps from samples to features, in order. Lengths are in samples."""

    sample_rate: int
    n_mels: int
    gain: float
    edges: str  # a key of `reference.EDGES`
    drops_last_frame: bool
    frame: int
    hop: int
    removes_dc: bool
    preemphasis: tuple[float, str]  # the coefficient, and "frame" or "recording"
    window: str
    n_fft: int
    power: int
    mel_scale: str  # "slaney" or "htk"
    triangles: str  # straight in "hertz", in "mels", or in "bins" with their corners rounded down
    mel_norm: str  # "slaney", "sum" or "none"
    low: float
    high: float
    floor: tuple[str, float]  # "max" or "add", and the number
    log: str  # a key of LOG_FACTORS, or "none"
    clamp: str  # to 8 below the peak of the "recording" or of each "frame", or "none"
    rescales: bool  # (x + 4) / 4


def whisper_recipe(n_mels: int) -> Recipe:
    check_whole("n_mels", n_mels, 1, 512)
    return Recipe(
        sample_rate=16000,
        n_mels=int(n_mels),
        gain=1.0,
        edges="reflect",
        drops_last_frame=True,
        frame=400,
        hop=160,
        removes_dc=False,
        preemphasis=(0.0, "frame"),
        window="periodic Hann",
        n_fft=400,
        power=2,
        mel_scale="slaney",
        triangles="hertz",
        mel_norm="slaney",
        low=0.0,
        high=8000.0,
        floor=("max", 1e-10),
        log="log10",
        clamp="recording",
        rescales=True,
    )


def kaldi_recipe(n_mels: int, sample_rate: int) -> Recipe:
    check_whole("n_mels", n_mels, 1, 512)
    check_whole("sample_rate", sample_rate, 1000, 192000)
    frame = int(sample_rate) * 25 // 1000
    return Recipe(
        sample_rate=int(sample_rate),
        n_mels=int(n_mels),
        gain=32768.0,
        edges="snip",
        drops_last_frame=False,
        frame=frame,
        hop=int(sample_rate) // 100,
        removes_dc=True,
        preemphasis=(0.97, "frame"),
        window="Povey",
        n_fft=1 << (frame - 1).bit_length(),
        power=2,
        mel_scale="htk",
        triangles="mels",
        mel_norm="none",
        low=20.0,
        high=sample_rate / 2,
        floor=("max", FLOAT32_EPSILON),
        log="ln",
        clamp="none",
        rescales=False,
    )


def recipe_for(kind: str, n_mels: int, sample_rate: int) -> Recipe:
    if not isinstance(kind, str) or kind not in ("whisper", "kaldi"):
        raise InputError(f"The features must be 'whisper' or 'kaldi', not {kind!r:.40}.")
    if kind == "kaldi":
        return kaldi_recipe(n_mels, sample_rate)
    if sample_rate != 16000:
        raise InputError(
            f"Whisper's features are made at 16000 Hz, not {sample_rate}.",
            advice="Resample the audio first. load_audio does.",
        )
    return whisper_recipe(n_mels)


def check_whole(name: str, value: object, least: int, most: int) -> None:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or not least <= int(value) <= most:  # type: ignore[call-overload]
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}.")


def shaped(frames: np.ndarray, recipe: Recipe) -> np.ndarray:
    """Frames as they enter the Fourier transform. Each step here is linear."""
    frames = frames * recipe.gain
    if recipe.removes_dc:
        frames = frames - frames.mean(axis=1, keepdims=True)
    coefficient, over = recipe.preemphasis
    if coefficient and over == "frame":
        frames = frames - coefficient * np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
    return frames * _window(recipe.window, recipe.frame)


def mel_filters(recipe: Recipe) -> np.ndarray:
    """`[n_mels, n_fft // 2 + 1]`. Do not write to it: it is cached."""
    band = recipe.low, recipe.high
    style = recipe.mel_scale, recipe.triangles, recipe.mel_norm
    return _filters(recipe.sample_rate, recipe.n_fft, recipe.n_mels, band, *style)


@functools.cache
def _window(name: str, length: int) -> np.ndarray:
    if name == "Povey":
        return np.hanning(length) ** 0.85
    if name == "rectangular":
        return np.ones(length)
    symmetry, family = name.split()
    make = {"Hann": np.hanning, "Hamming": np.hamming, "Blackman": np.blackman}[family]
    return make(length + (symmetry == "periodic"))[:length]


@functools.lru_cache(maxsize=128)
def _filters(
    sample_rate: int,
    n_fft: int,
    n_mels: int,
    band: tuple[float, float],
    scale: str,
    triangles: str,
    norm: str,
) -> np.ndarray:
    bins = np.fft.rfftfreq(n_fft, 1 / sample_rate)
    low, high = _to_mels(np.array(band), scale)
    in_mels = np.linspace(low, high, n_mels + 2)
    in_hertz = _to_hertz(in_mels, scale)
    places, corners = {
        "hertz": (bins, in_hertz),
        "mels": (_to_mels(bins, scale), in_mels),
        "bins": (np.arange(len(bins)), np.floor((n_fft + 1) * in_hertz / sample_rate)),
    }[triangles]
    left, peak, right = corners[:-2, None], corners[1:-1, None], corners[2:, None]
    rising = (places - left) / np.maximum(peak - left, 1e-9)
    falling = (right - places) / np.maximum(right - peak, 1e-9)
    filters = np.maximum(0, np.where(places < peak, rising, falling))
    if norm == "slaney":
        filters *= (2 / (in_hertz[2:] - in_hertz[:-2]))[:, None]
    elif norm == "sum":
        filters /= np.maximum(filters.sum(axis=1, keepdims=True), 1e-9)
    return filters


# Slaney's scale is linear up to 1000 Hz, which is 15 mels, and logarithmic from there.
_SLANEY_STEP = np.log(6.4) / 27


def _to_mels(hertz: np.ndarray, scale: str) -> np.ndarray:
    if scale == "htk":
        return 1127 * np.log1p(hertz / 700)
    return np.minimum(hertz, 1000) * 0.015 + np.log(np.maximum(hertz, 1000) / 1000) / _SLANEY_STEP


def _to_hertz(mels: np.ndarray, scale: str) -> np.ndarray:
    if scale == "htk":
        return 700 * np.expm1(mels / 1127)
    return np.minimum(mels, 15) / 0.015 * np.exp(np.maximum(mels - 15, 0) * _SLANEY_STEP)
