"""Operators that slide a window along time.

Conv, the pools and STFT keep the last of their input as state. ConvTranspose, Col2Im and Resize
make several steps of each, and keep what sticks out beyond this call.
"""

import math
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import attribute, is_used
from audionnx.graph.window import Window, pads_of, windows_of
from audionnx.tools.streaming import framewise
from audionnx.tools.streaming.signals import (
    FIXED_LENGTH,
    Blocked,
    Edges,
    Signal,
    Size,
    axes_of,
    dtype_of,
    entries,
    fixed,
    offline_shape,
    on_own_axis,
    shape_of,
    varies,
)
from audionnx.tools.streaming.sizes import as_fraction
from audionnx.tools.streaming.timeline import Timeline

_PLAIN_RESIZE = "Use mode 'nearest' or 'linear' with a fixed scale_factor, and no align_corners."


def slide(
    line: Timeline, signal: Signal, window: Window, length: np.ndarray, fill: float = 0
) -> tuple[Signal, int]:
    """The steps that this call's windows cover, with padding in place, and the results' delay.

    `length` is the offline number of windows.
    """
    on_own_axis(signal)
    size, stride, left = window.span, window.stride, window.before
    count = line.divide(signal.steps, stride)
    overhangs = bool(((length - 1) * stride - left + size > signal.length)[line.allowed].any())
    if left > 0 or overhangs:
        signal = line.masked(with_edges(line, signal), fill, left > 0, overhangs)
    edges, earliest = signal.edges, -np.inf
    if edges:
        inner = signal.but(
            length=signal.length - edges.left - edges.right,
            delay=signal.delay + edges.left,
            edges=None,
        )
        inner = line.in_time(inner) if np.any(edges.right) else inner
        signal = inner.but(delay=inner.delay - edges.left)
        if edges.left:  # the first window has to wait for the step that it mirrors
            mirrored = edges.left if edges.mode == "reflect" else 0
            earliest = (mirrored + inner.delay) // inner.steps * count
    delay = int(max(-((stride - size - signal.delay + left) // stride), earliest))
    past = delay * stride + left - signal.delay
    covered = signal.steps - stride + size
    if edges:
        value = _mirrored(line, inner, edges.mode, edges.left, edges.right, past, covered)
    else:
        first = max(-past, 0)
        value = line.build.cut(line.buffer(signal, past), signal.axis, first, first + covered)
    return signal.computed(value, length=length, finite=signal.finite, steady=False), delay


def with_edges(line: Timeline, signal: Signal) -> Signal:
    """With any reflection filled in, for a rule that has no window of its own."""
    if signal.edges is None:
        return signal
    if signal not in line.filled_in:
        covered, delay = slide(line, signal, Window(1), signal.length)
        line.filled_in[signal] = covered.but(delay=delay)
    return line.filled_in[signal]


def convolve(line: Timeline, node: ir.Node, source: Signal, *weights: Any) -> Any:
    """Conv, and the pools."""
    if any(map(is_used, node.outputs[1:])):
        raise Blocked("gives the places of its maxima, which count from the recording's start")
    if source.axis == 1 and weights:
        raise Blocked(framewise.TIME_AS_CHANNELS, FIXED_LENGTH)
    if source.axis < 2:
        return framewise.apply(line, node, [with_edges(line, source), *weights], source.axis)
    windows = windows_of(node, shape_of(weights[0])[2:] if weights else ())
    time = source.axis - 2
    window, right = windows[time], windows[time].after
    if window.is_same:  # its padding depends on the length
        options = [window.padded(rest) for rest in range(window.stride)]
        left, right = np.array([(w.before, w.after) for w in options])[
            source.length % window.stride
        ].T
        window = replace(window, before=line.single(left, "padding at the start"))
    room = source.length + window.before + right - window.span
    length = room // window.stride + 1
    if window.rounds_up:
        length = -(-room // window.stride) + 1
        length -= (length - 1) * window.stride >= source.length + window.before
    lowest = float(np.finfo(dtype_of(source.value)).min) if node.op_type == "MaxPool" else 0
    covered, delay = slide(line, source, window, length, lowest)
    windows = [w.padded(size) for w, size in zip(windows, source.shape[2:], strict=True)]
    windows[time] = replace(window, before=0, after=0)
    (value, *_) = line.build.copy(
        node, [covered.value, *weights], pads=pads_of(windows), auto_pad=None
    )
    finite = covered.finite and node.op_type in framewise.TAME
    result = covered.but(value=value, delay=delay, finite=finite)
    if node.op_type == "AveragePool":
        counted = (window.before, right) if attribute(node, "count_include_pad", 0) else (0, 0)
        return _averaged(line, source, result, window, counted)
    return result


def stft(line: Timeline, node: ir.Node, source: Signal, hop: Any, *rest: Any) -> Any:
    if source.rank == 2:  # as the TorchScript exporter writes it, against the specification
        source = source.but(value=line.build.reshape(source.value, [*source.shape, 1]))
    if source.axis != 1:
        return framewise.apply(line, node, [with_edges(line, source), hop, *rest], source.axis)
    size = [*rest, None, None][1]
    size = shape_of(rest[0])[0] if size is None else fixed(size, "a frame length").item()
    stride = fixed(hop, "a hop").item()
    covered, delay = slide(line, source, Window(size, stride), (source.length - size) // stride + 1)
    (value,) = line.build.copy(
        node, [covered.value, hop, *rest], onesided=attribute(node, "onesided", 1)
    )
    return covered.but(value=value, delay=delay)


def _averaged(
    line: Timeline, source: Signal, result: Signal, window: Window, counted: Any
) -> Signal:
    """Divide by the share of each window that counts, where some padding does not."""
    left = window.before - counted[0]
    length = source.length + sum(counted)
    last = (result.length - 1) * window.stride - left + window.span
    if left == 0 and (last <= length)[line.allowed].all():
        return result
    op, dtype = line.build, dtype_of(source.value)
    ones = line.build.value(np.ones([1, 1, source.steps], dtype))
    steps = Signal(ones, 2, length, source.delay - counted[0], finite=True, steady=True)
    covered, delay = slide(line, steps, replace(window, before=left), result.length)
    mean = np.full([1, 1, window.taps], 1 / window.taps, dtype)
    share = op.Conv(covered.value, mean, strides=[window.stride], dilations=[window.dilation])
    share = line.build.reshape(share, result.along_time(result.steps))
    result, shares = line.aligned([result, result.computed(share, delay=delay, finite=True)])
    least = np.array(0.5 / window.taps, dtype)  # junk is not to be divided by zero
    return result.but(value=op.Div(result.value, op.Max(shares.value, least)))


def _mirrored(
    line: Timeline, inner: Signal, mode: str, left: int, right: Size, past: int, covered: int
) -> ir.Value:
    """Gather from the buffer, with each index outside the recording turned back into it."""
    op = line.build
    kept = max(past, 0) + int(np.max(right)) * (2 if mode == "reflect" else 1)
    places: Any = line.places(inner, past)[:covered]
    if left:
        first = line.start(inner)
        image = op.Sub(op.Add(first, first), places) if mode == "reflect" else first
        places = op.Max(places, image)
    if np.any(right):
        last = op.Sub(line.end(inner), [1])
        image = op.Sub(op.Add(last, last), places) if mode == "reflect" else last
        places = op.Min(places, image)
    index = op.Min(op.Max(op.Add(places, [inner.delay + kept]), [0]), [kept + inner.steps - 1])
    return op.Gather(line.buffer(inner, kept), index, axis=inner.axis)


def conv_transpose(
    line: Timeline, node: ir.Node, source: Signal, weight: Any, bias: Any = None
) -> Any:
    if source.axis == 0:
        return framewise.apply(line, node, [source, weight, bias], 0)
    if source.axis == 1 or attribute(node, "output_shape"):
        raise Blocked("has a fixed number of steps", FIXED_LENGTH)
    windows, time = windows_of(node, shape_of(weight)[2:]), source.axis - 2
    extra = list(attribute(node, "output_padding") or [0] * len(windows))
    windows = [
        w.with_padding(max(w.span + more - w.stride, 0)) if w.is_same else w
        for w, more in zip(windows, extra, strict=True)
    ]
    window = windows[time]
    length = (source.length - 1) * window.stride + window.least_length + extra[time]
    windows[time] = replace(window, before=0, after=0)
    extra[time] = max(window.stride - window.span, 0)
    source = _silenced(line, source, window, length)
    changes = {"pads": pads_of(windows), "output_padding": extra, "auto_pad": None}
    overlaps = window.span > window.stride
    (value,) = line.build.copy(node, [source.value, weight, None if overlaps else bias], **changes)
    result = _overlap_add(line, source, value, window, length)
    if overlaps and bias is not None:
        column = line.build.reshape(bias, [shape_of(bias)[0], *[1] * len(windows)])
        result = result.but(value=line.build.Add(result.value, column))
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
    window = Window(kernel.shape[1], hop, before=left)
    frames = _silenced(line, frames, window, length)
    extra = [max(hop - window.span, 0)]
    value = line.build.ConvTranspose(
        frames.value, kernel[:, None], strides=[hop], output_padding=extra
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
    mode, op = attribute(node, "mode", "nearest"), line.build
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
    value, *upper = (op.Gather(covered.value, pick + left, axis=source.axis) for pick in picks)
    if upper:
        if up & (up - 1):  # float32 holds only halves, quarters and so on exactly
            line.drifting.append(line.build.scope)
        share = np.array([float(centre % 1) for centre in centres], dtype_of(value))
        rise = op.Mul(op.Sub(upper[0], value), share.reshape(source.along_time(-1)))
        value = op.Add(value, rise)
    return covered.but(value=value, length=length, delay=delay * up)


def _silenced(line: Timeline, source: Signal, window: Window, length: np.ndarray) -> Signal:
    """Zero any junk whose share of the sum would reach a real step."""
    on_own_axis(source)
    reaches_end = (length + window.before > source.length * window.stride)[line.allowed].any()
    reaches_start = window.span - window.stride > window.before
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
            value = build.Concat(build.Add(head, carry.before), middle, axis=axis)
        else:
            head, tail = build.split(value, axis, spill)
            value = build.Concat(build.Add(head, carry.before), tail, axis=axis)
            value, carry.after = build.split(value, axis, steps)
    delay = source.delay * window.stride + window.before
    return source.computed(value, length=length, delay=delay, finite=source.finite, steady=False)
