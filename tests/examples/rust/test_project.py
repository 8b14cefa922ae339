"""The Cargo project is clean, is found or explained, and its build folder stays at home."""

import json
import os
import re
import subprocess
import sys

import pytest

import audionnx as ax
from audionnx import cli
from audionnx.tools.ports import examples
from helpers import ROOT, rust_programs, unavailable

PROJECT = ROOT / "examples" / "rust"
# `cargo clippy` would check all of tract a second time. This lints our code as it compiles.
CLIPPY = {"RUSTC_WORKSPACE_WRAPPER": "clippy-driver", "CLIPPY_ARGS": "-Dwarnings"}


def cargo(*words, cwd=PROJECT, **variables):
    return subprocess.run(
        ["cargo", *words], cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )


def require(component):
    rust_programs()
    if cargo(component, "--version").returncode:
        unavailable(f"cargo {component} is missing. Run `rustup component add clippy rustfmt`.")


def test_rustfmt():
    require("fmt")
    done = cargo("fmt", "--check")
    assert done.returncode == 0, done.stdout


def test_clippy_and_the_unit_tests():
    require("clippy")
    done = cargo("test", "--release", "--frozen", "--lib", "--bins", "--examples", **CLIPPY)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"ok\. [1-9]\d* passed", done.stdout)


def test_that_way_of_running_clippy_can_fail(tmp_path):
    require("clippy")
    (tmp_path / "src").mkdir()
    (tmp_path / "Cargo.toml").write_text('[package]\nname = "lint"\nedition = "2024"\n')
    (tmp_path / "src" / "lib.rs").write_text("pub fn one() -> u8 { return 1; }")
    done = cargo("test", "--lib", "--target-dir", "target", cwd=tmp_path, **CLIPPY)
    assert done.returncode and "needless_return" in done.stderr


def test_the_crate_is_the_tract_release_that_python_uses():
    release = re.search(r"tract==([\d.]+)", (ROOT / "environment.yml").read_text())[1]
    assert f'tract-onnx = {{ version = "={release}"' in (PROJECT / "Cargo.toml").read_text()


def test_written_feeds_keep_their_nan(run):
    feeds = json.loads(run("examples/write_feeds").stdout)
    assert feeds["scales"]["data"][1] == "NaN"
    assert feeds["input"]["shape"] == [1, len(feeds["input"]["data"])]


def test_without_cargo_the_message_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ax.DownloadError, match="rustup"):
        examples.build_rust_port()


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for cargo is a shell script")
def test_an_old_cargo_is_named(monkeypatch, tmp_path):
    (tmp_path / "cargo").write_text("#!/bin/sh\necho cargo 1.65.0\n")
    (tmp_path / "cargo").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ax.DownloadError, match=r"this is 1\.65"):
        examples.build_rust_port()


def test_offline_without_the_crates(monkeypatch, tmp_path):
    rust_programs()
    monkeypatch.setenv("AUDIONNX_OFFLINE", "1")
    monkeypatch.setenv("CARGO_HOME", str(tmp_path))
    with pytest.raises(ax.DownloadError, match="audionnx fetch"):
        examples.build_rust_port()


def test_copy_takes_the_sources_and_not_the_build(tmp_path):
    rust_programs()
    assert cli.main(["copy", str(tmp_path)]) == 0
    copied = {path.name for path in (tmp_path / "examples" / "rust").iterdir()}
    assert copied == {"Cargo.lock", "Cargo.toml", "build.rs", "examples", "src"}
