"""Find the length in the constants of a model that was exported for one length only.

torch.export fixes the length of any model with a recurrent layer. The length is then a plain number
in each Reshape and Slice, and the size of each table of zeros. Here these grow with time again.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import ELEMENTWISE, RECURRENT, attribute
from audionnx.tools.streaming.cutting import joined
from audionnx.tools.streaming.indexing import period_of, rising
from audionnx.tools.streaming.signals import FIXED_LENGTH, Signal, array_of, axes_of, offline_shape
from audionnx.tools.streaming.sizes import spread
from audionnx.tools.streaming.timeline import Timeline


def opened(line: Timeline, node: ir.Node, given: list[Any]) -> list[Any]:
    """A node's inputs, as an export with a dynamic length would have given them."""
    given, kind = list(given), node.op_type
    signal = next(known for known in given if isinstance(known, Signal))
    if signal.is_head:
        return given
    place, find = _SIZES.get(kind, (0, None))
    if find and len(given) > place and (sizes := array_of(given[place])) is not None and sizes.size:
        rows = find(line, node, given, sizes.tolist())
        given[place] = line.sizes(rows)
    elif kind == "Gather" and given[0] is signal:
        given[1] = _frames(line, node, signal, given[1])
    elif kind in ("ScatterND", "ScatterElements"):
        given = _scatter(line, node, signal, given)
    elif kind in RECURRENT and signal.axis != attribute(node, "layout", 0):
        given[5:7] = [_beside(line, signal, state, signal.axis) for state in given[5:7]]
    elif kind in ELEMENTWISE or (
        kind == "Concat" and attribute(node, "axis") % signal.rank != signal.axis
    ):
        given = [_beside(line, signal, known, signal.axis - signal.rank) for known in given]
    return given


def _reshape(line: Timeline, node: ir.Node, given: list[Any], sizes: list[int]) -> list[Any]:
    """Time is on the first axis that holds more than the rows before it did."""
    signal, old = given[0], given[0].shape
    old[signal.axis] = line.as_traced(signal) * signal.outer
    sizes = [size or old[axis] for axis, size in enumerate(sizes)]
    sizes = [math.prod(old) // -math.prod(sizes) if size < 0 else size for size in sizes]
    rows = math.prod(old[: signal.axis]) * signal.outer
    sizes[int(np.argmax(np.cumprod(sizes) > rows))] = -1
    return sizes


def _expand(line: Timeline, node: ir.Node, given: list[Any], sizes: list[int]) -> list[Any]:
    if len(sizes) >= given[0].rank - given[0].axis:
        sizes[given[0].axis - given[0].rank] = 1
    return sizes


def _slice(line: Timeline, node: ir.Node, given: list[Any], ends: list[Any]) -> list[Any]:
    """An end counts back from the last step, unless it keeps the first step alone."""
    signal, length = given[0], line.as_traced(given[0])
    axes = axes_of(node, [*given, None][3], signal.rank) or range(len(ends))
    return [
        signal.length - max(length - end, 0) if axis == signal.axis and end > 1 else end
        for axis, end in zip(axes, ends, strict=True)
    ]


def _resize(line: Timeline, node: ir.Node, given: list[Any], sizes: list[Any]) -> list[Any]:
    signal = given[0]
    axes = axes_of(node, None, signal.rank) or range(signal.rank)
    return [
        signal.length * size // line.as_traced(signal) if axis == signal.axis else size
        for axis, size in zip(axes, sizes, strict=True)
    ]


def _col2im(line: Timeline, node: ir.Node, given: list[Any], sizes: list[Any]) -> list[Any]:
    axis, strides = int(np.argmax(sizes)), attribute(node, "strides") or [1] * len(sizes)
    sizes[axis] += (given[0].length - line.as_traced(given[0])) * strides[axis]
    return sizes


_SIZES: dict[str, tuple[int, Callable[..., list[Any]]]] = {
    "Col2Im": (1, _col2im),
    "Expand": (1, _expand),
    "Reshape": (1, _reshape),
    "Resize": (3, _resize),
    "Slice": (2, _slice),
}


def _frames(line: Timeline, node: ir.Node, signal: Signal, indices: Any) -> Any:
    """The indices of `unfold`, with as many frames as fit."""
    array = array_of(indices)
    if attribute(node, "axis", 0) % signal.rank != signal.axis or array is None or array.ndim != 2:
        return indices
    spans = array[-1, 0] - array[0, 0], array[0, -1] - array[0, 0]
    axis = int(np.argmax(spans))  # a frame is shorter than the recording
    if (hop := int(spans[axis]) // max(array.shape[axis] - 1, 1)) < 1:
        return indices
    count = array.shape[axis] + (signal.length - array.max() - 1) // hop
    return _continued(line, indices, axis, count)


def _scatter(line: Timeline, node: ir.Node, signal: Signal, given: list[Any]) -> list[Any]:
    source, indices, updates = given
    if node.op_type == "ScatterElements":
        if attribute(node, "axis", 0) % signal.rank != signal.axis:
            return [_beside(line, signal, known, signal.axis) for known in given]
    elif signal.rank - signal.axis <= len(offline_shape(source)) - offline_shape(indices)[-1]:
        return [
            _beside(line, signal, known, signal.axis - signal.rank)
            if known is not indices
            else known
            for known in given
        ]
    if not isinstance(updates, Signal) or (places := array_of(indices)) is None:
        return given
    indices = _beside(line, updates, indices, updates.axis)
    if isinstance(source, ir.Value) and updates.axis == 0 and (period := period_of(places)):
        hop = int(places[period].flat[0] - places[0].flat[0])
        grown = (updates.length - len(places)) // period * hop
        source = _continued(line, source, 0, offline_shape(source)[0] + grown)
    return [source, indices, updates]


def _beside(line: Timeline, signal: Signal, known: Any, axis: int) -> Any:
    """A constant that has an entry for each of the signal's steps."""
    array = array_of(known)
    if array is None or not -array.ndim <= axis < array.ndim:
        return known
    if array.shape[axis] != line.as_traced(signal) * signal.outer:
        return known
    return _continued(line, known, axis % array.ndim, signal.length * signal.outer)


def _continued(line: Timeline, value: ir.Value, axis: int, length: np.ndarray) -> Any:
    """A constant that repeats or counts along an axis goes on doing so. Any other is left alone."""
    array = array_of(value)
    if array is None:
        return value
    rows = np.moveaxis(array, axis, 0)
    if (rows == rows[0]).all():
        shape: list[Any] = list(array.shape)
        shape[axis] = length
        return spread(line, line.build.value(array.take([0], axis)), shape)
    period = period_of(rows)
    if array.dtype.kind == "b":
        return value
    if period is None or len(rows) < 3 * period:
        return _with_ends(line, array, axis, length) or value
    repeats, rise = line.divide(line.steps_in(length), period), rows[period] - rows[0]
    pattern = np.concatenate([rows[:period] + count * rise for count in range(repeats)])
    pattern, rise = np.moveaxis(pattern, 0, axis), np.expand_dims(rise * repeats, axis)
    made = rising(line, pattern, rise) if rise.any() else line.build.value(pattern)
    return Signal(made, axis, length, finite=True)


def _with_ends(line: Timeline, array: np.ndarray, axis: int, length: np.ndarray) -> Signal | None:
    """A constant that repeats except near its ends, as an inverse STFT's sum of windows does."""
    rows, count = np.moveaxis(array, axis, 0), array.shape[axis]
    period = period_of(rows[count // 5 : count - count // 5])
    if period is None or array.dtype.kind != "f":
        return None
    breaks = np.flatnonzero((rows[period:] != rows[:-period]).reshape(count - period, -1).any(1))
    middle = (count - period) // 2
    start = breaks[breaks < middle].max(initial=-1) + 1
    stop = breaks[breaks >= middle].min(initial=count - period) + period
    if stop - start < max(3 * period, count // 2):
        return None
    line.require((length - count) % period == 0, "has an operand of one length", FIXED_LENGTH)
    head, body, tail = map(line.build.value, np.split(array, [start, stop], axis))
    signal = _continued(line, body, axis, length - (count - (stop - start)))
    signal = joined(line, signal, tail, at_start=False) if stop < count else signal
    return joined(line, signal, head, at_start=True) if start else signal
