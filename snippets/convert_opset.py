"""Convert a model to an older opset, and check that its outputs stay the same."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
import numpy as np
import onnx
import onnxruntime


def convert_opset(source, target, opset, calls):
    """`calls` is a list of real inputs, each as {name: array}. `target` must not exist yet."""
    if not calls:
        raise ValueError("Give the inputs of at least one call, to check the result with.")

    # Convert the nodes, and use the oldest file format that allows the opset.
    model = onnx.version_converter.convert_version(onnx.load(source), opset)
    oldest = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(oldest, 4)  # before 4, every weight had to be an input too
    onnx.checker.check_model(model)

    # Compare the outputs. NaN does not count as equal.
    original = onnxruntime.InferenceSession(source)
    converted = onnxruntime.InferenceSession(model.SerializeToString())
    for feeds in calls:
        for got, wanted in zip(converted.run(None, feeds), original.run(None, feeds), strict=True):
            atol = 1e-5 * np.abs(wanted).max(initial=0)
            np.testing.assert_allclose(got, wanted, 1e-4, atol, equal_nan=False, strict=True)

    with open(target, "xb") as file:
        file.write(model.SerializeToString())
