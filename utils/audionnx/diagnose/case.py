"""One model with its feeds and its runtime, and the experiments that can be made on them."""

import dataclasses
import re
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from audionnx.diagnose.capture import Tracer, ancestry, path_to
from audionnx.diagnose.result import gist
from audionnx.errors import InputError, MissingExtraError, RuntimeFailure
from audionnx.graph.feeds import plausible_feeds
from audionnx.graph.randomness import RANDOM_OPERATORS
from audionnx.graph.signature import Arrays
from audionnx.metrics import snr
from audionnx.runtimes.child import ChildSession, Options
from audionnx.runtimes.trace import Step, Trace, Value

UNOPTIMISED = {"graph_optimization_level": "ORT_DISABLE_ALL"}
RUNS = 3  # ONNX Runtime plans its memory on the first run and uses the plan from the second

_NODE_IN_MESSAGE = re.compile(
    r"""Name:'(.+?)' Status|[Nn]ode,? \("?(.+?)[")]|node name: (.+?)\)|Node(?:'s)?: ?(\S+)"""  # ORT
    r"""|#\d+ "(.+?)"|Building node (\S+)"""  # tract
    r"""|with (?:friendly_)?name '(.+?)'|<Node\(\w+\): (.+?)>|Operation name: (\S+)"""  # OpenVINO
)


@dataclass(frozen=True)
class Outcome:
    """The outputs of each run that finished, and the failure that ended the series."""

    runs: list[Arrays]
    failure: RuntimeFailure | None = None

    @property
    def loaded(self) -> bool:
        return not self.failure or self.failure.stage == "run"


@dataclass
class Case:
    """`working_feeds` is set by any experiment that finds a length that works."""

    model: onnx.ModelProto
    feeds: Arrays
    runtime: str
    options: Options
    timeout: float
    tracer: Tracer
    working_feeds: Arrays | None = None

    def but(self, **changes: Any) -> "Case":
        return dataclasses.replace(self, **changes)

    def attempt(self, runs: int = RUNS) -> Outcome:
        """Load the model in a new process, and run it several times on the same feeds."""
        results: list[Arrays] = []
        try:
            with ChildSession(
                self.model, self.runtime, self.options, timeout=self.timeout
            ) as child:
                for _ in range(runs):
                    results.append(child.run(self.feeds))
        except RuntimeFailure as failure:
            if failure.kind == "missing":
                raise MissingExtraError(failure.message) from None
            return Outcome(results, failure)
        return Outcome(results)

    @cached_property
    def outcome(self) -> Outcome:
        return self.attempt()

    @cached_property
    def reference(self) -> Outcome:
        """What the installed ONNX Runtime makes of the model, with no optimiser."""
        return self.but(runtime="onnxruntime", options=UNOPTIMISED).attempt(1)

    @cached_property
    def noise(self) -> list[str]:
        """The values that are drawn at random."""
        return [node.output[0] for node in self.tracer.nodes if node.op_type in RANDOM_OPERATORS]

    @cached_property
    def trace(self) -> Trace:
        trace = self.tracer.trace(self.feeds, self.noise)
        deadline = time.monotonic() + 1
        while self.noise and self.outcome.failure and self.outcome.loaded and trace.complete:
            trace = self.tracer.trace(self.feeds, self.noise)  # it may take another draw to fail
            if time.monotonic() > deadline:
                break
        return trace

    @cached_property
    def values(self) -> dict[str, Value]:
        """Everything that the trace saw, by name."""
        return {v.name: v for step in self.trace.steps for v in (*step.inputs, *step.outputs) if v}

    @property
    def message(self) -> str:
        return self.outcome.failure.message if self.outcome.failure else ""

    @cached_property
    def named(self) -> list[Step]:
        """The user's nodes that the runtime's error names, outermost first."""
        found = (next(filter(None, groups)) for groups in _NODE_IN_MESSAGE.findall(self.message))
        indices = [self._node_called(name) for name in found]
        steps = [self.step_at(index) for index in dict.fromkeys(indices) if index is not None]
        if "wasn't fully converted" in self.message:  # OpenVINO lists the knock-on failures too
            return sorted(steps, key=lambda step: step.index)[:1]
        return steps

    @cached_property
    def failing_step(self) -> Step | None:
        """Of the nodes that fail on their own, the one that the runtime met first."""
        failures, named = self.trace.failures, [step.index for step in self.named]
        return next((step for step in failures if step.index in named), next(iter(failures), None))

    def _node_called(self, text: str) -> int | None:
        nodes, names = self.tracer.nodes, self.tracer.names
        if text in names:
            return names.index(text)
        if any(value.name == text for value in self.model.graph.input):
            return None
        # Fused and inlined nodes keep an old name, or their output's, with something added.
        added = re.compile(r"(_inlfunc_\w*?_)?(?P<name>.+?)([./_](\w*Fusion/?|nchwc|token_\d+))*")
        stem = match["name"] if (match := added.fullmatch(text)) else text
        matches = [
            (len(name), index)
            for index, node in enumerate(nodes)
            for name in (node.name, *node.output)
            if name and (stem == name or stem.startswith((f"{name}.", f"{name}/")))
        ]
        return max(matches)[1] if matches else None

    def step_at(self, index: int) -> Step:
        """The last visit to a node, or a blank one if the trace never reached it."""
        blank = Step(index, [], node=self.tracer.nodes[index], name=self.tracer.names[index])
        return next((step for step in reversed(self.trace.steps) if step.index == index), blank)

    def works(self, feeds: Arrays) -> bool:
        trace = self.tracer.trace(feeds)
        return trace.complete and not trace.failures

    def curing_input(self, names: list[str]) -> str | None:
        """The smallest of these inputs for which ordinary values make the failure go away."""
        try:
            ordinary = plausible_feeds(self.model)
        except InputError:
            return None
        for name in sorted(ordinary.keys() & set(names), key=lambda n: (self.feeds[n].size, n))[:6]:
            values = np.resize(ordinary[name], self.feeds[name].shape)
            trials = [values] if values.any() else [values, np.ones_like(values)]
            if any(self.works(self.feeds | {name: trial}) for trial in trials):
                return name
        return None

    def back_to_input(self, value: Value) -> tuple[list[Value], bool]:
        """The way to the input whose numbers decide `value`, and whether that one is certain."""
        found = ancestry([value], lambda v: not v.step or v.step.op not in ("Shape", "Size"))
        if not any(v.is_input for v in found):
            found = ancestry([value])
        inputs = {v.name: v for v in found if v.is_input}
        if len(inputs) > 1 and (name := self.curing_input(list(inputs))):
            return path_to(inputs[name], found), True
        return path_to(next(iter(inputs.values()), value), found), len(inputs) <= 1

    @cached_property
    def tolerance(self) -> float:
        """The agreement in dB that two correct runs should reach."""
        if any("Quantize" in node.op_type for node in self.tracer.nodes):
            return 20
        return 30 if any(value.dtype == "float16" for value in self.values.values()) else 60

    def symptom(self, like: "Case") -> str | None:
        """What goes wrong, in words that stay the same for a smaller model with the same fault."""
        failure, runs = self.outcome.failure, self.outcome.runs
        if failure:
            words = re.sub(r"[^A-Za-z]+", " ", gist(failure.message)).split()[:5]
            return f"{failure.kind} after {min(len(runs), 1)} runs: {words}"
        if like.outcome.failure:
            return None
        if not like.noise:
            if any(agreement(runs[0], run) < like.tolerance for run in runs[1:]):
                return "runs differ"
            if self.reference.failure and self.reference.loaded:
                return "should have failed"
            if any(agreement(other, runs[0]) < like.tolerance for other in self.reference.runs):
                return "wrong result"
        arrays = [array for array in runs[0].values() if isinstance(array, np.ndarray)]
        return None if all(Value.of("", array).finite for array in arrays) else "not finite"


def agreement(wanted: Any, got: Any) -> float:
    """How close two results are at their worst, in dB. Another shape or another NaN is -inf."""
    if isinstance(wanted, dict):
        return min((agreement(wanted[name], got[name]) for name in wanted), default=np.inf)
    if isinstance(wanted, list):
        same_length = len(wanted) == len(got)
        return min(map(agreement, wanted, got), default=np.inf) if same_length else -np.inf
    wanted, got = np.asarray(wanted), np.asarray(got)
    if wanted.shape != got.shape or wanted.dtype.kind != "f":
        return np.inf if np.array_equal(wanted, got) else -np.inf
    if np.allclose(wanted, got, rtol=0, atol=1e-6, equal_nan=True):
        return np.inf
    finite = np.isfinite(wanted)
    if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True):
        return -np.inf
    return snr(wanted[finite], got[finite])
