"""Look for the recipe that gives someone's features. Only one that reproduces them counts."""

import dataclasses
import functools
import math
from collections.abc import Iterable

import numpy as np

from audionnx.tools.features.mistakes import mistakes_in, neighbours
from audionnx.tools.features.recipe import Recipe, features_of, framed

# The error that rounding may cause, as a share of the features' spread: overall, and in one frame.
TOLERANCE, FRAME_TOLERANCE = 3e-4, 3e-3
SAMPLED_FRAMES, MOST_ROUNDS, BEAM = 64, 8, 2
DITHERS = (1.0, 0.3, 0.1, 3.0, 0.03)  # in int16 steps


class Search:
    """`theirs` is `[frames, n_mels]`. Recipes are ranked on a few frames, and proved on all."""

    def __init__(self, theirs: np.ndarray, audio: np.ndarray, right: Recipe) -> None:
        self.theirs, self.audio, self.right = theirs, audio, right
        self.peak = float(np.abs(audio).max())
        self.start = dataclasses.replace(right, n_mels=theirs.shape[1])
        count, level = len(theirs), theirs.max(axis=1)
        heard = min(count, 1 + np.flatnonzero(audio)[-1] // right.hop)
        spread = np.linspace(0, heard - 1, SAMPLED_FRAMES).astype(int)
        telling = [[0, 1, count - 2, count - 1, level.argmin()], np.argsort(level)[-4:]]
        self._rows = np.unique(np.concatenate([spread, *telling]) % count)
        self._framed = functools.lru_cache(8)(lambda recipe: framed(audio, recipe))
        self.errors = functools.cache(self._errors)

    def frames(self, recipe: Recipe) -> np.ndarray:
        cut = ("edges", "drops_last_frame", "frame", "hop", "preemphasis")
        return self._framed(dataclasses.replace(self.right, **{n: getattr(recipe, n) for n in cut}))

    def ours(self, recipe: Recipe) -> np.ndarray:
        return features_of(self.frames(recipe), recipe)

    def explains(self, recipe: Recipe, refit: bool = False) -> bool:
        """With `refit`, each bin may also have been shifted and scaled."""
        if self.errors(recipe)[refit] > FRAME_TOLERANCE:
            return False
        ours = self.ours(recipe)
        return ours.shape == self.theirs.shape and agree(
            _fitted(ours, self.theirs) if refit else ours, self.theirs
        )

    def unlikeness(self) -> float:
        """Small if the array has been read the right way round, whatever else is wrong."""
        frames = self.frames(self.start)
        rows = self._rows[self._rows < len(frames)]
        pair = features_of(frames[rows], self.start), self.theirs[rows]
        # Ranks, because a missing logarithm keeps the order of the values and nothing else.
        ours, theirs = (values.argsort(axis=0).argsort(axis=0).ravel() for values in pair)
        likeness = np.corrcoef(ours, theirs)[0, 1] if len(rows) > 2 else 0
        return 1 - likeness + abs(np.log(len(frames) / len(self.theirs)))

    def candidates(self, starts: Iterable[Recipe]) -> list[Recipe]:
        """The best recipes that a beam search finds, the closest first."""
        seen, opened = dict.fromkeys([self.start, *starts]), set[Recipe]()
        best = list(seen)
        for _ in range(MOST_ROUNDS):
            if any(map(self.explains, best)) or opened.issuperset(best):
                break
            for recipe in [recipe for recipe in best if recipe not in opened]:
                seen |= dict.fromkeys(neighbours(recipe, self.start, self.peak))
            opened.update(best)
            # A wrong scale, or dither in the silences, would hide a wrong window from one measure.
            best = [recipe for measure in range(3) for recipe in self._leading(seen, measure)]
        return best

    def simplest(self, recipe: Recipe, refit: bool) -> Recipe:
        """Without any change that the features do not call for."""
        for name, value in vars(self.start).items():
            plainer = dataclasses.replace(recipe, **{name: value})
            if plainer != recipe and self.explains(plainer, refit):
                return self.simplest(plainer, refit)
        return recipe

    def dither(self, recipe: Recipe) -> float | None:
        """The noise that would move loud and quiet cells just as far as they have moved."""
        frames, random = self.frames(recipe), np.random.default_rng(0)
        if len(frames) != len(self.theirs):
            return None
        frames, theirs = frames[self._rows], self.theirs[self._rows]
        noise = random.standard_normal((12, *frames.shape)) / 32768
        for amount in DITHERS:
            draws = np.array([features_of(frames + amount * one, recipe) for one in noise])
            spread = draws.std(axis=0).ravel()
            scores = np.abs(theirs - draws.mean(axis=0)).ravel() / (spread + 1e-5)
            moved = np.flatnonzero(spread > 1e-5)
            bands = np.array_split(scores[moved[np.argsort(spread[moved])]], 4)
            is_alike = len(moved) > 100 and all(0.35 < np.median(band) < 1.3 for band in bands)
            if is_alike and np.percentile(scores, 99.5) < 10:
                return amount
        return None

    def _leading(self, recipes: Iterable[Recipe], measure: int) -> list[Recipe]:
        """Of recipes that are as close as each other, only the simplest takes a place."""
        by_error: dict[float, Recipe] = {}
        for recipe in sorted(recipes, key=lambda r: len(mistakes_in(r, self.start))):
            by_error.setdefault(float(f"{self.errors(recipe)[measure]:.3g}"), recipe)
        return [by_error[error] for error in sorted(by_error)[:BEAM]]

    def _errors(self, recipe: Recipe) -> tuple[float, ...]:
        """On the sampled frames: the RMS, the RMS once each bin is refitted, and the median."""
        frames = self.frames(recipe)
        rows = self._rows[self._rows < len(frames)]
        if len(rows) < 3:
            return (math.inf,) * 3
        ours, theirs = features_of(frames[rows], recipe), self.theirs[rows]
        miscount = abs(len(frames) - len(self.theirs)) / len(self.theirs)
        refitted = _fitted(ours, theirs) - theirs
        sizes = _rms(ours - theirs), _rms(refitted), float(np.median(np.abs(ours - theirs)))
        return tuple(size / self._spread + miscount for size in sizes)

    @functools.cached_property
    def _spread(self) -> float:
        return max(float(self.theirs.std()), 1e-12)


def agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """One figure for the whole recording would hide a wrong frame at its edge."""
    if ours.shape != theirs.shape:
        return False
    by_frame, spread = np.sqrt(np.mean((ours - theirs) ** 2, axis=1)), theirs.std()
    return bool(_rms(by_frame) < TOLERANCE * spread and by_frame.max() < FRAME_TOLERANCE * spread)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _fitted(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    centred = ours - ours.mean(axis=0)
    slope = (centred * theirs).sum(axis=0) / np.maximum((centred**2).sum(axis=0), 1e-12)
    return centred * slope + theirs.mean(axis=0)
