"""The live page's Silero against the original file, in one Chromium tab. See docs/speed.md.

python benchmarks/browser.py
"""

import runpy
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import audionnx as ax

FILES = {"original": "original.onnx", "prepared": "models/silero/model.onnx"}
REPEATS = 3  # of the course's recording
RACE = """async (files) => {
    const chunks = new Float32Array(await (await fetch("chunks.bin")).arrayBuffer());
    const { race } = await import("./browser.js");
    return race(await import("./vendor/ort.wasm.bundle.min.mjs"), files, chunks);
}"""


def main() -> None:
    serve = runpy.run_path(str(ax.example_path("browser") / "serve.py"))
    drive = runpy.run_path(str(ax.example_path("browser") / "drive.py"))
    audio = np.tile(ax.load_audio(ax.data_path("speech.flac")), REPEATS)
    chunks = ax.split_chunks(audio, 512, 64).reshape(-1, 576)

    with tempfile.TemporaryDirectory() as scratch, serve["serving"](Path(scratch)) as url:
        folder = serve["build"](Path(scratch))
        shutil.copy(ax.model_path("silero_vad"), folder / FILES["original"])
        chunks.tofile(folder / "chunks.bin")
        shutil.copy(Path(__file__).with_suffix(".js"), folder)
        (folder / "index.html").write_text("<!doctype html>")  # the page itself would compete

        def race(tab: Any) -> tuple[str, list[dict]]:
            tab.goto(url)
            results = tab.evaluate(RACE, [*FILES.values()])
            return tab.context.browser.version, results

        version, (original, prepared) = drive["in_chromium"](race)
        sizes = [(folder / file).stat().st_size for file in FILES.values()]

    times = [np.median(one["milliseconds"]) for one in (original, prepared)]
    error = np.abs(np.subtract(original["probabilities"], prepared["probabilities"])).max()
    print(f"Chromium {version}, {len(prepared['probabilities'])} calls each")
    for name, milliseconds, size in zip(FILES, times, sizes, strict=True):
        print(f"{name}: {1000 * milliseconds:.0f} µs a call, {size / 1e6:.2f} MB")
    print(f"{times[0] / times[1]:.1f}x as fast, {sizes[1] / sizes[0]:.0%} of the size")
    print(f"largest difference {error:.0e}")
    assert error < 1e-4


if __name__ == "__main__":
    main()
