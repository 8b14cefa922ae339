"""Fetch and build the course's Rust programs (data/rust_port). See notebook 15."""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

from audionnx.core.assets import data_path
from audionnx.core.errors import AudionnxError, DownloadError
from audionnx.core.files import cache_dir, course_dir
from audionnx.core.report import progress

BUILD = ["build", "--release", "--frozen", "--bins", "--examples"]


def fetch_crates() -> None:
    """Download the crates that the programs need. Raises `DownloadError` without them or cargo.

    Example:
        >>> fetch_crates()  # doctest: +SKIP
    """
    _require_cargo()
    # `cargo tree` downloads what a build needs. `cargo fetch` would add Burn's hundreds of crates.
    done = _cargo("tree", "--frozen")
    if done.returncode and not os.environ.get("AUDIONNX_OFFLINE"):
        done = _cargo("tree", "--locked")
    if done.returncode:
        raise DownloadError(
            "cargo could not get the crates of data/rust_port. Run `audionnx fetch` while online. "
            f"It said:\n{done.stderr[-1000:]}"
        )


def build_rust_port() -> Path:
    """Build the programs if they are out of date, and return cargo's target folder.

    The first build takes minutes. cargo locks the folder, so a second caller waits for the first.

    Example:
        >>> vad = build_rust_port() / "release" / "vad"  # doctest: +SKIP
    """
    fetch_crates()
    target = _target_folder()
    with (
        subprocess.Popen(
            ["cargo", *BUILD, "--message-format=json-render-diagnostics", "--target-dir", target],
            cwd=data_path("rust_port"),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as cargo,
        progress("Compiling tract (about five minutes, once)", None, " steps") as bar,
    ):
        said = []
        for line in cargo.stdout or ():
            if line.startswith("{"):
                bar.update()
            else:
                said.append(line)
    if cargo.returncode:
        raise AudionnxError(
            "cargo could not build data/rust_port. It needs a C compiler and a linker too. "
            f"It said:\n{''.join(said[-40:])}"
        )
    return target


def _target_folder() -> Path:
    """In a clone, where `cargo run` looks too. An installed package is never written to."""
    if chosen := os.environ.get("CARGO_TARGET_DIR"):
        return Path(chosen).resolve()
    is_clone = (course_dir() / "pyproject.toml").exists()
    return data_path("rust_port") / "target" if is_clone else cache_dir().resolve() / "rust"


def _require_cargo() -> None:
    manifest = tomllib.loads((data_path("rust_port") / "Cargo.toml").read_text(encoding="utf-8"))
    needed = manifest["package"]["rust-version"]
    found = re.search(r"(\d+)\.(\d+)", _cargo("--version").stdout if shutil.which("cargo") else "")
    if not found or [*map(int, found.groups())] < [*map(int, needed.split("."))]:
        have = f"this is {found[0]}" if found else "there is no working cargo on the PATH"
        raise DownloadError(
            f"Notebook 15 needs Rust {needed} or later, and {have}. Install it from "
            "https://rustup.rs, or run `rustup update`. Then start again from a new terminal."
        )


def _cargo(*words: str) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        ["cargo", *words],
        cwd=data_path("rust_port"),
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
