"""tract expands only to shapes that follow from the inputs' shapes, not from their values."""

import onnx_ir as ir

from audionnx.rewrite.builder import Builder, Declined, inputs
from audionnx.rewrite.rule import Replacement, rule
from audionnx.rewrite.sizes import depends_on_data


@rule("Expand", "Tile")
def dynamic_expand(op: Builder, node: ir.Node) -> Replacement:
    """An Expand or a Tile by a count that is data becomes a Gather."""
    x, shape = inputs(node, 2)
    sizes = op.analysis.sizes(shape)
    if sizes is None or not any(map(depends_on_data, sizes.flat)):
        return None
    wanted = [1] * (op.rank(x) - sizes.size) + list(sizes.flat)
    if missing := len(wanted) - op.rank(x):
        x = op.Unsqueeze(x, list(range(missing)))
    counts = {axis: size for axis, size in enumerate(wanted) if depends_on_data(size)}
    if any(op.shape(x)[axis] != 1 for axis in counts):
        raise Declined("it repeats an axis that is longer than 1 by a count that is data")
    (x,) = op.copy(node, [x, op.vector([1 if i in counts else n for i, n in enumerate(wanted)])])
    for axis, count in counts.items():
        x = op.Gather(x, op.zeros_like(op.count_to(count)), axis=axis)
    return x
