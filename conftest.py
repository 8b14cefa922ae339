"""Settings that the notebooks share with the tests."""

import functools
import os
import re
import runpy
from collections.abc import Iterator
from pathlib import Path

import pytest
from nbval.plugin import NbCellError

import audionnx as ax
from audionnx.show.optional import SKIPPED
from audionnx.tools.ports.examples import fetch_crates
from exercise_checks import ExerciseChecks

os.environ["AUDIONNX_NO_PROGRESS"] = "1"  # a bar on a slow machine would count as output
CRATES, BROWSER = "the Rust crates", "Chromium and onnxruntime-web"
OFFLINE = {
    "AUDIONNX_OFFLINE": "1",
    "CARGO_NET_OFFLINE": "true",
    "PYTHONPATH": os.pathsep.join(
        [str(Path(__file__).parent / folder) for folder in ("tests/offline", "utils")]
        + [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    ),
}


@functools.cache
def missing_download(name: str) -> str | None:
    try:
        if name == BROWSER:
            ax.install_node_port()
            drive = runpy.run_path(str(ax.example_path("browser") / "drive.py"))
            return None if drive["find_chromium"]() else "It needs Chromium or Chrome."
        fetch_crates() if name == CRATES else ax.model_path(name)
    except ax.DownloadError as error:
        return f"It needs a file that cannot be had. {error}"
    return None


def required_downloads(notebook: pytest.Collector) -> list[str]:
    """The files that a notebook uses without first asking `show.available`."""
    code = "\n".join(cell.source for cell in notebook.nb.cells if cell.cell_type == "code")
    optional = " ".join(re.findall(r"show\.available\((.*?)\)", code, re.DOTALL))
    names = re.findall(r'ax\.model_path\(\s*"([\w.-]+)"', code)
    signs = {CRATES: "build_rust_port", BROWSER: "in_chromium"}
    programs = [program for program, sign in signs.items() if sign in code]
    return [name for name in names if f'"{name}"' not in optional] + programs


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Try each notebook's exercises after its last cell, while its kernel is still there.

    Skip a notebook that cannot do without a missing download, except where everything must run.
    """
    last_cells = {item.parent: item for item in items if item.path.suffix == ".ipynb"}
    for notebook, cell in last_cells.items():
        items.insert(items.index(cell) + 1, ExerciseChecks.from_parent(notebook, name="exercises"))
    if not os.environ.get("AUDIONNX_REQUIRE_ALL"):
        for item in (item for item in items if item.path.suffix == ".ipynb"):
            reasons = map(missing_download, required_downloads(item.parent))
            if reason := next(filter(None, reasons), None):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Iterator[None]:
    """Start each notebook's kernel offline: `audionnx fetch` must have got all that it needs."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in OFFLINE.items() if item.path.suffix == ".ipynb" else ():
            patch.setenv(name, value)
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Iterator[None]:
    """A cell that says it skipped a part still runs, but cannot match its stored output."""
    try:
        return (yield)
    except NbCellError:
        outputs = item.test_outputs or []
        printed = "".join(output.get("text", "") for output in outputs)
        raised = any(output.output_type == "error" for output in outputs)
        if raised or SKIPPED not in printed or os.environ.get("AUDIONNX_REQUIRE_ALL"):
            raise
        pytest.skip(printed[printed.index(SKIPPED) :].splitlines()[0])
