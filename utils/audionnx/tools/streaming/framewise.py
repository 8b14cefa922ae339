"""Operators that take one step at a time.

Most treat each step alone: a rule checks that, and says where the time axis goes. LSTM, GRU, RNN
and CumSum also carry a state that sums up the past.
"""

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import attribute, is_used
from audionnx.tools.streaming.signals import (
    ATTENTION,
    FIXED_LENGTH,
    NEEDS_THE_LENGTH,
    POSITIONS,
    STATISTICS,
    Blocked,
    Pairs,
    Signal,
    Size,
    Sizes,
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
from audionnx.tools.streaming.timeline import Timeline

# These make no NaN or Inf out of ordinary numbers.
TAME = frozenset(
    """
    Abs Add AveragePool BatchNormalization Clip Concat Conv ConvTranspose Cos Elu Erf Gather Gelu
    Gemm HardSigmoid HardSwish Identity LeakyRelu MatMul Max Min Mul Neg Pad PRelu Relu Sigmoid Sin
    Slice Split Sub Sum Tanh Transpose
    """.split()
)
OVER_ALL_TIME = "works across the whole recording, so its first result needs the last step"
TIME_AS_CHANNELS = "has weights for each step of time, so it takes one length only"
_FORWARDS = "Train it with bidirectional=False. A convolution before it can give it some lookahead."


def apply(
    line: Timeline, node: ir.Node, given: Sequence[Any], axis: int, **changes: Any
) -> list[Signal]:
    """The node itself on one chunk, once its inputs have waited for each other."""
    if any(isinstance(known, Sizes) for known in given):
        raise Blocked(NEEDS_THE_LENGTH, STATISTICS)
    signals = line.aligned([known for known in given if isinstance(known, Signal)])
    waiting = iter(signals)
    values = [next(waiting).value if isinstance(known, Signal) else known for known in given]
    finite = all(signal.finite for signal in signals) and _is_tame(node, given)
    steady = all(signal.steady for signal in signals)
    return [
        signals[0].computed(value, axis=axis, finite=finite, steady=steady)
        for value in line.build.copy(node, values, **changes)
    ]


def elementwise(line: Timeline, node: ir.Node, *given: Any) -> list[Signal]:
    operands = [known for known in given if known is not None]
    (from_end,) = {known.axis - known.rank for known in operands if isinstance(known, Signal)}
    are_indices = not any(getattr(known, "sources", None) for known in operands)
    if node.op_type == "Clip" and are_indices and any(isinstance(k, Sizes) for k in operands):
        raise Blocked(
            "limits indices to the recording's length, as torch.export does to interpolate",
            "Export with dynamo=False, which writes a Resize. In a mask, leave the limit out.",
        )
    for shape in (offline_shape(known) for known in operands if isinstance(known, ir.Value)):
        if len(shape) >= -from_end and shape[from_end] != 1:
            raise Blocked(f"has an operand of exactly {shape[from_end]} steps", FIXED_LENGTH)
    return apply(line, node, given, max(len(offline_shape(k)) for k in operands) + from_end)


def unchanged(line: Timeline, node: ir.Node, source: Any, *rest: Any) -> Any:
    if node.op_type == "Dropout" and rest[1:] and rest[1] and fixed(rest[1], "a mode").any():
        raise Blocked("is in training mode", "Call eval() before the export.")
    return source


def along_axes(line: Timeline, node: ir.Node, source: Signal, *rest: Any) -> list[Signal]:
    """Normalisations and the like, which mix some axes and keep them all."""
    rank, kind = source.rank, node.op_type
    axis = attribute(node, "axis", -1) % rank
    if kind in ("LayerNormalization", "RMSNormalization"):
        mixed = list(range(axis, rank))
    elif kind in ("InstanceNormalization", "GroupNormalization") or kind.startswith("Global"):
        mixed = list(range(1, rank))
    elif kind == "BatchNormalization":
        mixed = list(range(rank)) if attribute(node, "training_mode", 0) else [1]
    elif kind in ("QuantizeLinear", "DequantizeLinear"):
        mixed = [attribute(node, "axis", 1) % rank] if offline_shape(rest[0]) else []
    elif kind == "DFT":
        given = rest[1] if rest[1:] else None
        default = attribute(node, "axis", 1 if line.build.opset < 20 else -2)
        mixed = [int(default if given is None else fixed(given, "an axis").item()) % rank, rank - 1]
    elif kind == "MeanVarianceNormalization":
        mixed = [axis % rank for axis in attribute(node, "axes", [0, 2, 3])]
    else:
        mixed = {"LRN": [1], "DynamicQuantizeLinear": list(range(rank))}.get(kind, [axis])
    if source.axis in mixed:
        raise Blocked(OVER_ALL_TIME, ATTENTION if "max" in kind else STATISTICS)
    return apply(line, node, [source, *rest], source.axis)


def reduce(line: Timeline, node: ir.Node, source: Signal, axes: Any = None) -> Any:
    if node.op_type.startswith("Arg"):
        mixed = [attribute(node, "axis", 0) % source.rank]
    else:
        mixed = axes_of(node, axes, source.rank)
    if source.axis in mixed or not (mixed or attribute(node, "noop_with_empty_axes", 0)):
        raise Blocked(OVER_ALL_TIME, STATISTICS)
    lost = 0 if attribute(node, "keepdims", 1) else sum(axis < source.axis for axis in mixed)
    return apply(line, node, [source, axes], source.axis - lost)


def product(line: Timeline, node: ir.Node, *given: Any) -> list[Signal]:
    """MatMul, Gemm and Einsum, by the letter that time has in their equation."""
    terms, result = equation(node, [len(offline_shape(k)) for k in given if k is not None])
    pairs = list(zip(terms, given, strict=False))
    letter, *others = {term[known.axis] for term, known in pairs if isinstance(known, Signal)}
    if others or letter not in result:
        raise Blocked(OVER_ALL_TIME, ATTENTION)
    for term, known in pairs:
        for axis in (axis for axis, other in enumerate(term) if other == letter):
            is_time = isinstance(known, Signal) and axis == known.axis
            if not is_time and offline_shape(known)[axis] != 1:
                raise Blocked(TIME_AS_CHANNELS, FIXED_LENGTH)
    return apply(line, node, given, result.index(letter))


def rotary(line: Timeline, node: ir.Node, source: Any, cos: Any, *rest: Any) -> list[Signal]:
    """RotaryEmbedding, if it is given the angles of each step."""
    if not isinstance(cos, Signal):
        raise Blocked("looks up each step's position in a table, which ends", POSITIONS)
    return apply(line, node, [source, cos, *rest], source.axis)


def transpose(line: Timeline, node: ir.Node, source: Signal) -> Signal:
    order = list(attribute(node, "perm", range(source.rank)[::-1]))
    value = line.build.Transpose(source.value, perm=order)
    return source.but(value=value, axis=order.index(source.axis))


def reshape(line: Timeline, node: ir.Node, source: Signal, given: Any = None) -> Signal:
    new = new_shape(node, source, given)
    if sum(map(varies, new)) > 1:  # a -1 beside time is the same at each length that fits
        fits = math.prod(new) == math.prod(offline_shape(source))
        line.require(fits, "fits no length", FIXED_LENGTH)
        new = [
            int(n[line.allowed][0]) if varies(n) and not np.ptp(n[line.allowed]) else n for n in new
        ]
    return reshaped(line, source, new)


def new_shape(node: ir.Node, source: Signal | Pairs, given: Any = None) -> list[Size]:
    """The offline result's shape, for Reshape, Flatten, Squeeze and Unsqueeze."""
    old = offline_shape(source)
    if node.op_type == "Squeeze":
        axes = axes_of(node, given, len(old))
        axes = axes or [axis for axis, size in enumerate(old) if not varies(size) and size == 1]
        return [size for axis, size in enumerate(old) if axis not in axes]
    if node.op_type == "Unsqueeze":
        for axis in sorted(axes_of(node, given, len(old) + fixed(given, "axes").size)):
            old.insert(axis, 1)
        return old
    if node.op_type == "Flatten":
        axis = attribute(node, "axis", 1)
        return [math.prod(old[:axis]), math.prod(old[axis:])]
    new = entries(given, "a shape")
    new = [old[axis] if not varies(size) and size == 0 else size for axis, size in enumerate(new)]
    return [math.prod(old) // -math.prod(new) if not varies(n) and n == -1 else n for n in new]


def reshaped(line: Timeline, source: Signal, new: list[Size]) -> Signal:
    """In memory a signal is rows of time, with steps of some width. Only the width may change."""
    timed = [axis for axis, size in enumerate(new) if varies(size)]
    if source.is_head:
        raise Blocked("reshapes the first steps alone", "Use Pad with mode 'edge' or 'reflect'.")
    if len(timed) != 1:
        raise Blocked("has a shape without exactly one axis that grows with time", FIXED_LENGTH)
    (axis,) = timed
    rows = math.prod(source.shape[: source.axis]) * source.outer
    width, new_width = math.prod(source.shape[source.axis + 1 :]), math.prod(new[axis + 1 :])
    outer, spare = divmod(rows, math.prod(new[:axis]))
    if (
        source.steady
        and spare
        and (array := source.value.const_value)
        and not np.ptp(array.numpy())
    ):
        sizes = [line.steps_in(size) if varies(size) else size for size in new]
        value = line.build.reshape(source.value, sizes)
        return source.but(value=value, axis=axis, length=new[axis], outer=1, delay=0)
    if spare:
        raise Blocked(
            "cuts the recording into a fixed number of long parts",
            "Cut it into frames of a fixed size instead, with the frames' axis first.",
        )
    if width != new_width and source.edges:
        raise NeedsEdges
    steps = line.divide(source.steps * width, new_width)
    length = source.length * width // new_width
    fits = (source.length * width % new_width == 0) & (length * outer == new[axis])
    line.require(fits, "has a shape that fits no length", FIXED_LENGTH)
    unit = new_width // math.gcd(width, new_width)  # a frame must not straddle two calls
    source = line.delayed(source, -(-source.delay // unit) * unit)
    value = line.build.reshape(source.value, [*new[:axis], outer * steps, *new[axis + 1 :]])
    return source.but(
        value=value,
        axis=axis,
        length=length,
        outer=outer,
        delay=source.delay * width // new_width,
        steady=source.steady and width == new_width,
    )


def depth_to_space(line: Timeline, node: ir.Node, source: Signal) -> list[Signal]:
    if source.axis == 1:
        raise Blocked(TIME_AS_CHANNELS, FIXED_LENGTH)
    factor = attribute(node, "blocksize") if source.axis else 1
    (made,) = apply(line, node, [source], source.axis)
    return [made.but(length=made.length * factor, delay=made.delay * factor, steady=False)]


class NeedsEdges(Exception):
    """This rule cannot leave a reflection for a later window to fill in."""


def _is_tame(node: ir.Node, given: Sequence[Any]) -> bool:
    return node.op_type in TAME or (node.op_type == "Div" and isinstance(given[1], ir.Value))


def equation(node: ir.Node, ranks: list[int]) -> tuple[list[str], str]:
    """Each input's letters, and the result's. Capitals stand for the axes that broadcast."""

    def batch(count: int) -> str:
        return string.ascii_uppercase[: max(count, 0)][::-1]

    if node.op_type == "Gemm":
        left = "km" if attribute(node, "transA", 0) else "mk"
        right = "nk" if attribute(node, "transB", 0) else "kn"
        return [left, right, *("mn"[2 - rank :] for rank in ranks[2:])], "mn"
    if node.op_type == "MatMul":
        left, right = "mk" if ranks[0] > 1 else "k", "kn" if ranks[1] > 1 else "k"
        result = batch(max(ranks) - 2) + (left + right).replace("k", "")
        return [batch(ranks[0] - 2) + left, batch(ranks[1] - 2) + right], result
    text = attribute(node, "equation").replace(" ", "")
    if text != text.lower():
        raise Blocked("has capitals in its equation", "Write it in small letters.")
    inputs, arrow, result = text.partition("->")
    if not arrow:
        result = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    given = list(zip(inputs.split(","), ranks, strict=True))
    most = max(rank - len(term) + 3 if "..." in term else 0 for term, rank in given)
    terms = [term.replace("...", batch(rank - len(term) + 3)) for term, rank in given]
    return terms, result.replace("...", batch(most))


def recur(line: Timeline, node: ir.Node, source: Any, *rest: Any) -> list[Signal]:
    given = [source, *rest, *[None] * 7][: 8 if node.op_type == "LSTM" else 6]
    if not isinstance(source, Signal) or source.axis == 2:
        raise Blocked(TIME_AS_CHANNELS, FIXED_LENGTH)
    batch_first = attribute(node, "layout", 0)
    if source.axis != batch_first:  # time is the batch, and the layer runs across frequency
        steps, *lasts = apply(line, node, given, source.axis)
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
        return apply(line, node, [source, axis], source.axis)
    if attribute(node, "reverse", 0):
        raise Blocked("sums from the recording's end backwards", "Sum forwards.")
    on_own_axis(source)
    source, build = line.masked(source, 0, True, False), line.build
    shape, steps = source.shape, source.steps
    shape[source.axis] = 1
    total = build.state(shape, dtype_of(source.value), primed=source.delay < 0)
    # Adding in the offline order gives the offline rounding, which an oscillator's phase needs.
    terms = build.Concat(total.before, source.value, axis=source.axis)
    sums = build.CumSum(terms, axis)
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
    firsts = [build.value(np.zeros(shape, dtype)) if f is None else f for f in given[5:7]]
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
    value = build.Concat(*pieces, axis=axis) if start else pieces[0]
    return source.computed(value, finite=source.finite, steady=False)
