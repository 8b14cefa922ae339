"""Put the live page together with its runtime and models, and serve it on this machine.

python examples/browser/serve.py                  serve it, and print the address
python examples/browser/serve.py --build FOLDER   only write a folder to copy into a site
"""

import argparse
import contextlib
import functools
import hashlib
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import onnx
from filelock import FileLock

import audionnx as ax

HERE = Path(__file__).resolve().parent
NOTEBOOKS = HERE.parents[1] / "notebooks"
WEB = "onnxruntime-web"
# The smallest of the package's builds: the CPU alone, in two files.
RUNTIME_FILES = ("ort.wasm.bundle.min.mjs", "ort-wasm-simd-threaded.wasm")


def prepared_silero() -> onnx.ModelProto:
    """Silero for one stream at 16 kHz: no `If`, no `sr` input, and fewer nodes."""
    shapes = {"input": [1, 576], "state": [2, 1, 128]}
    return ax.streamline(ax.fix_inputs(ax.model_path("silero_vad"), shapes, {"sr": 16000}))


def repair_models(folder: Path) -> None:
    """To put your own model in the page, add it here, and load it in worker.js."""
    models = {
        "silero": (prepared_silero(), 512, 64),
        "denoiser": (ax.data_path("denoiser/frame_denoiser.onnx"), 256, 256),
    }
    for name, (model, chunk, context) in models.items():
        result = ax.repair(model, WEB, chunk=chunk, context=context, sample_rate=16000)
        if not result.verified:
            raise ax.AudionnxError(f"The page's {name} is not right in {WEB}.\n{result}")
        result.save(folder / name)


def repaired_models() -> Path:
    """The folders that `repair` saved. They are cached until the code that made them changes."""
    package = Path(ax.__file__).parent
    sources = [Path(__file__), ax.model_path("silero_vad"), *sorted(package.rglob("*.py"))]
    sources += [ax.data_path("denoiser/frame_denoiser.onnx")]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    folder = ax.install_node_port().parent / "page-models" / digest[:16]
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if len(list(folder.glob("*/model.onnx"))) < 2:
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                repair_models(Path(scratch, "models"))
                shutil.rmtree(folder, ignore_errors=True)
                Path(scratch, "models").rename(folder)
    return folder


def build(folder: Path) -> Path:
    """Write all that the page loads into `folder`."""
    import onnxruntime  # its package has the notices, which the one for the web leaves out

    dist = ax.install_node_port().parent / "node_modules" / WEB / "dist"
    models, notices = repaired_models(), Path(onnxruntime.__file__).parent
    files = {path.name: path for kind in ("html", "css", "js") for path in HERE.glob(f"*.{kind}")}
    files |= {f"vendor/{name}": dist / name for name in RUNTIME_FILES}
    for path in (*models.glob("*/model.onnx"), *models.glob("*/settings.json")):
        files[f"models/{path.parent.name}/{path.name}"] = path
    files |= {
        "speech.flac": ax.data_path("speech.flac"),
        "licences/silero.txt": ax.model_path("silero_vad_licence.txt"),
        "licences/onnxruntime.txt": notices / "LICENSE",
        "licences/onnxruntime-third-party.txt": notices / "ThirdPartyNotices.txt",
        "licences/recording-and-denoiser.txt": ax.data_path("README.md"),
    }
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)
    return folder


class Handler(SimpleHTTPRequestHandler):
    # Python asks the system for these, and Windows may answer text/plain, which browsers refuse.
    extensions_map = {  # noqa: RUF012
        ".js": "text/javascript",
        ".mjs": "text/javascript",
        ".wasm": "application/wasm",
    }

    def do_GET(self) -> None:
        """The page links to chapters as the site has them. Here they are rendered on request."""
        chapters = {f"/notebooks/{path.stem}.html": path for path in NOTEBOOKS.glob("*.ipynb")}
        if self.path not in chapters:
            super().do_GET()
            return
        from nbconvert import HTMLExporter

        html, _ = HTMLExporter().from_filename(str(chapters[self.path]))
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(html.encode())

    def log_message(self, format: str, *args: object) -> None:
        """A line for every file would bury the address."""


@contextlib.contextmanager
def serving(folder: Path, port: int = 0) -> Iterator[str]:
    """The address of `folder`, for this machine alone. Browsers trust it with the microphone."""
    handler = functools.partial(Handler, directory=str(folder))
    with ThreadingHTTPServer(("127.0.0.1", port), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--build", type=Path, metavar="FOLDER", help="a folder that does not exist")
    parser.add_argument("--port", type=int, default=0, help="the default is any free one")
    options = parser.parse_args()
    if options.build and options.build.exists():
        sys.exit(f"{options.build} exists. Choose another name.")
    print("Preparing the models. The first time, this takes about a minute.", flush=True)
    if options.build:
        print(f"Copy {build(options.build)} into your site.")
        return
    with tempfile.TemporaryDirectory() as folder, serving(build(Path(folder)), options.port) as url:
        print(f"Open {url} in your browser. Ctrl-C stops the server.", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            while not threading.Event().wait(1):  # Windows lets Ctrl-C in only between waits
                pass


if __name__ == "__main__":
    try:
        main()
    except (ax.AudionnxError, OSError) as error:
        sys.exit(str(error))
