"""Convert a frozen TensorFlow graph with an STFT in it, and check the result against TensorFlow."""

import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
import numpy as np
import onnxruntime
import tensorflow as tf
import tf2onnx


def convert_frozen_graph(pb, inputs, outputs):
    """An ONNX model that still holds TensorFlow's Fourier operators. Replace those next."""
    graph = tf.compat.v1.GraphDef.FromString(Path(pb).read_bytes())
    copied = dict.fromkeys(["RFFT", "IRFFT", "ComplexAbs"], "ai.onnx.converters.tensorflow")
    names = {"input_names": inputs, "output_names": outputs}  # such as ["waveform:0"]
    return tf2onnx.convert.from_graph_def(graph, opset=17, custom_ops=copied, **names)[0]


def run_frozen_graph(pb, outputs, cases):
    """TensorFlow's own outputs for each case. A case is {input name: array}."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(Path(pb).read_bytes()), name="")
        return [session.run(outputs, feeds) for feeds in cases]


def save_if_it_matches(model, pb, cases, target, tolerance=1e-5):
    """Write `model` only if every sample is within `tolerance` of TensorFlow's."""
    if not cases:
        raise ValueError("Give at least one case. Use lengths that are not multiples of the hop.")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    outputs = [output.name for output in session.get_outputs()]
    for feeds, wanted in zip(cases, run_frozen_graph(pb, outputs, cases), strict=True):
        for name, found, right in zip(outputs, session.run(outputs, feeds), wanted, strict=True):
            if found.shape != right.shape or not np.allclose(found, right, 0, tolerance):
                raise ValueError(f"{name} differs from TensorFlow's output of shape {right.shape}.")
    with open(target, "xb") as file:  # "x" never overwrites a file
        file.write(model.SerializeToString())
