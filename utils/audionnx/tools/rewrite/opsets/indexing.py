"""Rules for the ways to name axes, sizes and indices that an older opset lacks."""

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import attribute, constant, inputs
from audionnx.graph.builder import INT64, Builder, Declined
from audionnx.tools.rewrite.opsets.integers import HUGE, as_index, is_negative, min_or_max
from audionnx.tools.rewrite.rule import Replacement, rule
from audionnx.tools.rewrite.rules.windows import pad_modes

_REDUCTIONS = [f"Reduce{kind}" for kind in "L1 L2 LogSum LogSumExp Max Mean Min Prod".split()]
_REDUCTIONS += ["ReduceSum", "ReduceSumSquare"]


@rule("Pad")
def wrapping_pad(op: Builder, node: ir.Node) -> Replacement:
    """A wrapping Pad becomes a Concat of the two ends."""
    return pad_modes.replace(op, node) if attribute(node, "mode") == "wrap" else None


@rule("Pad")
def pad_axes(op: Builder, node: ir.Node) -> Replacement:
    """A Pad of some axes lists an amount for every axis."""
    x, pads, fill, axes = inputs(node, 4)
    if axes is None:
        return None
    listed = op.constant(axes, "axes")
    places = np.full((2, op.rank(x)), 2 * listed.size)  # of the zero that is appended below
    places[:, listed] = np.arange(2 * listed.size).reshape(2, -1)
    amounts = op.Gather(op.Concat(pads, [0], axis=0), places.ravel())
    return op.copy(node, [x, amounts, *filter(None, [fill])])


@rule("Split")
def split_sizes(op: Builder, node: ir.Node) -> Replacement:
    """A Split into a number of parts lists their sizes."""
    if (count := attribute(node, "num_outputs")) is None:
        return None
    x = inputs(node, 1)[0]
    if not isinstance(size := op.shape(x)[attribute(node, "axis", 0)], int):
        raise Declined("it splits a dynamic axis, perhaps unevenly: fix that axis with fix_inputs")
    part = -(-size // count)
    sizes = [part] * (count - 1) + [size - part * (count - 1)]
    return op.copy(node, [x, op.value(sizes)], num_outputs=None)


@rule("Split")
def empty_split(op: Builder, node: ir.Node) -> Replacement:
    """A Split with an empty part becomes Slices, since early runtimes refuse it."""
    x, listed = inputs(node, 2)
    sizes = attribute(node, "split") or constant(listed)
    if sizes is None or 0 not in sizes:
        return None
    edges, axis = np.cumsum([0, *sizes]).tolist(), attribute(node, "axis", 0)
    return [op.Slice(x, [start], [end], [axis]) for start, end in itertools.pairwise(edges)]


@rule("Shape")
def part_of_shape(op: Builder, node: ir.Node) -> Replacement:
    """A Shape of some axes becomes a Slice of the whole Shape."""
    start, end = attribute(node, "start", 0), attribute(node, "end")
    if not start and end is None:
        return None
    return op.Slice(op.Shape(node.inputs[0]), [start], [HUGE if end is None else end], [0])


@rule("Reshape")
def allow_zero(op: Builder, node: ir.Node) -> Replacement:
    """A Reshape loses `allowzero`, which matters only to an empty tensor."""
    if not attribute(node, "allowzero"):
        return None
    if (shape := constant(node.inputs[1])) is not None and 0 in shape:
        raise Declined("it makes an empty tensor, and before opset 14 a size of 0 means 'keep'")
    return op.copy(node, node.inputs, allowzero=None)


@rule("Gather")
def index_from_end(op: Builder, node: ir.Node) -> Replacement:
    """A negative constant index counts from the start."""
    x, indices = inputs(node, 2)
    if (stored := constant(indices)) is None or not (stored < 0).any():
        return None
    size = op.scalar(op.shape(x)[attribute(node, "axis", 0)])
    return op.copy(node, [x, op.Add(op.Mul(size, stored < 0), stored)])


@rule("Slice")
def slice_as_gather(op: Builder, node: ir.Node) -> Replacement:
    """A Slice with steps or with computed bounds becomes a Gather.

    Until opset 10 the bounds are attributes, and there are no steps.

        before: Slice(x, start, end, axis, step)
        after:  Gather(x, Range(start, end, step)), with both bounds held inside the axis
    """
    x, starts, ends, axes, steps = inputs(node, 5)
    strides = [] if steps is None else op.constant(steps, "step").tolist()
    if constant(starts) is not None and constant(ends) is not None and set(strides) <= {1}:
        return None if steps is None else op.copy(node, [x, starts, ends, axes][: 3 + bool(axes)])
    count = op.shape(starts)[0]
    if axes is None and not isinstance(count, int):
        raise Declined("the number of axes that it cuts is unknown")
    listed: Any = range(count) if axes is None else op.constant(axes, "axes").tolist()  # type: ignore[arg-type]
    for place, axis in enumerate(listed):
        step, size = strides[place] if strides else 1, op.scalar(op.shape(x)[axis])
        bounds = []
        for given, least in ((starts, 0), (ends, -(step < 0))):
            at = op.Gather(as_index(op, given), place)
            at = min_or_max(
                op, "Max", op.Add(at, op.Mul(is_negative(op, at), size)), op.value(least)
            )
            bounds.append(min_or_max(op, "Min", at, op.Sub(size, int(step < 0))))
        x = op.Gather(x, op.Range(*bounds, np.clip(step, -HUGE, HUGE)), axis=axis)
    return x


@rule("Softmax", "LogSoftmax", "Hardmax")
def softmax_axis(op: Builder, node: ir.Node) -> Replacement:
    """A Softmax works on the last axis, since the old one takes in every axis after its own."""
    x, axis = inputs(node, 1)[0], attribute(node, "axis", -1)
    if axis == -1 or axis == op.rank(x) - 1:
        return None
    (result,) = op.copy(node, [op.move_axis(x, axis, -1)], axis=-1)
    return op.move_axis(result, -1, axis)


@rule(*_REDUCTIONS, "Slice", "Squeeze", "Unsqueeze")
def axes_from_end(op: Builder, node: ir.Node) -> Replacement:
    """Negative axes count from the start."""
    given, place = list(node.inputs), 3 if node.op_type == "Slice" else 1
    axes = attribute(node, "axes") or constant(inputs(node, 4)[place])
    if axes is None or min(axes, default=0) >= 0:
        return None
    rank = op.rank(inputs(node, 1)[0]) + (len(axes) if node.op_type == "Unsqueeze" else 0)
    axes = [int(axis) % rank for axis in axes]
    if "axes" in node.attributes:
        return op.copy(node, given, axes=axes)
    like = given[1] if node.op_type == "Slice" else None
    given[place] = op.value(axes, like.dtype if like else INT64)
    return op.copy(node, given)


@rule(
    *"ArgMax ArgMin Compress Concat Flatten Gather Hardmax LogSoftmax Softmax Split TopK".split(),
)
def axis_from_end(op: Builder, node: ir.Node) -> Replacement:
    """A negative axis counts from the start."""
    is_last_by_default = node.op_type.endswith("max") and op.opset >= 13
    if (axis := attribute(node, "axis", -is_last_by_default)) >= 0:
        return None
    peers = inputs(node, len(node.inputs) if node.op_type == "Concat" else 1)
    known = next((value for value in peers if value.shape is not None), peers[0])
    return op.copy(node, node.inputs, axis=axis + op.rank(known))
