"""Measure how far a model in tract's Rust crate is from ONNX Runtime."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
import numpy as np
import onnxruntime


def encode(arrays):
    return {
        name: {"dtype": array.dtype.name, "shape": array.shape, "data": array.ravel().tolist()}
        for name, array in arrays.items()
    }


# %%
def error_in_rust(project, original, shipped, chunks, state, state_map):
    """The largest difference of `shipped` in Rust from `original` in ONNX Runtime, as a share of
    an output's peak. `chunks` has each call's inputs, and `state` is the first state.
    `state_map` is {state input: the output that becomes it on the next call}."""
    # Write the inputs as test vectors, and play them in Rust.
    turns = [{"inputs": encode(feeds), "state_before": encode(state)} for feeds in chunks]
    vectors = {"format": "audionnx-vectors", "version": 1, "state": state_map}
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "vectors.json"), Path(folder, "results.json")
        files[0].write_text(json.dumps(vectors | {"cases": [{"name": "a", "chunks": turns}]}))
        cargo = ["cargo", "run", "--release", "--quiet", "--bin", "replay", "--", "--rewritten"]
        subprocess.run([*cargo, Path(shipped).resolve(), *files], cwd=project, check=True)
        results = json.loads(files[1].read_text())["cases"][0]["chunks"]

    # Play the same inputs in ONNX Runtime, and compare every output.
    session, errors = onnxruntime.InferenceSession(original), []
    names = [output.name for output in session.get_outputs()]
    for feeds, result in zip(chunks, results, strict=True):
        made = dict(zip(names, session.run(None, feeds | state), strict=True))
        state = {name: made[output] for name, output in state_map.items()}
        for name, wanted in made.items():
            got = np.array(result["outputs"][name]["data"], float).reshape(wanted.shape)
            errors.append(np.abs(got - wanted).max() / max(np.abs(wanted).max(), 1e-3))
    return np.max(errors)
