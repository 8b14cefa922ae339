"""Work out how a size grows with the recording, from the arithmetic that makes it.

Sizes are tabled for some thousands of lengths, over which `length // 16000` looks constant. So each
must be a straight line plus a pattern whose period fits in the table. The table then tells of
every length, and arithmetic that leaves this form is refused.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from audionnx.tools.streaming.refusal import NEEDS_THE_LENGTH, STATISTICS, Blocked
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
