"""Run model.onnx on inputs.npz, and check the results against expected.npz.

    python run_model.py

The files lie beside this script, and settings.json names the runtime and the state. It needs
only NumPy and that runtime.
"""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
Arrays = dict[str, np.ndarray]


def open_model(runtime: str, inputs: list[str]) -> Callable[[Arrays], list[np.ndarray]]:
    """A function from feeds by name to outputs in order."""
    path = str(HERE / "model.onnx")
    if runtime == "tract":
        import tract

        runnable = tract.onnx().load(path).into_model().into_runnable()
        return lambda feeds: [r.to_numpy() for r in runnable.run([feeds[n] for n in inputs])]
    if runtime == "openvino":
        import openvino

        compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        used = {name for port in compiled.inputs for name in port.get_names()}
        return lambda feeds: list(compiled({n: feeds[n] for n in inputs if n in used}).to_tuple())
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda feeds: session.run(None, feeds)


def main() -> None:
    settings = json.loads((HERE / "settings.json").read_text(encoding="utf-8"))
    run = open_model(settings["runtime"], settings["inputs"])
    feeds = dict(np.load(HERE / "inputs.npz"))
    outputs = dict(zip(settings["outputs"], run(feeds), strict=True))
    for name, expected in np.load(HERE / "expected.npz").items():
        tolerance = 1e-3 * np.abs(expected[np.isfinite(expected)] * 1.0).max(initial=1e-3)
        np.testing.assert_allclose(outputs[name], expected, 0, tolerance, False, name, strict=True)
    print(f"{settings['runtime']} gives the expected outputs.")

    # To stream, do this after every call, and put the next chunk of audio in feeds.
    feeds.update({name: outputs[source] for name, source in settings["state"].items()})


if __name__ == "__main__":
    main()
