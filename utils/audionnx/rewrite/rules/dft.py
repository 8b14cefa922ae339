"""The DFT is a matrix, which every runtime multiplies the same way. See notebook 09."""

import onnx_ir as ir

from audionnx.rewrite import fourier
from audionnx.rewrite.builder import Builder, Declined, attribute, inputs
from audionnx.rewrite.rule import Replacement, rule


@rule("DFT")
def dft(op: Builder, node: ir.Node) -> Replacement:
    """DFT becomes one or two stages of MatMuls."""
    signal, length, axis_input = inputs(node, 3)
    inverse, onesided = attribute(node, "inverse", 0), attribute(node, "onesided", 0)
    axis = attribute(node, "axis", 1 if op.analysis.opset < 20 else -2)
    if axis_input is not None:
        axis = op.constant(axis_input, "axis").item()
    axis %= op.rank(signal)
    if length is not None:
        size = op.constant(length, "length").item()
    elif not isinstance(size := op.shape(signal)[axis], int):
        raise Declined("its length is that of a dynamic axis: fix that axis with fix_inputs")
    elif inverse and onesided:
        size = 2 * (size - 1)
    x = fourier.each(fourier.split(op, signal), lambda part: op.move_axis(part, axis, -1))
    if inverse and onesided:
        x = fourier.real_inverse(op, x, size), None
    else:
        x = fourier.transform(op, x, size, size // 2 + 1 if onesided else size, inverse)
    return fourier.join(op, fourier.each(x, lambda part: op.move_axis(part, -1, axis)))
