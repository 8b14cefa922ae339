"""Rules for axes, ranks and defaults that runtimes read differently."""

from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import attribute, constant, inputs
from audionnx.graph.builder import INT32, Builder, Declined
from audionnx.graph.sizes import INTEGERS, Axis
from audionnx.tools.rewrite.rule import EVERY, OPENVINO, ORT, TRACT, Replacement, cures, rule

# The rank that the standard gives each input, by position.
_RANKS = {
    "CumSum": {1: 0},
    "DFT": {1: 0, 2: 0},
    "Pad": {2: 0},
    "Range": {0: 0, 1: 0, 2: 0},
    "STFT": {0: 3, 1: 0, 3: 0},
    "Trilu": {1: 0},
    "Squeeze": {1: 1},
    "Unsqueeze": {1: 1},
}


@rule(*_RANKS, later=[ORT], first=[TRACT, OPENVINO], early=True)
def ranks(op: Builder, node: ir.Node) -> Replacement:
    """Axes, counts and signals get the rank that the standard gives them.

    ONNX Runtime forgives some wrong ranks. The other runtimes hold to the standard.

        before: Range([0], n, 1)
        after:  Range(Squeeze([0]), n, 1)
    """
    given = list(node.inputs)
    for position, value in enumerate(node.inputs):
        rank = _RANKS[node.op_type].get(position)
        if value is None or value.shape is None or rank is None:
            continue
        if rank == 0 and value.shape == (1,):
            given[position] = op.Squeeze(value, [0])
        elif len(value.shape) == rank - 1:
            given[position] = op.Unsqueeze(value, [rank - 1])
    return op.copy(node, given) if op.nodes else None


@rule("If", later=[OPENVINO])
def scalar_condition(op: Builder, node: ir.Node) -> Replacement:
    """An If's condition becomes a scalar.

    The standard allows any shape that holds one value. OpenVINO refuses more than one axis.

        before: If(c), where c has shape [1, 1]
        after:  If(Reshape(c, []))
    """
    (condition,) = inputs(node, 1)
    if op.rank(condition) < 2:
        return None
    return op.copy(node, [op.Reshape(condition, [])])


def _is_dft_without_axis(node: ir.Node) -> bool:
    signal, _, axis = inputs(node, 3)
    is_new = node.graph is not None and node.graph.opset_imports.get("", 20) >= 20
    has_choice = signal.shape is None or len(signal.shape) > 3
    return node.op_type == "DFT" and is_new and axis is None and has_choice


@cures(TRACT, "takes the wrong default axis", _is_dft_without_axis)
@rule("ConstantOfShape", "DFT", "STFT", later=[ORT], first=[TRACT, OPENVINO], early=True)
def defaults(op: Builder, node: ir.Node) -> Replacement:
    """Defaults that runtimes read differently are written out.

    A default that is written down cannot be read in two ways.

        before: DFT(x)
        after:  DFT(x, , axis)
    """
    if node.op_type == "ConstantOfShape" and "value" not in node.attributes:
        return op.copy(node, node.inputs, value=ir.tensor(np.zeros(1, np.float32)))
    if node.op_type == "STFT" and "onesided" not in node.attributes:
        return op.copy(node, node.inputs, onesided=1)
    signal, length, axis = inputs(node, 3)
    if node.op_type == "DFT" and op.opset >= 20 and axis is None:
        return op.copy(node, [signal, length, op.value(op.rank(signal) - 2)])
    return None


@rule("Squeeze", later=[ORT], first=[TRACT, OPENVINO], early=True)
def squeeze_axes(op: Builder, node: ir.Node) -> Replacement:
    """A Squeeze of every axis of size 1 names those axes.

    A bare `x.squeeze()` exports with no axes. tract refuses it, and OpenVINO loses the rank.

        before: Squeeze(x[1, 5, 1])
        after:  Squeeze(x, axes=[0, 2])
    """
    x, given = inputs(node, 2)
    if given is not None or "axes" in node.attributes:
        return None
    shape = op.shape(x)
    if not all(isinstance(size, int) for size in shape):
        raise Declined("which axes it drops depends on a dynamic size: fix it with fix_inputs")
    axes = [axis for axis, size in enumerate(shape) if size == 1]
    return op.Squeeze(x, axes) if axes else op.Identity(x)


_FAR = 10**9  # tf2onnx's "to the end"


@rule("Slice", first=EVERY, early=True)
def repeated_axes(op: Builder, node: ir.Node) -> Replacement:
    """A Slice that names an axis twice loses the entry that takes all of it.

    tf2onnx writes `x[..., :n]` on a vector as a Slice that names axis 0 twice.

        before: Slice(x, [0, 0], [END, n], axes=[0, 0])
        after:  Slice(x, [0], [n], axes=[0])
    """
    x, starts, ends, axes_input, steps = inputs(node, 5)
    axes = constant(axes_input)
    if axes is None or len(set(axes)) == len(axes):
        return None
    strides = op.sizes(steps, "steps") if steps else [1] * len(axes)
    cuts = zip(
        op.sizes(starts, "starts"), op.sizes(ends, "ends"), axes.tolist(), strides, strict=True
    )
    kept = [
        c for c in cuts if not (c[0] == 0 and c[3] == 1 and isinstance(c[1], int) and c[1] >= _FAR)
    ]
    if len({axis for _, _, axis, _ in kept}) < len(kept):
        raise Declined("it cuts one axis in two ways")
    return op.Slice(x, *map(op.vector, zip(*kept, strict=True))) if kept else x


def _rounds_up(op: Any, length: Any, step: Any) -> Any:
    return op.Neg(op.Div(op.Neg(length), step))


@rule("Neg", follows_tensorflow=True)
def ceil_division(op: Builder, node: ir.Node) -> Replacement:
    """-(-length // step) rounds up again, as it does in TensorFlow.

    tf2onnx turns TensorFlow's `//` into Div, which rounds the other way below zero. So `-(-length
    // hop)`, the usual way to round up, rounds down. This rule restores what TensorFlow computes,
    and so changes what the ONNX file computes.

        before: Neg(Div(Neg(n), hop))
        after:  Div(n + hop - 1, hop)
    """
    if node.outputs[0].dtype not in INTEGERS or node.graph is None:
        return None
    from onnxscript.rewriter.pattern import Pattern  # slow to import

    found = Pattern(_rounds_up).match(
        op.analysis.model, node.graph, node, check_nodes_are_removable=False
    )
    if not found:
        return None
    length, step = found.bindings["length"], found.bindings["step"]
    is_length = all(
        isinstance(size, Axis) or (isinstance(size, int) and size >= 0)
        for size in op.sizes(length, "dividend")
    )
    if not is_length or op.constant(step, "divisor").min() < 1:
        raise Declined("it is not known to divide a length by a positive number")
    return op.Div(op.Add(length, op.Sub(step, 1)), step)


@rule("ScatterND", "GatherND", later=[TRACT, OPENVINO])
def negative_indices(op: Builder, node: ir.Node) -> Replacement:
    """Indices that count from the end, which tract refuses here, count from the start.

    before: ScatterND(x[5], [[-1]], y)
    after:  ScatterND(x[5], [[4]], y)
    """
    data, indices = inputs(node, 2)
    stored = constant(indices)
    if stored is not None and stored.min(initial=0) >= 0:
        return None
    if not isinstance(depth := op.shape(indices)[-1], int):
        raise Declined("the number of axes that it indexes is unknown")
    sizes = op.vector(op.shape(data)[attribute(node, "batch_dims", 0) :][:depth])
    narrow = op.cast(indices, INT32)  # tract holds int64 as symbols
    shift = op.Mul(op.cast(op.Less(narrow, 0), INT32), op.cast(sizes, INT32))
    return op.copy(node, [data, op.cast(op.Add(narrow, shift), indices.dtype), *node.inputs[2:]])
