"""Follow an exporter's arithmetic on shapes, and the tensors that it makes from them.

Sizes are tabled for some thousands of lengths, over which `length // 16000` looks constant. So each
must be a straight line plus a pattern whose period fits in the table. The table then tells of
every length, and arithmetic that leaves this form is refused.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import ELEMENTWISE, MOVES, attribute
from audionnx.graph.fold import evaluated
from audionnx.tools.streaming.signals import (
    NEEDS_THE_LENGTH,
    STATISTICS,
    Blocked,
    Known,
    Signal,
    Size,
    Sizes,
    array_of,
    entries,
    fixed,
    offline_shape,
    varies,
)
from audionnx.tools.streaming.timeline import Timeline

FLAT = Fraction(0)
_PICKS = ("Clip", "Max", "Min", "Relu")
_TRUE_IF_EQUAL = ("Equal", "GreaterOrEqual", "LessOrEqual")


class Operand(NamedTuple):
    """One number at each tabled length, and its mean rise for each step of the recording."""

    values: np.ndarray
    slope: Fraction

    @property
    def is_constant(self) -> bool:
        return not self.slope and self.values.min() == self.values.max()


def as_fraction(number: np.generic) -> Fraction:
    """The simple fraction that a float stands for, such as 1/3, or else its exact value."""
    exact = Fraction(number.item())
    simple = exact.limit_denominator(4096)
    return simple if number.dtype.type(float(simple)) == number else exact


def slope_of(
    line: Timeline, kind: str, operands: Sequence[Operand], result: np.ndarray
) -> Fraction:
    """The slope of an elementwise operator's result. Any rounding lengthens `line.period`."""
    slopes = [operand.slope for operand in operands]
    if not any(slopes):
        return FLAT
    if kind in ("Add", "Sum"):
        return sum(slopes, FLAT)
    if kind == "Sub":
        return slopes[0] - slopes[1]
    if kind == "Neg":
        return -slopes[0]
    if kind == "Where" and (operands[0].is_constant or slopes[1] == slopes[2]):
        return slopes[1] if operands[0].values[0] else slopes[2]
    if kind == "Abs" or kind in _PICKS or result.dtype == bool or kind == "Sign":
        return _ordered(line, kind, operands, result)
    if kind == "Cast" and result.dtype.itemsize >= 4:
        return slopes[0] if result.dtype.kind == "f" else line.rounded(slopes[0])
    if kind in ("Ceil", "Floor"):
        return line.rounded(slopes[0])
    if kind == "Round":  # halves go to the even side
        return 2 * line.rounded(slopes[0] / 2)
    if kind == "Mul":
        factor, other = sorted(operands, key=lambda operand: not operand.is_constant)
        if factor.is_constant:
            return other.slope * as_fraction(factor.values[0])
    if kind in ("Div", "Mod"):
        return _divided(line, kind, *operands, is_whole=result.dtype.kind != "f")
    raise Blocked(NEEDS_THE_LENGTH, STATISTICS)


def _divided(
    line: Timeline, kind: str, above: Operand, below: Operand, *, is_whole: bool
) -> Fraction:
    if below.slope:
        ratio = above.slope / below.slope
        cancels = np.array_equal(above.values, below.values * float(ratio))
        if cancels and (kind == "Div" or ratio.denominator == 1):
            return FLAT
    if not below.is_constant:
        raise Blocked(NEEDS_THE_LENGTH, STATISTICS)
    slope = above.slope / as_fraction(below.values[0])
    if kind == "Div" and not is_whole:
        return slope
    if above.values[0] * above.slope < 0:  # it changes sign later, and then rounds the other way
        line.compared(above.values, above.slope)
    line.rounded(slope)
    return slope if kind == "Div" else FLAT


def _ordered(
    line: Timeline, kind: str, operands: Sequence[Operand], result: np.ndarray
) -> Fraction:
    """A comparison, or a choice of the larger. It must come out alike for all long recordings."""
    if len(operands) == 1:
        operands = [*operands, Operand(np.zeros(result.shape), FLAT)]
    is_choice = kind == "Abs" or kind in _PICKS
    tie_differs = not is_choice and result[0] != (kind in _TRUE_IF_EQUAL)
    for index, one in enumerate(operands):
        for other in operands[:index]:
            gap = one.values.astype(np.float64) - other.values
            line.compared(gap, one.slope - other.slope, tie_differs=tie_differs)
    if kind == "Abs":
        return operands[0].slope if operands[0].values[0] >= 0 else -operands[0].slope
    if is_choice:
        return next(operand.slope for operand in operands if operand.values[0] == result[0])
    return FLAT


def shape(line: Timeline, node: ir.Node, source: Known) -> Known:
    sizes = offline_shape(source)
    if node.op_type == "Size":
        return _product(line, sizes, keep=False)
    sizes = sizes[attribute(node, "start", 0) : attribute(node, "end")]
    if not any(map(varies, sizes)):
        return line.build.value(np.array(sizes, np.int64))
    return line.sizes(sizes)


def arithmetic(line: Timeline, node: ir.Node, *given: Any) -> Known:
    """A node whose inputs are sizes and constants."""
    if node.op_type in ELEMENTWISE:
        return _elementwise(line, node, [None if k is None else _as_sizes(k) for k in given])
    is_longest = node.op_type == "ReduceMax" and offline_shape(given[0]) == [1]  # of one recording
    if is_longest or (node.op_type == "ReduceProd" and len(offline_shape(given[0])) == 1):
        return _product(line, entries(given[0], "sizes"), keep=attribute(node, "keepdims", 1))
    if node.op_type not in MOVES - {"Pad", "Split", "ScatterND", "ScatterElements"}:
        raise Blocked(NEEDS_THE_LENGTH, STATISTICS)
    # The node moves row numbers, and the rows follow.
    data = len(given) if node.op_type == "Concat" else 1
    rows: list[np.ndarray] = []
    slopes: list[Fraction] = []
    arrays: list[np.ndarray | None] = []
    for sizes in map(_as_sizes, given[:data]):
        shape = sizes.slopes.shape
        arrays.append(np.asarray(np.arange(sizes.slopes.size).reshape(shape) + len(rows)))
        table = np.broadcast_to(sizes.table, (*shape, line.lengths.size))
        rows += list(table.reshape(-1, line.lengths.size))
        slopes += list(sizes.slopes.flat)
    arrays += [None if known is None else fixed(known, "indices") for known in given[data:]]
    moved = evaluated(node, arrays, line.build.opset)[0]
    return _known(line, np.stack(rows)[moved], np.asarray(np.array(slopes)[moved]))


def _elementwise(line: Timeline, node: ir.Node, given: list[Sizes | None]) -> Known:
    present = [sizes for sizes in given if sizes is not None]
    if node.op_type == "Div" and present[0].table.dtype.kind == "i":
        table = np.trunc(present[0].table / present[1].table).astype(present[0].table.dtype)
    else:
        tables = [None if sizes is None else sizes.table for sizes in given]
        table = evaluated(node, tables, line.build.opset)[0]
    slopes = np.full(table.shape[:-1], FLAT)
    for entry in np.ndindex(slopes.shape):
        operands = [
            Operand(
                np.broadcast_to(sizes.table, table.shape)[entry],
                np.broadcast_to(sizes.slopes, slopes.shape).item(entry),
            )
            for sizes in present
        ]
        slopes[entry] = slope_of(line, node.op_type, operands, table[entry])
    return _known(line, table, slopes)


def _product(line: Timeline, factors: list[Size], *, keep: bool) -> Known:
    if sum(map(varies, factors)) > 1 or np.asarray(math.prod(factors)).dtype.kind == "f":
        raise Blocked(NEEDS_THE_LENGTH, STATISTICS)
    product = line.sizes([math.prod(factors)])
    if keep:
        return _known(line, product.table, product.slopes)
    return _known(line, product.table[0], product.slopes.reshape(()))


def filled(line: Timeline, node: ir.Node, sizes: Known) -> Known:
    """ConstantOfShape, such as the zeros that an RNN across frequency starts from."""
    fill = attribute(node, "value")
    value = np.zeros((), np.float32) if fill is None else fill.numpy().reshape(())
    return spread(line, line.build.value(value), entries(sizes, "a shape"))


def expand(line: Timeline, node: ir.Node, source: Signal | Sizes | ir.Value, sizes: Known) -> Known:
    target = entries(sizes, "a shape")
    if isinstance(source, Sizes):
        return arithmetic(line, node, source, sizes)
    if isinstance(source, ir.Value):
        return spread(line, source, target)
    target = [1] * (source.rank - len(target)) + target
    axis = source.axis + len(target) - source.rank
    counts = [size if old == 1 else 1 for size, old in zip(target, source.shape, strict=False)]
    counts[source.axis] = target[axis]
    if len(target) == source.rank and (copies := _repeated(node, source, counts)):
        return copies
    if varies(target[axis]) or target[axis] != 1:
        same = target[axis] == source.length * source.outer
        line.require(same, "stretches one step over the recording", "Pad with mode 'edge'.")
    _refuse_copies(source)
    target[axis] = 1
    target = [line.single(size, "a second axis") for size in target]
    return source.but(value=line.build.Expand(source.value, target), axis=axis)


def tile(line: Timeline, node: ir.Node, source: Signal | Sizes | ir.Value, repeats: Known) -> Known:
    counts = entries(repeats, "repeats")
    if isinstance(source, Sizes):
        return arithmetic(line, node, source, repeats)
    if isinstance(source, ir.Value):
        once = line.build.Tile(source, [1 if varies(count) else count for count in counts])
        return spread(line, once, [count if varies(count) else 1 for count in counts])
    counts = [line.single(count, "a number of repeats") for count in counts]
    if copies := _repeated(node, source, counts):
        return copies
    if counts[source.axis] != 1:
        raise Blocked("repeats a stretch of time", "To repeat each step, use a nearest Resize.")
    _refuse_copies(source)
    return source.but(value=line.build.Tile(source.value, counts))


def spread(line: Timeline, value: ir.Value, target: list[Size]) -> Known:
    """A value without time, broadcast to a shape that may have it."""
    timed = [place for place, size in enumerate(target) if varies(size)]
    if not timed:
        return line.build.Expand(value, np.array(target, np.int64))
    length, from_end = target[timed[0]], timed[0] - len(target)
    own = offline_shape(value)
    if len(own) >= -from_end and own[from_end] != 1:
        raise Blocked("repeats a pattern along time")
    sizes = [line.steps_in(size) if varies(size) else size for size in target]
    made = line.build.Expand(value, sizes)
    array = array_of(made)
    finite = array is not None and bool(np.isfinite(array).all())
    return Signal(made, max(len(own), len(target)) + from_end, length, finite=finite, steady=True)


def only_joined(node: ir.Node) -> bool:
    """Whether a node's result goes nowhere but into a Concat, perhaps repeated on the way."""
    users = node.outputs[0].consumers()
    return not node.outputs[0].is_graph_output() and all(
        user.op_type in ("Concat", "Shape")
        or (user.op_type in ("Tile", "Expand") and only_joined(user))
        for user in users
    )


def _repeated(node: ir.Node, source: Signal, counts: list[Size]) -> Signal | None:
    """The first or last step, repeated as padding."""
    is_one_step = source.is_head and source.length[0] == 1 and only_joined(node)
    if not is_one_step or any(map(varies, counts)) or math.prod(counts) != counts[source.axis]:
        return None
    return source.but(
        length=source.length * math.prod(counts), copy_of=source.copy_of or (0, source)
    )


def _refuse_copies(source: Signal) -> None:
    if source.copy_of:
        raise Blocked("repeats one step across the channels", "Use Pad with mode 'edge'.")


def _as_sizes(known: Known) -> Sizes:
    if isinstance(known, Sizes):
        return known
    if (array := array_of(known)) is None or array.size > 256:
        raise Blocked(NEEDS_THE_LENGTH, STATISTICS)
    return Sizes(array[..., None], np.full(array.shape, FLAT))


def _known(line: Timeline, table: np.ndarray, slopes: np.ndarray) -> Known:
    taken = table if line.allowed.all() else table[..., line.allowed]
    if not any(slopes.flat) and (taken == taken[..., :1]).all():
        return line.build.value(taken[..., 0])
    return Sizes(table, slopes)
