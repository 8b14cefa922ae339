"""Run the decoder beside this script. It needs nothing from audionnx.

python run_model.py                         check it against the original's outputs
python run_model.py inputs.npz results.npz  run your steps: "2/NAME" is for step 2, "NAME" for all
"""

import json
import os
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

# Both runtimes read these when they are first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

Arrays = dict[str, np.ndarray]
HERE = Path(__file__).parent
SETTINGS = json.loads((HERE / "settings.json").read_bytes())
STATE, KEPT, FLAG = SETTINGS["state"], SETTINGS["kept"], SETTINGS["flag"]


def open_model(file: str, inputs: list[str]) -> Callable[[Arrays], Iterable[np.ndarray]]:
    """A function from feeds by name to outputs in order."""
    path = str(HERE / file)
    if SETTINGS["runtime"] == "tract":
        import tract

        runnable = tract.onnx().load(path).into_model().into_runnable()
        return lambda feeds: [r.to_numpy() for r in runnable.run([feeds[n] for n in inputs])]
    if SETTINGS["runtime"] == "openvino":
        import openvino

        compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        used = {name for port in compiled.inputs for name in port.get_names()}
        return lambda feeds: compiled({n: feeds[n] for n in inputs if n in used}).to_tuple()
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda feeds: session.run(None, {name: feeds[name] for name in inputs})


class Decoder:
    """Pass `step` the prompt, and then each new token. It sets the flag and keeps the caches."""

    def __init__(self) -> None:
        files = {SETTINGS[half]["file"]: SETTINGS[half]["inputs"] for half in ("first", "later")}
        self.models = {file: open_model(file, inputs) for file, inputs in files.items()}
        self.reset()

    def reset(self) -> None:
        """Call this for each recording."""
        self.is_first = True
        self.caches = {name: np.zeros(*start) for name, start in SETTINGS["start"].items()}

    def step(self, feeds: Arrays) -> Arrays:
        half = SETTINGS["first" if self.is_first else "later"]
        flag = {FLAG["input"]: np.array(np.equal(FLAG["first"], self.is_first))}
        results = self.models[half["file"]](feeds | flag | self.caches)
        outputs = dict(zip(half["outputs"], results, strict=True))
        for name, source in STATE.items():
            if self.is_first or name not in KEPT:
                self.caches[name] = outputs[source]
        self.is_first = False
        return {name: array for name, array in outputs.items() if name not in STATE.values()}


def steps_in(path: Path) -> list[Arrays]:
    numbered: dict[int, Arrays] = {}
    steady = {}
    with np.load(path) as arrays:
        for key, array in arrays.items():
            number, _, name = key.partition("/")
            if number.isdecimal() and name:
                numbered.setdefault(int(number), {})[name] = array
            else:
                steady[key] = array
    return [steady | numbered[number] for number in sorted(numbered)] or [steady]


def checked_steps(path: Path) -> list[Arrays]:
    example, steps = steps_in(HERE / "inputs.npz")[0], steps_in(path)
    for step in steps:
        if step.keys() != example.keys():
            raise ValueError(f"A step holds {[*step]}, but the decoder takes {[*example]}.")
        for name, array in step.items():
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise ValueError(f"{name!r} holds NaN. Repair or drop those values.")
            step[name] = array.astype(example[name].dtype, order="C", casting="same_kind")
    return steps


def check() -> str:
    decoder = Decoder()
    steps, expected = steps_in(HERE / "inputs.npz"), steps_in(HERE / "expected.npz")
    for step, wanted in zip(steps, expected, strict=True):
        outputs = decoder.step(step)
        for name, array in wanted.items():
            peak = np.abs(array[np.isfinite(array)] * 1.0).max(initial=1e-3)
            atol = SETTINGS["tolerance"] * peak * (array.dtype.kind == "f")
            np.testing.assert_allclose(outputs[name], array, 0, atol, True, name, strict=True)
    return f"gives the original model's outputs, on the {len(steps)} steps in inputs.npz."


def main(paths: list[Path]) -> None:
    for doubt in SETTINGS["doubts"]:
        print(doubt, file=sys.stderr)
    if not paths:
        print(SETTINGS["runtime"], check())
        return
    if len(paths) != 2:
        sys.exit(__doc__)
    source, results = paths
    if results.exists():
        sys.exit(f"{results} exists. Choose another name.")
    try:
        steps = checked_steps(source)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        sys.exit(f"Cannot use {source}: {error}")
    try:
        scratch = tempfile.TemporaryDirectory(dir=results.parent)
    except OSError as error:
        sys.exit(f"Cannot write {results}: {error.strerror}.")
    with scratch:  # the results appear whole, or not at all
        outputs = enumerate(map(Decoder().step, steps))
        arrays = {f"{at}/{name}": array for at, made in outputs for name, array in made.items()}
        np.savez(partial := Path(scratch.name, "results.npz"), allow_pickle=False, **arrays)
        partial.rename(results)
    print(f"{results.name}: {len(steps)} steps")


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
