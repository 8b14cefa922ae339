"""Every public name is typed and documented, and its example runs."""

import doctest
import inspect
import pkgutil
import re
import subprocess
import sys

import pytest

import audionnx as ax
from helpers import ROOT

FUNCTIONS = [name for name in ax.__all__ if inspect.isfunction(getattr(ax, name))]
# The classes that a reader makes. The others are results, which a function's example shows.
CLASSES = ["Session", "Setup", "SileroVad", "Stream", "StreamPool", "StreamingStft"]


@pytest.mark.parametrize("name", FUNCTIONS + CLASSES)
def test_parameters_are_documented(name):
    public = getattr(ax, name)
    described = " ".join(re.findall(r"^    ([\w, *]+):", inspect.getdoc(public), re.MULTILINE))
    assert set(inspect.signature(public).parameters) <= set(re.findall(r"\w+", described))


@pytest.mark.parametrize("name", [*FUNCTIONS, *CLASSES, "show.check"])
def test_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(
        pkgutil.resolve_name(f"audionnx.{name}" if "." in name else f"audionnx:{name}")
    )
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, None)
    assert any(step.want for step in example.examples), "no example shows a result"
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert not doctest.DocTestRunner(optionflags=flags).run(example).failed


def test_mypy_sees_typos_and_types(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "import audionnx as ax\n"
        "ax.rewrtie\n"
        "ax.rewrite('model.onnx', 'tract').verifed\n"
        "ax.compare('model.onnx', {}).agre\n"
        "ax.diagnose('model.onnx', {}, runtime=3)\n"
        "ax.repair('model.onnx', 'tract').asumed\n"
        "ax.load_audio('speech.wav').mean()\n"
    )
    command = [sys.executable, "-m", "mypy", str(program)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert set(re.findall(r"program.py:(\d): error", done.stdout)) == set("23456"), done.stdout
