"""Prove from a mask's arithmetic which steps it hides, however long the recording.

Running a mask shows little: a global step every 1,000 looks like a band for the first 999. So a
position here is a formula, `a + b * u + c * v`, that stands for every whole `u` and `v` from 0 up.
Each operator turns its inputs' lower and upper formulas into those of its result. An operator
without a rule may give anything, so what cannot be proved is refused.
"""

import functools
import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import attribute
from audionnx.tools.streaming.signals import QUERY, Pairs, Signal, array_of, dtype_of
from audionnx.tools.streaming.timeline import Timeline

HIDDEN = -900.0  # a score this low gets no weight from a Softmax
HUGE = 1e8  # in a mask, such a number stands for infinity
USUAL_SCORE = 100.0  # the size of q @ k, which a mask has to outweigh

_KEEP_VALUES = ("Expand", "Flatten", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze")


class Bound(NamedTuple):
    """Two formulas that a value lies between. The last axis of each holds `a`, `b` and `c`."""

    low: np.ndarray
    high: np.ndarray

    @property
    def least(self) -> np.ndarray:
        return np.where((self.low[..., 1:] >= 0).all(-1), self.low[..., 0], -np.inf)

    @property
    def most(self) -> np.ndarray:
        return -(-self).least

    def __neg__(self) -> "Bound":
        return Bound(-self.high, -self.low)

    def plus(self, other: "Bound") -> "Bound":
        """Minus infinity wins, as a mask does over any score."""
        high = _or_else(self.high + other.high, -np.inf)
        high[high[..., 0] == -np.inf, 1:] = 0
        return Bound(_or_else(self.low + other.low, -np.inf), high)

    def times(self, other: "Bound", apply: Any = np.multiply) -> "Bound":
        factors = other.least[..., None], other.most[..., None]
        corners = [_or_else(apply(formula, factor), 0) for formula in self for factor in factors]
        return Bound(functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners))

    def maximum(self, other: "Bound") -> "Bound":
        """Either lower formula would hold. The one that is larger in the long run says more."""
        gain = self.low - other.low
        rise = gain[..., 1:].sum(-1)
        is_ahead = np.where((rise == 0) | np.isinf(gain[..., 0]), gain[..., 0], rise) > 0
        low = np.where(is_ahead[..., None], self.low, other.low)
        return Bound(low, np.maximum(self.high, other.high))

    def minimum(self, other: "Bound") -> "Bound":
        return -(-self).maximum(-other)


def between(least: Any, most: Any) -> Bound:
    return Bound(*(_formula(np.asarray(end, float), 0, 0) for end in (least, most)))


def where(yes: np.ndarray, no: np.ndarray, one: Bound, other: Bound) -> Bound:
    """`one` where a condition surely holds, `other` where it surely fails, and else either."""
    either = np.minimum(one.low, other.low), np.maximum(one.high, other.high)
    choices = zip(one, other, either, strict=True)
    return Bound(
        *(np.where(yes[..., None], a, np.where(no[..., None], b, c)) for a, b, c in choices)
    )


ZERO, ONE = Bound(np.zeros(3), np.zeros(3)), Bound(np.eye(3)[0], np.eye(3)[0])


class Bounds:
    """The bounds of tensors, at pairs of positions that both move on by `stride * u`.

    `queries` and `keys` are the first positions. With `apart`, the later one also moves on by `v`.
    With `rough`, scores are taken to be of a usual size, and a huge number to be infinite.
    """

    def __init__(
        self,
        line: Timeline,
        queries: Any,
        keys: Any,
        stride: int,
        *,
        rough: bool,
        apart: bool = False,
    ) -> None:
        early = np.minimum(np.minimum(queries, keys), 0) // stride * stride  # none is below zero
        self._queries = _formula(queries - early, stride, apart & np.greater(queries, keys))
        self._keys = _formula(keys - early, stride, apart & np.greater(keys, queries))
        self._line, self._rough = line, rough
        self._found: dict[object, Bound] = {}
        self.period = 1  # strides after which every rounding repeats
        self.opaque: ir.Node | None = None  # the first node on positions that has no rule here
        self.reads_data = False  # whether any input counts, other than through scores

    def of(self, known: Any, roles: tuple[str, ...]) -> Bound:
        """`roles` says, for each time axis of the tensor, whether it counts queries or keys."""
        if (known, roles) not in self._found:
            with np.errstate(all="ignore"):
                self._found[known, roles] = self._derived(known, roles) or self._anything(known)
        return self._found[known, roles]

    def _anything(self, known: Any) -> Bound:
        value = getattr(known, "value", known)
        if value in self._line.build.fed:
            self.reads_data = True
        elif isinstance(known, Pairs) or known in self._line.origins:
            node = known.node if isinstance(known, Pairs) else self._line.origins[known][0]
            self.opaque = self.opaque or node
        is_bool = isinstance(value, ir.Value) and dtype_of(value).kind == "b"
        return between(0, 1) if is_bool else between(-np.inf, np.inf)

    def _derived(self, known: Any, roles: tuple[str, ...]) -> Bound | None:
        if isinstance(known, Pairs):
            return self._result(known, known.node, known.operands(roles), roles)
        if isinstance(known, Signal) and known in self._line.origins:
            node, given = self._line.origins[known]
            signals = [other for other in (known, *given) if isinstance(other, Signal)]
            if all(s.outer == 1 and s.steps == known.steps for s in signals):
                return self._result(known, node, [(other, roles) for other in given], roles)
        return self._constant(array_of(known))

    def _constant(self, array: np.ndarray | None) -> Bound | None:
        if array is None or not array.size:
            return None
        ends = np.array([array.min(), array.max()], float)
        if self._rough and array.dtype.kind == "f":
            ends = np.where(np.abs(ends) < HUGE, ends, ends * np.inf)
        return between(*ends)

    def _result(self, known: Any, node: ir.Node, operands: list[Any], roles: Any) -> Bound | None:
        kind, dtype = node.op_type, dtype_of(known.value)
        if kind == "CastLike":
            kind, operands = "Cast", operands[:1]
        if kind in ("Einsum", "GatherElements", "Gemm", "MatMul"):
            is_score = self._rough and isinstance(known, Pairs) and dtype.kind == "f"
            return between(-USUAL_SCORE, USUAL_SCORE) if is_score else None
        if kind == "ConstantOfShape":
            fill = attribute(node, "value")
            return ZERO if fill is None else self._constant(fill.numpy())
        if kind in _KEEP_VALUES or (kind == "Gather" and not isinstance(operands[0][0], Signal)):
            return self.of(*operands[0])
        if kind not in _ARITHMETIC:
            return None
        x = self.of(*operands[0])
        rest: list[Any] = [value and self.of(value, own) for value, own in operands[1:]]
        if kind == "Range":
            position = self._queries if roles == (QUERY,) else self._keys
            return Bound(position, position).times(rest[1]).plus(x)
        if kind in ("EyeLike", "Trilu"):
            distance = (self._keys - self._queries) * (1 if roles[0] == QUERY else -1)
            if kind == "EyeLike":
                k = attribute(node, "k", 0)
                return _zero(_gap(Bound(distance, distance), between(k, k)))
            beyond = Bound(distance, distance).plus(-([*rest, None][0] or ZERO))
            outside = _negative(beyond if attribute(node, "upper", 1) else -beyond)
            return _where(outside, ZERO, x)
        if kind == "Softmax":
            is_over_time = isinstance(known, Pairs) and known.is_softmax_over_time
            return between(0, (x.most > HIDDEN) | (not is_over_time))
        if kind == "Cast" and dtype.kind == "b":
            return _not(_zero(x))
        if kind == "Cast" and dtype.itemsize < 4 and np.any(x.high[..., 1:]):
            return None  # so small a type cannot count on
        if kind in ("Cast", "Ceil", "Div", "Floor", "Mod"):
            return self._rounded(kind, dtype.kind != "f", x, *rest)
        return _ARITHMETIC[kind](x, *rest)

    def _rounded(self, kind: str, is_whole: bool, x: Bound, by: Bound = ONE) -> Bound | None:
        if not np.all(by.least > 0):  # zero stays zero, and nothing else is known
            return x.times(between(-np.inf, np.inf)) if kind == "Div" else None
        share = x.times(by, np.divide)
        if kind in ("Cast", "Div") and not is_whole:
            return share
        down, up = self._floor(share), -self._floor(-share)
        if kind == "Mod":
            rest = x.plus(-down.times(by))
            is_exact = (x.least >= 0) & (rest.least == rest.most)
            usual = between(np.where(x.least >= 0, 0, -by.most), by.most - is_whole)
            return where(is_exact, ~is_exact, rest, usual)
        return {"Floor": down, "Ceil": up}.get(kind) or where(x.least >= 0, x.most <= 0, down, up)

    def _floor(self, x: Bound) -> Bound:
        """Exact where the value rises by whole numbers. Elsewhere, up to one is lost."""
        ends = []
        for formula, loss in zip(x, (1, 0), strict=True):
            rises, first = formula[..., 1:], formula[..., 0]
            for rise in np.unique(rises[np.isfinite(rises)]):
                self.period = math.lcm(self.period, Fraction(rise).limit_denominator().denominator)
            first = np.where((rises % 1 == 0).all(-1), np.floor(first), first - loss)
            ends.append(np.concatenate([first[..., None], rises], -1))
        return Bound(*ends)


def _formula(*terms: Any) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*terms), -1).astype(float)


def _or_else(array: np.ndarray, fill: float) -> np.ndarray:
    return np.where(np.isnan(array), fill, array)


def _negative(x: Bound) -> Bound:
    return between(x.most < 0, x.least < 0)


def _zero(x: Bound) -> Bound:
    return between((x.least == 0) & (x.most == 0), (x.least <= 0) & (x.most >= 0))


def _not(x: Bound) -> Bound:
    return ONE.plus(-x)


def _where(condition: Bound, one: Bound, other: Bound) -> Bound:
    return where(condition.least > 0, condition.most <= 0, one, other)


def _gap(x: Bound, y: Bound) -> Bound:
    """`x - y` for a comparison, in which two infinities tell nothing."""
    return Bound(_or_else(x.low - y.high, -np.inf), _or_else(x.high - y.low, np.inf))


def _product(x: Bound, y: Bound) -> Bound:
    is_steady = np.isfinite(y.least) & np.isfinite(y.most)
    return where(is_steady, ~is_steady, x.times(y), y.times(x))


def _clip(x: Bound, low: Bound | None = None, high: Bound | None = None) -> Bound:
    x = x.maximum(low) if low else x
    return x.minimum(high) if high else x


_ARITHMETIC: dict[str, Any] = {
    **dict.fromkeys(["Cast", "Ceil", "Div", "Floor", "Mod", "Range", "Softmax"]),
    **dict.fromkeys(["EyeLike", "Trilu"]),
    **dict.fromkeys(["Cos", "Sigmoid", "Sin", "Tanh"], lambda x: between(-1, 1)),
    **dict.fromkeys(["And", "Min"], lambda *given: functools.reduce(Bound.minimum, given)),
    **dict.fromkeys(["Max", "Or"], lambda *given: functools.reduce(Bound.maximum, given)),
    "Abs": lambda x: x.maximum(-x),
    "Add": Bound.plus,
    "Clip": _clip,
    "Equal": lambda x, y: _zero(_gap(x, y)),
    "Greater": lambda x, y: _negative(_gap(y, x)),
    "GreaterOrEqual": lambda x, y: _not(_negative(_gap(x, y))),
    "Less": lambda x, y: _negative(_gap(x, y)),
    "LessOrEqual": lambda x, y: _not(_negative(_gap(y, x))),
    "Log": lambda x: between(np.log(np.maximum(x.least, 0)), np.log(np.maximum(x.most, 0))),
    "Mul": _product,
    "Neg": Bound.__neg__,
    "Not": _not,
    "Relu": lambda x: x.maximum(ZERO),
    "Sign": lambda x: between(np.sign(x.least), np.sign(x.most)),
    "Sub": lambda x, y: x.plus(-y),
    "Where": _where,
    "Xor": lambda x, y: _not(_zero(_gap(x, y))),
}
