"""Exporters sometimes write int32 where the standard allows only int64."""

import onnx
import onnx_ir as ir

from audionnx.rewrite.builder import INT32, INT64, Builder, inputs
from audionnx.rewrite.rule import Replacement, rule


@rule()
def index_types(op: Builder, node: ir.Node) -> Replacement:
    """int32 indices and shapes become int64 where the standard requires it."""
    narrow = [i for i, value in enumerate(node.inputs) if value and value.dtype == INT32]
    if not narrow or node.domain or not onnx.defs.has(node.op_type, op.analysis.opset):
        return None
    formal = onnx.defs.get_schema(node.op_type, op.analysis.opset).inputs
    wrong = [i for i in narrow if i < len(formal) and formal[i].types == {"tensor(int64)"}]
    given = inputs(node, len(node.inputs))
    if not wrong:
        return None
    return op.copy(node, [op.cast(v, INT64) if i in wrong else v for i, v in enumerate(given)])
