"""Clear outdated shapes, and find the optimiser that stops a model from loading."""

import subprocess
import sys

import onnx


def clear_shapes(graph):
    """Delete the recorded shapes of all computed tensors, in subgraphs too."""
    graph.ClearField("value_info")
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                clear_shapes(attribute.g)


def loads(path, level="ORT_ENABLE_ALL", disabled=()):
    """Whether ONNX Runtime can load and optimise a file. A crash takes only a child process."""
    script = (
        "import os; os.environ['ORT_DISABLE_TELEMETRY'] = '1';"
        "import sys, onnxruntime as ort; path, level, *disabled = sys.argv[1:];"
        "options = ort.SessionOptions();"
        "options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level);"
        "ort.InferenceSession(path, options, disabled_optimizers=disabled)"
    )
    command = [sys.executable, "-c", script, str(path), level, *disabled]
    return subprocess.run(command, capture_output=True, timeout=300).returncode == 0


def guilty_optimizers(path, suspects):
    """Those of `suspects` that cure a file that does not load, when each alone is switched off."""
    if loads(path) or not loads(path, "ORT_DISABLE_ALL"):
        raise ValueError("The file loads as it is, or fails even with no optimiser.")
    return [name for name in suspects if loads(path, disabled=[name])]
