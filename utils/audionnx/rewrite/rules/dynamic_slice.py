"""tract can mistake the length of a Slice whose bounds are data."""

import onnx_ir as ir

from audionnx.rewrite.builder import INT32, Builder, inputs
from audionnx.rewrite.rule import Replacement, rule
from audionnx.rewrite.sizes import depends_on_data


@rule("Slice")
def dynamic_slice(op: Builder, node: ir.Node) -> Replacement:
    """A Slice with bounds that are data becomes a Gather."""
    x, *bounds = inputs(node, 5)
    known = [op.analysis.sizes(value) if value else None for value in bounds]
    if any(sizes is None or sizes.size != 1 for sizes in known[:3]):
        return None
    start, end, axis, step = (1 if sizes is None else sizes.item() for sizes in known)
    if step != 1 or not isinstance(axis, int) or not any(map(depends_on_data, (start, end))):
        return None
    length = op.cast(op.scalar(op.shape(x)[axis]), ir.DataType.DOUBLE)

    def within_axis(bound: ir.Value) -> ir.Value:
        bound = op.cast(bound, length.dtype)
        bound = op.Where(op.Less(bound, 0), op.Add(bound, length), bound)
        return op.cast(op.Max(op.Min(bound, length), op.value(0, length.dtype)), INT32)

    first, last = within_axis(op.scalar(start)), within_axis(op.scalar(end))
    return op.Gather(x, op.Range(first, op.Where(op.Less(last, first), first, last), 1), axis=axis)
