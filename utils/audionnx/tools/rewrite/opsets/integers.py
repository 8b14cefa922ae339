"""Rules for integer operations that an older opset, or an early runtime, lacks."""

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import attribute, constant, inputs
from audionnx.graph.builder import FLOAT, INT32, INT64, Builder
from audionnx.tools.rewrite.rule import Replacement, rule

HUGE = 1 << 62  # beyond any index, and safe to subtract from


@rule("Min", "Max", "Clip")
def integer_bounds(op: Builder, node: ir.Node) -> Replacement:
    """Min, Max and Clip of integers become arithmetic."""
    x, *others = inputs(node, len(node.inputs))
    if x.dtype is None or not x.dtype.is_integer() or x.dtype == ir.DataType.UINT64:
        return None
    kinds = ["Max", "Min"] if node.op_type == "Clip" else [node.op_type] * len(others)
    result = as_index(op, x)
    for kind, other in zip(kinds, others, strict=False):
        result = result if other is None else min_or_max(op, kind, result, as_index(op, other))
    return op.cast(result, x.dtype)


@rule("Less", "Greater")
def integer_order(op: Builder, node: ir.Node) -> Replacement:
    """int64 is compared by the sign of a difference, since early runtimes have no such kernel."""
    a, b = inputs(node, 2)[:: 1 if node.op_type == "Less" else -1]
    if a.dtype != INT64:
        return None
    return op.Less(op.cast(op.Sub(as_index(op, a), as_index(op, b)), FLOAT), 0)


@rule("Where")
def integer_where(op: Builder, node: ir.Node) -> Replacement:
    """A Where of integers becomes arithmetic, since early runtimes have no such kernel."""
    condition, a, b = inputs(node, 3)
    if a.dtype not in (INT32, INT64):
        return None
    return op.Add(b, op.Mul(op.Sub(a, b), op.cast(condition, a.dtype)))


@rule("Range")
def counting(op: Builder, node: ir.Node) -> Replacement:
    """Range becomes the places of a row of ones.

    ONNX's own body is a Loop, which is slow and which old runtimes may lack.

        after:  start + delta * NonZero(ConstantOfShape<1>([count]))
    """
    start, limit, delta = inputs(node, 3)
    if start.dtype is not None and start.dtype.is_integer():
        span, step = (op.cast(value, INT64) for value in (op.Sub(limit, start), delta))
        sign = op.Sub(1, op.Mul(is_negative(op, step), 2))
        count = op.Div(op.Sub(op.Add(span, step), sign), step)
    else:
        count = op.cast(op.Ceil(op.Div(op.Sub(limit, start), delta)), INT64)
    count = op.Reshape(min_or_max(op, "Max", count, op.value(0)), [1])
    ones = op.ConstantOfShape(count, value=ir.tensor(np.ones(1, np.float32)))
    places = op.Squeeze(op.NonZero(ones), [0])
    return op.Add(op.Mul(op.cast(places, start.dtype), delta), start)


@rule("Mod")
def remainder(op: Builder, node: ir.Node) -> Replacement:
    """Mod of integers becomes a division and a product."""
    a, b = inputs(node, 2)
    if a.dtype is None or not a.dtype.is_integer():
        return None
    rest = op.Sub(a, op.Mul(op.Div(a, b), b))
    if attribute(node, "fmod"):
        return rest
    differs = op.Less(op.Mul(op.cast(rest, FLOAT), op.cast(b, FLOAT)), 0)  # in sign
    return op.Add(rest, op.Mul(op.cast(differs, a.dtype), b))


def as_index(op: Builder, x: ir.Value) -> ir.Value:
    """In int64. Exporters write "no bound" as the largest integer, which would overflow."""
    stored = constant(x)
    if stored is None:
        return op.cast(x, INT64)
    return op.value(stored.astype(np.int64).clip(-HUGE, HUGE))


def is_negative(op: Builder, x: ir.Value) -> ir.Value:
    """1 or 0. Early releases of ONNX Runtime have neither Less nor Where for int64."""
    return op.cast(op.Less(op.cast(x, FLOAT), 0), INT64)


def min_or_max(op: Builder, kind: str, a: ir.Value, b: ir.Value) -> ir.Value:
    """The Min or the Max of two int64 tensors."""
    gap = op.Sub(a, b)
    shortfall = op.Mul(gap, is_negative(op, gap))
    return op.Add(b, shortfall) if kind == "Min" else op.Sub(a, shortfall)
