"""Export a PyTorch module with its state, and prove that the file streams."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
import numpy as np
import onnxruntime as ort
import torch


def export_streaming(module, path, example, state, time_axis, sizes=(1, 7)):
    """Write `path`, and check that chunks of each size give what PyTorch gives for `example`.

    `state` holds the starting tensors. The result must have its time on `time_axis` too.
    """
    if example.shape[time_axis] <= max(sizes):
        raise ValueError(f"One chunk proves nothing. Give an example of over {max(sizes)} steps.")
    names = [f"state_{index}" for index in range(len(state))]
    torch.onnx.export(
        module.eval(),
        (example, *state),
        path,
        input_names=["chunk", *names],
        output_names=["result", *(f"next_{name}" for name in names)],
        dynamic_axes={"chunk": {time_axis: "steps_in"}, "result": {time_axis: "steps_out"}},
        opset_version=18,
        dynamo=False,  # the newer exporter can tie a GRU or an LSTM to one length
    )
    session, whole = ort.InferenceSession(path), module(example, *state)[0].detach().numpy()
    for size in sizes:
        carried, results = [tensor.numpy() for tensor in state], []
        for chunk in example.split(size, dim=time_axis):
            feeds = dict(zip(names, carried, strict=True), chunk=chunk.numpy())
            result, *carried = session.run(None, feeds)
            results.append(result)
        streamed = np.concatenate(results, axis=time_axis)
        if (
            streamed.shape != whole.shape
            or not abs(streamed - whole).max() <= 1e-4 * abs(whole).max()
        ):
            raise ValueError(f"Chunks of {size} differ from one call: lookahead, or missing state?")
