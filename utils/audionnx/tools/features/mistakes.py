"""The usual ways to get features slightly wrong, each as a change to the right recipe."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from audionnx.tools.features.recipe import EDGES, FLOAT32_EPSILON, LOG_FACTORS, Recipe

# Each field of a recipe: the step that it belongs to, and its values in words.
_STEPS = {
    "gain": "sample scale",
    "edges": "edge frames",
    "drops_last_frame": "edge frames",
    "frame": "frame length",
    "hop": "hop",
    "removes_dc": "DC offset",
    "preemphasis": "pre-emphasis",
    "window": "window",
    "n_fft": "FFT size",
    "power": "power",
    "mel_scale": "mel scale",
    "triangles": "mel filters",
    "mel_norm": "mel normalisation",
    "low": "frequency range",
    "high": "frequency range",
    "n_mels": "mel bins",
    "floor": "log floor",
    "log": "log base",
    "clamp": "dynamic range",
    "rescales": "final scaling",
}
_WORDS: dict[str, dict[Any, str]] = {
    "edges": {
        "snip": "whole frames only (center=False, snip_edges=true)",
        "reflect": "centred frames, padded by reflection",
        "zeros": "centred frames, padded with zeros",
        "kaldi": "frames as with Kaldi's snip_edges=false",
    },
    "drops_last_frame": {True: "the last frame dropped", False: "the last frame kept"},
    "removes_dc": {True: "each frame's mean removed", False: "each frame's mean left in"},
    "power": {1: "magnitudes", 2: "squared magnitudes"},
    "mel_scale": {"htk": "HTK's scale", "slaney": "Slaney's scale"},
    "triangles": {
        "hertz": "triangles that are straight in hertz",
        "mels": "triangles that are straight in mels",
        "bins": "triangles whose corners are rounded to FFT bins",
    },
    "mel_norm": {
        "slaney": "filters of equal area (norm='slaney')",
        "sum": "filters that add up to 1",
        "none": "filters that peak at 1",
    },
    "clamp": {
        "recording": "a floor 8 below the recording's peak",
        "frame": "a floor 8 below each frame's peak",
        "none": "no floor below the peak",
    },
    "rescales": {True: "(x + 4) / 4", False: "no (x + 4) / 4"},
    "log": {"none": "no logarithm"},
}


@dataclass(frozen=True)
class Mistake:
    """At this `step`, the features were made with `found` and the model expects `expected`."""

    step: str
    found: str
    expected: str


def neighbours(recipe: Recipe, right: Recipe, peak: float) -> Iterator[Recipe]:
    """Each recipe that differs from this one in one choice. `peak` is the loudest sample."""
    families = ("Hann", "Hamming", "Blackman")
    windows = [f"{kind} {name}" for name in families for kind in ("periodic", "symmetric")]
    floors = (1e-10, FLOAT32_EPSILON, 2.0**-24, 2.220446049250313e-16, 1e-9, 1e-8, 1e-6, 1e-5, 1.0)
    padded = 1 << (recipe.frame - 1).bit_length()
    choices: dict[str, list[Any]] = {
        "gain": [1.0, 32768.0, 32768.0**2, 1 / 32768, right.gain / peak],
        "edges": [*EDGES],
        "hop": [right.frame // 2, right.frame // 4, 128, 256],
        "preemphasis": [(0.0, "frame"), (0.97, "frame"), (0.95, "frame"), (0.97, "recording")],
        "window": [*windows, "Povey", "rectangular"],
        "n_fft": [recipe.frame, padded, 2 * padded],
        "low": [0.0, 20.0],
        "high": [right.high, right.high - 400, right.high / 2],
        "floor": [(how, floor) for floor in floors for how in ("max", "add")],
        "log": [*LOG_FACTORS, "none"],
    }
    for name in _WORDS.keys() - choices.keys():
        choices[name] = [*_WORDS[name]]
    for name in sorted(choices):
        for value in dict.fromkeys([getattr(right, name), *choices[name]]):
            if value != getattr(recipe, name):
                yield dataclasses.replace(recipe, **{name: value})
    yield dataclasses.replace(recipe, frame=padded, n_fft=padded)  # win_length left to its default


def mistakes_in(recipe: Recipe, right: Recipe) -> list[Mistake]:
    pairs = {name: (getattr(recipe, name), getattr(right, name)) for name in _STEPS}
    return [
        Mistake(_STEPS[name], _worded(name, found), _worded(name, expected))
        for name, (found, expected) in pairs.items()
        if found != expected
    ]


def _worded(name: str, value: Any) -> str:
    if name == "gain":
        known = {1.0: "samples between -1 and 1", 32768.0: "samples on the int16 scale"}
        return known.get(value, f"samples multiplied by {value:.4g}")
    if name == "preemphasis":
        return f"{value[0]} within each {value[1]}" if value[0] else "none"
    if name == "floor":
        return f"max(x, {value[1]:.3g})" if value[0] == "max" else f"x + {value[1]:.3g}"
    if name in ("low", "high"):
        return f"{'from' if name == 'low' else 'up to'} {value:g} Hz"
    unit = " samples" if name in ("frame", "hop", "n_fft") else ""
    return _WORDS.get(name, {}).get(value, f"{value}{unit}")
