"""Stream a model through several runtimes, and compare their outputs and times."""

import os
import time

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
import numpy as np
import onnxruntime
from numpy.testing import assert_allclose, assert_array_equal


def open_runners(path):
    """{runtime: function}, each on one thread and in float32."""
    import openvino

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    return {
        "onnxruntime": lambda feeds: dict(zip(names, session.run(names, feeds), strict=True)),
        "openvino": openvino.Core().compile_model(path, "CPU", settings),
    }


# %%
def compare_stream(runners, chunks, state, state_map, rtol=1e-3):
    """{runtime: {percentile: seconds}}. It raises at the first output that differs.

    `state` is the first state, by input name. `state_map` says which output becomes which input
    on the next call, as {input: output}. The first runner is the reference.
    """
    if len(chunks) < 2:
        raise ValueError("Give two or more chunks of feeds: the first only warms up.")
    states, seconds = dict.fromkeys(runners, state), {name: [] for name in runners}
    for index, chunk in enumerate(chunks):
        results = {}
        for name, run in runners.items():  # they take turns, each with its own state
            start = time.perf_counter()
            results[name] = run(chunk | states[name])
            seconds[name].append(time.perf_counter() - start)
            states[name] = {key: results[name][output] for key, output in state_map.items()}

        reference = next(iter(results.values()))
        for name, found in results.items():
            for key, wanted in reference.items():
                checks = {"err_msg": f"{name}, chunk {index}, output {key}", "strict": True}
                if wanted.dtype.kind == "f":
                    atol = rtol * np.percentile(np.abs(wanted), 90)  # for values near zero
                    assert_allclose(found[key], wanted, rtol, atol, equal_nan=False, **checks)
                else:  # ids and decisions must be exact
                    assert_array_equal(found[key], wanted, **checks)
    shares = [50, 99] if len(chunks) > 100 else [50]
    return {name: {p: np.percentile(s[1:], p) for p in shares} for name, s in seconds.items()}
