"""Col2Im along one axis is an overlap-add. See notebook 09."""

import functools
import math

import onnx_ir as ir

from audionnx.rewrite.builder import Builder, Declined, attribute, inputs
from audionnx.rewrite.rule import Replacement, rule
from audionnx.rewrite.sizes import formula


@rule("Col2Im")
def col2im(op: Builder, node: ir.Node) -> Replacement:
    """Col2Im becomes an overlap-add of padded slices."""
    columns, image_shape, block_shape = inputs(node, 3)
    image, block = op.sizes(image_shape, "image shape"), op.constant(block_shape, "block").tolist()
    rank = len(block)
    pads = attribute(node, "pads", [0] * 2 * rank)
    wide = [i for i in range(rank) if (image[i], block[i], pads[i], pads[i + rank]) != (1, 1, 0, 0)]
    axis = wide[0] if wide else 0
    if len(wide) > 1 or attribute(node, "dilations", [1] * rank)[axis] != 1:
        raise Declined("its blocks are dilated, or lie along more than one axis")
    size, hop = block[axis], attribute(node, "strides", [1] * rank)[axis]
    parts = math.ceil(size / hop)
    channels = formula("Div", op.shape(columns)[1], size)
    frames = op.Reshape(op.move_axis(columns, 1, 2), op.vector([0, 0, channels, size]))
    frames = op.pad(op.move_axis(frames, 1, 2), -1, 0, parts * hop - size)
    # Part k of every frame lands k hops after the frame's start. One spare hop ends the signal.
    shifted = [
        op.pad(op.Slice(frames, [k * hop], [(k + 1) * hop], [3]), 2, k, parts - k)
        for k in range(parts)
    ]
    signal = op.Reshape(functools.reduce(op.Add, shifted), [0, 0, -1])
    end = formula("Add", image[axis], pads[axis])
    signal = op.Slice(signal, [pads[axis]], op.vector([end]), [2])
    return op.Unsqueeze(signal, [i + 2 for i in range(rank) if i != axis]) if rank > 1 else signal
