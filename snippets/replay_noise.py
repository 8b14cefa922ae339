"""Record the noise that a model draws, and replay it in any runtime."""

import copy

import onnx

RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def recorder_and_player(model, shapes):
    """Two copies: one gives its noise as extra outputs, and one takes it as extra inputs.

    `shapes` has one shape for each Random node, in the graph's order, such as [1, 192, "frames"].
    tract needs a number or a name for every axis. The noise must be float32.
    """
    draws = [node for node in model.graph.node if node.op_type in RANDOM]
    if count_draws(model.graph) > len(draws):
        raise ValueError("Some noise is drawn inside an If or a Loop, which this cannot record.")
    if len(shapes) != len(draws):
        raise ValueError(f"Give one shape for each of {[node.output[0] for node in draws]}.")
    noises = [
        onnx.helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, shape)
        for node, shape in zip(draws, shapes, strict=True)
    ]
    recorder, player = copy.deepcopy(model), copy.deepcopy(model)
    recorder.graph.output.extend(noises)
    for node in draws:
        player.graph.node.remove(node)
    player.graph.input.extend(noises)
    player.graph.ClearField("value_info")  # it may give the noise's axes other names
    return recorder, player


def count_draws(graph):
    inside = sum(count_draws(a.g) for node in graph.node for a in node.attribute if a.HasField("g"))
    return inside + sum(node.op_type in RANDOM for node in graph.node)
