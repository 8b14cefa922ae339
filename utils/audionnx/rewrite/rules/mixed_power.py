"""tract aborts on a Pow whose base is a float and whose exponent is an integer."""

import onnx_ir as ir

from audionnx.rewrite.builder import Builder, inputs
from audionnx.rewrite.rule import Replacement, rule


@rule("Pow")
def mixed_power(op: Builder, node: ir.Node) -> Replacement:
    """An exponent takes the type of its base."""
    base, exponent = inputs(node, 2)
    if base.dtype is None or exponent.dtype in (None, base.dtype) or base.dtype.is_integer():
        return None
    return op.Pow(base, op.cast(exponent, base.dtype))
