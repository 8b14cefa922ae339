"""Processor time of `audionnx doctor` and `audionnx repair` on Silero in tract, against a commit.

    python benchmarks/commands.py [COMMIT]

The two versions take turns. Child processes are counted. It needs git, and Linux or macOS.
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import audionnx as ax

ROOT = Path(__file__).resolve().parents[1]
RELEASE_0_2 = "0362713"
MAIN = "import sys; from audionnx.cli import main; sys.exit(main())"
ROUNDS = 3


def seconds(checkout: Path, arguments: list[str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"PYTHONPATH": str(checkout / "utils")}
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled once
        command = [sys.executable, "-c", MAIN, *arguments]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode in (0, 1, 3) and not done.stderr, done.stderr
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main(commit: str = RELEASE_0_2) -> None:
    silero = [str(ax.model_path("silero_vad")), "--runtime", "tract"]
    repair = ["repair", *silero, "--out", "repaired"]
    audio = f"--audio {ax.data_path('speech.flac')} --chunk 512 --context 64 --value sr=16000"
    commands = {
        "doctor": ["doctor", *silero],
        "repair, told nothing": repair,
        "repair, with a recording": [*repair, *audio.split()],
    }
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.run(
            ["git", "archive", commit], cwd=ROOT, capture_output=True, check=True
        )
        subprocess.run(["tar", "-x", "-C", old], input=archive.stdout, check=True)
        for name, arguments in commands.items():
            pairs = [
                [seconds(Path(old), arguments), seconds(ROOT, arguments)] for _ in range(ROUNDS)
            ]
            then, now = map(min, zip(*pairs, strict=True))
            print(f"{name}: {then:.1f} s at {commit}, {now:.1f} s now, a ratio of {now / then:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
