"""tract gives each Range a new symbol. See notebook 08.

It cannot tell that two of them are equal, and it slows down sharply as they mount up.
"""

import onnx_ir as ir

from audionnx.rewrite.builder import Builder, inputs
from audionnx.rewrite.rule import Replacement, rule


@rule("Range")
def shared_range(op: Builder, node: ir.Node) -> Replacement:
    """A Range as long as an earlier one reuses it."""
    start, limit, step = (op.analysis.sizes(value) for value in inputs(node, 3))
    if start != 0 or step != 1 or node.graph is not op.analysis.model.graph:
        return None
    (result,), earlier = node.outputs, op.analysis.ranges
    if limit is not None and limit.item() in earlier:
        return op.cast(earlier[limit.item()], result.dtype)
    for length in op.shape(result) + ([] if limit is None else [limit.item()]):
        earlier.setdefault(length, result)
    return None
