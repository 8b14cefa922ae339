"""Positions that are made by counting steps, and the Gathers and Scatters that use them.

Along time, their indices must follow a pattern that slides with it.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import attribute
from audionnx.graph.fold import evaluated
from audionnx.graph.window import Window
from audionnx.tools.streaming import framewise, windows
from audionnx.tools.streaming.cutting import padded
from audionnx.tools.streaming.signals import (
    ATTENTION,
    KEEP_ALL,
    POSITIONS,
    Blocked,
    Known,
    Signal,
    array_of,
    dtype_of,
    entries,
    fixed,
    offline_shape,
    on_own_axis,
    shape_of,
)
from audionnx.tools.streaming.timeline import Timeline
from audionnx.tools.streaming.windows import slide

_MUCH_LATER = 1009  # calls. A prime, so that a Mod in the indices shows.
_NO_WINDOW = "picks steps of time in a pattern that is no sliding window"


def count_steps(line: Timeline, node: ir.Node, start: Known, limit: Known, delta: Known) -> Known:
    """A Range over time becomes a counter."""
    first, step = fixed(start, "a start").reshape(()), fixed(delta, "a step").reshape(())
    length = np.ceil((entries(limit, "a limit")[0] - first) / step).astype(np.int64)
    steps = line.steps_in(length)
    if step.dtype == np.float32 and step * 256 % 1:
        raise Blocked(
            f"counts in steps of {step:g}, which offline gather a rounding error as time goes on",
            "Count whole steps, and multiply them afterwards.",
        )
    pattern = first + step * np.arange(steps, dtype=first.dtype)
    return Signal(rising(line, pattern, step * steps), 0, length, finite=True)


def rising(line: Timeline, pattern: np.ndarray, rise: np.ndarray) -> ir.Value:
    """`pattern` in the first call, and `rise` more in each call after it."""
    op, calls = line.build, line.build.Max(line.counter.before, [0])
    if pattern.dtype != np.int64:
        calls = op.Cast(calls, to=ir.DataType.from_numpy(pattern.dtype))
    ramp = op.Add(op.Mul(calls, np.asarray(rise, pattern.dtype)), pattern)
    line.ramps[ramp] = pattern, np.asarray(rise)
    return ramp


def on_positions(line: Timeline, node: ir.Node, given: list[Any]) -> Signal | None:
    """Integer arithmetic on a Range and one number, done here and not on ever larger numbers.

    OpenVINO divides integers in float32, which miscounts samples after 17 minutes.
    """
    kind, op = node.op_type, line.build
    if kind not in ("Add", "Div", "Mod", "Mul", "Sub"):
        return None
    signal, other = (
        given[::-1] if kind in ("Add", "Mul") and array_of(given[0]) is not None else given
    )
    array = array_of(other)
    if getattr(signal, "value", None) not in line.ramps or array is None or array.size != 1:
        return None
    (pattern, rise), number = line.ramps[signal.value], array.item()
    if pattern.dtype != np.int64 or rise.size != 1 or array.ndim > pattern.ndim:
        return None
    step = rise.item()
    if kind in ("Add", "Sub"):
        value = rising(line, pattern + (number if kind == "Add" else -number), rise)
    elif kind == "Mul":
        value = rising(line, pattern * number, rise * number)
    elif min(pattern.min(), step, number - 1) < 0 or (kind == "Div" and step % number):
        return None
    elif kind == "Div":
        value = rising(line, pattern // number, rise // number)
    else:
        cycle = number // math.gcd(step, number)
        line.cycle = math.lcm(line.cycle, cycle)
        calls = op.Mod(line.counter.before, [cycle])
        value = op.Mod(op.Add(op.Mul(calls, [step % number]), pattern % number), [number])
    return signal.computed(value, finite=True)


def is_counted(line: Timeline, signal: Signal) -> bool:
    """Whether it changes with time, though nothing that is fed goes into it."""
    needed = line.build.needed([signal.value])
    return line.counter.before in needed and not needed & line.build.fed


def counted(line: Timeline, indices: Signal) -> tuple[np.ndarray, np.ndarray]:
    """A call's worth of the first offline indices, and how much they rise with each call."""
    on_own_axis(indices)
    needed = line.build.needed([indices.value])
    if needed & {*line.build.fed, line.valid} or indices.delay < 0:
        raise Blocked("picks steps of time by indices that the data or its length decides")
    first, second = np.split(_played(line, indices, needed, 0), 2, indices.axis)
    later, _ = np.split(_played(line, indices, needed, _MUCH_LATER), 2, indices.axis)
    if not np.array_equal(later - first, (second - first) * _MUCH_LATER):
        raise Blocked("picks steps of time in a pattern that changes as time goes on")
    return first, second - first


def period_of(steps: np.ndarray) -> int | None:
    """The fewest steps after which the first axis repeats, but for a fixed rise."""
    rises = np.diff(steps.astype(np.float64).reshape(len(steps), -1), axis=0)
    for period in range(1, len(steps) // 2 + 1):
        if all(np.array_equal(rises[period:][:n], rises[:-period][:n]) for n in (4, len(steps))):
            return period
    return None


def _played(line: Timeline, signal: Signal, needed: set[ir.Value], skipped: int) -> np.ndarray:
    """Two calls' worth of steps, worked out here, with the count `skipped` calls ahead."""
    nodes = [node for node in line.build.nodes if needed.intersection(node.outputs)]
    states = [state for state in line.build.states if state.before in needed]
    held = {s.before: np.zeros(shape_of(s.before), dtype_of(s.before)) for s in states}
    pieces = []
    for call in range(-(-signal.delay // signal.steps) + 2):
        held[line.clock.before] = np.array([call])
        held[line.counter.before] = np.array([call + skipped])
        for node in nodes:
            arrays = [held.get(value, array_of(value)) for value in node.inputs]  # type: ignore[arg-type]
            held.update(zip(node.outputs, evaluated(node, arrays, line.build.opset), strict=False))
        pieces.append(held.get(signal.value, array_of(signal.value)))
        held |= {state.before: held[state.after] for state in states}
    kept = signal.delay + np.arange(2 * signal.steps)
    return np.concatenate(pieces, signal.axis).take(kept, signal.axis).astype(np.int64)  # type: ignore[arg-type]


def gather(line: Timeline, node: ir.Node, source: Any, indices: Any) -> Any:
    axis = attribute(node, "axis", 0) % len(offline_shape(source))
    if not isinstance(source, Signal):
        if is_counted(line, indices):
            raise Blocked("looks up each step's position in a table, which ends", POSITIONS)
        return framewise.apply(line, node, [source, indices], axis + indices.axis)
    if axis != source.axis:
        if isinstance(indices, Signal):
            raise Blocked("sets every step against every other", ATTENTION)
        moved = len(offline_shape(indices)) - 1 if axis < source.axis else 0
        return framewise.apply(line, node, [source, indices], source.axis + moved)
    if not isinstance(indices, Signal):
        raise Blocked("picks single steps out of the recording", KEEP_ALL)
    return _framed(line, source, indices)


def gather_nd(line: Timeline, node: ir.Node, source: Any, indices: Any) -> Any:
    *shape, depth = offline_shape(indices)
    if not isinstance(source, Signal) or attribute(node, "batch_dims", 0):
        raise Blocked("looks up a table or a batch, for which there is no rule")
    if not isinstance(indices, Signal) and source.axis >= depth:
        return framewise.apply(line, node, [source, indices], source.axis - depth + len(shape))
    if not isinstance(indices, Signal) or (source.axis, depth) != (0, 1):
        raise Blocked(_NO_WINDOW)
    return _framed(line, source, framewise.reshaped(line, indices, shape))


def by_element(line: Timeline, node: ir.Node, source: Any, indices: Any, *updates: Any) -> Any:
    """GatherElements and ScatterElements."""
    given = [source, indices, *updates]
    if not all(isinstance(known, Signal) and known.axis == source.axis for known in given):
        raise Blocked("picks single steps out of the recording", KEEP_ALL)
    if attribute(node, "axis", 0) % source.rank != source.axis:
        return framewise.apply(line, node, given, source.axis)
    if attribute(node, "reduction") != "add" or source.axis:
        raise Blocked(_NO_WINDOW)
    return _added_up(line, source, indices, *updates)


def scatter_nd(line: Timeline, node: ir.Node, source: Any, indices: Any, updates: Any) -> Any:
    """An assignment such as `x[:, :4] = y`, or the overlap-add of `torch.istft`."""
    *shape, depth = offline_shape(indices)
    if not isinstance(source, Signal) or not isinstance(updates, Signal):
        raise Blocked("writes to single steps of the recording", KEEP_ALL)
    if not isinstance(indices, Signal) and updates.axis - len(shape) == source.axis - depth >= 0:
        return framewise.apply(line, node, [source, indices, updates], source.axis)
    if not isinstance(indices, Signal) or source.axis >= depth or updates.axis != indices.axis:
        raise Blocked(_NO_WINDOW)
    if attribute(node, "reduction") == "add" and depth == len(shape) == 1:
        return _added_up(line, source, indices, updates)
    return _assigned(line, node, source, indices, updates)


def _framed(line: Timeline, source: Signal, indices: Signal) -> Signal:
    """A Gather by counted indices is a sliding window. This is how `unfold` is exported."""
    pattern, rise = counted(line, indices)
    stride, frame = source.steps // indices.steps, pattern.take([0], indices.axis)
    even = frame + stride * np.arange(indices.steps).reshape(indices.along_time(-1))
    slides = np.array_equal(pattern, even) and (rise == source.steps).all()
    if not slides or stride * indices.steps != source.steps or frame.min() < 0:
        raise Blocked(_NO_WINDOW)
    window = Window(int(np.ptp(frame)) + 1, stride, before=-int(frame.min()))
    covered, delay = slide(line, source, window, indices.length)
    value = line.build.Gather(covered.value, pattern - frame.min(), axis=source.axis)
    return covered.but(value=value, axis=source.axis + indices.axis, delay=delay)


def _assigned(
    line: Timeline, node: ir.Node, source: Signal, indices: Signal, updates: Signal
) -> Any:
    """Each step of `updates` goes to one step of `source`, a fixed number of steps later."""
    pattern, rise = counted(line, indices)
    is_time = np.arange(pattern.shape[-1]) == source.axis
    local = is_time * np.arange(indices.steps).reshape(indices.along_time(-1))
    still = pattern - local
    left = int(still[..., source.axis].min())
    slides = (rise == is_time * source.steps).all() and not np.ptp(still, indices.axis).any()
    if not slides or left < 0 or np.ptp(still[..., source.axis]) or indices.steps != source.steps:
        raise Blocked(_NO_WINDOW)
    on_own_axis(source)
    right = source.length - left - updates.length
    line.require(right >= 0, "writes beyond the end", KEEP_ALL)
    right = right * line.allowed
    places = line.build.value((pattern - is_time * left).astype(np.int64))
    moved = padded(line, updates, left, right, "constant", 0)
    (made,) = framewise.apply(line, node, [source, places, moved], source.axis)
    if not left and not right.any():
        return made
    ones = line.build.value(np.ones(source.along_time(source.steps), np.float32))
    written = Signal(ones, source.axis, updates.length, updates.delay, finite=True)
    written = padded(line, written, left, right, "constant", 0)
    (inside,) = framewise.apply(line, _node("Greater"), [written, np.float32(0)], source.axis)
    return framewise.apply(line, _node("Where"), [inside, made, source], source.axis)


def _added_up(line: Timeline, source: Signal, indices: Signal, updates: Signal) -> Any:
    """Frames that lie end to end in `updates` are added to `source`, each a hop after the last."""
    pattern, rise = counted(line, indices)
    pattern = pattern.reshape(indices.steps, -1)
    if np.ptp(pattern, 1).any() or (rise != source.steps).any() or pattern.min() < 0:
        raise Blocked(_NO_WINDOW)
    if updates.shape[1:] != source.shape[1:] or updates.steps != indices.steps:
        raise Blocked(_NO_WINDOW)
    places = pattern[:, 0]
    size = period_of(np.concatenate([places, places + source.steps])) or places.size
    first, hop = int(places[:size].min()), source.steps * size // places.size
    kernel = np.eye(np.ptp(places[:size]) + 1, dtype=dtype_of(updates.value))[places[:size] - first]
    rows = int(np.prod(source.shape[1:]))
    frames = framewise.reshaped(line, updates, [updates.length // size, size, rows])
    frames = framewise.transpose(line, _node("Transpose"), frames)
    total = windows.spread_frames(line, frames, kernel, hop, -first, source.length)
    total = framewise.transpose(line, _node("Transpose"), total)
    total = framewise.reshaped(line, total, offline_shape(source))
    return framewise.apply(line, _node("Add"), [source, total], 0)


def _node(op_type: str) -> ir.Node:
    return ir.node(op_type, [])
