"""The three public transformations. Each traces the model, lifts it and writes a new graph."""

from collections.abc import Mapping

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from audionnx.core.errors import InputError
from audionnx.core.find_state import checked_state
from audionnx.core.marks import STATE, mark_source, mark_state, read_mark
from audionnx.core.model import ModelLike, as_model
from audionnx.graph.compact import compact, tidied
from audionnx.graph.facts import fix_inputs
from audionnx.tools.batching.numbering import Trace, prepare
from audionnx.tools.batching.recurrence import OverTime
from audionnx.tools.batching.store import Rows

MAX_SCATTERED = 2048  # each costs about 8 ns, so this many cost what the products save


def batch_over_time(
    model: ModelLike, state: Mapping[str, str] | None = None, *, gemm: bool = True
) -> onnx.ModelProto:
    """A model that takes one or more consecutive chunks a call, along a new leading axis.

    What does not depend on state runs once for all the chunks. An LSTM or GRU runs as one long
    sequence, a cache becomes a delay, and any other recurrence a Scan. If a node is in the way,
    `InputError` names it. See notebook 19.

    Args:
        model: One with fixed shapes (see `fix_inputs`). State inputs and outputs keep theirs.
        state: `{input: output}`. The default is what `find_state` finds.
        gemm: Turn short convolutions into matrix products.

    Example:
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[1] x, float[1] h) => (float[1] y, float[1] h_out) {"
        ...               "h_out = Add(x, h)  y = Neg(h_out) }")
        >>> ax.run(ax.batch_over_time(model), {"x": [[1.0], [2.0]], "h": [0.0]})["y"].tolist()
        [[-1.0], [-3.0]]
    """
    model = as_model(model)
    wiring = checked_state(model, state)
    trace = Trace(prepare(model, gemm=gemm, fuse_cells=True))
    if len(wiring) == len(trace.model.graph.inputs):
        raise InputError("Every input is state, so nothing says how many chunks there are.")
    batched = _transformed(trace, wiring, "chunks")[0]
    mark_state(batched, wiring)
    mark_source(batched, model, ["batch_over_time", sorted(wiring.items())])
    return batched


def batch_over_streams(model: ModelLike) -> onnx.ModelProto:
    """A model that takes one chunk from each of many streams: every input and output, state
    included, gets a new leading axis."""
    model = as_model(model)
    batched = _transformed(Trace(prepare(model, gemm=True, fuse_cells=False)), {}, "streams")[0]
    mark_source(batched, model, "batch_over_streams")
    return batched


def streamline(model: ModelLike) -> onnx.ModelProto:
    """The same one-chunk model with short convolutions as matrix products, and fewer moves.

    A model full of transposes would lose by this, and is only folded.

    Args:
        model: A path or an `onnx.ModelProto`, with fixed input shapes.

    Example:
        >>> import audionnx as ax
        >>> lean = ax.streamline(ax.model_path("silero_vad_openvino_16k"))
        >>> "Conv" in ax.describe(lean).operators
        False
    """
    model = as_model(model)
    result, scattered = _transformed(Trace(prepare(model, gemm=True, fuse_cells=False)), {}, None)
    result = compact(result if scattered <= MAX_SCATTERED else fix_inputs(model))
    if recorded := read_mark(model, STATE):
        mark_state(result, recorded["state"])
    mark_source(result, model, "streamline")
    return result


def _transformed(
    trace: Trace, wiring: Mapping[str, str], axis: str | None
) -> tuple[onnx.ModelProto, int]:
    """The new model, with `axis` in front of all but the state, and its `Store.scattered`."""
    old = trace.model.graph
    by_name = {value.name: value for value in old.outputs}
    state = {
        value: by_name[wiring[str(value.name)]] for value in old.inputs if value.name in wiring
    }

    def redeclared(value: ir.Value, new: ir.Value) -> ir.Value:
        assert value.shape is not None
        leading = [axis] if axis and value not in [*state, *state.values()] else []
        new.name, new.type, new.shape = value.name, value.type, ir.Shape([*leading, *value.shape])
        return new

    def start() -> tuple[OverTime, list[ir.Value]]:
        lifter = OverTime(trace, state, is_long=axis is not None)
        inputs = [redeclared(value, ir.Value()) for value in old.inputs]
        for value, new in zip(old.inputs, inputs, strict=True):
            ids = trace.ids[value]
            if value in state:
                lifter.first.place(ids, Rows(new, ids.shape))
            elif axis is None and ids.shape[:1] == (1,):
                lifter.store.place(ids, Rows(new, (-1, *ids.shape[1:])))
            else:
                lifter.store.place(ids, Rows(new, (-1, *ids.shape) if axis else ids.shape))
        return lifter, inputs

    lifter, inputs = start()
    if (last := lifter.unroll()) is None:
        lifter, inputs = start()
        last = lifter.scan_core()
    results = dict(zip(state.values(), last, strict=True))
    outputs = []
    for value in old.outputs:
        if value not in trace.ids or not trace.ids[value].any():
            raise InputError(
                f"Cannot batch the output {value.name!r}: it is a constant. Remove it."
            )
        ids = trace.ids[value]
        result = results.get(value) or lifter.store.take(ids, None if axis else ids.shape)
        if result in inputs or result in outputs:
            result = lifter.op.Identity(result)
        outputs.append(redeclared(value, result))
    opsets = {"": old.opset_imports[""]}
    graph = ir.Graph(inputs, outputs, nodes=lifter.op.nodes, opset_imports=opsets, name="batched")
    model = ir.Model(graph, ir_version=max(8, trace.model.ir_version), producer_name="audionnx")
    return tidied(model, common.CommonSubexpressionEliminationPass()), lifter.store.scattered
