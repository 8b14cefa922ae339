"""Count a model's operators, subgraphs included, and read audio as a model needs it."""

from collections import Counter

import onnx
import soundfile
import soxr


def count_operators(graph):
    """How often each operator occurs, subgraphs included."""
    counts = Counter(node.op_type for node in graph.node)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                counts += count_operators(attribute.g)
    return counts


def read_for_model(path, sample_rate=16_000):
    """Mono float32 between -1 and 1, at the model's rate."""
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return soxr.resample(samples.mean(axis=1), rate, sample_rate)
