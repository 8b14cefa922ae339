"""Features by any recipe, in NumPy and float64."""

import numpy as np

from audionnx.tools.features.recipe import LOG_FACTORS, Recipe, mel_filters, shaped

# How the audio is extended so that frames can be centred. Kaldi's "snip" takes whole frames only.
EDGES = {"snip": "", "reflect": "reflect", "zeros": "constant", "kaldi": "symmetric"}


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
