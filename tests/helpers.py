"""What many tests need."""

import builtins
import functools
import importlib
import os
import runpy
import tempfile
import types
from pathlib import Path

import onnx
import pytest

import audionnx as ax

parse = ax.parse_model
ROOT = Path(__file__).resolve().parents[1]
_COMPILED = tempfile.TemporaryDirectory(prefix="audionnx-cases-")


def unavailable(reason):
    """Skip the test, except under .ci/run, where everything must run."""
    (pytest.fail if os.environ.get("AUDIONNX_REQUIRE_ALL") else pytest.skip)(reason)


def fetched(name):
    try:
        return ax.model_path(name)
    except ax.DownloadError as error:
        return unavailable(str(error))


@functools.cache
def rust_programs():
    """The folder of the compiled Rust programs."""
    try:
        return ax.build_rust_port() / "release"
    except ax.DownloadError as error:
        return unavailable(str(error))


def _import_without_audionnx(name, *arguments):
    if name.partition(".")[0] == "audionnx":
        raise ModuleNotFoundError("A snippet must work without audionnx.")
    return builtins.__import__(name, *arguments)


@functools.cache
def snippet(name):
    """A file of snippets/, as a module that can never import audionnx."""
    path, module = ROOT / "snippets" / f"{name}.py", types.ModuleType(name)
    module.__builtins__ = vars(builtins) | {"__import__": _import_without_audionnx}
    exec(compile(path.read_text(encoding="utf-8"), path, "exec"), vars(module))
    return module


def runtime(name):
    """The module of a runtime that some platforms lack."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return unavailable(f"{name} is not installed.")


def case_file(path):
    """A case's .onnx file. Most are kept as text, in .onnxtxt, and are compiled here."""
    if path.exists():
        return path
    model = onnx.parser.parse_model(path.with_suffix(".onnxtxt").read_text(encoding="utf-8"))
    onnx.save(model, compiled := Path(tempfile.mkdtemp(dir=_COMPILED.name), path.name))
    return compiled


def needs_node():
    """The folder whose node_modules holds onnxruntime-web."""
    try:
        return ax.install_node_port().parent
    except ax.DownloadError as error:
        return unavailable(str(error))


def page_script(name):
    """A Python file of examples/browser, as a module."""
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples/browser" / f"{name}.py")))
