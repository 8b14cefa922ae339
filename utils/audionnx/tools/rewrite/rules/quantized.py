"""Rules for what ONNX Runtime's quantizer writes, and other runtimes lack or get wrong."""

import itertools

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import INTEGER_WEIGHTS, constant, inputs, operator
from audionnx.graph.builder import FLOAT, Builder, Declined
from audionnx.tools.rewrite.rule import OPENVINO, ORT, TRACT, Replacement, cures, rule


def feeds_a_softmax(node: ir.Node) -> bool:
    """Whether a Softmax lies on the single path from this node to a QuantizeLinear."""
    path: list[str] = []
    while len(readers := node.outputs[0].consumers()) == 1 and len(path) < 8:
        node = readers[0]
        if operator(node) == "QuantizeLinear":
            return any(name in path for name in ("Softmax", "LogSoftmax"))
        path.append(operator(node))
    return False


@cures(TRACT, "turns a quantized Softmax into a constant", feeds_a_softmax)
@rule("DequantizeLinear")
def dequantize(op: Builder, node: ir.Node) -> Replacement:
    """A DequantizeLinear before a Softmax is spelled out.

    tract takes the Softmax for an elementwise function, and replaces the three with a table.

        before: QuantizeLinear(Softmax(DequantizeLinear(q, scale, zero)))
        after:  QuantizeLinear(Softmax((Cast<float>(q) - zero) * scale))
    """
    if not feeds_a_softmax(node):
        return None
    q, scale, zero = inputs(node, 3)
    if op.constant(scale, "scale").size != 1:
        raise Declined("it has a scale for each channel")
    x = op.cast(q, scale.dtype)
    return op.Mul(x if zero is None else op.Sub(x, op.cast(zero, scale.dtype)), scale)


@rule("com.microsoft::DynamicQuantizeLSTM", first=[TRACT, OPENVINO])
def quantized_lstm(op: Builder, node: ir.Node) -> Replacement:
    """ONNX Runtime's own int8 LSTM becomes a plain LSTM with the same weights.

    before: DynamicQuantizeLSTM(x, int8 w, int8 r, ..., scales, zero points)
    after:  LSTM(x, (w - zero) * scale, (r - zero) * scale, ...)
    """
    x, *given = inputs(node, 12)
    weights = []
    for quantized, *parameters in ((given[0], *given[7:9]), (given[1], *given[9:11])):
        matrix = op.constant(quantized, "weight").astype(np.float32)
        scale, zero = (op.constant(v, "scale").reshape(len(matrix), 1, -1) for v in parameters)
        weights.append(op.value(((matrix - zero) * scale).swapaxes(1, 2), FLOAT))
    rest = given[2:7]
    while rest and rest[-1] is None:
        rest.pop()
    return op.add(
        ir.node("LSTM", [x, *weights, *rest], node.attributes, num_outputs=len(node.outputs))
    )


def _can_saturate(node: ir.Node) -> bool:
    """Two products of 8-bit numbers overflow 16 bits only if a weight needs more than 7."""
    stored = (constant(inputs(node, slot + 1)[slot]) for slot, _ in INTEGER_WEIGHTS[operator(node)])
    signed = [array for array in stored if array is not None and array.dtype == np.int8]
    is_unsigned_input = inputs(node, 1)[0].dtype != ir.DataType.INT8
    return is_unsigned_input and any(np.abs(array.astype(int)).max() > 64 for array in signed)


@cures(ORT, "saturates on int8 weights, on a processor without VNNI", _can_saturate)
@rule(*INTEGER_WEIGHTS, later=[ORT])
def unsigned_weights(op: Builder, node: ir.Node) -> Replacement:
    """int8 weights become uint8.

    Older ONNX Runtimes have no ConvInteger for int8, and on a processor without VNNI every
    release saturates on them.

        before: ConvInteger(x, int8 w, x_zero, zero)
        after:  ConvInteger(x, uint8(w + 128), x_zero, zero + 128)
    """
    slots = INTEGER_WEIGHTS[operator(node)]
    given = inputs(node, max(len(node.inputs), slots[-1][1] + 1))
    if given[slots[0][0]].dtype != ir.DataType.INT8 or given[0].dtype == ir.DataType.INT8:
        return None
    for slot in itertools.chain(*slots):
        stored = np.array(0) if given[slot] is None else op.constant(given[slot], "weight")
        given[slot] = op.value(stored.astype(int) + 128, ir.DataType.UINT8)
    return op.copy(node, given)
