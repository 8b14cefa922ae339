"""Measure versions of a model against the float32 one."""

import math
import statistics
from collections.abc import Collection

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

# With more threads, the order of a sum and so the search could differ from run to run.
_OPTIONS = {"onnxruntime": {"threads": 1}}


class Meter:
    """The SNR of a version's worst output, with its own state carried from call to call."""

    def __init__(
        self, original: onnx.ModelProto, trial: Trial, outputs: Collection[str] | None
    ) -> None:
        self.original, self.noise = original, Noise(original)
        self.given, self.trial = trial, self.noise.drawn_for(trial)
        outcome = attempt(self.noise.held_in(original), self.trial)
        if outcome.failure:
            raise outcome.failure
        self.runs = outcome.runs
        # An error in the state counts for as much as it changes the later outputs.
        carried = trial.state.values() if len(trial.calls) > 1 else ()
        results = [name for name in output_specs(original) if name not in carried]
        self.outputs = list(outputs or results or output_specs(original))
        self.failure: RuntimeFailure | None = None
        self.worst_call = 0
        self.state = trial.state
        with logged("No input is taken for state", InputError):
            self.state = trial.state or find_state(original)
        values = [value for name in self.outputs for value in column(self.runs, name)]
        if not any(holds_a_number(value) and np.any(np.asarray(value) != 0) for value in values):
            raise InputError(
                "On these feeds the float32 model gives only zeros or NaN, so any conversion "
                "would seem to agree with it. Pass feeds made from real audio."
            )

    def snr(
        self, model: onnx.ModelProto, runtime: str = "onnxruntime", *, whole: bool = False
    ) -> float:
        """A version that fails, or changes a shape or an integer, scores minus infinity.

        Unless `whole`, `model` loses the outputs that are not judged.
        """
        version = self.noise.held_in(model if whole else self._pruned(model))
        outcome = attempt(version, self.trial, runtime, _OPTIONS.get(runtime))
        self.failure = outcome.failure
        if outcome.failure:
            if outcome.failure.kind == "missing":
                raise outcome.failure
            return -math.inf
        worst = math.inf
        for name in self.outputs:
            wanted, got = column(self.runs, name), column(outcome.runs, name)
            found = difference(wanted, got, Tolerance(min_snr=-math.inf), equal_nan=True)
            decibels = found.snr if found.agree else -math.inf
            if decibels < worst:
                worst = decibels
                self.worst_call = int(found.drift.argmax()) if found.drift.size else 0
        return worst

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
