"""Measure versions of a model against the float32 one, and search for the nodes to keep."""

import logging
import math
import statistics
from collections.abc import Callable, Collection, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from audionnx.errors import InputError, RuntimeFailure
from audionnx.graph.builder import END
from audionnx.graph.edit import copy_of
from audionnx.graph.nodes import default_opset
from audionnx.graph.signature import Arrays, output_specs
from audionnx.runtimes.child import ChildSession
from audionnx.runtimes.trials import Trial, attempt
from audionnx.verify.agreement import Tolerance, difference, holds_a_number
from audionnx.verify.bisect import fewest
from audionnx.verify.noise import Noise
from audionnx.verify.rounding import column

logger = logging.getLogger(__name__)

GROUPS = 32  # how many runs are spent on ranking the nodes
SAMPLE, SAMPLING_ERROR = 1 << 20, 0.3  # in numbers, and in dB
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
        self._strides = {
            name: next(n for n in (7, 13, 31, 61, 127) if value.size < n * SAMPLE or n == 127)
            for name, value in self.runs[0].items()
            if isinstance(value, np.ndarray) and value.dtype == np.float32
            if value.size > 4 * SAMPLE and name not in trial.state.values()
            if default_opset(original) >= 10
        }

    def require_signal(self) -> None:
        values = [value for name in self.outputs for value in column(self.runs, name)]
        if not any(holds_a_number(value) and np.any(np.asarray(value) != 0) for value in values):
            raise InputError(
                "On these feeds the float32 model gives only zeros or NaN, so any conversion "
                "would seem to agree with it. Pass feeds made from real audio."
            )

    def snr(
        self, model: onnx.ModelProto, runtime: str = "onnxruntime", *, exact: bool = False
    ) -> float:
        """A version that fails, or changes a shape or an integer, scores minus infinity.

        Unless `exact`, a huge output is judged by a sample, and `model` is edited to give that.
        """
        strides = {} if exact else self._strides
        version = self.noise.held_in(_sampled(model, strides))
        outcome = attempt(version, self.trial, runtime, _OPTIONS.get(runtime))
        self.failure = outcome.failure
        if outcome.failure:
            if outcome.failure.kind == "missing":
                raise outcome.failure
            return -math.inf
        worst = math.inf
        for name in self.outputs:
            wanted, got = (
                column(self.runs, name),
                column(outcome.runs, name + "/sample" * (name in strides)),
            )
            if name in strides:
                wanted = [value.ravel()[:: strides[name]] for value in wanted]
            found = difference(wanted, got, Tolerance(min_snr=-math.inf), equal_nan=True)
            decibels = found.snr - SAMPLING_ERROR * (name in strides) if found.agree else -math.inf
            if decibels < worst:
                worst = decibels
                self.worst_call = int(found.drift.argmax()) if found.drift.size else 0
        return worst

    def feeds_at(self, index: int) -> Arrays:
        return self.given.feeds_at(index, self.runs)

    def speedup(
        self, before: onnx.ModelProto, after: onnx.ModelProto, runtime: str
    ) -> float | None:
        """The two take turns, so that a busy machine slows both."""
        options = None if runtime == "tract" else {"threads": 1}
        feeds = self.feeds_at(len(self.runs) - 1)
        before, after = (_sampled(copy_of(model), self._strides) for model in (before, after))
        try:
            with (
                ChildSession(before, runtime, options) as old,
                ChildSession(after, runtime, options) as new,
            ):
                warm_up = max(session.timed(feeds, 1)[1][0] for session in (old, new))
                repeats = min(50, math.ceil(0.02 / warm_up))
                ratios = [
                    min(old.timed(feeds, repeats)[1]) / min(new.timed(feeds, repeats)[1])
                    for _ in range(3)
                ]
        except RuntimeFailure as failure:  # the report says that it fails, or has no speed
            logger.debug("The speed could not be measured: %s", failure)
            return None
        return statistics.median(ratios)


def _sampled(model: onnx.ModelProto, strides: dict[str, int]) -> onnx.ModelProto:
    """Handing over Whisper's attention maps takes longer than computing them."""
    for end in (end for end in model.graph.output if end.name in strides):
        name, graph = end.name, model.graph
        numbers = {"flat": -1, "start": 0, "end": END, "axis": 0, "stride": strides[name]}
        for key, number in numbers.items():
            tensor = numpy_helper.from_array(np.array([number], np.int64))
            graph.node.append(helper.make_node("Constant", [], [f"{name}/{key}"], value=tensor))
        flat, *bounds = (f"{name}/{key}" for key in numbers)
        graph.node.append(helper.make_node("Reshape", [name, flat], [f"{name}/row"]))
        graph.node.append(helper.make_node("Slice", [f"{name}/row", *bounds], [f"{name}/sample"]))
        end.CopyFrom(helper.make_tensor_value_info(f"{name}/sample", onnx.TensorProto.FLOAT, None))
    return model


def by_harm(nodes: Sequence[str], snr_keeping: Callable[[Collection[str]], float]) -> list[str]:
    """The nodes that do most harm when converted alone come first. Many are tried in groups."""
    size = math.ceil(len(nodes) / GROUPS)
    groups = [nodes[start : start + size] for start in range(0, len(nodes), size)]
    groups.sort(key=lambda group: snr_keeping(set(nodes).difference(group)))
    return [name for group in groups for name in group]


class _OutOfTries(Exception):
    pass


def fewest_in_time(
    nodes: Sequence[str], is_enough: Callable[[list[str]], bool], tries: int
) -> tuple[list[str], bool]:
    """`fewest`, and whether it finished. If not, the smallest set that was seen to be enough."""
    answers: dict[frozenset[str], bool] = {frozenset(nodes): True}

    def ask(some: list[str]) -> bool:
        if frozenset(some) not in answers:
            if len(answers) > tries:
                raise _OutOfTries
            answers[frozenset(some)] = is_enough(some)
        return answers[frozenset(some)]

    try:
        fewest(nodes, ask)
        finished = True
    except _OutOfTries:
        finished = False
    # Rounding errors can cancel, so only a set that was itself measured is trusted.
    best = min((some for some, enough in answers.items() if enough), key=len)
    return [name for name in nodes if name in best], finished
