"""Measure versions of a model against the float32 one."""

import math
import statistics
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import numpy as np
import onnx

from audionnx.core.errors import InputError, RuntimeFailure, logged
from audionnx.core.find_state import find_state
from audionnx.core.model import copy_of
from audionnx.core.session import Session, attempt
from audionnx.core.signature import Arrays, output_specs
from audionnx.core.state import Trial
from audionnx.verify.agreement import Tolerance, column, difference, holds_a_number
from audionnx.verify.noise import Noise
from audionnx.verify.verdict import Status, Verdict

# With more threads, the order of a sum and so the search could differ from run to run.
_OPTIONS = {"onnxruntime": {"threads": 1}}
CALLS = 3
# In dB. A tone leaves most of a spectrum to rounding, so it is asked only to show no overflow.
UNNATURAL_SNR = 10.0


def decibels(verdict: Verdict) -> float:
    """A version that fails scores minus infinity."""
    return -math.inf if verdict.snr is None else verdict.snr


class Meter:
    """Holds a version's worst output to `target` dB, with its own state carried between calls."""

    def __init__(
        self,
        original: onnx.ModelProto,
        trial: Trial,
        outputs: Collection[str] | None,
        target: float,
    ) -> None:
        self.original, self.noise, self.target = original, Noise(original), target
        self.given, self.trial = trial, self.noise.drawn_for(trial)
        outcome = attempt(self.noise.held_in(original), self.trial)
        if outcome.failure:
            raise outcome.failure
        self.runs = outcome.runs
        # An error in the state counts for as much as it changes the later outputs.
        carried = trial.state.values() if len(trial.calls) > 1 else ()
        results = [name for name in output_specs(original) if name not in carried]
        self.outputs = list(outputs or results or output_specs(original))
        self.state = trial.state
        with logged("No input is taken for state", InputError):
            self.state = trial.state or find_state(original)
        values = [value for name in self.outputs for value in column(self.runs, name)]
        if not any(holds_a_number(value) and np.any(np.asarray(value) != 0) for value in values):
            raise InputError(
                "On these feeds the float32 model gives only zeros or NaN, so any conversion "
                "would seem to agree with it. Pass feeds made from real audio."
            )

    def check(
        self, model: onnx.ModelProto, runtime: str = "onnxruntime", *, whole: bool = False
    ) -> Verdict:
        """An output whose shape or integers change scores minus infinity.

        Unless `whole`, `model` loses the outputs that are not judged.
        """
        version = self.noise.held_in(model if whole else self._pruned(model))
        outcome = attempt(version, self.trial, runtime, _OPTIONS.get(runtime))
        if outcome.failure:
            if outcome.failure.kind == "missing":
                raise outcome.failure
            return Verdict.of_failure(outcome.failure)
        outputs = {}
        for name in self.outputs:
            wanted, got = column(self.runs, name), column(outcome.runs, name)
            found = difference(wanted, got, Tolerance(min_snr=-math.inf), equal_nan=True)
            outputs[name] = found if found.agree else replace(found, snr=-math.inf)
        worst = min(found.snr for found in outputs.values())
        reason = f"It reaches {worst:.1f} dB in {runtime}, and {self.target:g} dB is wanted."
        status: Status = "matches" if worst >= self.target else "differs"
        return Verdict(status, reason, "onnxruntime", outputs, (self.trial.label,))

    def worst_feeds(self, verdict: Verdict) -> Arrays:
        """Those of the call with the largest error in the worst output."""
        worst = min(verdict.outputs.values(), key=lambda found: found.snr, default=None)
        return self.feeds_at(int(worst.drift.argmax()) if worst and worst.drift.size else 0)

    def feeds_at(self, index: int) -> Arrays:
        return self.given.feeds_at(index, self.runs)

    def speedup(self, model: onnx.ModelProto, runtime: str) -> float | None:
        """The two take turns, so that a busy machine slows both."""
        options = None if runtime == "tract" else {"threads": 1}
        feeds = self.feeds_at(len(self.runs) - 1)
        before, after = self._pruned(copy_of(self.original)), self._pruned(copy_of(model))
        with (
            logged("The speed could not be measured", RuntimeFailure),
            Session(before, runtime, options) as old,
            Session(after, runtime, options) as new,
        ):
            warm_up = max(session.timed(feeds, 1)[1][0] for session in (old, new))
            repeats = min(50, math.ceil(0.02 / warm_up))
            return statistics.median(
                min(old.timed(feeds, repeats)[1]) / min(new.timed(feeds, repeats)[1])
                for _ in range(3)
            )
        return None

    def _pruned(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """Handing over Whisper's attention maps takes longer than computing them."""
        for end in list(model.graph.output):
            if end.name not in (*self.outputs, *self.trial.state.values()):
                model.graph.output.remove(end)
        return model


class Extremes:
    """Holds a float16 model to its original on silence and at full scale, which few people feed.

    An error counts against the louder of this output and that on the user's feeds.
    Otherwise a model that is rightly almost silent would have to be exact.
    """

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._cases: list[tuple[Trial, list[Arrays], float]] = []
        self.worst_feeds: Arrays = {}
        with Session(meter.noise.held_in(meter.original), options={"threads": 1}) as player:
            for trial, snr in _trials(meter.given, meter.state, meter.target):
                if not (outcome := player.play(meter.noise.drawn_for(trial))).failure:
                    self._cases.append((trial, outcome.runs, snr))
        self._powers = {
            name: np.mean([_power(run[name]) for run in meter.runs])
            for name in meter.outputs
            if isinstance(first := meter.runs[0][name], np.ndarray) and first.dtype.kind == "f"
        }

    def margin(self, model: onnx.ModelProto) -> float:
        """How many dB the worst output has to spare in the worst case."""
        worst, noise = math.inf, self._meter.noise
        with Session(noise.held_in(model), options={"threads": 1}) as player:
            for trial, runs, snr in self._cases:
                outcome = player.play(noise.drawn_for(trial))
                spare = -math.inf if outcome.failure else self._snr(runs, outcome.runs) - snr
                if spare < worst:
                    worst, self.worst_feeds = spare, trial.feeds_at(len(runs) - 1, runs)
        return worst

    def _snr(self, wanted_runs: list[Arrays], runs: list[Arrays]) -> float:
        worst = math.inf
        for name, usual in self._powers.items():
            wanted, got = (
                np.concatenate([run[name].ravel() for run in side]) for side in (wanted_runs, runs)
            )
            if wanted.shape != got.shape or not np.isfinite(got[np.isfinite(wanted)]).all():
                return -math.inf
            wanted, got = wanted[np.isfinite(wanted)], got[np.isfinite(wanted)]
            if error := _power(got - wanted):
                worst = min(worst, 10 * math.log10(max(_power(wanted), usual, 1e-30) / error))
        return worst


def _power(array: np.ndarray) -> float:
    finite = array[np.isfinite(array)].astype(np.float64)
    return float(np.mean(finite**2)) if finite.size else 0.0


def _trials(given: Trial, state: Collection[str], target: float) -> Iterator[tuple[Trial, float]]:
    """The largest inputs are taken for the audio. Features keep their own range."""
    sizes = {
        name: value.size
        for name, value in given.calls[0].items()
        if isinstance(value, np.ndarray) and name not in state
        if value.dtype.kind == "f" or value.dtype == np.int16
    }
    names = [name for name, size in sizes.items() if size == max(sizes.values())]
    if not names:
        return
    peaks = [
        max(np.abs(call[name].astype(float)).max(initial=0) for name in names)
        for call in given.calls
    ]
    loudest, peak = given.calls[int(np.argmax(peaks))], max(peaks)
    full = 32767 if loudest[names[0]].dtype == np.int16 else max(peak, 1)

    def trial(label: str, change: Callable[[np.ndarray], np.ndarray]) -> Trial:
        call = loudest | {n: np.asarray(change(loudest[n]), loudest[n].dtype) for n in names}
        if not given.state:
            return given.but([call], label)
        later = {name: value for name, value in call.items() if name not in given.state}
        return given.but([given.calls[0] | later, *[later] * (CALLS - 1)], label)

    def tone(array: np.ndarray) -> np.ndarray:
        return full * np.cos(0.4 * np.arange(array.size)).reshape(array.shape)

    yield trial("silence", np.zeros_like), target
    if 0 < peak < full:
        yield trial("full scale", lambda array: array * (full / peak)), target
    yield trial("clipping", lambda array: full * np.sign(array)), min(target, UNNATURAL_SNR)
    yield trial("a tone", tone), min(target, UNNATURAL_SNR)
