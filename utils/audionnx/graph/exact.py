"""ONNX Runtime's float32 Fourier transforms are too inexact to judge others by. Notebook 09."""

import copy

import onnx


def with_exact_transforms(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """A copy whose STFTs and DFTs compute in float64, or None if its main graph has none."""
    if not any(node.op_type in ("STFT", "DFT") for node in model.graph.node):
        return None
    exact, make = onnx.ModelProto(), onnx.helper.make_node
    exact.CopyFrom(model)
    exact.graph.ClearField("node")
    for node in model.graph.node:
        if node.op_type not in ("STFT", "DFT"):
            exact.graph.node.append(node)
            continue
        (result,), wide = node.output, copy.deepcopy(node)
        for slot, name in enumerate(node.input):
            if name and slot in ((0, 2) if node.op_type == "STFT" else (0,)):  # signal and window
                wide.input[slot] = f"{result}/wide_{slot}"
                to = onnx.TensorProto.DOUBLE
                exact.graph.node.append(make("Cast", [name], [wide.input[slot]], to=to))
        wide.output[0] = f"{result}/wide"
        exact.graph.node.extend([wide, make("CastLike", [wide.output[0], node.input[0]], [result])])
    return exact
