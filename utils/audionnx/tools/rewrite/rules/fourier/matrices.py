"""The discrete Fourier transform from MatMuls, on pairs of real tensors. See notebook 14."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from audionnx.graph.builder import Builder, Declined

# A complex tensor as its real and imaginary parts. None stands for an imaginary part of zero.
Pair = tuple[ir.Value, ir.Value | None]

ONE_STAGE_UP_TO = 512  # one matrix is 1 MB here, and grows with the square of the size
LARGEST_MATRIX = 2048


def transform(op: Builder, x: Pair, size: int, bins: int, inverse: bool = False) -> Pair:
    """The first `bins` bins of the DFT along the last axis, which is cut or padded to `size`."""
    x = each(x, lambda part: _fit(op, part, size))
    sign, scale = (1, 1 / size) if inverse else (-1, 1)

    def roots(rows: int, columns: int, period: int) -> np.ndarray:
        turns = np.outer(np.arange(rows), np.arange(columns)) % period / period
        return np.exp(sign * 2j * np.pi * turns)

    rows = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
    columns = size // rows
    if size <= ONE_STAGE_UP_TO or (rows == 1 and size <= LARGEST_MATRIX):
        return multiply(op, "MatMul", x, _constant(op, x, roots(size, bins, size) * scale))
    if columns > LARGEST_MATRIX:
        raise Declined(f"its size, {size}, has a prime factor too large for a matrix")
    # Cooley and Tukey: transform the columns of a grid, turn each element, transform the rows.
    keep, needed = [0] * (op.rank(x[0]) - 1), math.ceil(bins / rows)
    x = each(x, lambda part: op.Reshape(part, [*keep, rows, columns]))
    x = multiply(op, "MatMul", _constant(op, x, roots(rows, rows, rows)), x)
    x = multiply(op, "Mul", x, _constant(op, x, roots(rows, columns, size) * scale))
    x = multiply(op, "MatMul", x, _constant(op, x, roots(columns, needed, columns)))
    x = each(x, lambda part: op.Reshape(op.move_axis(part, -1, -2), [*keep, rows * needed]))
    return each(x, lambda part: _fit(op, part, bins))


def real_inverse(op: Builder, x: Pair, size: int) -> ir.Value:
    """The real signal of `size` samples whose one-sided spectrum is `x`."""
    bins = size // 2 + 1
    # Every bin but the first and the middle one stands for its mirror image too.
    weights = np.where(2 * np.arange(bins) % size == 0, 1, 2)
    x = each(x, lambda part: _fit(op, part, bins))
    if size <= ONE_STAGE_UP_TO:
        turns = np.outer(np.arange(bins), np.arange(size)) % size / size
        matrix = np.exp(2j * np.pi * turns) * weights[:, None] / size
        return multiply(op, "MatMul", x, _constant(op, x, matrix))[0]
    return transform(op, each(x, lambda part: op.Mul(part, weights)), size, size, True)[0]


def multiply(op: Builder, operator: str, left: Pair, right: Pair) -> Pair:
    """(a + ib)(c + id), with Mul or MatMul as the product."""
    times, (a, b), (c, d) = getattr(op, operator), left, right
    if b is None or d is None:
        return times(a, c), times(b, c) if b else d and times(a, d)
    return op.Sub(times(a, c), times(b, d)), op.Add(times(a, d), times(b, c))


def split(op: Builder, x: ir.Value) -> Pair:
    """From ONNX's layout, where the last axis holds one real part or both parts."""
    parts = op.shape(x)[-1]
    if parts not in (1, 2):
        raise Declined("its input is not known to be real or complex: fix the last axis to 1 or 2")
    last = op.rank(x) - 1
    if parts == 1:
        return op.Squeeze(x, [last]), None
    return op.Gather(x, 0, axis=last), op.Gather(x, 1, axis=last)


def join(op: Builder, x: Pair) -> ir.Value:
    """To ONNX's layout."""
    last = op.rank(x[0])
    return op.Concat(*(op.Unsqueeze(part, [last]) for part in x if part), axis=last)


def each(x: Pair, change: Callable[[ir.Value], ir.Value]) -> Pair:
    return change(x[0]), x[1] and change(x[1])


def _constant(op: Builder, like: Pair, array: np.ndarray) -> Pair:
    return op.value(array.real, like[0].dtype), op.value(array.imag, like[0].dtype)


def _fit(op: Builder, x: ir.Value, size: int) -> ir.Value:
    length = op.shape(x)[-1]
    if length == size:
        return x
    if isinstance(length, int) and length < size:
        return op.pad(x, -1, 0, size - length)
    last = op.rank(x) - 1
    if isinstance(length, int):
        return op.Slice(x, [0], [size], [last])
    return op.Gather(op.pad(x, -1, 0, size), np.arange(size), axis=last)  # a length that is certain
