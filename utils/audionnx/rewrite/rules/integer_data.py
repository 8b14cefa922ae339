"""tract holds int64 as symbolic sizes, which do not mix with data. See notebook 08."""

import onnx_ir as ir

from audionnx.rewrite.builder import INT32, INT64, Builder, inputs
from audionnx.rewrite.rule import Replacement, rule
from audionnx.rewrite.sizes import Axis, leaves


@rule("CumSum", "Add", "Sub", "Mul")
def integer_data(op: Builder, node: ir.Node) -> Replacement:
    """Running sums of int64, and lengths mixed with data, are kept from tract's symbols."""
    first, second = inputs(node, 2)
    if first.dtype != INT64:
        return None
    if node.op_type == "CumSum":
        return op.cast(op.copy(node, [op.cast(first, ir.DataType.DOUBLE), second])[0], INT64)
    for length, data in ((first, second), (second, first)):
        if _is_length(op, length) and data.shape and op.analysis.sizes(data) is None:
            number = op.cast(op.cast(length, INT32), INT64)
            return op.copy(node, [number if value is length else value for value in node.inputs])
    return None


def _is_length(op: Builder, value: ir.Value) -> bool:
    sizes, source = op.analysis.sizes(value), value.producer()
    if sizes is None or (
        source and source.op_type == "Cast" and inputs(source, 1)[0].dtype == INT32
    ):
        return False
    return any(isinstance(leaf, Axis) for size in sizes.flat for leaf in leaves(size))
