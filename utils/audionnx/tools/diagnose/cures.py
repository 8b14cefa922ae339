"""Edits to a copy of a model. Each is a plain function, which knows nothing of a diagnosis."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from audionnx.core.model import copy_of, without_recorded_shapes
from audionnx.core.nodes import all_nodes, graphs, operator
from audionnx.verify.trace import Step, Value

FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


def with_ir_version(model: onnx.ModelProto, version: int) -> onnx.ModelProto:
    changed = copy_of(model)
    changed.ir_version = version
    return changed


def with_opset(model: onnx.ModelProto, domain: str, version: int) -> onnx.ModelProto:
    """The import of `domain` says `version`. No node is converted."""
    changed = copy_of(model)
    for opset in changed.opset_import:
        if (opset.domain or "ai.onnx") == domain:
            opset.version = version
    return changed


def without_records(model: onnx.ModelProto, outputs: Mapping[str, Any]) -> onnx.ModelProto:
    """No recorded shapes, and for each output the type that it really has."""
    changed = without_recorded_shapes(model)
    for output in changed.graph.output:
        if isinstance(array := outputs.get(output.name), np.ndarray):
            output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    return changed


def without_dropout(model: onnx.ModelProto, dropouts: Iterable[Step]) -> onnx.ModelProto:
    for step in sorted(dropouts, key=lambda step: -step.index):  # new nodes move the later ones
        model = with_node_before(model, step, 2, "And", False)
    return model


def clamped(model: onnx.ModelProto, step: Step) -> Iterator[onnx.ModelProto]:
    """A node's operand is kept away from zero, or from overflow."""
    slot = 1 if step.op == "Div" else 0
    if operand := step.input(slot):
        for op, bound in (("Max", 1e-4), ("Min", 10)):
            yield with_node_before(model, step, slot, op, np.array(bound, operand.dtype))


def cropped(
    model: onnx.ModelProto, step: Step, gaps: list[tuple[int, int]]
) -> Iterator[onnx.ModelProto]:
    """The longer of two branches is cut where they meet."""
    for slot, value in enumerate(step.inputs):
        for shorter, longer in map(sorted, gaps):
            if value and longer in value.shape:
                axis = max(axis for axis, size in enumerate(value.shape) if size == longer)
                yield with_node_before(model, step, slot, "Slice", [0], [shorter], [axis])


def stretched(array: np.ndarray, axis: int, size: int) -> np.ndarray:
    if not array.shape[axis]:
        return np.zeros([size if i == axis else n for i, n in enumerate(array.shape)], array.dtype)
    return array.take(np.arange(size) % array.shape[axis], axis)


def with_constant(model: onnx.ModelProto, name: str, array: np.ndarray) -> onnx.ModelProto:
    """The initializer or Constant node of this name holds `array` instead."""
    changed = without_recorded_shapes(model)
    for graph in graphs(changed):
        for tensor in graph.initializer:
            if tensor.name == name:
                tensor.CopyFrom(numpy_helper.from_array(array, name))
        for node in graph.node:
            if list(node.output) == [name]:
                node.CopyFrom(_constant(name, array))
    return changed


def with_attributes(model: onnx.ModelProto, step: Step, **settings: Any) -> onnx.ModelProto:
    changed = without_recorded_shapes(model)
    node = list(all_nodes(changed))[step.index]
    kept = [attribute for attribute in node.attribute if attribute.name not in settings]
    node.ClearField("attribute")
    node.attribute.extend([*kept, *(helper.make_attribute(k, v) for k, v in settings.items())])
    return changed


def with_node_before(
    model: onnx.ModelProto, step: Step, slot: int, op: str, *constants: Any, **settings: Any
) -> onnx.ModelProto:
    """One input of a node first goes through `op`, whose other inputs are `constants`."""
    changed = without_recorded_shapes(model)
    node = list(all_nodes(changed))[step.index]
    source, made = node.input[slot], f"{node.input[slot]}/changed_{step.index}_{slot}"
    names = [f"{made}/{index}" for index in range(len(constants))]
    new = [
        *map(_constant, names, constants),
        helper.make_node(op, [source, *names], [made], **settings),
    ]
    node.input[slot] = made
    _insert_before(changed, node, new)
    return changed


def with_cast(model: onnx.ModelProto, name: str, dtype: str) -> onnx.ModelProto:
    """Every reader of a value gets it in another type."""
    changed = copy_of(model)
    to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    for graph in graphs(changed):
        graph.ClearField("value_info")
    for index, node in reversed(list(enumerate(all_nodes(changed)))):
        if name in node.input:
            made = f"{name}/cast_{index}"
            node.input[:] = [made if source == name else source for source in node.input]
            _insert_before(changed, node, [helper.make_node("Cast", [name], [made], to=to)])
    return changed


def in_float32(
    model: onnx.ModelProto, indices: Collection[int], seen: Mapping[str, Value]
) -> onnx.ModelProto:
    """These nodes of the main graph compute in float32, and pass float32 to one another."""
    changed, nodes, wide = without_recorded_shapes(model), [], set[str]()
    halves = {name for name, value in seen.items() if value.dtype == "float16"}
    for index, node in enumerate(changed.graph.node):
        if index not in indices or not halves.intersection([*node.input, *node.output]):
            nodes.append(node)
            continue
        for name in halves.intersection(node.input) - wide:
            nodes.append(helper.make_node("Cast", [name], [f"{name}/wide"], to=FLOAT))
        results = [name for name in node.output if name in halves]
        wide.update(halves.intersection(node.input), results)
        for names in (node.input, node.output):
            names[:] = [f"{name}/wide" if name in halves else name for name in names]
        if operator(node) == "Cast" and results:
            next(attribute for attribute in node.attribute if attribute.name == "to").i = FLOAT
        nodes += [
            node,
            *(helper.make_node("Cast", [f"{n}/wide"], [n], to=FLOAT16) for n in results),
        ]
    changed.graph.ClearField("node")
    changed.graph.node.extend(nodes)
    return changed


def _constant(name: str, array: Any) -> onnx.NodeProto:
    return helper.make_node(
        "Constant", [], [name], value=numpy_helper.from_array(np.asarray(array))
    )


def _insert_before(model: onnx.ModelProto, node: onnx.NodeProto, new: list[onnx.NodeProto]) -> None:
    for graph in graphs(model):
        for position, other in enumerate(graph.node):
            if other is node:
                for added in reversed(new):
                    graph.node.insert(position, added)
                return
