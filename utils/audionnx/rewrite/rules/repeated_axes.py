"""tf2onnx writes `x[..., :n]` on a vector as a Slice that names axis 0 twice."""

import onnx_ir as ir

from audionnx.rewrite.builder import Builder, Declined, inputs
from audionnx.rewrite.rule import Replacement, rule

_FAR = 10**9  # tf2onnx's "to the end"


@rule("Slice")
def repeated_axes(op: Builder, node: ir.Node) -> Replacement:
    """A Slice that names an axis twice loses the entry that takes all of it."""
    x, starts, ends, axes_input, steps = inputs(node, 5)
    axes = op.analysis.constant(axes_input)
    if axes is None or len(set(axes)) == len(axes):
        return None
    strides = op.sizes(steps, "steps") if steps else [1] * len(axes)
    cuts = zip(
        op.sizes(starts, "starts"), op.sizes(ends, "ends"), axes.tolist(), strides, strict=True
    )
    kept = [
        c for c in cuts if not (c[0] == 0 and c[3] == 1 and isinstance(c[1], int) and c[1] >= _FAR)
    ]
    if len({axis for _, _, axis, _ in kept}) < len(kept):
        raise Declined("it cuts one axis in two ways")
    return op.Slice(x, *map(op.vector, zip(*kept, strict=True))) if kept else x
