"""The site builds with warnings as errors, and every link inside the project leads somewhere."""

import functools
import re
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup

import audionnx as ax
from helpers import ROOT


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, ROOT / "utils" / "build_site.py", folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


@functools.cache
def page(path):
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


def test_links_and_anchors_exist(site):
    checked = 0
    for path in site.rglob("*.html"):
        for tag in page(path).select("a[href], link[href], [src]"):
            link = urlsplit(tag.get("href") or tag["src"])
            if link.scheme or link.netloc:
                continue
            target = (path.parent / unquote(link.path)).resolve() if link.path else path
            assert target.exists(), f"{path.name} links to {link.path}"
            if link.fragment:
                assert page(target).find(id=unquote(link.fragment)), f"{path.name}: {link}"
            checked += 1
    assert checked > 500


def test_notebooks_have_players_and_copy_buttons_and_can_be_searched(site):
    lesson = page(site / "notebooks" / "05_stream_an_lstm.html")
    assert lesson.select('audio[controls][src^="data:audio/mpeg"]')
    assert lesson.select('script[src*="copybutton"]')
    assert "allowzero" in (site / "searchindex.js").read_text(encoding="utf-8")


def test_the_error_index_fits_a_phone(site, browser):
    phone = browser.new_page(viewport={"width": 360, "height": 740})
    phone.goto((site / "docs" / "errors.html").as_uri())
    boxes = phone.eval_on_selector_all(
        "article td", "cells => cells.map(cell => cell.getBoundingClientRect().toJSON())"
    )
    assert len(boxes) > 150
    assert all(box["width"] > 280 and box["right"] <= 360 for box in boxes)


def test_the_reference_has_every_public_name(site):
    reference = page(site / "reference.html")
    names = [name for name in ax.__all__ if not name.isupper()]
    assert [name for name in names if not reference.find(id=f"audionnx.{name}")] == []


def test_the_readmes_example_runs(capsys):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(example, {})
    assert "True" in capsys.readouterr().out
