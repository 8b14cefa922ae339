"""Rank a model's layers by the harm that int8 does them."""

import os
import tempfile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import QuantType, quantize_dynamic


def layers_by_harm(path, chunks, state, state_map):
    """[(dB of the first output with only this node in int8, its name)], with the worst first.
    `chunks` has each call's inputs, and `state` is the first state.
    `state_map` is {state input: the output that becomes it on the next call}."""
    nodes = onnx.load(path).graph.node
    layers = [node.name for node in nodes if node.op_type in ("MatMul", "Gemm", "Conv", "LSTM")]
    has_subgraphs = any(node.op_type in ("If", "Loop", "Scan") for node in nodes)
    if has_subgraphs or not layers or "" in layers or len(set(layers)) < len(layers):
        raise ValueError("This needs layers with names of their own, and no If, Loop or Scan.")

    def play(file):  # stream all the chunks, and carry the state
        session, carried, results = onnxruntime.InferenceSession(file), state, []
        names = [output.name for output in session.get_outputs()]
        for feeds in chunks:
            made = dict(zip(names, session.run(None, feeds | carried), strict=True))
            carried = {name: made[output] for name, output in state_map.items()}
            results.append(made[names[0]].ravel())
        return np.concatenate(results).astype(float)

    wanted, ranking = play(path), []
    with tempfile.TemporaryDirectory() as folder:
        file = os.path.join(folder, "one_layer.onnx")
        for layer in layers:
            only = [layer, f"{layer}_MatMul"]  # the quantizer renames a Gemm
            quantize_dynamic(path, file, nodes_to_quantize=only, weight_type=QuantType.QUInt8)
            error = np.nan_to_num(np.sum((play(file) - wanted) ** 2), nan=np.inf)
            ranking.append((10 * np.log10(np.sum(wanted**2) / (error + 1e-30)), layer))
    return sorted(ranking)
