"""Pad, Slice, Concat and Split. Along time most of them only change the bookkeeping."""

from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import attribute
from audionnx.graph.window import Window
from audionnx.tools.streaming import framewise
from audionnx.tools.streaming.signals import (
    ATTENTION,
    FIXED_LENGTH,
    KEEP_ALL,
    POSITIONS,
    Blocked,
    Edges,
    Signal,
    Size,
    array_of,
    axes_of,
    dtype_of,
    entries,
    fixed,
    offline_shape,
    on_own_axis,
    shape_of,
    varies,
)
from audionnx.tools.streaming.sizes import only_joined
from audionnx.tools.streaming.timeline import Timeline
from audionnx.tools.streaming.windows import slide

_LAST_STEPS = "takes steps by their distance from the end, which a stream does not know"


def pad(
    line: Timeline, node: ir.Node, source: Signal, pads: Any, fill: Any = None, axes: Any = None
) -> Signal:
    amounts, mode = entries(pads, "pads"), attribute(node, "mode", "constant")
    full: list[Size] = [0] * 2 * source.rank
    for place, axis in enumerate(axes_of(node, axes, source.rank) or range(source.rank)):
        full[axis :: source.rank] = amounts[place :: len(amounts) // 2]
    left, right = full[source.axis :: source.rank]
    left = line.single(left, "padding at the start")
    full[source.axis :: source.rank] = 0, 0
    others = [line.single(amount, "padding on a second axis") for amount in full]
    if any(others):
        (source,) = framewise.apply(line, node, [source, others, fill], source.axis)
    if not left and not np.any(right):
        return source
    if np.ptp(source.length + right) == 0 and not source.is_head:
        raise Blocked(
            "pads every recording to one length, or to a multiple of more steps than a chunk",
            "Pad outside the model. If it is a multiple, a chunk of that many steps will do too.",
        )
    if left < 0 or np.min(right) < 0:
        crop = max(-left, 0)
        source = _cropped(source, crop, source.length - crop + np.minimum(right, 0))
        left, right = max(left, 0), np.maximum(right, 0)
    if mode == "wrap":
        raise Blocked("pads the start with the recording's end", "Pad with zeros or a reflection.")
    value = 0 if fill is None or not fixed(fill, "a value").size else fixed(fill, "a value").item()
    return padded(line, source, left, right, mode, value)


def take_slice(
    line: Timeline, node: ir.Node, source: Any, starts: Any, ends: Any, *rest: Any
) -> Signal:
    if not isinstance(source, Signal):
        raise Blocked("cuts a table to the recording's length, so it has a longest one", POSITIONS)
    axes, strides = [*rest, None, None][:2]
    firsts, lasts = entries(starts, "a start"), entries(ends, "an end")
    places = axes_of(node, axes, source.rank) or range(len(firsts))
    steps = entries(strides, "a step") or [1] * len(firsts)
    spans = dict(zip(places, zip(firsts, lasts, steps, strict=True), strict=True))
    first, last, stride = spans.pop(source.axis, (0, np.iinfo(np.int64).max, 1))
    if spans:
        rows = [[line.single(n, "a span on a second axis") for n in s] for s in spans.values()]
        begin, stop, step = np.array(rows).T
        (source,) = framewise.apply(line, node, [source, begin, stop, [*spans], step], source.axis)
    if stride < 0:
        raise Blocked("reverses time", "Train with layers that run forwards only.")
    total = source.length * source.outer
    for bound in (first, last):
        if varies(bound) or abs(bound) > total.max():
            reach = np.abs(np.broadcast_to(bound, total.shape).astype(np.float64))
            line.compared(total - reach, line.slope(total) - line.slope(reach))
        if varies(bound) and bound[0] * line.slope(bound) < 0:  # it will count from the other end
            line.compared(bound, line.slope(bound))
    first, last = (
        np.clip(np.minimum(n, total) + total * np.less(n, 0), 0, None) for n in (first, last)
    )
    if not first.any() and stride == 1 and (last == total)[line.allowed].all():
        return source
    if stride == 1 and only_joined(node) and (last - first == 1).all() and (last == total).all():
        return source.but(length=last - first, copy_of=(-1, source))
    if np.ptp(first[line.allowed]):
        raise Blocked(_LAST_STEPS, KEEP_ALL)
    start = line.single(first, "a start")
    source = _cropped(source, start, last - start)
    if stride == 1:
        return source
    covered, delay = slide(line, source, Window(1, stride), -(-source.length // stride))
    kept = np.arange(0, covered.shape[source.axis], stride)  # tract errs on a Slice with a step
    value = line.build.Gather(covered.value, kept, axis=source.axis)
    return covered.but(value=value, delay=delay)


def split(line: Timeline, node: ir.Node, source: Signal, parts: Any = None) -> list[Signal]:
    if attribute(node, "axis", 0) % source.rank != source.axis:
        return framewise.apply(line, node, [source, parts], source.axis)
    lengths = entries(parts, "sizes")
    if not lengths or any(map(varies, lengths[:-1])):
        raise Blocked(_LAST_STEPS, KEEP_ALL)
    return [
        _cropped(source, sum(lengths[:index]), length + 0 * source.length)
        for index, length in enumerate(lengths)
    ]


def concat(line: Timeline, node: ir.Node, *parts: Any) -> Any:
    parts = tuple(p for p in parts if not (isinstance(p, ir.Value) and 0 in shape_of(p)))
    signals = [part for part in parts if isinstance(part, Signal)]
    axis = signals[0].axis
    if any(signal.axis != axis for signal in signals):
        raise Blocked("sets every step against every other", ATTENTION)
    if attribute(node, "axis") % signals[0].rank != axis:
        if len(signals) < len(parts):
            raise Blocked("joins time to a tensor of fixed length", FIXED_LENGTH)
        if any(signal.copy_of for signal in signals):
            raise Blocked(_LAST_STEPS, KEEP_ALL)
        return framewise.apply(line, node, parts, axis)
    bodies = [i for i, part in enumerate(parts) if isinstance(part, Signal) and not part.is_head]
    if len(bodies) != 1:
        raise Blocked("puts whole stretches of time end to end", "Join them along the channels.")
    result = parts[bodies[0]]
    on_own_axis(result)
    if any(signal.copy_of for signal in signals):
        left = sum(_copies(part, result, 0) for part in parts[: bodies[0]])
        right = sum(_copies(part, result, -1) for part in parts[bodies[0] + 1 :])
        return padded(line, result, left, right, "edge", 0)
    for part in parts[bodies[0] + 1 :]:
        result = joined(line, result, part, at_start=False)
    for part in reversed(parts[: bodies[0]]):
        result = joined(line, result, part, at_start=True)
    return result


def _copies(part: Any, body: Signal, step: int) -> int:
    """How many times `part` repeats the first or the last step of `body`."""
    if isinstance(part, Signal) and (part.copy_of or part.length[0] == 1):
        which, source = part.copy_of or (0, part)
        same = source.value is body.value and source.delay == body.delay
        if same and which == step and (step == 0 or np.array_equal(source.length, body.length)):
            return int(part.length[0])
    raise Blocked("pads with a step from elsewhere", "Use Pad with mode 'edge' or 'reflect'.")


def _cropped(source: Signal, start: int, length: np.ndarray) -> Signal:
    on_own_axis(source)
    before = None if start else source.before
    return source.but(delay=source.delay + start, length=length, before=before, after=None)


def padded(line: Timeline, source: Signal, left: int, right: Size, mode: str, fill: Any) -> Signal:
    on_own_axis(source)
    if source.is_head:
        raise Blocked("pads the first steps alone")
    if mode == "constant":
        source = line.masked(source, fill, left > 0, bool(np.any(right)))
    elif left or np.any(right):
        source = source.but(edges=Edges(mode, left, right))
    return source.but(delay=source.delay - left, length=source.length + left + right)


def joined(line: Timeline, body: Signal, part: Any, at_start: bool) -> Signal:
    """A few steps before or after a signal: a constant, an input, or the head of another signal."""
    op, axis = line.build, body.axis
    is_head, array = isinstance(part, Signal), array_of(part)
    count = int(part.length[0]) if is_head else offline_shape(part)[axis]
    if array is not None and array.min() == array.max():
        before, after = (count, 0) if at_start else (0, count)
        return padded(line, body, before, after, "constant", array.flat[0].item())
    if is_head and (not at_start or part.steps != body.steps):
        raise Blocked("moves the recording's first steps to another time")
    if at_start:
        # Steps before the first call are worked out once, so they cannot hold what is fed.
        earliest = part.delay if is_head else 0 if part in line.build.fed else body.delay - count
        body = line.delayed(body, earliest + count)
        body = body.but(delay=body.delay - count)
        index = op.Sub(line.places(body), line.start(body))
        line.latest = max(line.latest, (body.delay + count) // body.steps + 1)
        inside = op.Less(index, [count])
    else:
        body = line.in_time(body)
        index = op.Sub(line.places(body), line.end(body))
        inside = op.GreaterOrEqual(index, [0])
    if is_head:
        steps = line.delayed(part, body.delay).value
    else:
        steps = op.Gather(part, op.Min(op.Max(index, [0]), [count - 1]), axis=axis)
    if dtype_of(steps).kind == "b":
        raise Blocked("joins booleans along time", "Cast them to a number first.")
    value = op.Where(line.build.reshape(inside, body.along_time(body.steps)), steps, body.value)
    return body.computed(value, length=body.length + count, steady=False)
