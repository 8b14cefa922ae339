"""Downloads from a mirror on loopback that is busy, breaks off, or cannot resume."""

import hashlib
import http.server
import random
import threading

import pytest

import audionnx as ax
from audionnx.core import assets

CONTENT = random.Random(0).randbytes(200_000)


class Mirror(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.redirects and self.path != "/elsewhere":
            self.send_response(302)
            self.send_header("Location", "/elsewhere")
            return self.end_headers()
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.asked.append((self.path, start))
        mood = self.server.moods.pop(0) if self.server.moods else "well"
        if mood == "hangs up":
            return None
        if isinstance(mood, int):
            return self.send_error(mood)
        start *= mood != "from the start"
        self.send_response(206 if start else 200)
        if mood != "ends early":
            self.send_header("Content-Length", str(len(CONTENT) - start))
        self.end_headers()
        is_cut = mood in ("breaks off", "ends early")
        return self.wfile.write(CONTENT[start : start + 70_000 if is_cut else None])


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    digest, url = hashlib.sha256(CONTENT).hexdigest(), f"{assets.HUB}/us/resolve/main/m.onnx"
    asset = assets.Asset("m.onnx", digest, len(CONTENT), "MIT", "this test", url)
    monkeypatch.setattr(assets, "manifest", lambda: {"m.onnx": asset})
    monkeypatch.setenv("AUDIONNX_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("AUDIONNX_MODELS", "AUDIONNX_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.asked, server.redirects = [], False
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}/")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_it_retries_and_resumes_on_the_mirror(mirror):
    mirror.moods = [503, "breaks off", "ends early"]
    assert ax.model_path("m").read_bytes() == CONTENT
    paths, starts = zip(*mirror.asked, strict=True)
    assert set(paths) == {"/us/resolve/main/m.onnx"} and 0 == starts[1] < starts[2] < starts[3]


@pytest.mark.parametrize("mood", [503, "hangs up", "breaks off"])
def test_it_retries_after_a_redirect(mirror, mood):
    mirror.moods, mirror.redirects = [mood], True
    assert ax.model_path("m").read_bytes() == CONTENT
    assert [path for path, _ in mirror.asked] == ["/elsewhere"] * 2


def test_a_server_that_cannot_resume_starts_again(mirror):
    mirror.moods = ["breaks off", "from the start"]
    assert ax.model_path("m").read_bytes() == CONTENT


def test_a_later_call_goes_on_from_what_arrived(mirror, tmp_path):
    mirror.moods = ["breaks off", 404]
    with pytest.raises(ax.DownloadError, match="404"):
        ax.model_path("m")
    assert ax.model_path("m").read_bytes() == CONTENT and mirror.asked[-1][1] > 0
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["m.onnx"]


@pytest.mark.parametrize("left", [CONTENT[:999], b"of another file"], ids=["ours", "stale"])
def test_what_a_killed_process_left_is_used_or_dropped(mirror, tmp_path, left):
    mirror.moods = []
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "m.onnx.part").write_bytes(left)
    assert ax.model_path("m").read_bytes() == CONTENT and mirror.asked[0][1] == len(left)
