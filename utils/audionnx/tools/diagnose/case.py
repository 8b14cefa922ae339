"""One model with its feeds and its runtime, and the experiments that can be made on them."""

import dataclasses
import pickle
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import onnx

from audionnx.core.errors import InputError, MissingExtraError, logged
from audionnx.core.inputs import is_state, plausible_feeds
from audionnx.core.nodes import RANDOM, operator
from audionnx.core.runtimes import Options, check_runtime
from audionnx.core.session import Outcome, Session, Setup, attempt
from audionnx.core.signature import Arrays, input_specs
from audionnx.core.state import Trial
from audionnx.verify.agreement import Tolerance, difference
from audionnx.verify.judge import Judge
from audionnx.verify.messages import Complaint, named_nodes, parse
from audionnx.verify.reference import CAREFUL
from audionnx.verify.trace import Step, Trace, Value
from audionnx.verify.tracer import Tracer, ancestry, path_to
from audionnx.verify.verdict import Verdict

RUNS = 3  # ONNX Runtime plans its memory on the first run and uses the plan from the second
DRAWS = 8  # of a random model's noise, to find one that fails as the runtime's did


@dataclass(frozen=True)
class Symptom:
    """What goes wrong, in terms that stay the same for a smaller model with the same fault."""

    kind: Literal["failure", "runs differ", "should have failed", "wrong result", "not finite"]
    signature: tuple[object, ...] = ()


@dataclass(frozen=True)
class Change:
    """Another model, feeds, options or runtime. `how` finishes the sentence "It runs ...".

    `test` is given the case before and after, and says whether that is a cure. The default is
    `Case.is_healthy`.
    """

    how: str
    model: onnx.ModelProto | None = None
    feeds: Arrays | None = None
    options: Options | None = None
    runtime: str | None = None
    test: Callable[["Case", "Case"], bool] | None = None


@dataclass
class Case:
    """`earlier` are calls that must come first. `player` holds the model open in the runtime.

    `working_feeds` is set by any experiment that finds a length that works.
    """

    model: onnx.ModelProto
    feeds: Arrays
    runtime: str
    options: Options
    timeout: float
    tracer: Tracer
    working_feeds: Arrays | None = None
    earlier: Sequence[Arrays] = ()
    player: Session | None = None
    _tried: dict[object, bool] = field(default_factory=dict, init=False)

    def but(self, **changes: Any) -> "Case":
        if changes.keys() & {"model", "runtime", "options", "timeout"}:
            changes.setdefault("player", None)
        return dataclasses.replace(self, **changes)

    @property
    def family(self) -> str:
        return check_runtime(self.runtime)

    @cached_property
    def trial(self) -> Trial:
        return Trial("these feeds", [self.feeds])

    def judge(self, trial: Trial | None = None) -> Judge:
        return Judge(self.model, trial or self.trial, equal_nan=True, timeout=self.timeout)

    def attempt(self, runs: int = RUNS) -> Outcome:
        """Run the model several times on the same feeds."""
        trial = self.trial.but([*self.earlier, *[self.feeds] * runs])
        if self.player:
            outcome = self.player.play(trial)
        else:
            outcome = attempt(self.model, trial, self.runtime, self.options, timeout=self.timeout)
        if outcome.failure and outcome.failure.kind == "missing":
            raise MissingExtraError(outcome.failure.message)
        return outcome if outcome.failure else Outcome(outcome.runs[len(self.earlier) :])

    @cached_property
    def outcome(self) -> Outcome:
        return self.attempt()

    @cached_property
    def reference(self) -> Outcome:
        """What the installed ONNX Runtime makes of the model, with no optimiser."""
        return self.but(runtime="onnxruntime", options=CAREFUL, earlier=()).attempt(1)

    @cached_property
    def verdicts(self) -> list[Verdict]:
        """On the first run, and on any later one that is not the very same."""
        first, *later = self.outcome.runs
        runs = [first, *(run for run in later if not is_repeat(first, run))]
        with self.judge() as judge:
            setup = Setup(self.runtime, self.options, self.runtime)
            return [judge.assess(Outcome([run]), setup, self.model) for run in runs]

    @cached_property
    def noise(self) -> list[str]:
        """The values that are drawn at random."""
        return [node.output[0] for node in self.tracer.nodes if operator(node) in RANDOM]

    @cached_property
    def trace(self) -> Trace:
        may_be_chance = self.noise and self.outcome.failure and self.outcome.loaded
        for _ in range(DRAWS if may_be_chance else 1):
            if not (trace := self.tracer.trace(self.feeds, self.noise)).complete:
                break
        return trace

    @cached_property
    def values(self) -> dict[str, Value]:
        """Everything that the trace saw, by name."""
        return {v.name: v for step in self.trace.steps for v in (*step.inputs, *step.outputs) if v}

    @property
    def message(self) -> str:
        """The runtime's error, without the backtrace that Rust may add."""
        text = self.outcome.failure.message if self.outcome.failure else ""
        return re.split(r"(?i)\s*stack backtrace:", text)[0]

    @property
    def has_hung(self) -> bool:
        return self.outcome.failure is not None and self.outcome.failure.kind == "timeout"

    @property
    def complaint(self) -> Complaint:
        return parse(self.message)

    @cached_property
    def named(self) -> list[Step]:
        """The user's nodes that the runtime's error names, outermost first."""
        return list(
            map(self.step_at, named_nodes(self.message, self.tracer.model, self.tracer.names))
        )

    @cached_property
    def failing_step(self) -> Step | None:
        """Of the nodes that fail on their own, the one that the runtime met first."""
        failures, named = self.trace.failures, [step.index for step in self.named]
        return next((step for step in failures if step.index in named), next(iter(failures), None))

    @cached_property
    def signal(self) -> str | None:
        """The input with the audio, the features or the text: the largest that is no state."""
        specs = input_specs(self.model, optional=True)
        return max(
            self.feeds, key=lambda n: (not is_state(specs[n]), np.size(self.feeds[n])), default=None
        )

    def step_at(self, index: int) -> Step:
        """The last visit to a node, or a blank one if the trace never reached it."""
        blank = Step(index, [], node=self.tracer.nodes[index], name=self.tracer.names[index])
        return next((step for step in reversed(self.trace.steps) if step.index == index), blank)

    def works(self, feeds: Arrays) -> bool:
        """Whether ONNX Runtime's kernels get through the model on these feeds."""
        trace = self.tracer.trace(feeds)
        return trace.complete and not trace.failures

    def is_cured_by(self, change: Change) -> bool:
        """Make a change, and run its test. No change is tried twice."""
        parts = {name: getattr(change, name) for name in ("model", "feeds", "options", "runtime")}
        parts = {name: part for name, part in parts.items() if part is not None}
        key = change.test, hash(pickle.dumps(parts))
        if key not in self._tried:
            self._tried[key] = (change.test or Case.is_healthy)(self, self.but(**parts))
        return self._tried[key]

    def runs(self, changed: "Case") -> bool:
        """Whether the runtime itself raises nothing after a change."""
        return not changed.outcome.failure

    def is_right(self, changed: "Case") -> bool:
        """Whether the runtime shows no fault of its own after a change."""
        symptom = changed.symptom(self)
        return not symptom or (symptom.kind == "not finite" and not is_finite(self.trace.outputs))

    def is_healthy(self, changed: "Case") -> bool:
        """Whether a fault of the model or of its feeds is gone after a change.

        ONNX Runtime says so, since OpenVINO hides such faults and tract may have others too.
        """
        changed = changed.but(earlier=())
        if self.family != "onnxruntime" or not self.outcome.loaded:
            changed = changed.but(runtime="onnxruntime", options=CAREFUL)
        outcome = changed.attempt(1)
        if outcome.failure or not all(map(is_sound, outcome.runs)):
            return False
        if self.outcome.failure or not is_sound(self.outcome.runs[0]):
            return True
        # The outputs never showed this fault, so look inside.
        with Tracer(changed.model, self.timeout) as tracer:
            trace = tracer.trace(changed.feeds)
        return not trace.failures and not any(v.nans for step in trace.steps for v in step.outputs)

    def curing_input(self, names: list[str]) -> str | None:
        """The smallest of these inputs for which ordinary values make the failure go away."""
        for name in sorted(names, key=lambda name: (np.size(self.feeds[name]), name))[:6]:
            if any(
                self.works(self.feeds | {name: values}) for values in self.ordinary_values(name)
            ):
                return name
        return None

    def ordinary_values(self, name: str) -> list[np.ndarray]:
        """What else to feed an input, in the same shape."""
        if name not in self._ordinary:
            return []
        values = np.resize(self._ordinary[name], self.feeds[name].shape)
        return [values] if values.any() else [values, np.ones_like(values)]

    @cached_property
    def _ordinary(self) -> Arrays:
        with logged("No ordinary feeds can be made up", InputError):
            return plausible_feeds(self.model)
        return {}

    def back_to_input(self, value: Value) -> tuple[list[Value], bool]:
        """The way to the input whose numbers decide `value`, and whether that one is certain."""
        found = ancestry([value], lambda v: not v.step or v.step.op not in ("Shape", "Size"))
        if not any(v.is_input for v in found):
            found = ancestry([value])
        inputs = {v.name: v for v in found if v.is_input}
        if len(inputs) > 1 and (name := self.curing_input(list(inputs))):
            return path_to(inputs[name], found), True
        return path_to(next(iter(inputs.values()), value), found), len(inputs) <= 1

    def symptom(self, like: "Case") -> Symptom | None:
        """Only a failure counts if `like` fails, and no comparison if it is random."""
        failure, runs = self.outcome.failure, self.outcome.runs
        if failure:
            words = re.findall(r"[A-Za-z]+", self.complaint.gist)[:5]
            return Symptom("failure", (failure.kind, bool(runs), *words))
        if like.outcome.failure:
            return None
        if not like.noise:
            first, *later = (verdict.verdict == "differs" for verdict in self.verdicts)
            if any(later) and not first:
                return Symptom("runs differ")
            if first:
                return Symptom("wrong result")
            if not self.verdicts[0].matches and self.reference.failure and self.reference.loaded:
                return Symptom("should have failed")
        return None if is_finite(runs[0]) else Symptom("not finite")


def is_finite(outputs: Arrays) -> bool:
    return all(Value.of("", array).finite for array in outputs.values())


def is_sound(outputs: Arrays) -> bool:
    """No NaN, and something in the first output. -Inf may be a mask, but not everywhere."""
    values = [Value.of("", array) for array in outputs.values()]
    is_all_inf = any(value.infs and value.infs == np.prod(value.shape) for value in values)
    return not (any(value.nans for value in values) or is_all_inf or 0 in values[0].shape)


def is_repeat(first: Arrays, later: Arrays) -> bool:
    exact = Tolerance(0, 0)
    return all(difference([first[n]], [later[n]], exact, equal_nan=True).agree for n in first)
