"""Say how features that other code made differ from those that a model expects. Notebook 16."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from audionnx.core.audio import as_audio
from audionnx.core.errors import AudioError, InputError
from audionnx.core.metrics import snr
from audionnx.core.report import Block, Field, Report, Table, shape_text
from audionnx.tools.features.mistakes import Mistake, mistakes_in, neighbours
from audionnx.tools.features.recipe import LOG_FACTORS, OWNERS, WHISPER_SAMPLES, Recipe, recipe_for
from audionnx.tools.features.search import Search

LEAST_FRAMES, MOST_BINS = 20, 512
AXES = ("[frames, bins]", "[bins, frames]")


@dataclass(frozen=True)
class FeatureCheck(Report):
    """`mistakes` are named only if making them reproduces the features: see `explained`.

    `snr` is against the right features, or -inf if the shapes differ. `untested` are the steps at
    which some mistake would not have shown on this recording.
    """

    explained: bool
    mistakes: list[Mistake]
    snr: float
    detail: str
    untested: list[str]

    @property
    def ok(self) -> bool:
        return self.explained and not self.mistakes

    def blocks(self) -> Iterator[Block]:
        yield self.detail
        if self.mistakes:
            rows = [dataclasses.astuple(mistake) for mistake in self.mistakes]
            yield Table(["step", "yours", "expected"], rows)
        if self.untested:
            yield Field("This recording cannot show every mistake in", ", ".join(self.untested))


def check_features(
    features: ArrayLike, audio: ArrayLike, kind: str, *, n_mels: int = 80, sample_rate: int = 16000
) -> FeatureCheck:
    """Compare your own code's features with Whisper's or Kaldi's, and name what differs.

    It makes the usual mistakes on purpose, alone and together, until it has your numbers. If it
    never does, it says so. A few seconds of speech with some digital silence show the most.

    Args:
        features: What your code feeds the model, in that shape, with or without a batch axis.
        audio: The samples that they were made from, between -1 and 1.
        kind: `"whisper"`, `"kaldi"` or `"sherpa-onnx"`, as `whisper_features` and `kaldi_fbank`
            compute them.
        n_mels: The number of bins that the model takes.
        sample_rate: The audio's rate in hertz.

    Example:
        >>> import audionnx as ax
        >>> audio = ax.load_audio(ax.data_path("speech.flac"))[:48000]
        >>> mine = ax.run(ax.kaldi_fbank(), {"audio": audio[None] / 32768})["features"]
        >>> [mistake.step for mistake in ax.check_features(mine, audio, "kaldi").mistakes]
        ['sample scale']
    """
    right, samples = recipe_for(kind, n_mels, sample_rate), as_audio(audio).astype(np.float64)
    if len(samples) < right.frame + LEAST_FRAMES * right.hop or np.ptp(samples) == 0:
        raise AudioError("The audio is silent or too short. Give a second or more of speech.")
    given = _as_matrix(features)
    if not np.isfinite(given).all():
        detail = (
            "The features hold NaN or Inf. The usual cause is the logarithm of digital silence, "
            f"which needs a floor first: max(x, {right.floor[1]:.3g})."
        )
        return FeatureCheck(False, [], -math.inf, detail, [])

    readings = list(_readings(given, samples, right, is_whisper=kind == "whisper"))
    # Another reading must be clearly better than the plain one.
    search, evident = min(readings, key=lambda one: one[0].unlikeness() + 0.2 * len(one[1]))
    as_given, wanted = given.T if kind == "whisper" else given, search.ours(right)
    level = snr(wanted, as_given) if wanted.shape == as_given.shape else -math.inf
    recipe, further = _explanation(search, kind)
    if recipe is None:
        distance = f"are {level:.0f} dB from the right ones"
        if wanted.shape != as_given.shape:
            sizes = wanted.T.shape if kind == "whisper" else wanted.shape
            distance = f"have the shape {shape_text(given.shape)}, not {shape_text(sizes)}"
        detail = (
            f"These features {distance}, and no mix of the usual mistakes gives them. Check that "
            "they came from these very samples at this rate. Then compare step by step, as "
            "chapter 16 does."
        )
        return FeatureCheck(False, [], level, detail, [])
    mistakes = [*mistakes_in(recipe, right), *further, *evident]
    detail = f"These are {OWNERS[kind]} features, to within rounding."
    if mistakes:
        detail = f"These are not {OWNERS[kind]} features. They are what you get with:"
    return FeatureCheck(True, mistakes, level, detail, [] if mistakes else _untested(search))


def _as_matrix(features: ArrayLike) -> np.ndarray:
    given = np.asarray(features)
    matrix = np.squeeze(given)
    if given.dtype.kind != "f" or matrix.ndim != 2 or not 2 < min(matrix.shape) <= MOST_BINS:
        raise InputError(
            f"The features must be floats, with an axis of bins and one of frames, not "
            f"{given.dtype} {shape_text(given.shape)}.",
            advice="Pass those of one recording, in the shape in which the model gets them.",
        )
    return matrix.astype(np.float64)


def _readings(
    given: np.ndarray, audio: np.ndarray, right: Recipe, is_whisper: bool
) -> Iterator[tuple[Search, list[Mistake]]]:
    """Each way to take the array as `[frames, bins]`, with the mistakes that this implies."""
    expected, other = AXES[is_whisper], AXES[not is_whisper]
    reshaped = given.reshape(given.shape[::-1])
    layouts = [
        (given.T if is_whisper else given, []),
        (given if is_whisper else given.T, [Mistake("axes", other, expected)]),
        (
            reshaped if is_whisper else reshaped.T,
            [Mistake("axes", f"{other} in memory, reshaped", "a transpose")],
        ),
    ]
    for theirs, mistakes in layouts:
        if theirs.shape[1] > MOST_BINS:
            continue
        heard, own = audio, len(audio) // right.hop
        if is_whisper and 0 <= len(theirs) - WHISPER_SAMPLES // right.hop <= 1:
            heard = np.pad(audio, (0, WHISPER_SAMPLES))[:WHISPER_SAMPLES]
        # Zeros in the features are not silence, which has a level of its own.
        length = len(np.trim_zeros(np.abs(theirs).max(axis=1), "b"))
        if 2 < length < len(theirs) and abs(length - own) <= 3:
            padding = Mistake("padding", "zeros after the features", "zeros after the audio")
            yield Search(theirs[:length], audio, right), [*mistakes, padding]
        else:
            yield Search(theirs, heard, right), mistakes


def _explanation(search: Search, kind: str) -> tuple[Recipe | None, list[Mistake]]:
    """A recipe that gives the features, and what was done to them besides."""
    if search.explains(search.start):
        return search.start, []
    found = search.candidates(_other_defaults(search.start, kind))
    if recipe := next(filter(search.explains, found), None):
        return search.simplest(recipe, refit=False), []
    found.sort(key=lambda recipe: len(mistakes_in(recipe, search.start)))
    if recipe := next((one for one in found if search.explains(one, refit=True)), None):
        if ending := next(filter(search.explains, _endings(recipe)), None):
            return search.simplest(ending, refit=False), []
        recipe = search.simplest(recipe, refit=True)
        return recipe, [Mistake("normalisation", _rescaling(search, recipe), "none")]
    for recipe in dict.fromkeys([search.start, *found]):
        if amount := search.dither(recipe):
            return recipe, [Mistake("dither", f"noise of about {amount:g} int16 steps", "none")]
    return None, []


def _endings(recipe: Recipe) -> Iterator[Recipe]:
    """The choices that mostly shift and scale each bin, and so hide behind one another."""
    choices: dict[str, list[Any]] = {
        "log": [*LOG_FACTORS],
        "rescales": [False, True],
        "clamp": [recipe.clamp, "none"],
        "mel_norm": ["slaney", "none"],
    }
    for values in itertools.product(*choices.values()):
        yield dataclasses.replace(recipe, **dict(zip(choices, values, strict=True)))


def _other_defaults(right: Recipe, kind: str) -> Iterator[Recipe]:
    """Whole recipes that people take for the right one. They are too far to reach step by step."""
    if right.sample_rate == 16000:
        yield recipe_for("kaldi" if kind == "whisper" else "whisper", right.n_mels, 16000)
    spectrogram = dataclasses.replace(
        right, edges="reflect", drops_last_frame=False, removes_dc=False, window="periodic Hann"
    )
    plain = dataclasses.replace(
        spectrogram, preemphasis=(0.0, "frame"), triangles="hertz", low=0.0, n_fft=right.frame
    )
    yield dataclasses.replace(plain, mel_scale="htk", mel_norm="none")  # torchaudio
    yield dataclasses.replace(
        plain, mel_scale="slaney", mel_norm="slaney", edges="zeros"
    )  # librosa


def _rescaling(search: Search, recipe: Recipe) -> str:
    ours, theirs = search.ours(recipe), search.theirs
    if np.abs(theirs.mean(axis=0)).max() < 1e-3 * theirs.std():
        divided = np.allclose(np.median(theirs.std(axis=0)), 1, atol=0.05)
        also = ", and divided by its deviation" if divided else ""
        return f"each bin's mean subtracted{also} (CMVN)"
    if np.std(theirs - ours) < 1e-3 * theirs.std():
        return f"{np.mean(theirs - ours):+.3g} everywhere, as from audio at another volume"
    return "each bin shifted or scaled, as by stored CMVN statistics or other filter heights"


def _untested(search: Search) -> list[str]:
    steps: list[str] = []
    for recipe in neighbours(search.right, search.right, search.peak):
        for mistake in mistakes_in(recipe, search.right)[:1]:
            if mistake.step not in steps and search.explains(recipe):
                steps.append(mistake.step)
    return steps
