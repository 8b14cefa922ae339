"""LSTM, GRU, RNN and CumSum, whose state sums up all of the past."""

from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import attribute, is_used
from audionnx.tools.streaming import framewise
from audionnx.tools.streaming.builder import array_of, dtype_of, shape_of
from audionnx.tools.streaming.refusal import FIXED_LENGTH, Blocked
from audionnx.tools.streaming.signals import Signal, entries, fixed
from audionnx.tools.streaming.timeline import Timeline
from audionnx.tools.streaming.windows import on_own_axis

_FORWARDS = "Train it with bidirectional=False. A convolution before it can give it some lookahead."


def recur(line: Timeline, node: ir.Node, source: Any, *rest: Any) -> list[Signal]:
    given = [source, *rest, *[None] * 7][: 8 if node.op_type == "LSTM" else 6]
    if not isinstance(source, Signal) or source.axis == 2:
        raise Blocked(framewise.TIME_AS_CHANNELS, FIXED_LENGTH)
    batch_first = attribute(node, "layout", 0)
    if source.axis != batch_first:  # time is the batch, and the layer runs across frequency
        steps, *lasts = framewise.apply(line, node, given, source.axis)
        return [steps.but(axis=0 if batch_first else 2), *lasts]
    if (direction := attribute(node, "direction", "forward")) != "forward":
        raise Blocked(f"is {direction}, so its first result needs the last step", _FORWARDS)
    if any(map(is_used, node.outputs[1:])):
        raise Blocked(
            "gives its last hidden state, which exists only at the recording's end",
            "Use its output at every step. If the model has state inputs, it streams as it is.",
        )
    if any(isinstance(known, Signal) for known in rest):
        raise Blocked("takes its weights or first state from the recording")
    for length in entries(given[4], "sequence lengths"):
        line.require(length == source.length, "stops at a fixed step", FIXED_LENGTH)
    given[4] = None
    on_own_axis(source)
    return [_forwards(line, node, line.without_nan(source), given)]


def running_sum(line: Timeline, node: ir.Node, source: Signal, axis: Any) -> Any:
    if fixed(axis, "an axis").item() % source.rank != source.axis:
        return framewise.apply(line, node, [source, axis], source.axis)
    if attribute(node, "reverse", 0):
        raise Blocked("sums from the recording's end backwards", "Sum forwards.")
    on_own_axis(source)
    source, build = line.masked(source, 0, True, False), line.build
    shape, steps = source.shape, source.steps
    shape[source.axis] = 1
    total = build.state(shape, dtype_of(source.value), primed=source.delay < 0)
    # Adding in the offline order gives the offline rounding, which an oscillator's phase needs.
    terms = build.op("Concat", total.before, source.value, axis=source.axis)
    sums = build.op("CumSum", terms, axis)
    total.after = build.cut(sums, source.axis, steps, steps + 1)
    first = 0 if attribute(node, "exclusive", 0) else 1
    value = build.cut(sums, source.axis, first, first + steps)
    return source.computed(value, finite=source.finite, steady=False)


def _forwards(line: Timeline, node: ir.Node, source: Signal, given: list[Any]) -> Signal:
    """After lookahead the recording starts inside a chunk. The layer is run in two parts there,
    so that the junk before the start can be wiped from its state."""
    build, axis, dtype = line.build, source.axis, dtype_of(source.value)
    shape = source.shape
    shape[axis], shape[2] = 1, shape_of(given[2])[2]
    firsts = [build.constant(np.zeros(shape, dtype)) if f is None else f for f in given[5:7]]
    states = [build.state(shape, dtype, primed=source.delay < 0) for _ in firsts]
    call, start = divmod(source.delay, source.steps)
    line.note(source)
    hidden, pieces = [state.before for state in states], []
    for begin, stop in [(0, start), (start, source.steps)][not start :]:
        for index, first in enumerate(firsts if begin == start else ()):
            array = array_of(first)
            if source.delay or array is None or array.any():
                hidden[index] = line.restarted(hidden[index], first, call)
        inputs = [build.cut(source.value, axis, begin, stop), *given[1:5], *hidden, *given[7:]]
        piece, *hidden = build.multi(node.op_type, inputs, node.attributes, 1 + len(states))
        pieces.append(piece)
    for state, last in zip(states, hidden, strict=True):
        state.after = last
    value = build.op("Concat", *pieces, axis=axis) if start else pieces[0]
    return source.computed(value, finite=source.finite, steady=False)
