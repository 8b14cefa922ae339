"""Run the model.onnx beside this script. It needs nothing from audionnx.

python run_model.py                           check it against the original's outputs
python run_model.py speech.wav results.npz    stream a recording through it
python run_model.py features.npz results.npz  or arrays that you made, by input name
"""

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
HERE = Path(__file__).parent
SETTINGS = json.loads((HERE / "settings.json").read_bytes())
INPUTS, OUTPUTS, STATE = SETTINGS["inputs"], SETTINGS["outputs"], SETTINGS["state"]
EXAMPLE = dict(np.load(HERE / "inputs.npz"))  # one call, with the state that a stream starts from


def open_model() -> Callable[[Arrays], Iterable[np.ndarray]]:
    """A function from feeds by name to outputs in order."""
    path = str(HERE / "model.onnx")
    if SETTINGS["runtime"] == "tract":
        import tract

        runnable = tract.onnx().load(path).into_model().into_runnable()
        return lambda feeds: [r.to_numpy() for r in runnable.run([feeds[n] for n in INPUTS])]
    if SETTINGS["runtime"] == "openvino":
        import openvino

        compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        used = {name for port in compiled.inputs for name in port.get_names()}
        return lambda feeds: compiled({n: feeds[n] for n in INPUTS if n in used}).to_tuple()
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda feeds: session.run(None, {name: feeds[name] for name in INPUTS})


def stream(run: Callable[[Arrays], Iterable[np.ndarray]], calls: list[Arrays]) -> Iterator[Arrays]:
    state: Arrays = {}
    for call in calls:
        outputs = dict(zip(OUTPUTS, run(EXAMPLE | call | state), strict=True))
        state = {name: outputs[source] for name, source in STATE.items()}
        yield outputs


def calls_from_recording(path: Path) -> list[Arrays]:
    if not (how := SETTINGS["waveform"]):
        raise ValueError(f"No input takes a recording. Pass an .npz with {INPUTS}.")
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


def check_values(name: str, array: np.ndarray) -> None:
    """Refuse what a float input would silently misread."""
    if EXAMPLE[name].dtype.kind != "f":
        return
    if np.isnan(array).any():
        raise ValueError(f"{name!r} holds NaN. Repair or drop those values.")
    is_waveform = SETTINGS["waveform"] and SETTINGS["waveform"]["input"] == name
    is_loud = np.abs(array.astype(float)).max(initial=0) > 32  # floats may pass 1 a little
    if array.dtype == np.int16 or (is_waveform and is_loud):
        raise ValueError(f"{name!r} must be floats between -1 and 1. Divide int16 by 32768.")


def calls_from_arrays(path: Path) -> list[Arrays]:
    """An array with one more axis than its input holds the chunks of a stream."""
    arrays = dict(np.load(path))
    if (set(INPUTS) - STATE.keys() - arrays.keys()) or (arrays.keys() - EXAMPLE.keys()):
        raise ValueError(f"{path.name} holds {[*arrays]}, but the model takes {INPUTS}.")
    for name, array in arrays.items():
        if name not in INPUTS and not np.all(array == EXAMPLE[name]):
            raise ValueError(f"{name!r} is fixed at {EXAMPLE[name]} in this model.")
        if array.ndim - EXAMPLE[name].ndim not in (0, 1):
            raise ValueError(f"{name!r} has shape {array.shape}, unlike {EXAMPLE[name].shape}.")
        check_values(name, array)
        arrays[name] = array.astype(EXAMPLE[name].dtype, order="C", casting="same_kind")
    stacked = {name: array for name, array in arrays.items() if array.ndim > EXAMPLE[name].ndim}
    if len(set(map(len, stacked.values()))) > 1:
        raise ValueError(f"{[*stacked]} must hold the same number of chunks.")
    chunks = zip(*stacked.values(), strict=True) if stacked else [()]
    return [arrays | dict(zip(stacked, map(np.asarray, chunk), strict=True)) for chunk in chunks]


def save(results: list[Arrays], path: Path) -> None:
    arrays = {}
    for name in (name for name in OUTPUTS if name not in STATE.values()):
        chunks = [outputs[name] for outputs in results]
        if len({chunk.shape for chunk in chunks}) == 1:
            arrays[name] = np.stack(chunks)
        else:
            arrays |= {f"{name}/{index}": chunk for index, chunk in enumerate(chunks)}
    with zipfile.ZipFile(path, "x") as archive:  # np.savez overwrites, and reserves some names
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)
            print(f"{path.name}: {name!a} {list(array.shape)}")


def check(run: Callable[[Arrays], Iterable[np.ndarray]]) -> str:
    if not (HERE / "vectors.json").exists():
        run(EXAMPLE)
        return "runs the model. Its outputs were not compared with anything."

    def decoded(tensors: dict[str, dict]) -> Arrays:
        return {n: np.array(t["data"], t["dtype"]).reshape(t["shape"]) for n, t in tensors.items()}

    vectors = json.loads((HERE / "vectors.json").read_bytes())
    for case in vectors["cases"]:
        calls = [decoded(chunk["inputs"] | chunk["state_before"]) for chunk in case["chunks"]]
        for chunk, outputs in zip(case["chunks"], stream(run, calls), strict=True):
            for name, wanted in decoded(chunk["outputs"] | chunk["state_after"]).items():
                got, rtol = (
                    outputs[STATE.get(name, name)],
                    vectors["rtol"] * (wanted.dtype.kind == "f"),
                )
                np.testing.assert_allclose(
                    got, wanted, rtol, case["atol"][name], True, name, strict=True
                )
    return "gives the original model's outputs, on the inputs in vectors.json."


def main(paths: list[Path]) -> None:
    for doubt in SETTINGS["doubts"]:
        print(doubt, file=sys.stderr)
    if not paths:
        print(SETTINGS["runtime"], check(open_model()))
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
        save(list(stream(open_model(), calls)), partial := Path(scratch.name, results.name))
        partial.rename(results)


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
