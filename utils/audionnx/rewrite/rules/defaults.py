"""A default that is written down cannot be read in two ways."""

import numpy as np
import onnx_ir as ir

from audionnx.rewrite.builder import Builder, inputs
from audionnx.rewrite.rule import Replacement, rule


@rule("ConstantOfShape", "DFT", "STFT")
def defaults(op: Builder, node: ir.Node) -> Replacement:
    """Defaults that runtimes read differently are written out."""
    if node.op_type == "ConstantOfShape" and "value" not in node.attributes:
        return op.copy(node, node.inputs, value=ir.tensor(np.zeros(1, np.float32)))
    if node.op_type == "STFT" and "onesided" not in node.attributes:
        return op.copy(node, node.inputs, onesided=1)
    signal, length, axis = inputs(node, 3)
    if node.op_type == "DFT" and op.analysis.opset >= 20 and axis is None:
        return op.copy(node, [signal, length, op.value(op.rank(signal) - 2)])
    return None
