"""Look inside a run: a breakpoint on any node, and replay of random numbers. See notebook 10."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass

import onnx
import onnx.inliner

from audionnx.core.errors import InputError
from audionnx.core.model import ModelLike, as_model, copy_of
from audionnx.core.nodes import reads
from audionnx.core.report import Block, Field, Report, Table, shape_text
from audionnx.core.signature import Arrays, Feeds, model_feeds
from audionnx.tools.diagnose.result import contents
from audionnx.verify.messages import parse
from audionnx.verify.noise import held_for_one_run
from audionnx.verify.trace import Value
from audionnx.verify.tracer import Tracer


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
            yield Field("Fails", parse(self.error).gist)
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

    The values come from ONNX Runtime's kernels, with no optimiser. See notebook 10.

    Args:
        model: A path or an `onnx.ModelProto`.
        feeds: A dict of arrays by input name.
        node: Its name, or the name of one of its outputs.
        visit: Inside a loop, the turn, counting from 0. The default is the last.

    Example:
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[N] x) => (float[N] y) { [minus] y = Neg(x) }")
        >>> ax.break_at(model, {"x": [3.0]}, "minus").outputs["y"].tolist()
        [-3.0]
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
        reasons = (
            f"{s.name!r} fails first: {parse(s.error).gist}" for s in trace.steps if s.problem
        )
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
    way is replayed up to its failure. See notebook 13.

    Args:
        model: A path or an `onnx.ModelProto`.
        feeds: A dict of arrays by input name.

    Example:
        >>> import numpy as np
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[4] x) => (float[4] y) { y = RandomNormalLike(x) }")
        >>> steady, feeds = ax.replay(model, {"x": [0.0] * 4})
        >>> np.array_equal(ax.run(steady, feeds)["y"], ax.run(steady, feeds)["y"])
        True
    """
    model = as_model(model)
    arrays = model_feeds(model, feeds)
    return held_for_one_run(copy_of(model), arrays)
