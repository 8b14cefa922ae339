"""Run the model beside this script. It needs nothing from audionnx.

python run_model.py                         check it against the original's outputs
python run_model.py speech.wav results.npz  stream a recording through it
python run_model.py feeds.npz results.npz   or arrays that you made, by input name
"""

import functools
import json
import os
import runpy
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

# Both runtimes read these when they are first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

Arrays = dict[str, np.ndarray]


def steps_in(path: Path) -> list[Arrays]:
    """In an .npz file, "2/NAME" belongs to step 2, and a plain "NAME" to every step."""
    numbered: dict[int, Arrays] = {}
    steady = {}
    for key, array in dict(np.load(path)).items():
        number, _, name = key.partition("/")
        if IS_DECODER and number.isdecimal() and name:
            numbered.setdefault(int(number), {})[name] = array
        else:
            steady[key] = array
    return [steady | numbered[number] for number in sorted(numbered)] or [steady]


HERE = Path(__file__).parent
SETTINGS = json.loads((HERE / "settings.json").read_bytes())
IS_DECODER = SETTINGS["format"] == "audionnx-repair-decoder"
STATE, WAVEFORM = SETTINGS["state"], SETTINGS.get("waveform")
EXAMPLE = steps_in(HERE / "inputs.npz")[0]  # one call, from the start of a stream


@functools.cache
def open_model(file: str, inputs: tuple[str, ...]) -> Callable[[Arrays], Iterable[np.ndarray]]:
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


def run(feeds: Arrays, model: dict) -> Arrays:
    """One call. `model` is the part of the settings that names its inputs and outputs."""
    results = open_model(model.get("file", "model.onnx"), tuple(model["inputs"]))(feeds)
    return dict(zip(model["outputs"], results, strict=True))


def stream(calls: list[Arrays]) -> Iterator[Arrays]:
    """The outputs of each call, with the state carried from one to the next."""
    state: Arrays = {}
    for call in calls:
        outputs = run(EXAMPLE | call | state, SETTINGS)
        state = {name: outputs[source] for name, source in STATE.items()}
        yield outputs


class Decoder:
    """For a merged decoder. Pass `step` the prompt, and then each new token."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Call this for each recording."""
        self.is_first = True
        self.caches = {name: np.zeros(*start) for name, start in SETTINGS["start"].items()}

    def step(self, feeds: Arrays) -> Arrays:
        half, flag = SETTINGS["first" if self.is_first else "later"], SETTINGS["flag"]
        choice = np.array(np.equal(flag["first"], self.is_first))
        outputs = run(feeds | self.caches | {flag["input"]: choice}, half)
        for name, source in STATE.items():
            if self.is_first or name not in SETTINGS["kept"]:
                self.caches[name] = outputs[source]
        self.is_first = False
        return {name: array for name, array in outputs.items() if name not in STATE.values()}


def calls_from_recording(path: Path) -> list[Arrays]:
    if not (how := WAVEFORM):
        raise ValueError(f"No input takes a recording. Pass an .npz with {[*EXAMPLE]}.")
    if unknown := " ".join(SETTINGS["unknown"]):
        raise ValueError(f"Pass an .npz, or repair the model again for recordings. {unknown}")
    read_audio = runpy.run_path(str(HERE / "decoding.py"))["read_audio"]
    pieces = [audio := read_audio(path, how["sample_rate"])]
    if not audio.size:
        raise ValueError(f"{path.name} holds no samples.")
    if chunk := how["chunk"]:
        padded = np.pad(audio, (how["context"], -len(audio) % chunk))
        pieces = [padded[at : at + how["context"] + chunk] for at in range(0, len(audio), chunk)]
    calls, dtype = [], EXAMPLE[how["input"]].dtype
    for piece in pieces:
        samples = np.clip(piece * 32768, -32768, 32767) if dtype == np.int16 else piece
        samples = samples.reshape(how["shape"]).astype(dtype)
        call = {name: np.full_like(EXAMPLE[name], piece.size) for name in how["lengths"]}
        call |= {name: np.ones_like(samples, EXAMPLE[name].dtype) for name in how["masks"]}
        calls.append(call | {how["input"]: samples})
    for caution in SETTINGS["cautions"]:
        print("Caution:", caution, file=sys.stderr)
    return calls


def checked(call: Arrays) -> Arrays:
    """One call's arrays in the model's types. It refuses what the model would silently misread."""
    parts = [SETTINGS["first"], SETTINGS["later"]] if IS_DECODER else [SETTINGS]
    inputs = [name for name in EXAMPLE if any(name in part["inputs"] for part in parts)]
    if (set(inputs) - STATE.keys() - call.keys()) or (call.keys() - EXAMPLE.keys()):
        raise ValueError(f"It holds {[*call]}, but the model takes {inputs}.")
    for name, array in call.items():
        example = EXAMPLE[name]
        if array.ndim != example.ndim:
            raise ValueError(f"{name!r} has shape {array.shape}, unlike {example.shape}.")
        if name not in inputs and not np.array_equal(array, example):
            raise ValueError(f"{name!r} is fixed at {example} in this model.")
        if example.dtype.kind == "f":
            if np.isnan(array).any():
                raise ValueError(f"{name!r} holds NaN. Repair or drop those values.")
            is_loud = np.abs(array.astype(float)).max(initial=0) > 32  # floats may pass 1 a little
            if array.dtype == np.int16 or (is_loud and WAVEFORM and WAVEFORM["input"] == name):
                raise ValueError(f"{name!r} must be between -1 and 1. Divide int16 by 32768.")
    return {n: a.astype(EXAMPLE[n].dtype, order="C", casting="same_kind") for n, a in call.items()}


def calls_from_arrays(path: Path) -> list[Arrays]:
    """An array with one more axis than its input holds the chunks of a stream."""
    calls = []
    for step in steps_in(path):
        stacked = {n: a for n, a in step.items() if a.ndim > EXAMPLE.get(n, a).ndim}
        counts = set(map(len, stacked.values())) or {1}
        if len(counts) > 1 or 0 in counts:
            raise ValueError(f"{[*stacked]} must hold the same number of chunks, and at least one.")
        for index in range(*counts):
            calls.append(checked(step | {n: np.asarray(a[index]) for n, a in stacked.items()}))
    return calls


def save(results: list[Arrays], path: Path) -> None:
    arrays: Arrays = {}
    for name in (name for name in results[0] if name not in STATE.values()):
        chunks = [outputs[name] for outputs in results]
        if IS_DECODER:
            arrays |= {f"{index}/{name}": chunk for index, chunk in enumerate(chunks)}
        elif len({chunk.shape for chunk in chunks}) == 1:
            arrays[name] = np.stack(chunks)
        else:
            arrays |= {f"{name}/{index}": chunk for index, chunk in enumerate(chunks)}
    with zipfile.ZipFile(path, "x") as archive:  # np.savez overwrites, and reserves some names
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)
            print(f"{path.name}: {name!a} {list(array.shape)}")


def check_steps() -> str:
    decoder, steps = Decoder(), steps_in(HERE / "inputs.npz")
    for step, expected in zip(steps, steps_in(HERE / "expected.npz"), strict=True):
        outputs = decoder.step(step)
        for name, wanted in expected.items():
            peak = np.abs(wanted[np.isfinite(wanted)] * 1.0).max(initial=1e-3)
            compare(name, outputs[name], wanted, 0, SETTINGS["tolerance"] * peak)
    return f"gives the original model's outputs, on the {len(steps)} steps in inputs.npz."


def check_vectors() -> str:
    if not (HERE / "vectors.json").exists():
        run(EXAMPLE, SETTINGS)
        return "runs the model. Its outputs were not compared with anything."

    def decoded(tensors: dict[str, dict]) -> Arrays:
        return {n: np.array(t["data"], t["dtype"]).reshape(t["shape"]) for n, t in tensors.items()}

    vectors = json.loads((HERE / "vectors.json").read_bytes())
    for case in vectors["cases"]:
        calls = [decoded(chunk["inputs"] | chunk["state_before"]) for chunk in case["chunks"]]
        for chunk, outputs in zip(case["chunks"], stream(calls), strict=True):
            for name, wanted in decoded(chunk["outputs"] | chunk["state_after"]).items():
                got = outputs[STATE.get(name, name)]
                compare(name, got, wanted, vectors["rtol"], case["atol"][name])
    return "gives the original model's outputs, on the inputs in vectors.json."


def compare(name: str, got: np.ndarray, wanted: np.ndarray, rtol: float, atol: float) -> None:
    if wanted.dtype.kind != "f":
        rtol = atol = 0
    np.testing.assert_allclose(got, wanted, rtol, atol, err_msg=name, strict=True)


def main(paths: list[Path]) -> None:
    for doubt in SETTINGS["doubts"]:
        print(doubt, file=sys.stderr)
    if not paths:
        print(SETTINGS["runtime"], check_steps() if IS_DECODER else check_vectors())
        return
    if len(paths) != 2:
        sys.exit(__doc__)
    source, results = paths
    if results.exists():
        sys.exit(f"{results} exists. Choose another name.")
    try:
        calls = (calls_from_arrays if source.suffix == ".npz" else calls_from_recording)(source)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        sys.exit(f"Cannot use {source}: {error}")
    try:
        scratch = tempfile.TemporaryDirectory(dir=results.parent)
    except OSError as error:
        sys.exit(f"Cannot write {results}: {error.strerror}.")
    with scratch:  # the results appear whole, or not at all
        outputs = map(Decoder().step, calls) if IS_DECODER else stream(calls)
        save(list(outputs), partial := Path(scratch.name, results.name))
        partial.rename(results)


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
