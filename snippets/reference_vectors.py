"""Record test vectors from a model, and check a port with them."""

import hashlib
import json
import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
import numpy as np
import onnxruntime


def record_cases(model, cases, first_state, state_map, path, context=None):
    """`cases` is {name: [the inputs of each chunk]}.
    `state_map` is {state input: the output that becomes it on the next call}.
    `context` is {input: how many of its samples repeat the end of the chunk before}."""
    session, recorded, checksum = onnxruntime.InferenceSession(model), [], hashlib.sha256()
    names = [output.name for output in session.get_outputs()]
    # Play each case from the first state, and keep everything.
    for name, calls in cases.items():
        state, chunks = first_state, []
        for feeds in calls:
            made = dict(zip(names, session.run(names, feeds | state), strict=True))
            outputs = {key: array for key, array in made.items() if key not in state_map.values()}
            chunks.append({"inputs": feeds, "state_before": state, "outputs": outputs})
            state = chunks[-1]["state_after"] = {key: made[out] for key, out in state_map.items()}
            for group in chunks[-1].values():
                checksum.update(b"".join(group[key].tobytes() for key in sorted(group)))
        recorded.append({"name": name, "atol": tolerances(chunks), "chunks": chunks})
    # Add what a reader needs to know, and hashes of the arrays and the model.
    content = {"format": "audionnx-vectors", "version": 1, "rtol": 1e-3, "cases": recorded}
    content |= {
        "state": state_map,
        "context": context or {},
        "tensors_sha256": checksum.hexdigest(),
    }
    content |= {"runtime": "onnxruntime", "runtime_version": onnxruntime.__version__}
    digest = hashlib.sha256(Path(model).read_bytes()).hexdigest()
    content |= {"model_sha256": digest, "graph_sha256": digest}
    text = json.dumps(content, default=as_json, allow_nan=False)
    with open(path, "x") as file:
        file.write(text)


# %%
def as_json(array):
    return {"dtype": array.dtype.name, "shape": array.shape, "data": array.ravel().tolist()}


def tolerances(chunks):
    """1e-4 of each float tensor's peak. Ids and decisions must be exact."""
    if not chunks:
        raise ValueError("A case needs at least one chunk.")
    atol = {}
    for chunk in chunks:
        for name, array in (chunk["outputs"] | chunk["state_after"]).items():
            peak = float(np.abs(array).max(initial=0.01)) if array.dtype.kind == "f" else 0
            atol[name] = max(atol.get(name, 0), 1e-4 * peak)
    return atol


# %%
def from_json(tensors):
    return {n: np.array(t["data"], t["dtype"]).reshape(t["shape"]) for n, t in tensors.items()}


def replay(path, step, reset=lambda: None):
    """`step` gives every output by name. It gets only the new samples, so the port must keep its
    own context, and clear that when `reset` is called at the start of each case."""
    vectors = json.loads(Path(path).read_text())
    if not vectors["cases"] or not all(case["chunks"] for case in vectors["cases"]):
        raise ValueError("The vectors hold no case, or an empty one, which would test nothing.")
    for case in vectors["cases"]:
        reset()
        state = from_json(case["chunks"][0]["state_before"])
        for index, chunk in enumerate(case["chunks"]):
            # Cut off the context, call the port, and carry the state that it gives.
            feeds = from_json(chunk["inputs"])
            feeds |= {name: feeds[name][..., size:] for name, size in vectors["context"].items()}
            got = step(feeds | state)
            state = {name: got[output] for name, output in vectors["state"].items()}
            # Compare each output, and the new state.
            for name, wanted in from_json(chunk["outputs"] | chunk["state_after"]).items():
                rtol = vectors["rtol"] if wanted.dtype.kind == "f" else 0
                at = f"case {case['name']}, chunk {index}, tensor {name}"
                np.testing.assert_allclose(
                    (got | state)[name], wanted, rtol, case["atol"][name], err_msg=at, strict=True
                )
