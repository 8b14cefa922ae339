"""The notebooks' own helpers: evidence, optional downloads and the reader's recording."""

import doctest
import sys

import numpy as np
import pytest

import audionnx as ax
from audionnx import show
from audionnx.core.errors import require
from audionnx.show.optional import SKIPPED


@pytest.mark.parametrize("function", [show.parity, show.available, show.runtimes, show.recording])
def test_example_runs(function):
    (example,) = doctest.DocTestFinder().find(function, globs={})
    assert not doctest.DocTestRunner().run(example).failed


@pytest.mark.parametrize("wrong", [[1, 2.001], [1, np.nan], [[1, 2]], [1]])
def test_parity_refuses_a_wrong_result(wrong):
    with pytest.raises(AssertionError, match="mine"):
        show.parity([1, 2], {"mine": wrong}, against="NumPy")


def test_parity_says_when_a_control_cannot_fail(capsys):
    show.parity([0, 0], {}, {"reversed": [0, 0]}, against="silence")
    assert "cannot see this mistake" in capsys.readouterr().out


def test_a_missing_download_skips_a_cell_unless_all_is_required(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("audionnx.core.assets.cache_dir", lambda: tmp_path)
    monkeypatch.setenv("AUDIONNX_OFFLINE", "1")
    monkeypatch.delenv("AUDIONNX_MODELS", raising=False)
    monkeypatch.delenv("AUDIONNX_REQUIRE_ALL", raising=False)
    assert not show.available("gtcrn")
    assert "gtcrn.onnx" in capsys.readouterr().out
    monkeypatch.setenv("AUDIONNX_REQUIRE_ALL", "1")
    with pytest.raises(ax.DownloadError):
        show.available("gtcrn")


def test_a_missing_runtime_is_skipped_but_another_error_is_not(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tract", None)
    monkeypatch.delenv("AUDIONNX_REQUIRE_ALL", raising=False)
    assert "tract" not in show.runtimes()
    with show.expect_error("Failed analyse"):
        require("tract", "tract")
    show.check(1, lambda _: require("tract", "tract"), "A hint.")
    assert capsys.readouterr().out.count(f"{SKIPPED} tract is not installed") == 3
    with pytest.raises(ax.RuntimeFailure), show.expect_error("Failed analyse"):
        raise ax.RuntimeFailure("tract", "load", "something else")
    monkeypatch.setenv("AUDIONNX_REQUIRE_ALL", "1")
    with pytest.raises(ImportError), show.expect_error("Failed analyse"):
        require("tract", "tract")


@pytest.mark.parametrize("answer", [0.2, "0.2", [0.2], np.array([[0.21]], np.float32)])
def test_a_number_is_close_in_any_form(answer):
    assert show.close(answer, 0.217, within=0.05)


@pytest.mark.parametrize("answer", [0.3, [0.2, 0.2], [], np.nan])
def test_another_number_or_count_is_not_close(answer):
    assert not show.close(answer, 0.217, within=0.05)
