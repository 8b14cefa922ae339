"""Find the course's example programs, and build those in Rust and Node.js."""

import hashlib
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

from filelock import FileLock

from audionnx.core.errors import AudionnxError, DownloadError, InputError
from audionnx.core.files import cache_dir, course_dir
from audionnx.core.report import progress

BUILD = ["build", "--release", "--frozen", "--bins", "--examples"]
NODE_FILES = ("replay.mjs", "package.json", "package-lock.json")


def example_path(name: str) -> Path:
    """The folder of one of the course's whole programs.

    Args:
        name: Its name under examples/.

    Example:
        >>> import audionnx as ax
        >>> (ax.example_path("rust") / "Cargo.toml").is_file()
        True
    """
    folder = course_dir() / "examples"
    if not (folder / name).exists():
        shipped = ", ".join(sorted(path.name for path in folder.iterdir() if path.is_dir()))
        raise InputError(f"The course has no example called {name!r}. It has: {shipped}.")
    return folder / name


def install_node_port() -> Path:
    """The path of a copy of examples/node/replay.mjs, with its packages. See notebook 24.

    npm installs them into the cache, once. Raises `DownloadError` if it cannot.

    Example:
        >>> import audionnx as ax
        >>> ax.install_node_port().name  # doctest: +SKIP
        'replay.mjs'
    """
    npm = shutil.which("npm")
    if not npm or not shutil.which("node"):
        raise DownloadError(
            "onnxruntime-web needs Node.js 20 or later, with npm, and they are not on the PATH. "
            "Install them from https://nodejs.org, and start again from a new terminal."
        )
    sources = [example_path("node") / name for name in NODE_FILES]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    target = cache_dir() / "node" / digest[:16]
    # npm writes its own list of the packages last, so an interrupted install lacks it.
    installed = ["node_modules/onnxruntime-web/package.json", "node_modules/.package-lock.json"]
    target.mkdir(parents=True, exist_ok=True)
    command = [npm, "ci", "--ignore-scripts", "--no-audit", "--no-fund", "--fetch-retries=0"]
    with FileLock(target.with_suffix(".lock")):
        if all((target / name).is_file() for name in (*NODE_FILES, *installed)):
            return target / "replay.mjs"
        for source in sources:
            shutil.copyfile(source, target / source.name)
        if os.environ.get("AUDIONNX_OFFLINE") or _run(command, target).returncode:
            raise DownloadError(
                "npm could not fetch onnxruntime-web. Run `audionnx fetch` while online, "
                f"or copy the folder {target} from a machine that has."
            )
    return target / "replay.mjs"


def fetch_crates() -> None:
    """Download the Rust example's crates. Raises `DownloadError` without them or cargo."""
    _require_cargo()
    # `cargo tree` downloads what a build needs. `cargo fetch` would add Burn's hundreds of crates.
    done = _cargo("tree", "--frozen")
    if done.returncode and not os.environ.get("AUDIONNX_OFFLINE"):
        done = _cargo("tree", "--locked")
    if done.returncode:
        raise DownloadError(
            "cargo could not get the crates of examples/rust. Run `audionnx fetch` while online. "
            f"It said:\n{done.stderr[-1000:]}"
        )


def build_rust_port() -> Path:
    """Build examples/rust if it is out of date, and return cargo's target folder. See notebook 23.

    The first build takes minutes. cargo locks the folder, so a second caller waits for the first.

    Example:
        >>> import audionnx as ax
        >>> (ax.build_rust_port() / "release").is_dir()  # doctest: +SKIP
        True
    """
    fetch_crates()
    target = _target_folder()
    with (
        subprocess.Popen(
            ["cargo", *BUILD, "--message-format=json-render-diagnostics", "--target-dir", target],
            cwd=example_path("rust"),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as cargo,
        progress("Compiling tract (about ten minutes, once)", None, " crates") as bar,
    ):
        said = []
        for line in cargo.stdout or ():
            if line.startswith("{"):
                bar.update()
            else:
                said.append(line)
    if cargo.returncode:
        raise AudionnxError(
            "cargo could not build examples/rust. It needs a C compiler and a linker too. "
            f"It said:\n{''.join(said[-40:])}"
        )
    return target


def _target_folder() -> Path:
    """In a clone, where `cargo run` looks too. An installed package is never written to."""
    if chosen := os.environ.get("CARGO_TARGET_DIR"):
        return Path(chosen).resolve()
    is_clone = (course_dir() / "pyproject.toml").exists()
    return example_path("rust") / "target" if is_clone else cache_dir().resolve() / "rust"


def _require_cargo() -> None:
    manifest = tomllib.loads((example_path("rust") / "Cargo.toml").read_text(encoding="utf-8"))
    needed = manifest["package"]["rust-version"]
    found = re.search(r"(\d+)\.(\d+)", _cargo("--version").stdout if shutil.which("cargo") else "")
    if not found or [*map(int, found.groups())] < [*map(int, needed.split("."))]:
        have = f"this is {found[0]}" if found else "there is no working cargo on the PATH"
        raise DownloadError(
            f"Chapter 23 needs Rust {needed} or later, and {have}. Install it from "
            "https://rustup.rs, or run `rustup update`. Then start again from a new terminal."
        )


def _cargo(*words: str) -> "subprocess.CompletedProcess[str]":
    return _run(["cargo", *words], example_path("rust"))


def _run(command: list[str], folder: Path) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        command, cwd=folder, capture_output=True, encoding="utf-8", errors="replace", check=False
    )
