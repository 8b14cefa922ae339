"""The two ways in which exporters write an overlap-add. See notebook 14."""

import functools
import math

import onnx_ir as ir

from audionnx.core.nodes import attribute, inputs
from audionnx.graph.builder import INT32, Builder, Declined
from audionnx.graph.sizes import Size, formula
from audionnx.tools.rewrite.rule import EVERY, OPENVINO, ORT, TRACT, Replacement, cures, rule


@rule("Col2Im", first=[TRACT, OPENVINO])
def col2im(op: Builder, node: ir.Node) -> Replacement:
    """Col2Im becomes an overlap-add of padded slices.

    Col2Im along one axis is an overlap-add.

        before: Col2Im(frames)
        after:  Sum(Pad(Slice(frames, k-th hop), k hops) for each k)
    """
    columns, image_shape, block_shape = inputs(node, 3)
    image, block = op.sizes(image_shape, "image shape"), op.constant(block_shape, "block").tolist()
    rank = len(block)
    pads = attribute(node, "pads", [0] * 2 * rank)
    hops, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    counts: list[Size] = []
    for axis in range(rank):
        slack = pads[axis] + pads[axis + rank] - (block[axis] - 1) * dilations[axis] - 1
        counts.append(formula("Div", formula("Add", image[axis], slack + hops[axis]), hops[axis]))
    if len(dynamic := [axis for axis in range(rank) if not isinstance(counts[axis], int)]) == 1:
        counts[dynamic[0]] = -1  # tract can follow that, and not the formula
    channels = formula("Div", op.shape(columns)[1], math.prod(block))
    x = op.Reshape(columns, op.vector([0, channels, *block, *counts]))
    for axis in range(rank):  # each turn puts one finished axis at the end
        frames = op.move_axis(op.move_axis(x, 2 + rank - axis, -1), 2, -1)
        signal = _overlap_add(op, frames, block[axis], hops[axis], dilations[axis])
        end = op.vector([formula("Add", image[axis], pads[axis])])
        x = op.Slice(signal, [pads[axis]], end, [op.rank(signal) - 1])
    return x


def _overlap_add(op: Builder, frames: ir.Value, size: int, hop: int, dilation: int) -> ir.Value:
    """From `[..., frames, size]` to `[..., samples]`, with some zeros to spare at the end."""
    last = op.rank(frames) - 1
    if dilation > 1:
        spread = op.pad(op.Unsqueeze(frames, [last + 1]), -1, 0, dilation - 1)
        frames, size = op.Reshape(spread, [0] * last + [size * dilation]), size * dilation
    parts = math.ceil(size / hop)
    frames = op.pad(frames, -1, 0, parts * hop - size)
    # Part k of every frame lands k hops after the frame's start.
    shifted = [
        op.pad(op.Slice(frames, [k * hop], [(k + 1) * hop], [last]), last - 1, k, parts - k)
        for k in range(parts)
    ]
    return op.Reshape(functools.reduce(op.Add, shifted), [0] * (last - 1) + [-1])


def _adds_up(node: ir.Node) -> bool:
    return attribute(node, "reduction", "none") != "none"


@cures(ORT, "loses some of a ScatterND's updates on several threads", _adds_up)
@rule("ScatterND", first=EVERY, optional=[TRACT, OPENVINO])
def scatter_reduction(op: Builder, node: ir.Node) -> Replacement:
    """A ScatterND that adds up becomes a ScatterElements, whose threads do not race.

    On several threads, ONNX Runtime's ScatterND now and then loses an update to a repeated index.
    PyTorch exports the overlap-add of `istft` that way, where every index repeats.

        before: ScatterND<add>(x, indices, y)
        after:  ScatterElements<add>(x, flat indices, y)
    """
    if (reduction := attribute(node, "reduction", "none")) == "none":
        return None
    data, indices, updates = inputs(node, 3)
    shape, depth = op.shape(data), op.shape(indices)[-1]
    if not isinstance(depth, int) or depth == 0:
        raise Declined("the number of axes that it indexes is unknown: declare the inputs' shapes")
    indexed, row = shape[:depth], shape[depth:]
    if depth > 1:
        indices = _flat_indices(op, indices, indexed)
        count = functools.reduce(functools.partial(formula, "Mul"), indexed)
        data = op.Reshape(data, op.vector([count, *row]))
    if op.rank(updates) != 1 + len(row):
        updates = op.Reshape(updates, op.vector([-1, *row]))
    places = op.Reshape(indices, [-1] + [1] * len(row))
    if any(size != 1 for size in row):
        places = op.Expand(places, op.vector([1, *row]))
    total = op.ScatterElements(data, places, updates, axis=0, reduction=reduction)
    return op.Reshape(total, op.vector(shape)) if depth > 1 else total


def _flat_indices(op: Builder, indices: ir.Value, sizes: list[Size]) -> ir.Value:
    """Each tuple of indices as one index into the same axes, flattened."""
    # A look-up wraps a negative index, and keeps one that is out of range an error.
    flat, *inner = (
        op.Gather(op.count_to(size), op.Gather(indices, axis, axis=op.rank(indices) - 1))
        for axis, size in enumerate(sizes)
    )
    for size, index in zip(sizes[1:], inner, strict=True):
        flat = op.Add(op.Mul(flat, op.cast(op.scalar(size), INT32)), index)
    return flat
