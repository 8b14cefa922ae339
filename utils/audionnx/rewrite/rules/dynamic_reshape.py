"""tract reshapes only where it can prove that both shapes hold as many elements."""

import onnx_ir as ir

from audionnx.rewrite.builder import INT32, Builder, inputs
from audionnx.rewrite.rule import Replacement, rule
from audionnx.rewrite.sizes import Formula, Size


@rule("Reshape")
def dynamic_reshape(op: Builder, node: ir.Node) -> Replacement:
    """A Reshape to computed lengths becomes a Gather."""
    x, shape = inputs(node, 2)
    sizes = op.analysis.sizes(shape)
    wanted: list[Size] = [] if sizes is None else list(sizes.flat)
    if not any(isinstance(size, Formula) for size in wanted) or -1 in wanted or 0 in wanted:
        return None
    # Leading axes that stay as they are need no index.
    kept = 0
    while kept < min(op.rank(x), len(wanted)) - 1 and op.shape(x)[kept] == wanted[kept]:
        kept += 1
    index = op.count_to(wanted[kept])
    for axis, size in enumerate(wanted[kept + 1 :], 1):
        starts = op.Mul(index, op.cast(op.scalar(size), INT32))
        index = op.Add(op.Unsqueeze(starts, [axis]), op.count_to(size))
    return op.Gather(op.Reshape(x, [0] * kept + [-1]), index, axis=kept)
