"""`audionnx lab`, from an installed wheel, driven in headless Chromium on loopback only.

Set AUDIONNX_SCREENSHOTS to a folder to keep a picture of each test's last moment.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
import soxr
from playwright.sync_api import expect

import audionnx as ax
from audionnx import show
from helpers import fetched

PATIENCE_MS = 180_000
NOTEBOOK = "window.jupyterapp.shell.currentWidget"


@pytest.fixture(scope="module")
def lab(browser, wheel, tmp_path_factory):
    """The address and token of a running JupyterLab."""
    fetched("silero_vad")
    home = tmp_path_factory.mktemp("lab")
    install = ["install", "-q", "--no-deps", "--target", home / "site", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    folders = ["JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTERLAB_WORKSPACES_DIR"]
    env = os.environ | {name: str(home / name) for name in folders}
    command = [sys.executable, "-c", "from audionnx.cli import main; main()", "lab", "--no-browser"]
    command += ["--ip=127.0.0.1", "--expose-app-in-browser", "--LabApp.extension_manager=readonly"]
    with subprocess.Popen(
        command, cwd=home, env=env | {"PYTHONPATH": str(home / "site")}
    ) as server:
        try:
            deadline = time.monotonic() + PATIENCE_MS / 1000
            while not list(home.glob("JUPYTER_RUNTIME_DIR/jpserver-*-open.html")):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            details = json.loads(next(home.glob("JUPYTER_RUNTIME_DIR/*.json")).read_bytes())
            assert Path(details["root_dir"]) == (home / "audionnx-course").resolve()
            yield details["url"], details["token"]
        finally:
            server.terminate()


@pytest.fixture
def page(browser, request):
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.set_default_timeout(PATIENCE_MS)
    expect.set_options(timeout=PATIENCE_MS)
    yield page
    if folder := os.environ.get("AUDIONNX_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{request.node.name}.png")
    page.close()


def open_notebook(page, lab, name):
    url, token = lab
    page.goto(f"{url}lab/workspaces/{name}/tree/notebooks/{name}.ipynb?token={token}")
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
    )
    page.evaluate("window.jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")


def run_notebook(page, lab, name):
    open_notebook(page, lab, name)
    assert page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells')")


def scroll_to(page, text):
    """The cell whose source has `text`. JupyterLab draws only the cells that are in view."""
    page.evaluate(
        f"""text => {{
            const notebook = {NOTEBOOK}.content;
            const has = cell => cell.model.sharedModel.getSource().includes(text);
            return notebook.scrollToItem(notebook.widgets.findIndex(has), "start");
        }}""",
        text,
    )
    return page.locator(".jp-CodeCell", has_text=text).first


def test_it_opens_on_the_index(page, lab):
    url, token = lab
    page.goto(f"{url}?token={token}")
    page.locator('.jp-MarkdownViewer a[href*="01_start_here"]').first.click()
    expect(page.locator(".jp-Notebook h1")).to_contain_text("01 · ")


def test_an_uploaded_voice_reaches_the_players_and_the_sliders(page, lab, tmp_path):
    voice = ax.load_audio(ax.data_path("speech.flac"))[16_000:56_123]
    stereo = np.repeat(soxr.resample(voice, 16_000, 44_100)[:, None], 2, axis=1)
    soundfile.write(tmp_path / "my voice.mp3", stereo, 44_100)
    run_notebook(page, lab, "05_stream_an_lstm")
    cell = scroll_to(page, "show.recording")
    cell.get_by_label("Your audio").set_input_files(tmp_path / "my voice.mp3")
    expect(cell.get_by_role("status")).to_have_text("Saved my voice.mp3.")
    assert page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells')")
    expect(scroll_to(page, "show.recording")).to_contain_text("my voice.mp3: 2.5 seconds")
    player = scroll_to(page, "ipywidgets.interact").locator("audio").first
    page.wait_for_function("a => a.duration > 1 && a.duration < 3", arg=player.element_handle())

    cell = scroll_to(page, "ipywidgets.interact")
    before = cell.locator("img").get_attribute("src")
    slider = cell.locator(".noUi-target").last
    slider.click(position={"x": 0.8 * slider.bounding_box()["width"], "y": 2})
    expect(cell.locator(".widget-readout").last).to_have_text(re.compile(r"1\d\d\d"))
    expect(cell.locator("img")).not_to_have_attribute("src", before)


def test_a_row_of_the_error_index_opens_its_section(page, lab):
    url, token = lab
    page.goto(f"{url}lab/workspaces/errors/tree/docs/errors.md?token={token}")
    ((one,),) = ax.explain("Protobuf parsing failed").causes.values()
    page.locator("li", has_text=one.cause).get_by_role("link").click()
    heading = page.locator(".jp-Notebook h2", has_text=one.section.replace("`", ""))
    expect(heading).to_be_in_viewport()


def test_netron_draws_the_graph(page, lab):
    run_notebook(page, lab, "02_load_and_inspect")
    netron = scroll_to(page, "show.netron").frame_locator("iframe")
    branch, consent = netron.locator(".graph-node", has_text="If"), netron.get_by_text("Accept")
    expect(branch.or_(consent).first).to_be_visible()
    if consent.is_visible():  # a browser may drop a frame's cookies, and then Netron asks
        consent.click()
    expect(branch.first).to_be_visible()


def test_netrons_page_reaches_only_its_own_server(page):
    model, others = fetched("silero_vad"), []
    own, another = show.netron(model).src, show.netron(model).src
    page.route(
        lambda url: not url.startswith(f"{own}/"),
        lambda route: (others.append(route.request.url), route.abort()),
    )
    page.goto(own)
    expect(page.locator(".graph-node", has_text="If").first).to_be_visible()
    page.goto(f"{own}/base.js")  # under the same policy. Netron's own page runs no outside code.
    blocked_by = page.evaluate(
        """url => new Promise(resolve => {
            addEventListener("securitypolicyviolation", e => resolve(e.effectiveDirective));
            fetch(url).catch(() => setTimeout(resolve, 1000));
        })""",
        another,
    )
    assert blocked_by == "connect-src" and not others


def test_bring_your_own_model_by_upload_and_by_path(page, lab, tmp_path):
    """The uploaded model is over Jupyter's usual limit of 10 MB, and outlasts Run All."""
    model = onnx.load(ax.data_path("denoiser") / "frame_denoiser.onnx")
    model.doc_string = "x" * 11_000_000
    onnx.save(model, tmp_path / "mine.onnx")
    soundfile.write(
        tmp_path / "voice.wav", ax.load_audio(ax.data_path("speech.flac"))[:48_000], 16000
    )

    def run_with(**settings):
        page.evaluate(
            f"""settings => {{
                const cells = {NOTEBOOK}.content.widgets.map(cell => cell.model.sharedModel);
                const cell = cells.find(cell => cell.getSource().includes("TARGET = "));
                cell.setSource(`${{cell.getSource()}}\\n${{settings}}`);
            }}""",
            "\n".join(f"{name} = {value!r}" for name, value in settings.items()),
        )
        assert page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells')")

    open_notebook(page, lab, "25_capstone_your_own_model")
    page.evaluate(  # the lesson and the exercises are run by nbval
        f"""() => {{
            const model = {NOTEBOOK}.content.model.sharedModel;
            const at = text => model.cells.findIndex(cell => cell.getSource().startsWith(text));
            model.deleteCellRange(at("If it sounds or looks"), model.cells.length);
            model.deleteCellRange(at("## The task"), at("If all five checks"));
        }}"""
    )
    run_with(TARGET="onnxruntime")
    expect(scroll_to(page, "show.chosen_files")).to_contain_text("NO MODEL WAS GIVEN, so this is")

    cell = scroll_to(page, "show.upload_button")
    with (tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(2_100_000_000)
    files = [tmp_path / name for name in ("mine.onnx", "huge.onnx", "voice.wav")]
    cell.get_by_label("Your files").set_input_files(files)
    said = re.compile("Saved mine.*huge.onnx is too large.*Saved voice")
    expect(cell.get_by_role("status")).to_contain_text(said)
    run_with(CHUNK=256, CONTEXT=256, SAMPLE_RATE=16000)
    expect(scroll_to(page, "show.chosen_files")).to_contain_text("MODEL: mine.onnx")
    expect(scroll_to(page, "result.save")).to_contain_text("Saved mine_onnxruntime:")
    player = scroll_to(page, "show.outputs").locator("audio").last
    page.wait_for_function("a => Math.abs(a.duration - 3) < 0.2", arg=player.element_handle())

    silero = {"SHAPES": {"input": [1, 576]}, "VALUES": {"sr": 16000}, "CHUNK": 512, "CONTEXT": 64}
    run_with(MODEL=str(fetched("silero_vad")), **silero)
    expect(scroll_to(page, "show.chosen_files")).to_contain_text(
        "silero_vad.onnx (not ['mine.onnx'])"
    )
    expect(scroll_to(page, "**cutting")).to_contain_text("'input' has shape [1, 576]")
    expect(scroll_to(page, "result.save")).to_contain_text("Saved silero_vad_onnxruntime:")
    expect(scroll_to(page, "show.outputs").locator("img")).to_be_visible()
