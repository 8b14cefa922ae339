"""Gather and Scatter. Along time, their indices must follow a pattern that slides with it."""

from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import attribute
from audionnx.tools.streaming import framewise, upsampling
from audionnx.tools.streaming.builder import dtype_of
from audionnx.tools.streaming.counting import counted, is_counted, period_of
from audionnx.tools.streaming.cutting import padded
from audionnx.tools.streaming.refusal import ATTENTION, KEEP_ALL, POSITIONS, Blocked
from audionnx.tools.streaming.signals import Signal, offline_shape
from audionnx.tools.streaming.timeline import Timeline
from audionnx.tools.streaming.windows import Window, on_own_axis, slide

_NO_WINDOW = "picks steps of time in a pattern that is no sliding window"


def gather(line: Timeline, node: ir.Node, source: Any, indices: Any) -> Any:
    axis = attribute(node, "axis", 0) % len(offline_shape(source))
    if not isinstance(source, Signal):
        if is_counted(line, indices):
            raise Blocked("looks up each step's position in a table, which ends", POSITIONS)
        return framewise.apply(line, node, [source, indices], axis + indices.axis)
    if axis != source.axis:
        if isinstance(indices, Signal):
            raise Blocked("sets every step against every other", ATTENTION)
        moved = (len(offline_shape(indices)) - 1) * (axis < source.axis)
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
    window = Window(int(np.ptp(frame)) + 1, stride, -int(frame.min()))
    covered, delay = slide(line, source, window, indices.length)
    value = line.build.op("Gather", covered.value, pattern - frame.min(), axis=source.axis)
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
    places = line.build.constant((pattern - is_time * left).astype(np.int64))
    moved = padded(line, updates, left, right, "constant", 0)
    (made,) = framewise.apply(line, node, [source, places, moved], source.axis)
    if not left and not right.any():
        return made
    ones = line.build.constant(np.ones(source.along_time(source.steps), np.float32))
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
    total = upsampling.spread_frames(line, frames, kernel, hop, -first, source.length)
    total = framewise.transpose(line, _node("Transpose"), total)
    total = framewise.reshaped(line, total, offline_shape(source))
    return framewise.apply(line, _node("Add"), [source, total], 0)


def _node(op_type: str) -> ir.Node:
    return ir.node(op_type, [])
