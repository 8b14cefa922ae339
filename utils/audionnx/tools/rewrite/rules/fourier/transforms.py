"""The STFT and the DFT, from operators that every runtime computes alike. See notebook 14."""

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import attribute, constant, inputs
from audionnx.graph.builder import INT32, Builder, Declined
from audionnx.graph.sizes import formula
from audionnx.tools.rewrite.rule import EVERY, OPENVINO, ORT, Replacement, cures, rule
from audionnx.tools.rewrite.rules.fourier import matrices


@rule("STFT", first=EVERY, optional=[ORT])
def stft(op: Builder, node: ir.Node) -> Replacement:
    """STFT becomes a Conv, or two stages of MatMuls.

    The STFT is a convolution when it is small, and frames and a DFT when not.

        before: STFT(x, hop, window)
        after:  Conv<stride=hop>(x, window * [cos, sin])
    """
    signal, step, window, frame_length = inputs(node, 4)
    hop = op.constant(step, "frame step").item()
    if frame_length is not None:
        size = op.constant(frame_length, "frame length").item()
    elif window is None or not isinstance(size := op.shape(window)[0], int):
        raise Declined("its frame length is unknown")
    bins = size // 2 + 1 if attribute(node, "onesided", 1) else size
    x = (signal, None) if op.rank(signal) == 2 else matrices.split(op, signal)
    taper = np.ones(size) if window is None else constant(window)

    if size <= matrices.ONE_STAGE_UP_TO and x[1] is None:
        turns = np.outer(np.arange(bins), np.arange(size)) % size / size
        waves = np.stack([np.cos(2 * np.pi * turns), -np.sin(2 * np.pi * turns)], axis=1)
        waves = waves.reshape(2 * bins, 1, size)
        kernel = op.Mul(waves, window) if taper is None else waves * taper
        if signal.dtype != ir.DataType.DOUBLE:  # no runtime convolves in float64
            spectra = op.Conv(op.Unsqueeze(x[0], [1]), kernel, kernel_shape=[size], strides=[hop])
            return op.Reshape(op.move_axis(spectra, 1, 2), [0, 0, bins, 2])

    count = formula("Div", formula("Add", op.shape(x[0])[1], hop - size), hop)
    starts = op.Unsqueeze(op.Mul(op.count_to(count), hop), [1])
    index = op.Add(starts, op.value(np.arange(size), INT32))
    frames = matrices.each(x, lambda part: op.Gather(part, index, axis=1))
    if window is not None:
        frames = matrices.each(frames, lambda part: op.Mul(part, window))
    return matrices.join(op, matrices.transform(op, frames, size, bins))


@cures(OPENVINO, "gets the shape or the axis of a DFT wrong")
@rule("DFT", first=EVERY, optional=[ORT])
def dft(op: Builder, node: ir.Node) -> Replacement:
    """DFT becomes one or two stages of MatMuls.

    The DFT is a matrix, which every runtime multiplies the same way.

        before: DFT(x)
        after:  Concat(MatMul(x, cos), MatMul(x, sin))
    """
    signal, length, axis_input = inputs(node, 3)
    inverse, onesided = attribute(node, "inverse", 0), attribute(node, "onesided", 0)
    axis = attribute(node, "axis", 1 if op.opset < 20 else -2)
    if axis_input is not None:
        axis = op.constant(axis_input, "axis").item()
    axis %= op.rank(signal)
    if length is not None:
        size = op.constant(length, "length").item()
    elif not isinstance(size := op.shape(signal)[axis], int):
        raise Declined("its length is that of a dynamic axis: fix that axis with fix_inputs")
    elif inverse and onesided:
        size = 2 * (size - 1)
    x = matrices.each(matrices.split(op, signal), lambda part: op.move_axis(part, axis, -1))
    if inverse and onesided:
        x = matrices.real_inverse(op, x, size), None
    else:
        x = matrices.transform(op, x, size, size // 2 + 1 if onesided else size, inverse)
    return matrices.join(op, matrices.each(x, lambda part: op.move_axis(part, -1, axis)))
