"""What many tests need."""

import functools
import os
from pathlib import Path

import pytest

import audionnx as ax
from audionnx.tools.ports.rust_port import build_rust_port

parse = ax.parse_model
ROOT = Path(__file__).resolve().parents[1]


def unavailable(reason):
    """Skip the test, except under .ci/run, where everything must run."""
    (pytest.fail if os.environ.get("AUDIONNX_REQUIRE_ALL") else pytest.skip)(reason)


def fetched(name):
    try:
        return ax.model_path(name)
    except ax.DownloadError as error:
        return unavailable(str(error))


@functools.cache
def rust_programs():
    """The folder of the compiled Rust programs."""
    try:
        return build_rust_port() / "release"
    except ax.DownloadError as error:
        return unavailable(str(error))
