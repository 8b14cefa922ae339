"""Given an output_shape, ConvTranspose crops the odd row at the start, TensorFlow at the end.

This rule restores what TensorFlow computes, and so changes what the ONNX file computes.
See notebook 10.
"""

import numpy as np
import onnx_ir as ir

from audionnx.rewrite.builder import INT32, Builder, attribute
from audionnx.rewrite.rule import Replacement, rule
from audionnx.rewrite.sizes import formula


@rule("ConvTranspose")
def transposed_padding(op: Builder, node: ir.Node) -> Replacement:
    """A ConvTranspose with an output_shape is cropped where TensorFlow crops it."""
    wanted = attribute(node, "output_shape")
    if not wanted or "pads" in node.attributes or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return None
    spare = [stride - 1 for stride in attribute(node, "strides", [1] * len(wanted))]
    (x,) = op.copy(node, node.inputs, output_shape=None, output_padding=spare)
    for axis, (length, extra) in enumerate(zip(wanted, spare, strict=True), 2):
        excess = formula("Max", formula("Sub", op.shape(x)[axis], length + extra), 0)
        start = op.cast(op.scalar(formula("Div", excess, 2)), INT32)
        x = op.Gather(x, op.Add(start, np.arange(length)), axis=axis)
    return x
