"""The STFT is a convolution when it is small, and frames and a DFT when not. See notebook 09."""

import numpy as np
import onnx_ir as ir

from audionnx.rewrite import fourier
from audionnx.rewrite.builder import INT32, Builder, Declined, attribute, inputs
from audionnx.rewrite.rule import Replacement, rule
from audionnx.rewrite.sizes import formula


@rule("STFT")
def stft(op: Builder, node: ir.Node) -> Replacement:
    """STFT becomes a Conv, or two stages of MatMuls."""
    signal, step, window, frame_length = inputs(node, 4)
    hop = op.constant(step, "frame step").item()
    if frame_length is not None:
        size = op.constant(frame_length, "frame length").item()
    elif window is None or not isinstance(size := op.shape(window)[0], int):
        raise Declined("its frame length is unknown")
    bins = size // 2 + 1 if attribute(node, "onesided", 1) else size
    x = (signal, None) if op.rank(signal) == 2 else fourier.split(op, signal)
    taper = np.ones(size) if window is None else op.analysis.constant(window)

    if size <= fourier.ONE_STAGE_UP_TO and x[1] is None:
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
    frames = fourier.each(x, lambda part: op.Gather(part, index, axis=1))
    if window is not None:
        frames = fourier.each(frames, lambda part: op.Mul(part, window))
    return fourier.join(op, fourier.transform(op, frames, size, bins))
