"""What the tests of `diagnose` share."""

import re

import audionnx as ax
from audionnx.core.releases import install_release
from helpers import ROOT, unavailable

CASES = ROOT / "tests" / "tools" / "diagnose" / "cases"


def release(runtime):
    """`runtime`, once it is installed."""
    if "==" in runtime:
        try:
            install_release(runtime)
        except ax.DownloadError as error:
            unavailable(str(error))
    return runtime


def index_tables():
    """The rows under each heading of docs/errors.md, as dicts by column."""
    tables = {}
    for section in (ROOT / "docs" / "errors.md").read_text(encoding="utf-8").split("\n## ")[1:]:
        heading, *lines = section.splitlines()
        header, _, *rows = [line[2:-2].split(" | ") for line in lines if line.startswith("|")]
        tables[heading] = [dict(zip(header, row, strict=True)) for row in rows]
    return tables


def index_rows():
    """The error text, the kinds of fault and the notebooks in each row that has a kind."""
    return [
        (
            row["The error contains"].strip("`"),
            re.findall(r"`(\w+)`", row["Kind"]),
            re.findall(r"notebooks/(\w+\.ipynb)", row["Fix"] + row["Shown in"]),
        )
        for rows in index_tables().values()
        for row in rows
        if "Kind" in row
    ]


def assert_indexed(found):
    """Any row of the index that has this error's text also has its kind and its notebook."""
    for text, kinds, notebooks in index_rows():
        if text in found.message:
            assert found.kind in kinds, text
            assert found.notebook in notebooks, text
