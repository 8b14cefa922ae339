"""Correct what ONNX Runtime is known to get wrong, so that others can be judged by it."""

import copy

import numpy as np
import onnx
from onnx import numpy_helper

from audionnx.graph.edit import copy_of, known_types
from audionnx.graph.nodes import INTEGER_WEIGHTS, operator, stored_tensors
from audionnx.graph.walk import all_nodes, bodies

# The positions of each transform's signal and window.
_FLOAT_INPUTS = {"STFT": (0, 2), "DFT": (0,)}


def as_reference(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same arithmetic, written so that ONNX Runtime does it rightly on every processor."""
    return with_unsigned_weights(with_exact_transforms(model) or model)


def with_unsigned_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Without VNNI, ONNX Runtime saturates on uint8 times int8. It is exact on uint8 alone."""
    if not any(operator(node) in INTEGER_WEIGHTS for node in all_nodes(model)):
        return model
    model = copy_of(model)
    stored, types = stored_tensors(model), known_types(model)
    shifted: dict[str, onnx.TensorProto] = {}

    def is_signed(name: str) -> bool:
        return name in types and types[name].tensor_type.elem_type == onnx.TensorProto.INT8

    for node in all_nodes(model):
        slots = [slot for pair in INTEGER_WEIGHTS.get(operator(node), []) for slot in pair]
        if not slots or not is_signed(node.input[slots[0]]) or is_signed(node.input[0]):
            continue
        node.input.extend([""] * (slots[-1] + 1 - len(node.input)))
        if all(node.input[slot] in stored for slot in slots if node.input[slot]):
            for slot in slots:
                name = node.input[slot]
                array = numpy_helper.to_array(stored[name]) if name else np.array(0)
                node.input[slot] = new = f"{name}/unsigned"
                shifted[new] = numpy_helper.from_array((array.astype(int) + 128).astype("u1"), new)
    model.graph.initializer.extend(shifted.values())
    return model


def with_exact_transforms(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """A copy whose Fourier transforms compute in float64, or None if it has none. Notebook 09."""
    if not any(operator(node) in _FLOAT_INPUTS for node in all_nodes(model)):
        return None
    exact = copy_of(model)
    for body, _ in reversed(list(bodies(exact))):  # inner graphs first: `extend` copies nodes
        nodes = [new for node in body.node for new in _widened(node)]
        body.ClearField("node")
        body.node.extend(nodes)
    return exact


def _widened(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    if operator(node) not in _FLOAT_INPUTS:
        return [node]
    make, (result,), wide, casts = onnx.helper.make_node, node.output, copy.deepcopy(node), []
    for slot, name in enumerate(node.input):
        if name and slot in _FLOAT_INPUTS[node.op_type]:
            wide.input[slot] = f"{result}/wide_{slot}"
            casts.append(make("Cast", [name], [wide.input[slot]], to=onnx.TensorProto.DOUBLE))
    wide.output[0] = f"{result}/wide"
    return [*casts, wide, make("CastLike", [wide.output[0], node.input[0]], [result])]
