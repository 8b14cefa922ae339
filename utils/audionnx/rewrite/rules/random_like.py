"""tract tells RandomNormalLike from RandomNormal by the end of the node's name."""

import onnx_ir as ir

from audionnx.rewrite.builder import Builder
from audionnx.rewrite.rule import Replacement, rule


@rule("RandomNormalLike", "RandomUniformLike")
def random_like(op: Builder, node: ir.Node) -> Replacement:
    """A Random...Like node gets a name that tract recognises."""
    if (node.name or "").endswith("Like"):
        return None
    outputs = op.copy(node, node.inputs)
    op.nodes[-1].name = f"{op.nodes[-1].name}_{node.op_type}"
    return outputs
