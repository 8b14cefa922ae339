"""The light install, in a new environment outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

import audionnx as ax
from helpers import ROOT, case_file, fetched, unavailable


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("light")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder / ("Scripts" if os.name == "nt" else "bin")


@pytest.fixture(scope="module", params=["wheel", "git URL"])
def installed(request, environment):
    if request.param == "wheel":
        source = request.getfixturevalue("wheel")
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        unavailable("This copy of the course is not a git clone.")
    pip = [environment / "python", "-m", "pip", "-q"]
    subprocess.run([*pip, "uninstall", "--yes", "audionnx"], check=True)
    subprocess.run([*pip, "install", "--no-compile", source], check=True)
    return environment


@pytest.fixture
def call(installed, tmp_path):
    def run(program, *words):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [installed / program, *words]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


def test_it_finds_speech_without_the_heavy_packages(call, speech):
    fetched("silero_vad")
    program = """
import importlib.util, json, sys, audionnx as ax
assert ax.__file__.startswith(sys.prefix)
assert not any(map(importlib.util.find_spec, ["torch", "jupyterlab", "matplotlib", "tract"]))
print(json.dumps(ax.SileroVad().segments(ax.load_audio(ax.data_path("speech.flac")))))
"""
    done = call("python", "-c", program)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [list(pair) for pair in ax.SileroVad().segments(speech)]


def test_the_wheel_has_the_rust_sources_and_not_their_build(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert "audionnx/course/examples/rust/Cargo.lock" in names
    assert not [name for name in names if "/target/" in name]


def test_doctor(call):
    case = ROOT / "tests" / "tools" / "diagnose" / "cases" / "gather_range"
    done = call(
        "audionnx",
        "doctor",
        case_file(case / "model.onnx"),
        "--inputs",
        case / "inputs.npz",
        "--json",
    )
    assert (done.returncode, json.loads(done.stdout)["kind"]) == (1, "index")


def test_copy(call, tmp_path):
    assert call("audionnx", "copy", "course").returncode == 0
    assert len(list(tmp_path.glob("course/notebooks/*.ipynb"))) == len(
        list(ROOT.glob("notebooks/*.ipynb"))
    )
    assert (tmp_path / "course" / "data" / "denoiser" / "denoiser.onnx").is_file()


def test_a_missing_extra_gives_the_install_command(call):
    model = ax.data_path("denoiser") / "denoiser.onnx"
    attempts = {
        "course": call("audionnx", "lab"),
        "tract": call("audionnx", "doctor", model, "--runtime", "tract"),
        "show": call("python", "-c", "import audionnx.show"),
    }
    for extra, done in attempts.items():
        assert done.returncode and f'pip install ".[{extra}]"' in done.stderr
