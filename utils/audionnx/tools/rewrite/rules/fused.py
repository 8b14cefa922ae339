"""Rules for a file that ONNX Runtime has optimised and saved, with operators of its own in it."""

import math

import onnx_ir as ir

from audionnx.core.nodes import attribute, inputs, is_used
from audionnx.graph.builder import Builder, Declined
from audionnx.tools.rewrite.rule import OPENVINO, TRACT, Replacement, rule


def _own(*names: str) -> list[str]:
    return [f"com.microsoft::{name}" for name in names]


@rule(*_own("FusedConv", "FusedGemm"), first=[TRACT], later=[OPENVINO])
def fused_activation(op: Builder, node: ir.Node) -> Replacement:
    """A layer that ONNX Runtime has joined to its activation is taken apart.

    before: FusedConv<activation="Relu">(x, w, b, z)
    after:  Relu(Conv(x, w, b) + z)
    """
    *operands, residual = inputs(node, 4)
    settings = {key: a for key, a in node.attributes.items() if not key.startswith("activation")}
    y = op.op(node.op_type.removeprefix("Fused"), *filter(None, operands), **settings)
    if residual:
        y = op.Add(y, residual)
    activation, numbers = attribute(node, "activation"), attribute(node, "activation_params", [])
    if activation == "Clip":
        op.require_opset(11)
        return op.Clip(y, *(op.value(limit, operands[0].dtype) for limit in numbers))
    named = dict(zip(("alpha", "beta"), numbers, strict=False))  # as a Conv stores them
    for key in ("alpha", "beta", "gamma"):  # as a Gemm does
        if (number := attribute(node, f"activation_{key}")) is not None:
            named[key] = number
    return op.op(activation, y, **named) if activation else y


@rule(*_own("FusedMatMul"), first=[TRACT], later=[OPENVINO])
def fused_matmul(op: Builder, node: ir.Node) -> Replacement:
    """A MatMul that ONNX Runtime has joined to a Transpose or a scale is taken apart.

    before: FusedMatMul<transB=1, alpha=0.125>(q, k)
    after:  MatMul(q, Transpose(k)) * 0.125
    """
    operands = []
    for side, x in zip("AB", inputs(node, 2), strict=True):
        if attribute(node, f"transBatch{side}"):
            x = op.move_axis(x, 0, -2)
        if attribute(node, f"trans{side}") and op.rank(x) > 1:
            x = op.move_axis(x, -1, -2)
        operands.append(x)
    return op.Mul(op.MatMul(*operands), attribute(node, "alpha", 1.0))


@rule(*_own("BiasGelu", "FastGelu", "Gelu", "QuickGelu"), first=[TRACT], later=[OPENVINO])
def fused_gelu(op: Builder, node: ir.Node) -> Replacement:
    """ONNX Runtime's own kinds of GELU are spelled out. It saves a SiLU as one of them too.

    before: BiasGelu(x, b)
    after:  (x + b) * (1 + Erf((x + b) / sqrt(2))) / 2
    """
    x, bias = inputs(node, 2)
    if bias:
        x = op.Add(x, bias)
    if node.op_type == "QuickGelu":
        return op.Mul(x, op.Sigmoid(op.Mul(x, attribute(node, "alpha", 1.702))))
    if node.op_type == "FastGelu":
        cubic = op.Add(x, op.Mul(op.Mul(op.Mul(x, x), x), 0.044715))
        step = op.Tanh(op.Mul(cubic, math.sqrt(2 / math.pi)))
    else:
        step = op.Erf(op.Mul(x, math.sqrt(0.5)))
    return op.Mul(op.Mul(x, 0.5), op.Add(step, 1))


@rule(*_own("SkipLayerNormalization"), first=[TRACT], later=[OPENVINO])
def fused_normalization(op: Builder, node: ir.Node) -> Replacement:
    """A layer norm that ONNX Runtime has joined to the sum before it is spelled out.

    before: SkipLayerNormalization(x, skip, scale, shift, bias)
    after:  (sum - mean) / Sqrt(variance + epsilon) * scale + shift, where sum = x + skip + bias
    """
    if any(map(is_used, node.outputs[1:3])):
        raise Declined("its mean or its variance is read")
    x, skip, scale, shift, bias = inputs(node, 5)
    total = op.Add(op.Add(x, skip), bias) if bias else op.Add(x, skip)
    centred = op.Sub(total, op.ReduceMean(total, [-1]))
    variance = op.ReduceMean(op.Mul(centred, centred), [-1])
    y = op.Mul(op.Div(centred, op.Sqrt(op.Add(variance, attribute(node, "epsilon", 1e-12)))), scale)
    return {node.outputs[0]: op.Add(y, shift) if shift else y} | dict.fromkeys(
        node.outputs[3:], total
    )
