"""Stream a model through several runtimes, and compare their outputs and times."""

import os
import time

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
import numpy as np
import onnxruntime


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
def compare_stream(runners, chunks, state, wiring, rtol=1e-3):
    """{runtime: {percentile: seconds}}. `wiring` is {state input: its output}, or {} for none."""
    if len(chunks) < 2:
        raise ValueError("Give two or more chunks of feeds: the first only warms up.")
    states, seconds = dict.fromkeys(runners, state), {name: [] for name in runners}
    for index, chunk in enumerate(chunks):
        results = {}
        for name, run in runners.items():
            start = time.perf_counter()
            results[name] = found = run(chunk | states[name])
            seconds[name].append(time.perf_counter() - start)
            states[name] = {key: found[output] for key, output in wiring.items()}
            for key, wanted in next(iter(results.values())).items():  # the first is the reference
                r = rtol * (wanted.dtype.kind == "f")  # ids and decisions must be exact
                atol = r and r * np.percentile(np.abs(wanted), 90)
                where = f"{name}, chunk {index}, output {key}"
                np.testing.assert_allclose(found[key], wanted, r, atol, False, where, strict=True)
    shares = [50, 99] if len(chunks) > 100 else [50]
    return {name: {p: np.percentile(s[1:], p) for p in shares} for name, s in seconds.items()}
