"""Rules that spell out a newer computation in older operators."""

import onnx_ir as ir

from audionnx.core.nodes import attribute, constant, inputs, is_used
from audionnx.graph.builder import FLOAT, Builder
from audionnx.tools.rewrite.rule import Replacement, rule


@rule("LayerNormalization")
def layer_normalization(op: Builder, node: ir.Node) -> Replacement:
    """LayerNormalization is spelled out.

    ONNX's own body takes the variance as E[x²] - E[x]², which cancels where the mean is large.

        after:  d = x - mean(x); d / Sqrt(mean(d * d) + epsilon) * scale + bias
    """
    if any(map(is_used, node.outputs[1:])):
        return None
    x, scale, bias = inputs(node, 3)
    first = attribute(node, "axis", -1)
    axes = list(range(first, 0 if first < 0 else op.rank(x)))

    def mean(value: ir.Value) -> ir.Value:
        is_input = op.opset >= 18
        return op.ReduceMean(value, axes) if is_input else op.ReduceMean(value, axes=axes)

    wide = x if x.dtype == ir.DataType.DOUBLE else op.cast(x, FLOAT)
    centred = op.Sub(wide, mean(wide))
    spread = op.Sqrt(op.Add(mean(op.Mul(centred, centred)), attribute(node, "epsilon", 1e-5)))
    scaled = op.Mul(op.cast(op.Div(centred, spread), x.dtype), scale)
    return scaled if bias is None else op.Add(scaled, bias)


@rule("CastLike")
def cast_like(op: Builder, node: ir.Node) -> Replacement:
    """CastLike becomes Cast."""
    x, like = inputs(node, 2)
    return op.cast(x, like.dtype)


@rule("Trilu")
def triangle(op: Builder, node: ir.Node) -> Replacement:
    """Trilu becomes a Where on the difference of column and row."""
    x, diagonal = inputs(node, 2)
    rows, columns = (op.count_to(size, FLOAT) for size in op.shape(x)[-2:])
    offset = op.Sub(columns, op.Unsqueeze(rows, [1]))
    edge = op.value(0, FLOAT) if diagonal is None else op.cast(diagonal, FLOAT)
    outside = op.Less(offset, edge) if attribute(node, "upper", 1) else op.Greater(offset, edge)
    if x.dtype == ir.DataType.BOOL:
        return op.And(op.Not(outside), x)
    return op.Where(outside, op.value(0, x.dtype), x)


@rule("MatMul")
def matmul_ranks(op: Builder, node: ir.Node) -> Replacement:
    """A matrix that multiplies a batch gets the batch's rank.

    The standard allows both, but ONNX Runtime 0.3 and 1.0 drop the batch axis if its size is 1.
    """
    a, b = inputs(node, 2)
    if a.shape is None or b.shape is None or not 2 <= len(a.shape) < len(b.shape):
        return None
    return op.MatMul(op.Unsqueeze(a, list(range(len(b.shape) - len(a.shape)))), b)


@rule("Clip")
def computed_clip(op: Builder, node: ir.Node) -> Replacement:
    """A Clip to computed bounds becomes Max and Min."""
    x, low, high = inputs(node, 3)
    if all(bound is None or constant(bound) is not None for bound in (low, high)):
        return None
    x = x if low is None else op.Max(x, low)
    return x if high is None else op.Min(x, high)


@rule("Equal")
def equal_floats(op: Builder, node: ir.Node) -> Replacement:
    """Equal of floats becomes neither less, nor greater, nor NaN."""
    a, b = inputs(node, 2)
    if a.dtype is None or not a.dtype.is_floating_point():
        return None
    return op.Not(op.Or(op.Or(op.Less(a, b), op.Greater(a, b)), op.Or(op.IsNaN(a), op.IsNaN(b))))


@rule("Gemm")
def gemm_bias(op: Builder, node: ir.Node) -> Replacement:
    """A Gemm without a bias gets one of zero."""
    a, b, bias = inputs(node, 3)
    return None if bias else op.copy(node, [a, b, op.value([0], a.dtype)])
