"""Run a model in a real browser, on the CPU or with WebGPU, and compare its outputs with Python."""

import os
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import numpy as np
import onnxruntime
from playwright.sync_api import sync_playwright

ONE_CALL = """async ([script, provider, feeds]) => {
  const ort = await import(script);
  const options = { executionProviders: [provider] };
  const session = await ort.InferenceSession.create("model.onnx", options);
  const tensors = feeds.map(([name, ...tensor]) => [name, new ort.Tensor(...tensor)]);
  const outputs = await session.run(Object.fromEntries(tensors));
  return session.outputNames.map((name) => Array.from(outputs[name].data, Number));
}"""
# %%


def errors_in_browser(model_path, feeds, dist, provider="wasm", **launch):
    """The largest error of each output. `dist` is node_modules/onnxruntime-web/dist.

    `launch` goes to Playwright. To use your own GPU, pass channel="chrome", headless=False.
    """
    script = "/ort.wasm.bundle.min.mjs" if provider == "wasm" else "/ort.webgpu.min.mjs"
    files = {path.name: path for path in Path(dist).iterdir()} | {"model.onnx": model_path}

    def answer(route):  # Playwright answers every request itself, so no server is needed
        name = route.request.url.rpartition("/")[2]
        if name in files:
            route.fulfill(path=files[name])
        else:
            route.fulfill(body="<!doctype html>", content_type="text/html")

    tensors = [[name, a.dtype.name, a.ravel().tolist(), [*a.shape]] for name, a in feeds.items()]
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(**launch).new_page()
        tab.route("**/*", answer)
        tab.goto("http://127.0.0.1/")  # WebGPU is offered only to https and to this machine
        got = tab.evaluate(ONE_CALL, [script, provider, tensors])

    session = onnxruntime.InferenceSession(model_path)
    pairs = zip(session.get_outputs(), session.run(None, feeds), got, strict=True)
    return {
        output.name: float(np.abs(wanted.ravel() - np.array(values)).max(initial=0))
        for output, wanted, values in pairs
    }
