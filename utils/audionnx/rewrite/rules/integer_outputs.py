"""tract turns int64 into symbolic sizes, and cannot hand those back to its caller."""

import onnx_ir as ir

from audionnx.rewrite.builder import INT64, Builder, made_by
from audionnx.rewrite.rule import Replacement, rule


@rule()
def integer_outputs(op: Builder, node: ir.Node) -> Replacement:
    """An int64 output leaves tract as plain numbers."""
    ends = [v for v in node.outputs if v in op.analysis.model.graph.outputs and v.dtype == INT64]
    if len(node.outputs) > 1 or not ends or made_by(ends[0], "CastLike"):
        return None
    op.require_opset(15)
    return op.CastLike(op.copy(node, node.inputs)[0], 0)  # a Cast would give symbols again
