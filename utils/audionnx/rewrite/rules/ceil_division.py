"""tf2onnx turns TensorFlow's `//` into Div, which rounds the other way below zero.

So `-(-length // hop)`, the usual way to round up, rounds down. This rule restores what TensorFlow
computes, and so changes what the ONNX file computes. See notebook 10.
"""

from typing import Any

import onnx_ir as ir

from audionnx.rewrite.builder import Builder, Declined
from audionnx.rewrite.rule import Replacement, rule
from audionnx.rewrite.sizes import INTEGERS, Axis


def _rounds_up(op: Any, length: Any, step: Any) -> Any:
    return op.Neg(op.Div(op.Neg(length), step))


@rule("Neg")
def ceil_division(op: Builder, node: ir.Node) -> Replacement:
    """-(-length // step) rounds up again, as it does in TensorFlow."""
    if node.outputs[0].dtype not in INTEGERS or node.graph is None:
        return None
    from onnxscript.rewriter.pattern import Pattern  # slow to import

    found = Pattern(_rounds_up).match(
        op.analysis.model, node.graph, node, check_nodes_are_removable=False
    )
    if not found:
        return None
    length, step = found.bindings["length"], found.bindings["step"]
    is_length = all(
        isinstance(size, Axis) or (isinstance(size, int) and size >= 0)
        for size in op.sizes(length, "dividend")
    )
    if not is_length or op.constant(step, "divisor").min() < 1:
        raise Declined("it is not known to divide a length by a positive number")
    return op.Div(op.Add(length, op.Sub(step, 1)), step)
