"""The site builds with warnings as errors, and every link inside the project leads somewhere."""

import functools
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from urllib.parse import quote, unquote, urlsplit

import numpy as np
import pytest
from bs4 import BeautifulSoup

import audionnx as ax
from audionnx.tools.explain import known_errors
from helpers import ROOT, needs_node


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    needs_node()  # for the live page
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


def test_a_pasted_error_leads_to_its_section_on_a_phone(site, browser):
    phone = browser.new_page(viewport={"width": 360, "height": 740})
    phone.goto((site / "docs" / "errors.html").as_uri())
    assert phone.evaluate("document.documentElement.scrollWidth") <= 360
    for error in (error for error in known_errors() if error.says):
        message = f"<b>my.onnx</b>: {error.says[-1].replace('…', ' x ')} (3 by 4)"
        phone.fill("#error-message", message)
        said = phone.locator("#error-answers > p > code").all_inner_texts()
        assert said == list(ax.explain(message).causes)
        for link in phone.eval_on_selector_all("#error-answers a", "all => all.map(a => a.href)"):
            name, anchor = link.rpartition("/")[2].split("#")
            assert page(site / "notebooks" / name).find(id=anchor), link


def test_the_search_page_knows_a_real_message(site, browser):
    tab = browser.new_page()
    tab.goto(
        (site / "search.html").as_uri() + "?q=" + quote('Failed analyse for node #8 "If_2" If')
    )
    tab.get_by_text("Chapter 4:").click()
    assert "04_set_input_shapes.html#" in tab.url


def test_the_course_and_each_notebook_can_be_downloaded(site):
    assert "audionnx/utils/launch.py" in zipfile.ZipFile(site / "audionnx.zip").namelist()
    assert page(site / "index.html").select('a[href="audionnx.zip"]')
    for path in ROOT.glob("notebooks/*.ipynb"):
        assert page(site / "notebooks" / f"{path.stem}.html").select(f'a[href="{path.name}"]')


def test_pictures_have_words_and_solutions_are_closed(site):
    for path in site.glob("notebooks/[0-9]*.html"):
        assert all(len(image["alt"].split()) > 1 for image in page(path).select("article img"))
        assert len(page(path).select("details:not([open]) pre")) >= 2


def test_a_picture_opens_at_full_size_and_a_copy_has_no_prompts(site, browser):
    tab = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
    tab.goto((site / "notebooks" / "05_stream_an_lstm.html").as_uri())
    tab.locator("article img").last.click()
    assert tab.url.endswith(".png")
    tab.goto((site / "reference.html").as_uri())
    tab.locator('dl:has(> [id="audionnx.explain"]) .copybtn').click()
    exec(tab.evaluate("navigator.clipboard.readText()"), names := {})
    assert names["ax"] is ax


def test_the_live_page_is_there_with_its_models_and_their_licences(site):
    folder = site / "examples" / "browser"
    assert (folder / "index.html").is_file() and (folder / "models/silero/model.onnx").is_file()
    assert "Silero Team" in (folder / "licences" / "silero.txt").read_text(encoding="utf-8")


def test_the_reference_has_every_public_name(site):
    reference = page(site / "reference.html")
    names = [name for name in ax.__all__ if not name.isupper()]
    assert [name for name in names if not reference.find(id=f"audionnx.{name}")] == []


def test_the_readmes_example_runs(capsys):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(example, {})
    assert "Agree: yes" in capsys.readouterr().out


def test_the_readmes_commands_run_as_typed(tmp_path):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    (commands,) = re.findall(r"```sh\n(audionnx .*?)```", readme, re.DOTALL)
    (tmp_path / "data").mkdir()
    shutil.copy(ax.data_path("speech.flac"), tmp_path / "data")
    for command in commands.splitlines():
        done = subprocess.run(shlex.split(command), cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == (1 if " doctor " in command else 0), done.stdout + done.stderr
    assert 0.7 < np.mean(np.load(tmp_path / "results.npz")["output"] > 0.5) < 0.85
