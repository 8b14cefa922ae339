"""On several threads, ONNX Runtime's ScatterND now and then loses an update to a repeated index.

PyTorch exports the overlap-add of `istft` that way, where every index repeats. See notebook 09.
"""

import functools

import onnx_ir as ir

from audionnx.rewrite.builder import INT32, Builder, Declined, attribute, inputs
from audionnx.rewrite.rule import Replacement, rule
from audionnx.rewrite.sizes import Size, formula


@rule("ScatterND")
def scatter_reduction(op: Builder, node: ir.Node) -> Replacement:
    """A ScatterND that adds up becomes a ScatterElements, whose threads do not race."""
    if (reduction := attribute(node, "reduction", "none")) == "none":
        return None
    data, indices, updates = inputs(node, 3)
    shape, depth = op.shape(data), op.shape(indices)[-1]
    if not isinstance(depth, int) or depth == 0:
        raise Declined("the number of axes that it indexes is unknown: declare the inputs' shapes")
    indexed, row = shape[:depth], shape[depth:]
    if depth > 1:
        indices = _flat_indices(op, indices, indexed)
        count = functools.reduce(functools.partial(formula, "Mul"), indexed)
        data = op.Reshape(data, op.vector([count, *row]))
    if op.rank(updates) != 1 + len(row):
        updates = op.Reshape(updates, op.vector([-1, *row]))
    places = op.Reshape(indices, [-1] + [1] * len(row))
    if any(size != 1 for size in row):
        places = op.Expand(places, op.vector([1, *row]))
    total = op.ScatterElements(data, places, updates, axis=0, reduction=reduction)
    return op.Reshape(total, op.vector(shape)) if depth > 1 else total


def _flat_indices(op: Builder, indices: ir.Value, sizes: list[Size]) -> ir.Value:
    """Each tuple of indices as one index into the same axes, flattened."""
    # A look-up wraps a negative index, and keeps one that is out of range an error.
    flat, *inner = (
        op.Gather(op.count_to(size), op.Gather(indices, axis, axis=op.rank(indices) - 1))
        for axis, size in enumerate(sizes)
    )
    for size, index in zip(sizes[1:], inner, strict=True):
        flat = op.Add(op.Mul(flat, op.cast(op.scalar(size), INT32)), index)
    return flat
