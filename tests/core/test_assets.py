import functools
import hashlib
import http.server
import threading

import pytest

import audionnx as ax
from audionnx import cli
from audionnx.core import assets

CONTENT = b"weights" * 1000


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A manifest of one file, on a loopback server. Gives the served file and its cache path."""
    (tmp_path / "m.onnx").write_bytes(CONTENT)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/m.onnx"
        digest = hashlib.sha256(CONTENT).hexdigest()
        asset = assets.Asset("m.onnx", digest, len(CONTENT), "MIT", "this test", url)
        monkeypatch.setattr(assets, "manifest", lambda: {"m.onnx": asset})
        monkeypatch.setenv("AUDIONNX_CACHE", str(tmp_path / "cache"))
        for name in ("AUDIONNX_MODELS", "AUDIONNX_OFFLINE", "AUDIONNX_NO_PROGRESS"):
            monkeypatch.delenv(name, raising=False)
        yield tmp_path / "m.onnx", tmp_path / "cache" / "models" / "m.onnx"
        server.shutdown()


def test_a_download_shows_progress_and_is_kept(served, capsys):
    source, cached = served
    assert ax.model_path("m") == cached
    assert "Fetching m.onnx" in capsys.readouterr().err
    source.unlink()
    assert ax.model_path("m.onnx").read_bytes() == CONTENT


def test_a_corrupt_cache_is_noticed_and_mended(served):
    ax.model_path("m").write_bytes(CONTENT.upper())
    with pytest.warns(UserWarning, match="corrupt"):
        assert ax.model_path("m").read_bytes() == CONTENT


def test_a_bad_download_leaves_nothing(served):
    source, cached = served
    source.write_bytes(CONTENT[:100])
    with pytest.raises(ax.DownloadError, match="SHA-256"):
        ax.model_path("m")
    assert not list(cached.parent.iterdir())


def test_offline_names_the_file_and_where_to_put_it(served):
    source, cached = served
    source.unlink()
    with pytest.raises(ax.DownloadError) as raised:
        ax.model_path("m")
    assert str(cached) in str(raised.value) and "AUDIONNX_MODELS" in str(raised.value)
    assert cli.main(["fetch", "m"]) == 1


def test_fetch_copies_a_model_but_never_over_another_file(served, tmp_path):
    command = ["fetch", "m", "--to", str(tmp_path / "here")]
    assert cli.main(command) == cli.main(command) == 0
    (copy,) = (tmp_path / "here").iterdir()
    assert copy.read_bytes() == CONTENT
    copy.write_text("mine")
    assert cli.main(command) == 2 and copy.read_text() == "mine"


def test_a_provided_folder_is_verified_and_never_written(served, monkeypatch):
    source, _ = served
    monkeypatch.setenv("AUDIONNX_MODELS", str(source.parent))
    assert ax.model_path("m") == source.resolve()
    source.write_text("another release")
    with pytest.raises(ax.DownloadError, match="another release"):
        ax.model_path("m")
    assert source.read_text() == "another release"


def test_an_unknown_name_lists_the_known():
    with pytest.raises(ax.InputError, match=r"silero_vad\.onnx"):
        ax.model_path("../silero")
