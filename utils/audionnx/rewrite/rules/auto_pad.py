"""`auto_pad` is deprecated, and each runtime lacks or misreads some case of it."""

from typing import Any

import onnx_ir as ir

from audionnx.rewrite.builder import Builder, Declined, attribute, inputs
from audionnx.rewrite.rule import Replacement, rule


@rule("Conv", "ConvTranspose", "MaxPool", "AveragePool")
def auto_pad(op: Builder, node: ir.Node) -> Replacement:
    """auto_pad becomes explicit pads."""
    mode = attribute(node, "auto_pad", "NOTSET")
    if not mode.startswith("SAME") or "output_shape" in node.attributes:
        return None
    x, weights = inputs(node, 2)
    kernel: Any = attribute(node, "kernel_shape") or op.shape(weights)[2:]
    strides = attribute(node, "strides", [1] * len(kernel))
    dilations = attribute(node, "dilations", [1] * len(kernel))
    extra = attribute(node, "output_padding", [0] * len(kernel))
    totals = []
    for axis, stride in enumerate(strides):
        span = (kernel[axis] - 1) * dilations[axis] + 1
        if node.op_type == "ConvTranspose":
            totals.append(span + extra[axis] - stride)
        elif isinstance(length := 1 if stride == 1 else op.shape(x)[axis + 2], int):
            totals.append(max(span - (length % stride or stride), 0))
        else:
            raise Declined("its padding depends on a dynamic length: fix it with fix_inputs")
    if min(totals) < 0:
        raise Declined("its kernel is shorter than its stride")
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    pads = small + large if mode == "SAME_UPPER" else large + small
    return op.copy(node, node.inputs, auto_pad=None, pads=pads)
