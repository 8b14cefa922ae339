"""tract follows shapes only through plain int64 arithmetic. See notebook 08."""

import onnx_ir as ir

from audionnx.rewrite.builder import INT64, Builder
from audionnx.rewrite.rule import Replacement, rule
from audionnx.rewrite.sizes import depends_on_data

# The positions of the inputs that decide an operator's output shape.
_SHAPE_INPUTS = {
    "ConstantOfShape": [0],
    "Expand": [1],
    "Pad": [1],
    "Range": [0, 1, 2],
    "Reshape": [1],
    "Slice": [1, 2, 3, 4],
    "Tile": [1],
}


@rule(*_SHAPE_INPUTS)
def shape_arithmetic(op: Builder, node: ir.Node) -> Replacement:
    """Shapes computed through int32 or floats are computed in int64."""
    given = {i: v for i, v in enumerate(node.inputs) if v and i in _SHAPE_INPUTS[node.op_type]}
    sizes = {i: s for i, value in given.items() if (s := op.analysis.sizes(value)) is not None}
    if len(sizes) < len(given) or any(depends_on_data(n) for s in sizes.values() for n in s.flat):
        return None
    if not any(_takes_detour(value, set()) for value in given.values()):
        return None
    plain = {i: op.vector(list(s)) if s.ndim else op.scalar(s.item()) for i, s in sizes.items()}
    (result,) = op.copy(node, [plain.get(i, value) for i, value in enumerate(node.inputs)])
    return op.cast(result, given[0].dtype) if node.op_type == "Range" else result


def _takes_detour(value: ir.Value | None, seen: set[ir.Value]) -> bool:
    node = value.producer() if value else None
    if value is None or node is None or value in seen or node.op_type in ("Shape", "Constant"):
        return False
    seen.add(value)
    is_detour = value.dtype != INT64 or node.op_type == "Transpose"
    return is_detour or any(_takes_detour(source, seen) for source in node.inputs)
