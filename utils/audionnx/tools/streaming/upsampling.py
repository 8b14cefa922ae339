"""Operators that make several steps of each: ConvTranspose, Col2Im and Resize."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import attribute
from audionnx.tools.streaming import framewise
from audionnx.tools.streaming.builder import dtype_of, shape_of
from audionnx.tools.streaming.growth import as_fraction
from audionnx.tools.streaming.refusal import FIXED_LENGTH, Blocked
from audionnx.tools.streaming.signals import Edges, Signal, axes_of, entries, offline_shape, varies
from audionnx.tools.streaming.timeline import Timeline
from audionnx.tools.streaming.windows import Window, kernel_of, on_own_axis, slide

_PLAIN_RESIZE = "Use mode 'nearest' or 'linear' with a fixed scale_factor, and no align_corners."


def conv_transpose(
    line: Timeline, node: ir.Node, source: Signal, weight: Any, bias: Any = None
) -> Any:
    if source.axis == 0:
        return framewise.apply(line, node, [source, weight, bias], 0)
    if source.axis == 1 or attribute(node, "output_shape"):
        raise Blocked("has a fixed number of steps", FIXED_LENGTH)
    sizes, strides = kernel_of(node, [weight])
    time, spatial = source.axis - 2, len(sizes)
    extra = list(attribute(node, "output_padding") or [0] * spatial)
    pads = list(attribute(node, "pads") or [0] * 2 * spatial)
    if (mode := attribute(node, "auto_pad", "NOTSET")).startswith("SAME"):
        totals = [max(k + e - s, 0) for k, e, s in zip(sizes, extra, strides, strict=True)]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = less + more if mode == "SAME_UPPER" else more + less
    size, stride, left = sizes[time], strides[time], pads[time]
    length = (source.length - 1) * stride + size + extra[time] - left - pads[time + spatial]
    pads[time] = pads[time + spatial] = 0
    extra[time] = max(stride - size, 0)
    source = _silenced(line, source, Window(size, stride, left), length)
    changes = {"pads": pads, "output_padding": extra, "auto_pad": None}
    overlaps = size > stride
    (value,) = line.build.like(node, [source.value, weight, None if overlaps else bias], **changes)
    result = _overlap_add(line, source, value, Window(size, stride, left), length)
    if overlaps and bias is not None:
        column = line.build.reshape(bias, [shape_of(bias)[0], *[1] * spatial])
        result = result.but(value=line.build.op("Add", result.value, column))
    return result


def col2im(line: Timeline, node: ir.Node, source: Signal, image: Any, block: Any) -> Signal:
    """Overlap-add, as `torch.nn.functional.fold` is exported."""
    shape, blocks = entries(image, "a shape"), entries(block, "a block")
    timed = [axis for axis, size in enumerate(shape) if varies(size)]
    pads = list(attribute(node, "pads") or [0] * 2 * len(shape))
    others = [axis for axis in range(len(shape)) if axis not in timed]
    is_flat = all(shape[a] == blocks[a] == 1 and not any(pads[a :: len(shape)]) for a in others)
    if source.axis != 2 or len(timed) != 1 or not is_flat:
        raise Blocked("folds along more than time", "Overlap-add with a ConvTranspose.")
    (time,) = timed
    taps, length = blocks[time], shape[time]
    stride, gap = ((attribute(node, n) or [1] * len(shape))[time] for n in ("strides", "dilations"))
    batch, channels = source.shape[0], source.shape[1] // taps
    frames = framewise.reshaped(line, source, [batch * channels, taps, source.length])
    kernel = np.eye((taps - 1) * gap + 1, dtype=dtype_of(source.value))[::gap]
    result = spread_frames(line, frames, kernel, stride, pads[time], length)
    return framewise.reshaped(line, result, [batch, channels, *shape])


def spread_frames(
    line: Timeline, frames: Signal, kernel: np.ndarray, hop: int, left: int, length: np.ndarray
) -> Signal:
    """Overlap-add `[rows, taps, time]`. `kernel` has a row for each tap, with a 1 at its place."""
    window = Window(kernel.shape[1], hop, left)
    frames = _silenced(line, frames, window, length)
    extra = [max(hop - window.size, 0)]
    value = line.build.op(
        "ConvTranspose", frames.value, kernel[:, None], strides=[hop], output_padding=extra
    )
    return _overlap_add(line, frames, value, window, length)


def resize(
    line: Timeline, node: ir.Node, source: Signal, roi: Any, scales: Any = None, sizes: Any = None
) -> Signal:
    """The other axes are resized as before. Along time it becomes one Gather, or a blend of two."""
    old = offline_shape(source)
    axes = axes_of(node, None, source.rank) or list(range(source.rank))
    by_size = dict(zip(axes, entries(sizes, "sizes"), strict=False))
    by_scale = dict(zip(axes, entries(scales, "scales"), strict=False))
    if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch" or (
        attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    ):
        raise Blocked("crops, or keeps an aspect ratio", _PLAIN_RESIZE)
    if by_size:
        length: Any = by_size.get(source.axis, old[source.axis])
        if not varies(length):
            raise Blocked("resizes any recording to one length", _PLAIN_RESIZE)
        ratio = Fraction(line.steps_in(length), source.shape[source.axis])
        if (length * ratio.denominator != old[source.axis] * ratio.numerator)[line.allowed].any():
            raise Blocked("has a scale that depends on the recording's length", _PLAIN_RESIZE)
        target = [source.shape[a] if a == source.axis else by_size[a] for a in axes]
        given: list[Any] = [None, [line.single(size, "a second axis") for size in target]]
        resizes_others = given[1] != [source.shape[axis] for axis in axes]
    else:
        scale = (
            line.single(by_scale[source.axis], "a scale")
            if varies(by_scale.get(source.axis))
            else by_scale.get(source.axis, 1)
        )
        ratio = as_fraction(np.float32(scale))
        length = source.length * ratio.numerator // ratio.denominator
        offline = np.floor(source.length.astype(np.float32) * np.float32(scale))
        if ratio.denominator > 4096 or (offline != length)[line.allowed & (length < 2**23)].any():
            raise Blocked(
                f"scales time by {scale:.7g}, which gives no fixed number of steps for each chunk",
                "Resample outside the model, or scale by a simple fraction such as 3/2.",
            )
        given = [np.array([1 if a == source.axis else by_scale[a] for a in axes], np.float32)]
        resizes_others = bool((given[0] != 1).any())
    if resizes_others:
        (source,) = framewise.apply(line, node, [source, None, *given], source.axis)
    return source if ratio == 1 else _resampled(line, node, source, ratio, length)


def _resampled(
    line: Timeline, node: ir.Node, source: Signal, ratio: Fraction, length: np.ndarray
) -> Signal:
    mode, op = attribute(node, "mode", "nearest"), line.build.op
    places = attribute(node, "coordinate_transformation_mode", "half_pixel")
    if mode == "cubic" or attribute(node, "antialias", 0):
        raise Blocked(
            "is cubic or antialiased along time, for which there is no rule", _PLAIN_RESIZE
        )
    if places not in ("asymmetric", "half_pixel", "pytorch_half_pixel"):
        raise Blocked("places each step by the recording's total length", _PLAIN_RESIZE)
    up, down = ratio.numerator, ratio.denominator
    half = Fraction(0 if places == "asymmetric" else 1, 2)
    centres = [(j + half) / ratio - half for j in range(line.divide(source.steps, down) * up)]
    rounding = {
        "floor": math.floor,
        "ceil": math.ceil,
        "round_prefer_floor": lambda centre: math.ceil(centre - Fraction(1, 2)),
        "round_prefer_ceil": lambda centre: math.floor(centre + Fraction(1, 2)),
    }[attribute(node, "nearest_mode", "round_prefer_floor")]
    rules: list[Any] = [rounding] if mode == "nearest" else [math.floor, math.ceil]
    picks = np.array([list(map(rule, centres)) for rule in rules])
    left, right = max(-int(picks.min()), 0), max(int(picks.max()) + 1 - source.steps, 0)
    window, frames = Window(left + down + right, down), -(-source.length // down)
    if left or right:
        right += down - 1  # the last frame may be part of one
        source = source.but(
            length=source.length + left + right,
            delay=source.delay - left,
            edges=Edges("edge", left, right),
        )
    covered, delay = slide(line, source, window, frames if left or right else source.length // down)
    value, *upper = (op("Gather", covered.value, pick + left, axis=source.axis) for pick in picks)
    if upper:
        if up & (up - 1):  # float32 holds only halves, quarters and so on exactly
            line.drifting.append(line.build.scope)
        share = np.array([float(centre % 1) for centre in centres], dtype_of(value))
        rise = op("Mul", op("Sub", upper[0], value), share.reshape(source.along_time(-1)))
        value = op("Add", value, rise)
    return covered.but(value=value, length=length, delay=delay * up)


def _silenced(line: Timeline, source: Signal, window: Window, length: np.ndarray) -> Signal:
    """Zero any junk whose share of the sum would reach a real step."""
    on_own_axis(source)
    reaches_end = (length + window.left > source.length * window.stride)[line.allowed].any()
    reaches_start = window.size - window.stride > window.left
    return line.without_nan(line.masked(source, 0, reaches_start, bool(reaches_end)))


def _overlap_add(
    line: Timeline, source: Signal, value: ir.Value, window: Window, length: np.ndarray
) -> Signal:
    """What sticks out beyond this call's steps is state, and is added to the next call's."""
    build, axis, steps = line.build, source.axis, source.steps * window.stride
    shape = shape_of(value)
    if spill := shape[axis] - steps:
        shape[axis] = spill
        carry = build.state(shape, dtype_of(value), primed=source.delay < 0)
        line.longest_cache = max(line.longest_cache, -(-spill // steps))
        if spill < steps:
            head, middle, carry.after = build.split(value, axis, spill, steps - spill)
            value = build.op("Concat", build.op("Add", head, carry.before), middle, axis=axis)
        else:
            head, tail = build.split(value, axis, spill)
            value = build.op("Concat", build.op("Add", head, carry.before), tail, axis=axis)
            value, carry.after = build.split(value, axis, steps)
    delay = source.delay * window.stride + window.left
    return source.computed(value, length=length, delay=delay, finite=source.finite, steady=False)
