"""The Rust loop beside the Python ones: Silero after `fix_inputs`, a chunk a call, one thread.

    python benchmarks/rust.py [FOLDER]      another build's target/release, to time as well

Contenders take turns on 29 s of speech, and each time is the quickest of 25 turns. Rust's is a
whole run of `vad`, reading the WAV and printing included, less a run on an empty file.
"""

import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort
import soundfile
import tract
from paired import best_seconds

import audionnx as ax
from audionnx.tools.ports.examples import build_rust_port

ROUNDS = 25
Step = Callable[[np.ndarray, np.ndarray], Sequence[np.ndarray]]


def python_loop(step: Step, windows: np.ndarray) -> list[float]:
    state, probabilities = np.zeros((2, 1, 128), np.float32), []
    for window in windows:
        probability, state = step(window, state)
        probabilities.append(probability.item())
    return probabilities


def python_steps(model: Path) -> dict[str, Step]:
    runnable = tract.onnx().load(model).into_model().into_runnable()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model, options)
    return {
        "Python, tract": lambda *feeds: [value.to_numpy() for value in runnable.run(list(feeds))],
        "Python, ONNX Runtime": lambda x, state: session.run(None, {"input": x, "state": state}),
    }


def output_of(*command: str | Path) -> bytes:
    return subprocess.run(command, capture_output=True, check=True).stdout


def main(work: Path) -> None:
    speech = ax.load_audio(ax.data_path("speech.flac"))
    windows, model = ax.split_chunks(speech, 512, 64), work / "fixed.onnx"
    ax.save_model(ax.SileroVad(fast=False).model, model)
    soundfile.write(work / "speech.wav", speech, 16000, "PCM_16")
    soundfile.write(work / "empty.wav", speech[:0], 16000, "PCM_16")
    builds = {"Rust": build_rust_port() / "release"}
    if sys.argv[1:]:
        builds["Rust, the other build"] = Path(sys.argv[1])

    loops: dict[str, Callable[[], object]] = {}
    starts: dict[str, Callable[[], object]] = {}
    for name, step in python_steps(model).items():
        loops[name] = functools.partial(python_loop, step, windows)
    expected = np.array(loops["Python, ONNX Runtime"]())
    for name, folder in builds.items():
        vad = functools.partial(output_of, folder / "vad", model)
        found = json.loads(vad(work / "speech.wav"))["probabilities"]
        assert np.abs(found - expected).max() < 1e-4
        loops[name] = functools.partial(vad, work / "speech.wav")
        starts[f"{name} starts"] = functools.partial(vad, work / "empty.wav")
    seconds = best_seconds(loops | starts, ROUNDS)

    print("| Loop | µs a chunk | Speed-up over Python with tract |\n| :-- | --: | --: |")
    for name in loops:
        spent = seconds[name] - seconds.get(f"{name} starts", 0)
        ratio = seconds["Python, tract"] / spent
        print(f"| {name} | {spent / len(windows) * 1e6:.0f} | {ratio:.2f}x |")
    for name, folder in builds.items():
        example = folder / "examples" / "optimize_or_not"
        both = json.loads(output_of(example, model, "1,576", "2,1,128"))
        slower = both["without"]["microseconds"] / both["with"]["microseconds"]
        print(f"\n{name} starts in {seconds[f'{name} starts']:.2f} s.", end=" ")
        print(f"Without into_optimized, a call takes {slower:.0f} times as long.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
