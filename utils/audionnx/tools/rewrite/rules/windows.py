"""Rules for convolutions and pools."""

from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import POOLS, attribute, constant, inputs, is_used
from audionnx.graph.builder import END, INT32, Builder, Declined
from audionnx.graph.sizes import formula
from audionnx.graph.window import pads_of, windows_of
from audionnx.tools.rewrite.rule import (
    EVERY,
    OPENVINO,
    ORT,
    TRACT,
    Replacement,
    cures,
    known_fault,
    rule,
)


def _is_dilated_same_pool(node: ir.Node) -> bool:
    is_same = "SAME" in attribute(node, "auto_pad", "")
    return node.op_type in POOLS and is_same and max(attribute(node, "dilations", [1])) > 1


@cures(ORT, "ignores a pool's dilation when it pads to SAME", _is_dilated_same_pool)
@rule(
    "Conv",
    "ConvTranspose",
    "MaxPool",
    "AveragePool",
    "LpPool",
    later=[ORT],
    first=[TRACT, OPENVINO],
)
def auto_pad(op: Builder, node: ir.Node) -> Replacement:
    """auto_pad becomes explicit pads.

    `auto_pad` is deprecated, and each runtime lacks or misreads some case of it.

        before: Conv<auto_pad="SAME_UPPER">(x, w)
        after:  Conv<pads=[1, 1]>(x, w)
    """
    if "SAME" not in attribute(node, "auto_pad", "") or "output_shape" in node.attributes:
        return None
    x, weights = inputs(node, 2)
    kernel: Any = attribute(node, "kernel_shape") or op.shape(weights)[2:]
    extra = attribute(node, "output_padding", [0] * len(kernel))
    padded = []
    for axis, window in enumerate(windows_of(node, kernel)):
        if node.op_type == "ConvTranspose":
            padded.append(window.with_padding(window.span + extra[axis] - window.stride))
        elif isinstance(length := 1 if window.stride == 1 else op.shape(x)[axis + 2], int):
            padded.append(window.padded(length))
        else:
            raise Declined("its padding depends on a dynamic length: fix it with fix_inputs")
    if min(pads_of(padded)) < 0:
        raise Declined("its kernel is shorter than its stride")
    return op.copy(node, node.inputs, auto_pad=None, pads=pads_of(padded))


@rule("ConvTranspose", follows_tensorflow=True)
def transposed_padding(op: Builder, node: ir.Node) -> Replacement:
    """A ConvTranspose with an output_shape is cropped where TensorFlow crops it.

    Given an output_shape, ConvTranspose crops the odd row at the start, TensorFlow at the end. This
    rule restores what TensorFlow computes, and so changes what the ONNX file computes.

        before: ConvTranspose<output_shape=[n]>(x, w)
        after:  Gather(ConvTranspose(x, w), start + Range(n))
    """
    wanted = attribute(node, "output_shape")
    if not wanted or "pads" in node.attributes or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return None
    spare = [stride - 1 for stride in attribute(node, "strides", [1] * len(wanted))]
    (x,) = op.copy(node, node.inputs, output_shape=None, output_padding=spare)
    for axis, (length, extra) in enumerate(zip(wanted, spare, strict=True), 2):
        excess = formula("Max", formula("Sub", op.shape(x)[axis], length + extra), 0)
        start = op.cast(op.scalar(formula("Div", excess, 2)), INT32)
        x = op.Gather(x, op.Add(start, np.arange(length)), axis=axis)
    return x


def _rounds_up(node: ir.Node) -> bool:
    return bool(attribute(node, "ceil_mode")) and "SAME" not in attribute(node, "auto_pad", "")


@cures(OPENVINO, "misreads a pool's last window under ceil_mode", _rounds_up)
@rule("AveragePool", "MaxPool", later=EVERY)
def ceil_mode(op: Builder, node: ir.Node) -> Replacement:
    """A pool that rounds its length up becomes one that rounds down, with more padding.

    Runtimes differ on whether the last, partial window is kept, and on what it is divided by.

        before: AveragePool<ceil_mode=1, stride=s>(x)
        after:  AveragePool<pads=[0, s - 1], count_include_pad=0, stride=s>(x)
    """
    if not attribute(node, "ceil_mode") or "SAME" in attribute(node, "auto_pad", ""):
        return None
    if any(map(is_used, node.outputs[1:])):
        raise Declined("it also gives the places of its maxima")
    (x,), windows = inputs(node, 1), windows_of(node)
    before, after = np.split(np.array(pads_of(windows)), 2)
    is_dilated = any(window.dilation > 1 for window in windows)
    # A window that would start beyond the input is dropped, so no more than its span is added.
    needed = np.array([min(w.after + w.stride, w.span) - 1 for w in windows])
    plain: dict[str, Any] = {"ceil_mode": None, "auto_pad": None, "pads": None}

    def padded(x: Any, before: Any, after: Any, fill: float = 0) -> ir.Value:
        pads = np.r_[0, 0, before, 0, 0, after].tolist()
        fills = [fill if op.opset < 11 else op.value(fill, x.dtype)] if fill else []
        return op.Pad(x, pads, *fills) if any(pads) else x

    if node.op_type == "MaxPool":
        if not is_dilated:
            return op.copy(node, [x], **plain | {"pads": np.r_[before, needed].tolist()})
        return op.copy(node, [padded(x, before, needed, -np.inf)], **plain)
    if attribute(node, "count_include_pad"):  # the pads count, and the overhang does not
        kept = np.minimum(after, needed)
        x, before, needed = padded(x, before, kept), 0 * before, needed - kept
    if not is_dilated:
        pads = np.r_[before, needed].tolist()
        return op.copy(node, [x], **plain | {"pads": pads, "count_include_pad": None})
    total, count = (
        op.copy(node, [padded(value, before, needed)], **plain)[0]
        for value in (x, op.Add(op.zeros_like(x), 1))
    )
    return op.Div(total, count)


@rule("Conv", later=[TRACT])
def unit_stride(op: Builder, node: ir.Node) -> Replacement:
    """A stride along an axis that holds one window becomes 1.

    Keras writes a strided 1-D convolution as a 2-D one with that stride on both axes.

        before: Conv<strides=[2, 2]>(x[N, C, 1, T], w)
        after:  Conv<strides=[1, 2]>(x[N, C, 1, T], w)
    """
    x, weights = inputs(node, 2)
    strides, pads = attribute(node, "strides", []), attribute(node, "pads", [])
    plain = [
        1
        if op.shape(x)[axis + 2] == op.shape(weights)[axis + 2] == 1
        and not any(pads[axis :: len(strides)])
        else stride
        for axis, stride in enumerate(strides)
    ]
    return op.copy(node, node.inputs, strides=plain) if plain != list(strides) else None


@rule("Pad", later=[ORT], first=[TRACT, OPENVINO])
def pad_modes(op: Builder, node: ir.Node) -> Replacement:
    """A negative Pad becomes a Slice, and a wrapping one a Concat of the two ends.

    tract aborts on the first, and neither it nor OpenVINO has the second.

        before: Pad<mode="wrap">(x, [2, -1])
        after:  cut = Slice(x, 0, -1); Concat(Gather(cut, its last two), cut)
    """
    x, pads_input, fill, axes_input = inputs(node, 4)
    stored = attribute(node, "pads") or constant(pads_input)
    wraps = attribute(node, "mode") == "wrap"
    if stored is None and wraps:
        raise Declined("it wraps by a computed amount")
    if stored is None or not (wraps or min(stored, default=0) < 0):
        return None
    pads = np.zeros((2, op.rank(x)), int)
    axes = op.constant(axes_input, "axes") if axes_input else slice(None)
    pads[:, axes] = np.reshape(stored, (2, -1))

    def cropped(x: ir.Value) -> ir.Value:
        for axis, (before, after) in enumerate(pads.T.tolist()):
            if min(before, after) < 0:
                x = op.Slice(x, [max(-before, 0)], [after if after < 0 else END], [axis])
        return x

    def widened(x: ir.Value) -> ir.Value:
        widths = pads.clip(0)
        if wraps:
            for axis, (before, after) in enumerate(widths.T.tolist()):
                x = _wrapped(op, x, axis, before, after) if before or after else x
        elif widths.any() and op.opset < 11:
            (x,) = op.copy(node, [x], pads=widths.ravel().tolist())
        elif widths.any():
            (x,) = op.copy(node, [x, op.value(widths.ravel()), *filter(None, [fill])])
        return x

    # A crop may reach into constant padding. The other modes repeat what is left after it.
    is_constant = attribute(node, "mode", "constant") == "constant"
    return cropped(widened(x)) if is_constant else widened(cropped(x))


def _wrapped(op: Builder, x: ir.Value, axis: int, before: int, after: int) -> ir.Value:
    # The sum hides the length from tract's symbols, which crash on a remainder by it.
    length = op.ReduceSum(op.cast(op.vector([op.shape(x)[axis]]), INT32), [0], keepdims=0)
    parts = [x]
    if before:  # every index stays positive, since runtimes disagree on Mod below zero
        places = op.Add(op.Mul(op.Sub(length, 1), before), np.arange(before))
        parts.insert(0, op.Gather(x, op.Mod(places, length), axis=axis))
    if after:
        parts.append(op.Gather(x, op.Mod(op.value(np.arange(after), INT32), length), axis=axis))
    return op.Concat(*parts, axis=axis)


def _resamples_unusually(node: ir.Node) -> bool:
    policy = attribute(node, "keep_aspect_ratio_policy", "stretch")
    return bool(attribute(node, "antialias")) or policy != "stretch"


known_fault(TRACT, ["GlobalLpPool"], "divides this pool by its size")
known_fault(OPENVINO, ["LpPool"], "misreads a pool's last window under ceil_mode", _rounds_up)
known_fault(
    OPENVINO, ["Resize"], "ignores antialias and keep_aspect_ratio_policy", _resamples_unusually
)
