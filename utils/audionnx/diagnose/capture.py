"""Look inside a run: a breakpoint on any node, and replay of random numbers. See notebook 07."""

import collections
import contextlib
import difflib
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx
import onnx.inliner

from audionnx.diagnose.result import contents, gist
from audionnx.errors import InputError, RuntimeFailure
from audionnx.graph.load import ModelLike, as_model
from audionnx.graph.randomness import noise_as_inputs
from audionnx.graph.signature import Arrays, Feeds, TensorSpec, model_feeds
from audionnx.graph.walk import all_nodes
from audionnx.report import Block, Field, Report, Table, shape_text
from audionnx.runtimes.child import TIMEOUT_SECONDS, ChildSession
from audionnx.runtimes.trace import Step, Trace, Value, reads


class Tracer:
    """Records runs of one model, node by node, in a child process. Use it in a `with` block."""

    def __init__(self, model: onnx.ModelProto, timeout: float = TIMEOUT_SECONDS) -> None:
        self.model = model
        if model.functions:
            with contextlib.suppress(Exception):  # a broken function is for the runtime to report
                self.model = onnx.inliner.inline_local_functions(model)
        self.nodes = list(all_nodes(self.model))
        self.names = list(map(node_name, self.nodes))
        if model.functions:  # the inliner numbers its copies
            own = set(map(node_name, all_nodes(model)))
            self.names = [n if n in own else re.sub(r"__\d+$", "", n) for n in self.names]
        self._timeout = timeout
        self._child: ChildSession | None = None

    def trace(self, feeds: Arrays, keep: Collection[str] = (), jitter: float = 0) -> Trace:
        trace = self._record(feeds, list(keep), jitter)
        for step in trace.steps:
            step.node, step.name = self.nodes[step.index], self.names[step.index]
        return trace

    def _record(self, feeds: Arrays, keep: list[str], jitter: float) -> Trace:
        fatal: dict[int, str] = {}
        while len(fatal) < 4:
            self._child = self._child or ChildSession(
                self.model, options={"stepwise": True}, timeout=self._timeout
            )
            try:
                return self._child.call("trace", feeds, keep, fatal, jitter)
            except RuntimeFailure as failure:
                last = re.findall(r"^@(\d+)\r?$", self._child.printed(), re.MULTILINE)[-1:]
                self.__exit__()
                if failure.kind == "error" or not last:
                    break
                if failure.kind == "timeout":
                    return Trace([Step(int(last[0]), [], problem="endless", error="It was busy.")])
                fatal[int(last[0])] = failure.message.splitlines()[0]
        return Trace()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._child:
            self._child.close()
        self._child = None


@dataclass(frozen=True)
class Breakpoint(Report):
    """The arrays at one visit to a node. A node that fails has an `error` and no `outputs`."""

    node: str
    op: str
    inputs: Arrays
    outputs: Arrays
    error: str | None
    visits: int

    def blocks(self) -> Iterator[Block]:
        visits = f", visited {self.visits:,} times" if self.visits > 1 else ""
        yield Field("Node", f"{self.node} ({self.op}){visits}")
        if self.error:
            yield Field("Fails", gist(self.error))
        sides = {"input": self.inputs, "output": self.outputs}
        ends = [
            (side, Value.of(*item)) for side, arrays in sides.items() for item in arrays.items()
        ]
        yield Table(
            ["role", "name", "dtype", "shape", "values"],
            [(side, v.name, v.dtype, shape_text(v.shape), contents(v)) for side, v in ends],
        )


def break_at(model: ModelLike, feeds: Feeds, node: str, *, visit: int = -1) -> Breakpoint:
    """The real inputs and outputs of a node, in any subgraph, even if it or a later node fails.

    `node` is its name, or the name of one of its outputs. Inside a loop, `visit` counts the turns
    from 0. The values come from ONNX Runtime's kernels, with no optimiser.
    """
    model = as_model(model)
    arrays = model_feeds(model, feeds)
    with Tracer(model) as tracer:
        named = [i for i, name in enumerate(tracer.names) if name == node]
        named = named or [i for i, other in enumerate(tracer.nodes) if node in other.output]
        if not named:
            close = difflib.get_close_matches(str(node), tracer.names) or tracer.names[:3]
            raise InputError(f"The model has no node called {node!r}. It has {close}, for example.")
        keep = [name for i in named for name in (*reads(tracer.nodes[i]), *tracer.nodes[i].output)]
        trace = tracer.trace(arrays, keep)
    # A node with a subgraph takes two steps, which share their arrays.
    steps = list({id(s.arrays): s for s in trace.steps if s.index in named}.values())
    if not steps:
        reasons = (f"{s.name!r} fails first: {gist(s.error)}" for s in trace.steps if s.problem)
        reason = next(reasons, "it is in a branch that is not taken.")
        raise InputError(f"These feeds never reach {node!r}, because {reason}")
    if not -len(steps) <= visit < len(steps):
        raise InputError(f"There is no visit {visit}: {node!r} was visited {len(steps)} times.")
    step = steps[visit]
    inputs = {name: step.arrays[name] for name in reads(step.node) if name in step.arrays}
    outputs = {value.name: step.arrays[value.name] for value in step.outputs}
    return Breakpoint(step.name, step.op, inputs, outputs, step.error or None, len(steps))


def replay(model: ModelLike, feeds: Feeds) -> tuple[onnx.ModelProto, Arrays]:
    """A model without Random nodes, and feeds that hold the noise of one real run.

    Together they give the same result every time, in any runtime. A run that fails part of the
    way is replayed up to its failure.
    """
    model = as_model(model)
    arrays = model_feeds(model, feeds)
    with Tracer(model) as tracer:
        fixed, noise = noise_as_inputs(tracer.model)
        trace = tracer.trace(arrays, noise.values()) if noise else Trace()
    return with_noise(fixed, noise, arrays, trace)


def with_noise(
    model: onnx.ModelProto, noise: dict[str, str], feeds: Arrays, trace: Trace
) -> tuple[onnx.ModelProto, Arrays]:
    """Complete what `noise_as_inputs` gave with the noise that `trace` kept."""
    kept, feeds = kept_arrays(trace), dict(feeds)
    for value in (value for value in model.graph.input if value.name in noise):
        spec = TensorSpec.of(value)
        unused = np.zeros([n if isinstance(n, int) else 1 for n in spec.shape or ()], spec.dtype)
        feeds[value.name] = array = kept.get(noise[value.name], unused)
        value.CopyFrom(declaration(value.name, array))
    return model, feeds


def kept_arrays(trace: Trace) -> Arrays:
    return {name: array for step in trace.steps for name, array in step.arrays.items()}


def declaration(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.helper.make_tensor_value_info(name, element, array.shape)


def node_name(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def ancestry(
    starts: Iterable[Value | None], through: Callable[[Value], bool] = lambda value: True
) -> dict[Value, Value | None]:
    """Everything that `starts` depend on, nearest first, each with the value that it led to."""
    found: dict[Value, Value | None] = {value: None for value in starts if value}
    pending = collections.deque(found)
    while pending:
        value = pending.popleft()
        for parent in value.parents if through(value) else ():
            if parent not in found:
                found[parent] = value
                pending.append(parent)
    return found


def path_to(end: Value, found: dict[Value, Value | None]) -> list[Value]:
    """The shortest way back through an `ancestry`, from one of its starts to `end`."""
    path = [end]
    while child := found[path[-1]]:
        path.append(child)
    return path[::-1]
