"""Every choice that goes into log-mel features, the usual sets of them, and the steps in NumPy."""

import functools
import numbers
from dataclasses import dataclass, replace

import numpy as np

from audionnx.core.errors import InputError

FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
WHISPER_SAMPLES = 30 * 16000
OWNERS = {"whisper": "Whisper's", "kaldi": "Kaldi's", "sherpa-onnx": "sherpa-onnx's"}
# How the audio is extended so that frames can be centred. Kaldi's "snip" takes whole frames only.
EDGES = {"snip": "", "reflect": "reflect", "zeros": "constant", "kaldi": "symmetric"}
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
    """The steps from samples to features, in order. Lengths are in samples.

    The defaults are Kaldi's, at 16 kHz.
    """

    n_mels: int
    sample_rate: int = 16000
    gain: float = 32768.0
    edges: str = "snip"  # a key of EDGES
    drops_last_frame: bool = False
    frame: int = 400
    hop: int = 160
    removes_dc: bool = True
    preemphasis: tuple[float, str] = (0.97, "frame")  # within each "frame", or the "recording"
    window: str = "Povey"
    n_fft: int = 512
    power: int = 2
    mel_scale: str = "htk"  # or "slaney"
    triangles: str = "mels"  # straight in "hertz", in "mels", or in "bins" with rounded corners
    mel_norm: str = "none"  # or "slaney", or "sum"
    low: float = 20.0
    high: float = 8000.0
    floor: tuple[str, float] = ("max", FLOAT32_EPSILON)  # or "add"
    log: str = "ln"  # a key of LOG_FACTORS, or "none"
    clamp: str = "none"  # or to 8 below the peak of the "recording", or of each "frame"
    rescales: bool = False  # (x + 4) / 4


WHISPER = Recipe(
    n_mels=80,
    gain=1.0,
    edges="reflect",
    drops_last_frame=True,
    removes_dc=False,
    preemphasis=(0.0, "frame"),
    window="periodic Hann",
    n_fft=400,
    mel_scale="slaney",
    triangles="hertz",
    mel_norm="slaney",
    low=0.0,
    floor=("max", 1e-10),
    log="log10",
    clamp="recording",
    rescales=True,
)


def recipe_for(kind: str, n_mels: int, sample_rate: int) -> Recipe:
    if not isinstance(kind, str) or kind not in OWNERS:
        raise InputError(f"The features must be one of {[*OWNERS]}, not {kind!r:.40}.")
    check_whole("n_mels", n_mels, 1, 512)
    check_whole("sample_rate", sample_rate, 1000, 192000)
    if kind == "whisper":
        if sample_rate != 16000:
            problem = f"Whisper's features are made at 16000 Hz, not {sample_rate}."
            raise InputError(problem, advice="Resample the audio first. load_audio does.")
        return replace(WHISPER, n_mels=int(n_mels))
    rate = int(sample_rate)
    frame, hop = rate * 25 // 1000, rate // 100
    n_fft = 1 << (frame - 1).bit_length()
    kaldi = Recipe(int(n_mels), rate, frame=frame, hop=hop, n_fft=n_fft, high=rate / 2)
    if kind == "sherpa-onnx":  # normalize_samples=true, snip_edges=false, high_freq=-400
        return replace(kaldi, gain=1.0, edges="kaldi", high=kaldi.high - 400)
    return kaldi


def check_whole(name: str, value: object, least: int, most: int) -> None:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or not least <= int(value) <= most:  # type: ignore[call-overload]
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}.")


def framed(audio: np.ndarray, recipe: Recipe) -> np.ndarray:
    """`[frames, samples]`, as a view."""
    coefficient, over = recipe.preemphasis
    if over == "recording":
        audio = np.append(audio[0], audio[1:] - coefficient * audio[:-1])
    frame, hop = recipe.frame, recipe.hop
    before, count = frame // 2, 1 + len(audio) // hop
    if recipe.edges == "snip":
        before, count = 0, max(0, 1 + (len(audio) - frame) // hop)
    elif recipe.edges == "kaldi":  # snip_edges=false
        before, count = frame // 2 - hop // 2, (len(audio) + hop // 2) // hop
    padded = np.pad(audio, (before, frame), EDGES[recipe.edges] or "constant")  # type: ignore[call-overload]
    windows = np.lib.stride_tricks.sliding_window_view(padded, frame)[::hop]
    return windows[: max(0, count - recipe.drops_last_frame)]


def shaped(frames: np.ndarray, recipe: Recipe) -> np.ndarray:
    """Frames as they enter the Fourier transform. Each step here is linear."""
    frames = frames * recipe.gain
    if recipe.removes_dc:
        frames = frames - frames.mean(axis=1, keepdims=True)
    coefficient, over = recipe.preemphasis
    if coefficient and over == "frame":
        frames = frames - coefficient * np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
    return frames * _window(recipe.window, recipe.frame)


def features_of(frames: np.ndarray, recipe: Recipe) -> np.ndarray:
    """`[frames, n_mels]`."""
    spectra = np.abs(np.fft.rfft(shaped(frames, recipe), recipe.n_fft)) ** recipe.power
    energies = spectra @ mel_filters(recipe).T
    how, floor = recipe.floor
    values = np.maximum(energies, floor) if how == "max" else energies + floor
    if recipe.log != "none":
        values = np.log(values) * LOG_FACTORS[recipe.log]
    if recipe.clamp != "none" and values.size:
        peak = values.max(axis=1 if recipe.clamp == "frame" else None, keepdims=True)
        values = np.maximum(values, peak - 8)
    return (values + 4) / 4 if recipe.rescales else values


@functools.cache
def _window(name: str, length: int) -> np.ndarray:
    if name == "Povey":
        return np.hanning(length) ** 0.85
    if name == "rectangular":
        return np.ones(length)
    symmetry, family = name.split()
    make = {"Hann": np.hanning, "Hamming": np.hamming, "Blackman": np.blackman}[family]
    return make(length + 1)[:-1] if symmetry == "periodic" else make(length)


@functools.lru_cache(maxsize=128)
def mel_filters(recipe: Recipe) -> np.ndarray:
    """`[n_mels, n_fft // 2 + 1]`. Do not write to it: it is cached."""
    sample_rate, n_fft, scale = recipe.sample_rate, recipe.n_fft, recipe.mel_scale
    bins = np.fft.rfftfreq(n_fft, 1 / sample_rate)
    low, high = _to_mels(np.array([recipe.low, recipe.high]), scale)
    in_mels = np.linspace(low, high, recipe.n_mels + 2)
    in_hertz = _to_hertz(in_mels, scale)
    places, corners = {
        "hertz": (bins, in_hertz),
        "mels": (_to_mels(bins, scale), in_mels),
        "bins": (np.arange(len(bins)), np.floor((n_fft + 1) * in_hertz / sample_rate)),
    }[recipe.triangles]
    left, peak, right = corners[:-2, None], corners[1:-1, None], corners[2:, None]
    rising = (places - left) / np.maximum(peak - left, 1e-9)
    falling = (right - places) / np.maximum(right - peak, 1e-9)
    filters = np.maximum(0, np.where(places < peak, rising, falling))
    if recipe.mel_norm == "slaney":
        filters *= (2 / (in_hertz[2:] - in_hertz[:-2]))[:, None]
    elif recipe.mel_norm == "sum":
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
