"""A bare `x.squeeze()` exports with no axes. tract refuses it, and OpenVINO loses the rank."""

import onnx_ir as ir

from audionnx.rewrite.builder import Builder, Declined, inputs
from audionnx.rewrite.rule import Replacement, rule


@rule("Squeeze")
def squeeze_axes(op: Builder, node: ir.Node) -> Replacement:
    """A Squeeze of every axis of size 1 names those axes."""
    x, given = inputs(node, 2)
    if given is not None or "axes" in node.attributes:
        return None
    shape = op.shape(x)
    if not all(isinstance(size, int) for size in shape):
        raise Declined("which axes it drops depends on a dynamic size: fix it with fix_inputs")
    axes = [axis for axis, size in enumerate(shape) if size == 1]
    return op.Squeeze(x, axes) if axes else op.Identity(x)
