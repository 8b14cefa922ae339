"""Time and working memory for six minutes of audio and for an hour. Linux only.

    python benchmarks/memory.py

Each run has its own process. Working memory is the peak beyond the warmed-up process, which for
`probabilities` already holds the recording.
"""

import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import audionnx as ax

WORKS = ["SileroVad.probabilities", "SileroVad.push", "StreamingStft with our GRU"]


def megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def measure(work: str, minutes: int) -> None:
    speech = ax.load_audio(ax.data_path("speech.flac"))
    pieces = [speech[start % 29 * 16000 :][:16000] for start in range(60 * minutes)]
    if work == WORKS[0]:
        call, pieces = ax.SileroVad().probabilities, [np.concatenate(pieces)]
    elif work == WORKS[1]:
        call = ax.SileroVad().push
    else:
        stream = ax.Stream(ax.data_path("denoiser") / "denoiser.onnx")
        call = ax.StreamingStft(
            lambda s: s * stream.step({"power": abs(s[None]) ** 2})["mask"][0]
        ).push
    call(speech[:16000])
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before, start = megabytes("VmRSS"), time.perf_counter()
    for piece in pieces:
        call(piece)
    print(f"{time.perf_counter() - start:.2f} s, {max(0, megabytes('VmHWM') - before):.1f} MB")


def main() -> None:
    print("| Work | 6 minutes | 60 minutes |\n| :-- | --: | --: |")
    for work in WORKS:
        commands = ([sys.executable, __file__, work, minutes] for minutes in ("6", "60"))
        cells = [subprocess.check_output(command, text=True).strip() for command in commands]
        print(f"| {work} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    measure(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
