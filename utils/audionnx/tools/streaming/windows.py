"""Operators that slide a window along time. Each keeps the last of its input as state."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import attribute, is_used
from audionnx.tools.streaming import framewise
from audionnx.tools.streaming.builder import dtype_of, shape_of
from audionnx.tools.streaming.refusal import FIXED_LENGTH, Blocked
from audionnx.tools.streaming.signals import Signal, Size, fixed, offline_shape
from audionnx.tools.streaming.timeline import Timeline


@dataclass(frozen=True)
class Window:
    """Result `j` reads `size` steps from `j * stride - left` on."""

    size: int = 1
    stride: int = 1
    left: int = 0
    fill: float = 0


def on_own_axis(signal: Signal) -> None:
    if signal.outer != 1:
        raise Blocked(
            "runs along an axis on which a Reshape has put several recordings end to end",
            "Keep the batch and the channels on axes of their own.",
        )


def slide(line: Timeline, signal: Signal, window: Window, length: np.ndarray) -> tuple[Signal, int]:
    """The steps that this call's windows cover, with padding in place, and the results' delay.

    `length` is the offline number of windows.
    """
    on_own_axis(signal)
    size, stride, left = window.size, window.stride, window.left
    count = line.divide(signal.steps, stride)
    overhangs = bool(((length - 1) * stride - left + size > signal.length)[line.allowed].any())
    if left > 0 or overhangs:
        signal = line.masked(with_edges(line, signal), window.fill, left > 0, overhangs)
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
        covered, delay = slide(line, signal, Window(), signal.length)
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
    sizes, strides = kernel_of(node, weights)
    pads = _pads(node, offline_shape(source)[2:], sizes, strides)
    time, spatial = source.axis - 2, len(sizes)
    size, stride = sizes[time], strides[time]
    left, right = line.single(pads[time], "padding at the start"), pads[time + spatial]
    room = source.length + left + right - size
    length = room // stride + 1
    if attribute(node, "ceil_mode", 0):
        length = -(-room // stride) + 1
        length -= (length - 1) * stride >= source.length + left
    pads[time] = pads[time + spatial] = 0
    lowest = float(np.finfo(dtype_of(source.value)).min) if node.op_type == "MaxPool" else 0
    window = Window(size, stride, left, lowest)
    covered, delay = slide(line, source, window, length)
    value = line.build.like(node, [covered.value, *weights], pads=pads, auto_pad=None)[0]
    finite = covered.finite and node.op_type in framewise.TAME
    result = covered.but(value=value, delay=delay, finite=finite)
    if node.op_type == "AveragePool":
        counted = (left, right) if attribute(node, "count_include_pad", 0) else (0, 0)
        return _averaged(line, node, source, result, window, counted)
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
    (value,) = line.build.like(
        node, [covered.value, hop, *rest], onesided=attribute(node, "onesided", 1)
    )
    return covered.but(value=value, delay=delay)


def kernel_of(node: ir.Node, weights: Any) -> tuple[list[int], list[int]]:
    """How many steps the kernel spans on each spatial axis, and its strides."""
    taps = attribute(node, "kernel_shape") or shape_of(weights[0])[2:]
    dilations = attribute(node, "dilations") or [1] * len(taps)
    sizes = [(count - 1) * gap + 1 for count, gap in zip(taps, dilations, strict=True)]
    return sizes, list(attribute(node, "strides") or [1] * len(taps))


def _pads(node: ir.Node, shape: list[Size], sizes: list[int], strides: list[int]) -> list[Size]:
    mode = attribute(node, "auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return list(attribute(node, "pads") or [0] * 2 * len(sizes))
    totals = [
        np.maximum((-(-length // stride) - 1) * stride + size - length, 0)
        for length, size, stride in zip(shape, sizes, strides, strict=True)
    ]
    totals = [total if total.ndim else int(total) for total in totals]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if mode == "SAME_UPPER" else more + less


def _averaged(
    line: Timeline, node: ir.Node, source: Signal, result: Signal, window: Window, counted: Any
) -> Signal:
    """Divide by the share of each window that counts, where some padding does not."""
    left = window.left - counted[0]
    length = source.length + sum(counted)
    last = (result.length - 1) * window.stride - left + window.size
    if left == 0 and (last <= length)[line.allowed].all():
        return result
    op, dtype = line.build.op, dtype_of(source.value)
    ones = line.build.constant(np.ones([1, 1, source.steps], dtype))
    steps = Signal(ones, 2, length, source.delay - counted[0], finite=True, steady=True)
    covered, delay = slide(line, steps, Window(window.size, window.stride, left), result.length)
    taps = attribute(node, "kernel_shape")[source.axis - 2]
    gap = (window.size - 1) // max(taps - 1, 1) or 1
    mean = np.full([1, 1, taps], 1 / taps, dtype)
    share = op("Conv", covered.value, mean, strides=[window.stride], dilations=[gap])
    share = line.build.reshape(share, result.along_time(result.steps))
    result, shares = line.aligned([result, result.computed(share, delay=delay, finite=True)])
    least = np.array(0.5 / taps, dtype)  # junk is not to be divided by zero
    return result.but(value=op("Div", result.value, op("Max", shares.value, least)))


def _mirrored(
    line: Timeline, inner: Signal, mode: str, left: int, right: Size, past: int, covered: int
) -> ir.Value:
    """Gather from the buffer, with each index outside the recording turned back into it."""
    op = line.build.op
    kept = max(past, 0) + int(np.max(right)) * (2 if mode == "reflect" else 1)
    places: Any = line.places(inner, past)[:covered]
    if left:
        first = line.start(inner)
        image = op("Sub", op("Add", first, first), places) if mode == "reflect" else first
        places = op("Max", places, image)
    if np.any(right):
        last = op("Sub", line.end(inner), [1])
        image = op("Sub", op("Add", last, last), places) if mode == "reflect" else last
        places = op("Min", places, image)
    index = op(
        "Min", op("Max", op("Add", places, [inner.delay + kept]), [0]), [kept + inner.steps - 1]
    )
    return op("Gather", line.buffer(inner, kept), index, axis=inner.axis)
