"""Processor time and memory at the usual size, and at ten times it.

python benchmarks/growth.py
"""

import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import soundfile

import audionnx as ax
from audionnx import parse_model as parse


def chain(nodes: int) -> onnx.ModelProto:
    body = " ".join(f"v{i + 1} = {('Neg', 'Tanh')[i % 2]}(v{i})" for i in range(nodes))
    return parse(f"g (float[N] v0) => (float[N] v{nodes}) {{ {body} }}")


def layers(states: int) -> onnx.ModelProto:
    ins, outs = (
        "".join(f", float[1, 4] s{i}_{end}" for i in range(states)) for end in ("in", "out")
    )
    body = " ".join(
        f"a{i} = Add(v{i}, s{i}_in)  s{i}_out = Tanh(a{i})  v{i + 1} = Relu(s{i}_out)"
        for i in range(states)
    )
    return parse(f"g (float[1, 4] v0{ins}) => (float[1, 4] v{states}{outs}) {{ {body} }}")


def recording(minutes: int, folder: str) -> Path:
    speech = ax.load_audio(ax.data_path("speech.flac"), 48000)
    path = Path(folder, f"{minutes}.wav")
    soundfile.write(path, np.resize(speech, minutes * 60 * 48000), 48000)
    return path


def cost(work: Callable[[Any], object], job: object) -> tuple[float, float]:
    """Seconds and Python's peak megabytes, from two runs, since tracing is slow."""
    start = time.process_time()
    work(job)
    seconds = time.process_time() - start
    tracemalloc.start()
    work(job)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


def report(title: str, work: Callable[[Any], object], jobs: list[Any], most: int) -> bool:
    work(jobs[0])  # imports and caches
    small, large = (cost(work, job) for job in jobs)
    sizes = " | ".join(
        f"{seconds:.2f} s, {megabytes:.1f} MB" for seconds, megabytes in (small, large)
    )
    print(f"| {title} | {sizes} | {large[0] / small[0]:.0f}x, {large[1] / small[1]:.0f}x |")
    return max(np.divide(large, small)) < most


def main() -> None:
    print("| Work | Usual size | Ten times | Growth |\n| :-- | --: | --: | --: |")
    with tempfile.TemporaryDirectory() as folder:
        recordings = [recording(minutes, folder) for minutes in (3, 30)]
        held = [
            report("`load_audio`, 3 minutes at 48 kHz", ax.load_audio, recordings, 20),
            report(
                "`fix_inputs`, 1,000 nodes",
                lambda model: ax.fix_inputs(model, {"v0": [4]}),
                [chain(1000), chain(10_000)],
                20,
            ),
            # Every state input is a candidate for every output, so the pairs grow a hundredfold.
            report("`find_state`, 10 states", ax.find_state, [layers(10), layers(100)], 150),
        ]
    if not all(held):
        sys.exit("A cost grows faster than its job.")


if __name__ == "__main__":
    main()
