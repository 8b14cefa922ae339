import subprocess

import pytest

import audionnx as ax
from helpers import fetched, rust_programs


@pytest.fixture(scope="session")
def run():
    """Run one of the compiled programs."""
    folder = rust_programs()

    def run(program, *arguments):
        command = [folder / program, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300)

    return run


@pytest.fixture(scope="session")
def refusal(run):
    """What a program says when it refuses: an error of its own, and no panic."""

    def refusal(program, *arguments):
        done = run(program, *arguments)
        assert (done.returncode, done.stdout) == (1, ""), done.stderr
        assert done.stderr.startswith("Error: ") and ".rs:" not in done.stderr
        return done.stderr

    return refusal


@pytest.fixture(scope="session")
def fixed_silero(tmp_path_factory):
    path = tmp_path_factory.mktemp("silero") / "fixed.onnx"
    ax.save_model(ax.SileroVad(fetched("silero_vad"), fast=False).model, path)
    return path
