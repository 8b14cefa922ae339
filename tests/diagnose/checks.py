"""What the tests of `diagnose` share."""

import re

import audionnx as ax
from audionnx.runtimes.releases import install_release
from helpers import ROOT, unavailable

CASES = ROOT / "tests" / "diagnose" / "cases"


def release(runtime):
    """`runtime`, once it is installed."""
    if "==" in runtime:
        try:
            install_release(runtime)
        except ax.DownloadError as error:
            unavailable(str(error))
    return runtime


def index_rows():
    """The error text, the kinds of fault and the notebooks in each row of docs/errors.md."""
    lines = (ROOT / "docs" / "errors.md").read_text(encoding="utf-8").splitlines()
    rows = [line.split(" | ") for line in lines if line.startswith("| `")]
    return [
        (row[0][3:-1], re.findall(r"`(\w+)`", row[3]), re.findall(r"notebooks/(\S+?)\)", row[4]))
        for row in rows
    ]


def assert_indexed(found):
    """Any row of the index that has this error's text also has its kind and its notebook."""
    for text, kinds, notebooks in index_rows():
        if text in found.message:
            assert found.kind in kinds, text
            assert found.notebook in notebooks, text
