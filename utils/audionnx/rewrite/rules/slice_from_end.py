"""tract fails on `x[-6:]` when `x` is shorter than 6, as a sliding cache is at first."""

import onnx_ir as ir

from audionnx.rewrite.builder import Builder, inputs
from audionnx.rewrite.rule import Replacement, rule
from audionnx.rewrite.sizes import formula


@rule("Slice")
def slice_from_end(op: Builder, node: ir.Node) -> Replacement:
    """A Slice that starts from the end of an open axis is kept from passing its beginning."""
    x, starts, _, axes, steps = inputs(node, 5)
    first, along, strides = (op.analysis.constant(value) for value in (starts, axes, steps))
    if first is None or (axes and along is None) or x.shape is None:
        return None
    if steps and (strides is None or (strides < 0).any()):
        return None
    lengths = [op.shape(x)[axis] for axis in (range(first.size) if along is None else along)]
    clamped = [
        formula("Max", formula("Add", n, start), 0)
        if start < -1 and not isinstance(n, int)
        else start
        for start, n in zip(first.tolist(), lengths, strict=True)
    ]
    if clamped == first.tolist():
        return None
    return op.copy(node, [x, op.cast(op.vector(clamped), starts.dtype), *node.inputs[2:]])
