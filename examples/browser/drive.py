"""Work the live page from Python, in a Chromium with no window. It needs `pip install playwright`.

Chapter 24, the tests and the benchmark use this.
"""

import json
import shutil
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from playwright.sync_api import Browser, Page, Playwright, expect, sync_playwright

PATIENCE_MS = 120_000
PROGRAMS = ["chromium", "chromium-browser", "google-chrome", "microsoft-edge"]
PROGRAMS += ["/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"]
PROGRAMS += [r"C:\Program Files\Google\Chrome\Application\chrome.exe"]
# The browser has no reason to reach anything but our own server.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
QUIET += ["--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
T = TypeVar("T")


def find_chromium() -> str | None:
    return next(filter(None, map(shutil.which, PROGRAMS)), None)


def launch(playwright: Playwright, microphone: Path | None = None) -> Browser:
    """`microphone` is a 16-bit WAV file, which the browser then hears in real time."""
    if not (program := find_chromium()):
        raise FileNotFoundError("No Chromium or Chrome was found. Install one, on the PATH.")
    flags = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    flags += [f"--use-file-for-fake-audio-capture={microphone}%noloop"]
    return playwright.chromium.launch(
        executable_path=program, args=QUIET + flags if microphone else QUIET
    )


def in_chromium(job: Callable[[Page], T], microphone: Path | None = None) -> T:
    """What `job` returns, given a new tab. It has a thread, since Jupyter's own is taken."""

    def work() -> T:
        with sync_playwright() as playwright:
            return job(launch(playwright, microphone).new_page())

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def open_page(tab: Page, url: str) -> None:
    tab.set_default_timeout(PATIENCE_MS)
    tab.goto(url)
    tab.locator("#save:enabled, #problem:visible").first.wait_for()
    if problem := tab.locator("#problem").text_content():
        raise RuntimeError(problem)


def listen(tab: Page, seconds: float) -> None:
    """Press "Use the microphone", and later "Stop"."""
    tab.get_by_role("button", name="Use the microphone").click()
    expect(tab.get_by_role("status")).to_contain_text("Listening", timeout=PATIENCE_MS)
    tab.wait_for_timeout(1000 * seconds)
    tab.get_by_role("button", name="Stop").click()


def saved_run(tab: Page, mistakes: Collection[str] | None = None) -> dict[str, Any]:
    """What "Save this run" gives. With `mistakes`, those switches alone are turned on first."""
    for switch in [] if mistakes is None else tab.get_by_role("switch").all():
        switch.set_checked(switch.get_attribute("value") in mistakes)
    with tab.expect_download() as download:
        tab.get_by_role("button", name="Save this run").click()
    return json.loads(download.value.path().read_bytes())
