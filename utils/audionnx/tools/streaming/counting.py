"""Tensors that are made by counting steps, such as a Range along time and indices made from it."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.graph.fold import evaluated
from audionnx.tools.streaming.builder import array_of, dtype_of, shape_of
from audionnx.tools.streaming.refusal import Blocked
from audionnx.tools.streaming.signals import Known, Signal, entries, fixed
from audionnx.tools.streaming.timeline import Timeline
from audionnx.tools.streaming.windows import on_own_axis

_MUCH_LATER = 1009  # calls. A prime, so that a Mod in the indices shows.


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
    op, calls = line.build.op, line.build.op("Max", line.counter.before, [0])
    if pattern.dtype != np.int64:
        calls = op("Cast", calls, to=ir.DataType.from_numpy(pattern.dtype))
    ramp = op("Add", op("Mul", calls, np.asarray(rise, pattern.dtype)), pattern)
    line.ramps[ramp] = pattern, np.asarray(rise)
    return ramp


def on_positions(line: Timeline, node: ir.Node, given: list[Any]) -> Signal | None:
    """Integer arithmetic on a Range and one number, done here and not on ever larger numbers.

    OpenVINO divides integers in float32, which miscounts samples after 17 minutes.
    """
    kind, op = node.op_type, line.build.op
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
        calls = op("Mod", line.counter.before, [cycle])
        value = op("Mod", op("Add", op("Mul", calls, [step % number]), pattern % number), [number])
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
