"""tract pads only by constant amounts. See notebook 08."""

import onnx_ir as ir

from audionnx.rewrite.builder import INT32, Builder, Declined, attribute, inputs
from audionnx.rewrite.rule import Replacement, rule
from audionnx.rewrite.sizes import formula


@rule("Pad")
def dynamic_pad(op: Builder, node: ir.Node) -> Replacement:
    """A Pad by a computed amount becomes a Gather."""
    x, pads, fill, axes_input = inputs(node, 4)
    if pads is None or op.analysis.constant(pads) is not None:
        return None
    amounts, rank = op.sizes(pads, "padding"), op.rank(x)
    axes = op.constant(axes_input, "axes").tolist() if axes_input else range(rank)
    mode = attribute(node, "mode", "constant")
    if mode not in ("constant", "edge", "reflect"):
        raise Declined(f"it pads by a computed amount in {mode} mode")
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :], strict=False):
        if before == after == 0:
            continue
        length = op.shape(x)[axis]
        total = formula("Add", formula("Add", length, before), after)
        if mode == "constant":  # add one sample at each end, and repeat those
            ones = [int(i % rank == axis % rank) for i in range(2 * rank)]
            x = op.Pad(x, ones, *([fill] if fill else []))
            before, length = formula("Sub", before, 1), formula("Add", length, 2)
        index = op.Sub(op.count_to(total), op.cast(op.scalar(before), INT32))
        last = op.cast(op.scalar(formula("Sub", length, 1)), INT32)
        # |i| - |i - last| rises only between the ends. tract would brood for minutes on a Less.
        twice = op.Add(op.Sub(op.Abs(index), op.Abs(op.Sub(index, last))), last)
        index = op.Sub(twice, index) if mode == "reflect" else op.Div(twice, 2)
        x = op.Gather(x, index, axis=axis)
    return x
