"""On several threads, ONNX Runtime's ScatterND now and then loses an update to a repeated index.

PyTorch exports the overlap-add of `istft` that way, where every index repeats. See notebook 09.
"""

import onnx_ir as ir

from audionnx.rewrite.builder import Builder, Declined, attribute, inputs
from audionnx.rewrite.rule import Replacement, rule


@rule("ScatterND")
def scatter_reduction(op: Builder, node: ir.Node) -> Replacement:
    """A ScatterND that adds up becomes a ScatterElements, whose threads do not race."""
    if (reduction := attribute(node, "reduction", "none")) == "none":
        return None
    data, indices, updates = inputs(node, 3)
    if op.shape(indices)[-1] != 1:
        raise Declined("it indexes several axes: run it on one thread in ONNX Runtime")
    rank = op.rank(data)
    if op.rank(indices) != 2:
        updates = op.Reshape(updates, op.vector([-1, *op.shape(data)[1:]]))
    places = op.Reshape(indices, [-1] + [1] * (rank - 1))
    if any(size != 1 for size in op.shape(data)[1:]):
        places = op.Expand(places, op.vector([1, *op.shape(data)[1:]]))
    return op.ScatterElements(data, places, updates, axis=0, reduction=reduction)
