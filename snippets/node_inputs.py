"""See the arrays that a node receives, even in a model that fails."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
import onnx
import onnxruntime as ort


def inputs_of(model, feeds, node_name):
    """The arrays that a node receives, by name, even if it or a later node fails."""
    node = next((node for node in model.graph.node if node.name == node_name), None)
    if node is None:
        raise ValueError(f"The top level of the graph has no node called {node_name!r}.")

    def reads(node):  # a subgraph may read any value around it
        inner = (name for a in node.attribute for child in a.g.node for name in reads(child))
        return {*node.input, *inner} - {""}

    names = [name for name in dict.fromkeys(node.input) if name]
    wanted, kept = set(names), []
    for earlier in reversed(model.graph.node):
        if wanted.intersection(earlier.output):
            wanted |= reads(earlier)
            kept.insert(0, earlier)
    outputs = [onnx.ValueInfoProto(name=name) for name in names]
    weights = [tensor for tensor in model.graph.initializer if tensor.name in wanted]
    inputs = [value for value in model.graph.input if value.name in feeds]
    graph = onnx.helper.make_graph(kept, "before", inputs, outputs, weights)
    part = onnx.helper.make_model(
        graph, ir_version=model.ir_version, opset_imports=model.opset_import
    )
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(part.SerializeToString(), options)
    return dict(zip(names, session.run(names, feeds), strict=True))
