"""Which sizes at a node must be equal, and the input or the constant that set each of them.

A size moves between two forms: the length of an axis, and a number in a small tensor. Shape
turns the first into the second; Reshape, Expand, Range and their like turn it back.
"""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from audionnx.core.errors import logged
from audionnx.core.nodes import attribute
from audionnx.verify.trace import Step, Value

WINDOWED = {"AveragePool", "Conv", "ConvInteger", "LpPool", "MaxPool", "QLinearConv", "STFT"}
_KEEP_AXES = WINDOWED | {"ConvTranspose", "DFT", "Pad", "Resize", "Slice", "Split", "Tile", "TopK"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Clip", "Where"}
BROADCASTING = re.compile(
    r"Add|Sub|Mul|Div|Mod|Pow|M(in|ax|ean)|Sum|And|Or|Xor|Equal|(Greater|Less)(OrEqual)?|Where"
    r"|PRelu|LayerNormalization"
)
Gaps = list[tuple[int, int]]  # pairs of sizes that should have been equal


@dataclass(frozen=True)
class Size:
    """Axis `index` of a value, or with `is_axis` false, the number at that flat index."""

    value: Value
    index: int
    is_axis: bool = True

    @property
    def number(self) -> Any:
        return (self.value.shape if self.is_axis else self.value.numbers)[self.index]


def lineage(size: Size) -> list[Size]:
    """`size`, and each size that it came from. It ends at an input, at a constant, or at a node
    that works the size out from the data."""
    chain = [size]
    while earlier := _earlier(chain[-1]):
        chain.append(earlier)
    return chain


def values_of(chain: list[Size]) -> list[Value]:
    return [size.value for size in chain]


def _earlier(size: Size) -> Size | None:
    value = size.value
    if value.source:  # a loop stacks its outputs along a new first axis
        added = len(value.shape) - len(value.source.shape)
        if not added and value.shape == value.source.shape:
            return Size(value.source, size.index, size.is_axis)
        return Size(value.source, size.index - 1) if added and size.is_axis and size.index else None
    if not value.step or not (data := value.step.input(0)):
        return None
    return (_earlier_axis if size.is_axis else _earlier_number)(size, value.step, data)


def _number(value: Value | None, index: int) -> Size | None:
    return Size(value, index % len(value.numbers), False) if value and value.numbers else None


def _earlier_axis(size: Size, step: Step, data: Value) -> Size | None:
    axis, rank, second = size.index, len(size.value.shape), step.input(1)
    if step.op == "ConstantOfShape":
        return _number(data, axis)
    if step.op == "Range":
        return _number(second, 0)
    if step.op == "Transpose":
        return Size(data, attribute(step.node, "perm", range(rank)[::-1])[axis])
    if step.op in ("Reshape", "Expand") and second and rank - axis <= len(second.numbers):
        asked = _number(second, axis - rank)
        if asked and asked.number == size.number and (step.op == "Reshape" or size.number != 1):
            return asked
    if step.op == "Resize" and (asked := _number(step.input(3), axis - rank)):
        return asked
    if step.op == "Slice" and (ends := step.input(2)):
        axes = listed.numbers if (listed := step.input(3)) else range(len(ends.numbers))
        for position, (sliced, end) in enumerate(zip(axes, ends.numbers, strict=False)):
            if sliced % rank == axis and 0 <= end <= data.shape[axis]:  # else the end was clamped
                return _number(ends, position)
    if step.op in ("Conv", "ConvTranspose") and axis == 1 and second:
        return Size(second, int(step.op == "ConvTranspose"))
    if step.op in _KEEP_AXES and axis < len(data.shape):
        return Size(data, axis)
    others = [Size(v, i) for v in size.value.parents for i in range(len(v.shape))]
    if step.op == "Concat":
        parts = [other for other in others if other.index == axis]
        return max(parts, key=lambda part: (not part.value.constant, part.number), default=None)
    if equal := [other for other in others if other.number == size.number]:
        return min(
            equal, key=lambda o: (len(o.value.shape) - o.index != rank - axis, o.value.constant)
        )
    if step.op in ("Reshape", "Flatten"):
        merged = [o for o in others if o.value is data and o.number not in size.value.shape]
        return max(merged, key=lambda other: other.number or math.inf, default=None)
    return None


def _earlier_number(size: Size, step: Step, data: Value) -> Size | None:
    index, second = size.index, step.input(1)
    if step.op == "Shape":
        return Size(data, range(len(data.shape))[attribute(step.node, "start", 0) :][index])
    if step.op == "Size" and data.shape:
        return Size(data, data.shape.index(max(data.shape)))
    if step.op == "Concat" and len(size.value.shape) == 1:
        for part in size.value.parents:
            if index < part.shape[0]:
                return _number(part, index)
            index -= part.shape[0]
    if step.op == "Gather" and data.constant and second and not second.constant:
        return None  # a look-up in a table: the index decides, not the table
    if step.op in ("Gather", "Slice") and len(data.shape) == 1 and second and second.numbers:
        picked = second.numbers[index] if step.op == "Gather" else second.numbers[0] + index
        if (earlier := _number(data, picked)) and earlier.number == size.number:
            return earlier
    if step.op in _ARITHMETIC:
        operands = size.value.parents[step.op == "Where" :]
        options = [option for value in operands if (option := _number(value, index))]
        if step.op in ("Min", "Max", "Clip", "Where"):
            options = [option for option in options if option.number == size.number] or options
        return max(options, key=lambda o: (not o.value.constant, abs(o.number)), default=None)
    if len(data.numbers) == len(size.value.numbers) and step.op not in ("Transpose", "Slice"):
        return _number(data, index)
    options = [Size(data, position, False) for position in range(len(data.numbers))]
    return max(options, key=lambda o: (o.number == size.number, abs(o.number)), default=None)


def clashing(step: Step) -> list[tuple[Size, Size]]:
    """The sizes at a node that must be equal, and are not."""
    with logged("The node breaks its own definition", ArithmeticError, LookupError, TypeError):
        return [(a, b) for a, b, factor in pairs_at(step) if factor == 1 and a.number != b.number]
    return []


def mismatches(step: Step) -> Gaps:
    """Pairs of sizes at a failing node, one of which would have to change."""
    data, second = step.input(0), step.input(1)
    found: Gaps = []
    with logged("The node breaks its own definition", ArithmeticError, LookupError, TypeError):
        found += [(a.number, b.number * factor) for a, b, factor in pairs_at(step)]
        if data and second and step.op == "Reshape":
            asked = [data.shape[i] if n == 0 else n for i, n in enumerate(second.numbers)]
            if -1 not in asked:
                found.append((math.prod(data.shape), math.prod(asked)))
            unused = [size for size in data.shape if size > 1 and size not in asked]
            found += itertools.product(unused, [n for n in asked if n > 1 and n not in data.shape])
        elif data and second and step.op == "Split":
            found.append((data.shape[attribute(step.node, "axis", 0)], sum(second.numbers)))
        elif data and second and step.op.startswith(("Gather", "Scatter")):
            found.append((data.shape[attribute(step.node, "axis", 0)], int(second.high) + 1))
    return list(dict.fromkeys((int(a), int(b)) for a, b in found if a != b))


def pairs_at(step: Step) -> Iterator[tuple[Size, Size, int]]:
    """Pairs of sizes of which the first must equal the second times a factor."""
    given = [value for value in step.inputs if value]
    if len(given) < 2:
        return
    a, b = given[:2]
    op, ranks = step.op, (len(a.shape), len(b.shape))
    if op == "Concat":
        for other in (value for value in given[1:] if len(value.shape) == ranks[0] > 0):
            joined = attribute(step.node, "axis") % ranks[0]
            yield from ((Size(a, i), Size(other, i), 1) for i in range(ranks[0]) if i != joined)
    elif op == "MatMul" and min(ranks) > 0:
        yield Size(a, ranks[0] - 1), Size(b, max(0, ranks[1] - 2)), 1
        yield from _broadcast(a, b, skip=2)
    elif op == "Gemm" and ranks == (2, 2):
        turned = [attribute(step.node, name, 0) for name in ("transA", "transB")]
        yield Size(a, 1 - turned[0]), Size(b, turned[1]), 1
    elif op == "Conv" and ranks[0] == ranks[1]:
        yield Size(a, 1), Size(b, 1), attribute(step.node, "group", 1)
    elif op in ("ConvTranspose", "BatchNormalization", "InstanceNormalization") and ranks[0] > 2:
        yield Size(a, 1), Size(b, 0), 1
    elif op in ("GRU", "LSTM", "RNN") and ranks == (3, 3):
        yield Size(a, 2), Size(b, 2), 1
        for state in (value for value in step.inputs[5:7] if value and len(value.shape) == 3):
            yield Size(a, 1), Size(state, 1), 1
            yield Size(state, 2), Size(given[2], 2), 1
            yield Size(state, 0), Size(b, 0), 1
        if (lengths := step.input(4)) and lengths.numbers and lengths.high > a.shape[0]:
            yield Size(a, 0), Size(lengths, lengths.numbers.index(lengths.high), False), 1
    elif op == "Expand":
        for back in range(1, min(ranks[0], len(b.numbers)) + 1):
            if 1 not in (a.shape[-back], b.numbers[-back]):
                yield Size(a, ranks[0] - back), Size(b, len(b.numbers) - back, False), 1
    elif BROADCASTING.fullmatch(op):
        for pair in itertools.combinations(given, 2):
            yield from _broadcast(*pair)


def _broadcast(a: Value, b: Value, skip: int = 0) -> Iterator[tuple[Size, Size, int]]:
    for back in range(skip + 1, min(len(a.shape), len(b.shape)) + 1):
        if 1 not in (a.shape[-back], b.shape[-back]):
            yield Size(a, len(a.shape) - back), Size(b, len(b.shape) - back), 1
