"""Follow a cache from its input to its output, and see whether it grows. See notebook 17."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from audionnx.core.nodes import attribute, bodies_of, constant, inputs, operator

# For each fused attention operator: the output that holds each past input, one step longer.
ATTENTION_SLOTS = {
    "Attention": {4: 1, 5: 2},
    "com.microsoft::Attention": {4: 1},
    "com.microsoft::GroupQueryAttention": {3: 1, 4: 2},
    "com.microsoft::MultiHeadAttention": {6: 1, 7: 2},
}


@dataclass(frozen=True)
class Growth:
    """New steps are joined to a cache along `axis`. If it `is_trimmed`, old ones are dropped."""

    axis: int
    is_trimmed: bool


def growths(model: ir.Model, state: Mapping[str, str]) -> dict[str, Growth]:
    """The inputs in `state` that have a dynamic axis to which the model appends."""
    returned_as = {
        value: result
        for node in model.graph.all_nodes()
        for body in (bodies_of(node) if operator(node) == "If" else ())
        for value, result in zip(body.outputs, node.outputs, strict=False)
    }
    outputs = {value.name: value for value in model.graph.outputs}
    found = {
        str(value.name): _growth(value, outputs[state[str(value.name)]], returned_as)
        for value in model.graph.inputs
        if value.name in state
    }
    return {name: growth for name, growth in found.items() if growth}


def _growth(
    given: ir.Value, made: ir.Value, returned_as: Mapping[ir.Value, ir.Value]
) -> Growth | None:
    if given.shape is None:
        return None
    dynamic = {axis for axis, size in enumerate(given.shape) if not isinstance(size, int)}
    # With each value go the input's axes, in that value's order, and the axis that has grown.
    start: tuple[int | None, ...] = tuple(range(len(given.shape)))
    pending: list[tuple[ir.Value, tuple[int | None, ...], int | None]] = [(given, start, None)]
    seen, grown = set(), None
    while pending:
        value, axes, longer = entry = pending.pop()
        if entry in seen:
            continue
        seen.add(entry)
        if value is made and longer is not None:
            return Growth(longer, is_trimmed=False)
        if value in returned_as:
            pending.append((returned_as[value], axes, longer))
        for node, slot in value.uses():
            if (index := ATTENTION_SLOTS.get(operator(node), {}).get(slot)) is not None:
                time = axes[-2] if len(axes) > 1 and axes[-2] in dynamic else None
                pending += [(result, axes, time) for result in node.outputs[index : index + 1]]
            elif operator(node) == "Concat" and axes:
                joined = axes[attribute(node, "axis") % len(axes)]
                grown = joined if joined in dynamic else grown
                pending.append((node.outputs[0], axes, joined if joined in dynamic else longer))
            elif slot == 0 and (moved := _moved_axes(node, axes, dynamic)) is not None:
                pending += [(result, moved, longer) for result in node.outputs]
    return None if grown is None else Growth(grown, is_trimmed=True)


def _moved_axes(
    node: ir.Node, axes: tuple[int | None, ...], dynamic: set[int]
) -> tuple[int | None, ...] | None:
    """The axes after a node that keeps every step of the dynamic ones, or else None."""
    kind, rank = operator(node), len(axes)
    if kind in ("Cast", "CastLike", "Identity"):
        return axes
    if kind in ("Flatten", "Reshape") or (kind == "Transpose" and not rank):
        return ()  # nothing is lost, but which axis is which
    if kind == "Transpose":
        return tuple(axes[axis] for axis in attribute(node, "perm", range(rank)[::-1]))
    if kind in ("Gather", "Split") and rank:
        axis = attribute(node, "axis", 0) % rank
        index = constant(inputs(node, 2)[1])
        if axes[axis] in dynamic or (kind == "Gather" and (index is None or index.ndim > 1)):
            return None
        is_dropped = kind == "Gather" and index is not None and index.ndim == 0
        return axes[:axis] + axes[axis + is_dropped :]
    if kind not in ("Slice", "Squeeze", "Unsqueeze") or not rank:
        return None
    listed = attribute(node, "axes", constant(inputs(node, 4)[3 if kind == "Slice" else 1]))
    if listed is None:
        return None
    if kind == "Unsqueeze":
        new, old = {axis % (rank + len(listed)) for axis in listed}, iter(axes)
        return tuple(None if at in new else next(old) for at in range(rank + len(new)))
    touched = {axis % rank for axis in listed}
    if kind == "Slice":
        return None if dynamic.intersection(axes[at] for at in touched) else axes
    return tuple(axis for at, axis in enumerate(axes) if at not in touched)
