"""A Sequence that only carries the pieces of a tensor is not needed. See notebook 12."""

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import attribute, constant, inputs, made_by
from audionnx.graph.builder import Builder, Declined
from audionnx.tools.rewrite.rule import OPENVINO, ORT, TRACT, Replacement, rule
from audionnx.tools.rewrite.rules.loops.counted import items_of, join_items, join_rows, keeps_axis


@rule("SequenceAt", "SequenceLength", "ConcatFromSequence", later=[ORT], first=[TRACT, OPENVINO])
def sequences(op: Builder, node: ir.Node) -> Replacement:
    """Reading from a Sequence becomes reading from tensors.

    before: SequenceAt(SplitToSequence(x), i)
    after:  Gather(x, i)
    """
    sequence, position = inputs(node, 2)
    if made_by(sequence, "Loop"):
        raise Declined("its Sequence comes from a Loop that is still there")
    if (split := made_by(sequence, "SplitToSequence")) and _in_single_rows(op, split):
        return _read_rows(op, node, split)
    items = items_of(op, sequence)
    if node.op_type == "SequenceLength":
        return op.value(len(items))
    if node.op_type == "SequenceAt":
        if constant(position) is None and _are_alike(items):
            # A list of known length, which a Loop then indexes.
            stack = op.Concat(*(op.Unsqueeze(item, [0]) for item in items), axis=0)
            return op.Gather(stack, position if position.shape == () else op.Reshape(position, []))
        return items[op.constant(position, "position").item()]
    return join_items(op, items, node)


def _are_alike(items: list[ir.Value]) -> bool:
    return bool(items) and all(
        item.shape is not None and item.shape == items[0].shape for item in items
    )


def _in_single_rows(op: Builder, split: ir.Node) -> bool:
    lengths = inputs(split, 2)[1]
    if fill := made_by(lengths, "ConstantOfShape"):
        return "value" in fill.attributes and attribute(fill, "value").numpy().item() == 1
    return lengths is None or bool(np.all(constant(lengths) == 1))


def _read_rows(op: Builder, node: ir.Node, split: ir.Node) -> ir.Value:
    x = inputs(split, 1)[0]
    axis = attribute(split, "axis", 0)
    is_kept = keeps_axis(op, split)
    if node.op_type == "SequenceLength":
        return op.Gather(op.Shape(x), axis)
    if node.op_type == "SequenceAt":
        position = inputs(node, 2)[1]
        if not is_kept and position.shape == ():
            return op.Gather(x, position, axis=axis)
        return op.Gather(x, op.Reshape(position, [1] if is_kept else []), axis=axis)
    axis %= op.rank(x)
    rows = op.Unsqueeze(x, [axis + 1]) if is_kept else x
    return join_rows(op, op.move_axis(rows, axis, 0), node)
