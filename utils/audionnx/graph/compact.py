"""Remove the Reshapes that a graph with fixed shapes can do without. See notebook 19.

A Reshape copies nothing, but a runtime spends as long on visiting it as on a small Add.

    Reshape -> Slice -> Reshape     becomes     Slice, on another axis
"""

import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import Sequential, common

from audionnx.core.model import editable, quiet_libraries
from audionnx.core.nodes import attribute, constant, inputs, made_by, operator
from audionnx.graph.builder import Builder
from audionnx.graph.edit import remove_unused

RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
Shape = tuple[int, ...]
Moved = tuple[ir.Value, Shape] | None


def compact(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same arithmetic in fewer nodes. Nodes with a dynamic shape stay as they are."""
    edited = editable(onnx.shape_inference.infer_shapes(model))
    if edited.opset_imports.get("", 0) < 13:  # where axes were still attributes
        return model
    for node in edited.graph:
        if not _shape(node.outputs[0]) or None in map(_shape, filter(None, node.inputs)):
            continue
        op = builder_for(node)
        if operator(node) in RESHAPES:
            source, shape = _source(node.outputs[0])
            if source is not node.inputs[0] or shape == _shape(node.outputs[0]):
                _replace(node, op, source, shape)
        elif (move := _MOVERS.get(operator(node))) and _gains(node) and (moved := move(node, op)):
            _replace(node, op, *moved)
    return tidied(edited, common.IdentityEliminationPass())


def tidied(model: ir.Model, last_pass: ir.passes.PassBase) -> onnx.ModelProto:
    """A model that a builder has added to, with unique names and each constant stored once."""
    remove_unused(model.graph)
    with quiet_libraries():
        Sequential(
            common.NameFixPass(),
            common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
            common.DeduplicateInitializersPass(),
            last_pass,
            common.NameFixPass(),
        )(model)
        return ir.to_proto(model)


def builder_for(node: ir.Node) -> Builder:
    assert node.graph is not None
    return Builder(node.graph.opset_imports[""])


def hand_over(old: ir.Value, new: ir.Value) -> None:
    """`new` takes the name, the type and the readers of `old`."""
    new.name, new.type, new.shape, old.name = old.name, old.type, old.shape, f"{old.name}.old"
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def _shape(value: ir.Value) -> Shape | None:
    is_static = value.shape is not None and value.shape.is_static()
    return value.shape.numpy() if is_static and all(value.shape) else None  # type: ignore[union-attr, arg-type]


def _source(value: ir.Value) -> tuple[ir.Value, Shape]:
    """The value that this is only another view of."""
    while (node := made_by(value, "Identity", *RESHAPES)) and _shape(node.inputs[0]):
        value = node.inputs[0]
    return value, _shape(value) or ()


def _gains(node: ir.Node) -> bool:
    """Moving the Reshape after this node must not leave two where there was one."""
    first = node.inputs[0]
    if first is None or _source(first)[0] is first:
        return False
    meets_another = all(operator(user) in RESHAPES for user in node.outputs[0].consumers())
    return meets_another or len(first.uses()) == 1


def _replace(node: ir.Node, op: Builder, value: ir.Value, shape: Shape) -> None:
    old = node.outputs[0]
    if value.shape is None:
        value.type, value.shape = old.type, ir.Shape(shape)
    wanted = _shape(old)
    new = op.Identity(value) if shape == wanted else op.Reshape(value, wanted)
    assert node.graph is not None
    node.graph.insert_before(node, op.nodes)
    hand_over(old, new)
    node.graph.remove(node, safe=True)


def _matching_axis(view: ir.Value, axis: int, counts: list[int], exact: bool) -> tuple[int, list]:
    """The source's axis that holds the same runs of numbers, and `counts` in its units.

    With `exact`, a step along it must be the same size too. Gives no counts if there is none.
    """
    shape, stored = _shape(view) or (), _source(view)[1]
    rows, step = math.prod(shape[:axis]), math.prod(shape[axis:][1:])
    for place in range(len(stored)):
        unit = math.prod(stored[place + 1 :])
        fits = unit == step if exact else not any(count * step % unit for count in counts)
        if fits and math.prod(stored[:place]) == rows:
            return place, [count * step // unit for count in counts]
    return 0, []


def _resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _slice(node: ir.Node, op: Builder) -> Moved:
    view, *settings = inputs(node, 5)
    starts, ends, axes = map(constant, settings[:3])
    if starts is None or ends is None or axes is None or axes.size != 1 or settings[3] is not None:
        return None
    span = range(view.shape[axes.item()])[starts.item() : ends.item()]
    axis, limits = _matching_axis(view, axes.item(), [span.start, span.stop], exact=False)
    if not limits:
        return None
    (source, shape), (start, end) = _source(view), limits
    return op.Slice(source, [start], [end], [axis]), _resized(shape, axis, end - start)


def _pad(node: ir.Node, op: Builder) -> Moved:
    view, given, fill, axes = inputs(node, 4)
    if (pads := constant(given)) is None or axes is not None:
        return None
    padded = np.flatnonzero(pads.reshape(2, -1).any(axis=0))
    if len(padded) != 1:
        return None
    mode, sides = attribute(node, "mode", "constant"), pads.reshape(2, -1)[:, padded[0]].tolist()
    axis, sides = _matching_axis(view, int(padded[0]), sides, exact=mode != "constant")
    if not sides:
        return None
    source, shape = _source(view)
    moved = np.zeros((2, len(shape)), np.int64)
    moved[:, axis] = sides
    result = op.Pad(source, moved.ravel(), *filter(None, [fill]), mode=mode)
    return result, _resized(shape, axis, shape[axis] + sum(sides))


def _gather(node: ir.Node, op: Builder) -> Moved:
    view, indices = inputs(node, 2)
    axis, found = _matching_axis(view, attribute(node, "axis", 0), [1], exact=True)
    if not found:
        return None
    source, shape = _source(view)
    return op.Gather(source, indices, axis=axis), _resized(shape, axis, *indices.shape)


def _concat(node: ir.Node, op: Builder) -> Moved:
    views, along = inputs(node, len(node.inputs)), attribute(node, "axis")
    axis, found = _matching_axis(views[0], along, [views[0].shape[along]], exact=False)
    sources, shapes = zip(*map(_source, views), strict=True)
    if not found or len({(len(shape), _resized(shape, axis)) for shape in shapes}) > 1:
        return None
    size = sum(shape[axis] for shape in shapes)
    return op.Concat(*sources, axis=axis), _resized(shapes[0], axis, size)


_MOVERS = {"Concat": _concat, "Gather": _gather, "Pad": _pad, "Slice": _slice}
