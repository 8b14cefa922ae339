"""Find the fewest facts about a model's inputs with which a runtime runs it rightly."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from audionnx.core.errors import InputError
from audionnx.core.inputs import is_count, is_state
from audionnx.core.nodes import all_nodes, node_name
from audionnx.core.report import progress
from audionnx.core.signature import Dimension, input_specs
from audionnx.core.state import Trial
from audionnx.graph.facts import fix_inputs
from audionnx.tools.rewrite.plan import failing_nodes, rewritten
from audionnx.tools.rewrite.result import Blocker, Rewritten
from audionnx.verify.bisect import fewest
from audionnx.verify.judge import Judge
from audionnx.verify.verdict import Verdict


@dataclass(frozen=True, eq=False)
class Fact:
    """The value of an input, or the size of one of its axes. `is_length` marks a time axis."""

    name: str
    axis: int | None
    content: np.ndarray | int
    is_length: bool = False

    def __str__(self) -> str:
        if self.axis is None:
            value = np.asarray(self.content)
            return f"{self.name!r} is {value.tolist() if value.size <= 8 else 'a constant'}"
        return f"axis {self.axis} of {self.name!r} has size {self.content}"


@dataclass(frozen=True)
class Attempt:
    """`result` is the best model found that holds these `facts`."""

    result: Rewritten
    facts: list[Fact]


def with_fewest_facts(
    model: onnx.ModelProto, target: str, judge: Judge, opset: int | None = None
) -> Attempt:
    """Rewrite `model`, with as few of the sizes and settings in the judge's feeds as it takes."""
    tried: dict[frozenset[Fact], Attempt] = {}

    def attempt(facts: Sequence[Fact], refused_ifs: Collection[str] = ()) -> Attempt:
        if frozenset(facts) not in tried:
            tried[frozenset(facts)] = _attempt(
                model, target, judge, list(facts), opset, refused_ifs
            )
            bar.update()
        return tried[frozenset(facts)]

    def is_as_good(facts: Sequence[Fact]) -> bool:
        failing = [node for earlier in tried.values() for node in failing_nodes(earlier.result)]
        refused_ifs = {node_name(node) for node in failing if node.op_type == "If"}
        return _rank(attempt(facts, refused_ifs)) >= _rank(best)

    facts = possible_facts(model, judge.trial)
    timeless = [fact for fact in facts if not fact.is_length]
    with progress("Trying facts", None, " models") as bar:
        # A dynamic length is worth more than any number of other facts, so it is given up last.
        for some in ([], timeless, facts):
            if (best := attempt(some)).result.check.verdict in ("matches", "no reference"):
                needed = fewest(some, is_as_good)
                return attempt(needed) if is_as_good(needed) else best
    return max(tried.values(), key=_rank)


def possible_facts(model: onnx.ModelProto, trial: Trial) -> list[Fact]:
    """What holds for every call of the trial, with what costs least to promise first."""
    first = trial.calls[0]
    values, sizes = [], []
    for name, spec in input_specs(model).items():
        given = [call[name] for call in trial.calls if name in call]
        if spec.dtype is None or not given:
            continue
        is_steady = name not in trial.state and all(np.array_equal(given[0], a) for a in given)
        is_setting = (
            given[0].size == 1 and spec.dtype.kind in "iub" and not is_count(name, given[0])
        )
        if is_setting and is_steady and not is_state(spec):
            values.append(Fact(name, None, first[name]))
        declared = spec.shape if spec.shape is not None else [None] * given[0].ndim
        for axis, size in enumerate(given[0].shape):
            is_constant = all(array.shape[axis : axis + 1] == (size,) for array in given)
            if is_constant and not isinstance(declared[axis], int):
                sizes.append(Fact(name, axis, size, is_length=size != 1))
    # A value is dearer than a batch size: it may be a setting that the user wants to change.
    lengths = sorted((fact for fact in sizes if fact.is_length), key=lambda fact: int(fact.content))
    return [fact for fact in sizes if not fact.is_length] + values + lengths


def _rank(outcome: Attempt) -> int:
    return outcome.result.check.rank


def _attempt(
    model: onnx.ModelProto,
    target: str,
    judge: Judge,
    facts: list[Fact],
    opset: int | None,
    refused_ifs: Collection[str],
) -> Attempt:
    """Facts that leave one of the `refused_ifs` undecided are not worth rewriting for."""
    specs, first = input_specs(model), judge.trial.calls[0]
    values = {fact.name: np.asarray(fact.content) for fact in facts if fact.axis is None}
    shapes: dict[str, list[Dimension]] = {}
    for fact in facts:
        if fact.axis is not None and fact.name not in values:
            declared = specs[fact.name].shape or [None] * first[fact.name].ndim
            shape: list[Dimension] = [size if isinstance(size, int) else None for size in declared]
            shapes.setdefault(fact.name, shape)[fact.axis] = int(fact.content)
    try:
        fixed = fix_inputs(model, shapes, values) if facts else model
    except InputError as error:  # the facts contradict the model
        blocker = Blocker(None, None, str(error))
        return Attempt(Rewritten(model, [], [blocker], Verdict("fails", str(error))), facts)
    if any(node_name(node) in refused_ifs for node in all_nodes(fixed)):
        return Attempt(Rewritten(fixed, [], []), facts)
    return Attempt(rewritten(fixed, target, judge, opset), facts)
