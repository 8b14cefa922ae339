"""The live page in Chromium, with a recording as its microphone, held against Python."""

import json

import numpy as np
import onnxruntime as ort
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

import audionnx as ax
from helpers import ROOT, fetched, needs_node, page_script, unavailable

serve, drive = page_script("serve"), page_script("drive")
expect.set_options(timeout=drive.PATIENCE_MS)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    needs_node(), fetched("silero_vad"), fetched("silero_vad_licence.txt")
    with serve.serving(serve.build(tmp_path_factory.mktemp("page"))) as address:
        yield address


@pytest.fixture(scope="module")
def browser(speech, tmp_path_factory):
    if not drive.find_chromium():
        unavailable("Chromium is not on the PATH.")
    soundfile.write(wav := tmp_path_factory.mktemp("microphone") / "speech.wav", speech, 16000)
    with sync_playwright() as playwright:
        yield drive.launch(playwright, wav)


@pytest.fixture(scope="module")
def loaded(browser, url):
    """One tab for most tests, since the models take seconds to load. It logs what it does."""
    tab, requests, errors = browser.new_page(), [], []
    tab.on("request", lambda request: requests.append((request.method, request.url)))
    tab.on("pageerror", lambda error: errors.append(error))
    drive.open_page(tab, url)
    return tab, requests, errors


@pytest.fixture
def tab(loaded, url):
    tab, requests, errors = loaded
    yield tab
    assert errors == []
    assert all(
        method == "GET" and to.removeprefix("blob:").startswith(url) for method, to in requests
    )


def in_python(path, samples, chunk, context, state_shape, **constants):
    """The original file in ONNX Runtime, with the state carried by hand."""
    session, padded = ort.InferenceSession(path), np.pad(np.float32(samples), (context, 0))
    state, outputs = np.zeros(state_shape, np.float32), []
    for at in range(0, len(samples), chunk):
        audio = {session.get_inputs()[0].name: padded[None, at : at + context + chunk]}
        output, state = session.run(None, audio | {"state": state} | constants)
        outputs.append(output[0])
    return np.array(outputs)


def errors_against_python(run):
    """The largest in the probabilities, and in the denoised samples."""
    silero, denoiser = fetched("silero_vad"), ax.data_path("denoiser/frame_denoiser.onnx")
    right = in_python(silero, run["samples"], 512, 64, (2, 1, 128), sr=np.array(16000)).ravel()
    frames = in_python(denoiser, run["samples"], 256, 256, (2, 1, 96))
    cleaned = frames[:, :256].ravel() + np.pad(frames[:-1, 256:].ravel(), (256, 0))
    return np.abs(right - run["probabilities"]).max(), np.abs(cleaned - run["cleaned"]).max()


def test_on_the_microphone_it_equals_python_and_each_switch_makes_it_differ(tab):
    drive.listen(tab, 4)
    run = drive.saved_run(tab)
    assert len(run["samples"]) > 16000 and max(run["probabilities"]) > 0.9
    assert max(errors_against_python(run)) < 1e-4
    expect(tab.get_by_label("Nothing", exact=True)).to_be_checked()  # or a loudspeaker would howl
    for mistake in ["state", "context", "overlap"]:
        mistaken = drive.saved_run(tab, [mistake])
        assert mistaken["samples"] == run["samples"]
        assert min(errors_against_python(mistaken)) > 1e-3, mistake
    assert drive.saved_run(tab, []) == run


def test_our_recording_plays_by_keyboard_and_a_switch_acts_while_it_does(tab):
    tab.get_by_role("button", name="Play our recording").press("Enter")
    expect(tab.locator("#segments")).to_have_text("1")
    expect(tab.locator("#changed")).to_have_text("0%")
    tab.get_by_role("switch", name="Forget the state").press("Space")
    expect(tab.locator("#changed")).not_to_have_text("0%")
    tab.get_by_role("switch", name="Forget the state").press("Space")
    tab.get_by_role("button", name="Stop").press("Enter")
    expect(tab.get_by_role("button", name="Play our recording")).to_be_focused()


def test_the_segments_are_those_of_python(tab):
    tab.get_by_label("Add noise").uncheck()
    expect(tab.get_by_role("status")).to_contain_text("the start of our recording")
    for mistakes in (["state"], []):
        run = drive.saved_run(tab, mistakes)
        wanted = ax.find_segments(run["probabilities"], len(run["samples"]), pad_ms=0)
        assert len(wanted) > 1 and list(map(tuple, run["segments"])) == wanted


def test_a_stereo_file_at_48_khz_is_heard_whole_and_the_denoiser_is_played(tab, speech, tmp_path):
    clip = speech[16_000:40_000]
    stereo = np.repeat(clip, 3)[:, None] * [1.5, 0.5]
    soundfile.write(tmp_path / "clip.wav", stereo, 48000, "FLOAT")
    tab.get_by_text("Denoised", exact=True).click()
    tab.evaluate("""() => {
        const start = AudioBufferSourceNode.prototype.start;
        window.played = [];
        AudioBufferSourceNode.prototype.start = function (when) {
            if (when) played.push(...this.buffer.getChannelData(0));
            start.call(this, when);
        };
    }""")
    tab.locator("#file").set_input_files(tmp_path / "clip.wav")
    expect(tab.get_by_role("status")).to_contain_text("Stopped")
    run, played = drive.saved_run(tab), tab.evaluate("played")
    assert np.sum(np.square(run["samples"])) == pytest.approx(np.sum(clip**2), rel=0.1)
    assert max(errors_against_python(run)) < 1e-4
    assert played and played == run["cleaned"][: len(played)]


def test_a_bad_file_gets_advice_and_its_name_stays_text(tab):
    name = "<img src=x>.wav"
    tab.locator("#file").set_input_files({"name": name, "mimeType": "audio/wav", "buffer": b"no"})
    expect(tab.get_by_role("alert")).to_contain_text(f"{name} is not audio")
    assert tab.locator("img").count() == 0


@pytest.mark.parametrize("sample", [np.nan, 2000.0])
def test_a_file_of_impossible_samples_is_named(tab, tmp_path, sample):
    soundfile.write(
        path := tmp_path / f"{sample}.wav", np.full((900, 2), [0, sample]), 16000, "FLOAT"
    )
    tab.locator("#file").set_input_files(path)
    expect(tab.get_by_role("alert")).to_contain_text(f"{path.name} is damaged, or far too loud")


def test_a_refused_microphone_gets_advice_and_our_recording_is_then_heard(tab):
    tab.get_by_text("Original", exact=True).click()
    tab.evaluate("""() => { navigator.mediaDevices.getUserMedia = async () => {
        delete navigator.mediaDevices.getUserMedia;
        throw new DOMException("Permission denied", "NotAllowedError");
    } }""")
    tab.get_by_role("button", name="Use the microphone").click()
    expect(tab.get_by_role("alert")).to_contain_text("Allow it in this site's settings")
    expect(tab.get_by_role("button", name="Stop")).to_be_disabled()
    tab.get_by_role("button", name="Play our recording").click()
    expect(tab.get_by_label("Original", exact=True)).to_be_checked()
    tab.get_by_role("button", name="Stop").click()


def test_it_fits_a_phone(tab):
    tab.set_viewport_size({"width": 320, "height": 640})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 320


def test_a_missing_model_is_named(browser, url, tmp_path):
    (serve.build(tmp_path) / "models" / "denoiser" / "model.onnx").unlink()
    advice = r"models/denoiser/model\.onnx did not arrive.*serve\.py"
    with serve.serving(tmp_path) as broken, pytest.raises(RuntimeError, match=advice):
        drive.open_page(browser.new_page(), broken)


def test_each_switch_links_to_a_chapter(tab):
    links = tab.locator("#mistakes a").evaluate_all("links => links.map(link => link.href)")
    names = [link.rpartition("/")[2].replace(".html", ".ipynb") for link in links]
    assert len(names) == 3 and all((ROOT / "notebooks" / name).is_file() for name in names)
    assert "Key points" in tab.request.get(links[0]).text()


def test_the_types_are_those_of_the_pinned_runtime():
    def read(folder):
        return json.loads((ROOT / folder / "package.json").read_bytes())

    pinned = read("examples/node")["dependencies"]["onnxruntime-web"]
    assert read("utils/javascript")["devDependencies"]["onnxruntime-common"] == pinned
