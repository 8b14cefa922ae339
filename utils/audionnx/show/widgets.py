"""What needs a live page: audio players and Netron."""

import atexit
import base64
import html
import io
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import soundfile
import soxr
from IPython.display import IFrame, display

from audionnx.core.audio import as_audio
from audionnx.core.errors import AudionnxError, require
from audionnx.core.model import ModelLike, as_model

MP3_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
# Netron has one model a process, so each viewer gets a process. It ends when its input closes.
# The policy keeps its page from reaching analytics. With the cookie, it does not ask to send any.
_SERVER = """
import http.server, netron, sys

def end_headers(self, end=http.server.BaseHTTPRequestHandler.end_headers):
    policy = "default-src 'self' data: blob:; style-src 'self' 'unsafe-inline'"
    self.send_header("Content-Security-Policy", policy)
    self.send_header("Set-Cookie", "consent=blocked; SameSite=None; Secure; Partitioned")
    end(self)

http.server.BaseHTTPRequestHandler.end_headers = end_headers
print(netron.serve(sys.argv[1], address=("127.0.0.1", 0))[1], flush=True)
sys.stdin.read()
"""


def players(signals: Mapping[str, np.ndarray], sample_rate: int = 16000) -> None:
    """A labelled player for each mono signal, side by side.

    `IPython.display.Audio` turns every clip up to full scale, which hides what a denoiser did.
    These play at true level, as MP3 so that the notebook stays small.
    """
    figures = "".join(_player(label, audio, sample_rate) for label, audio in signals.items())
    page = f'<div style="display:flex;flex-wrap:wrap;gap:0.5em 1.5em">{figures}</div>'
    fallback = f"Players: {', '.join(signals)}"
    display({"text/html": page, "text/plain": fallback}, raw=True)


def _player(label: str, audio: np.ndarray, sample_rate: int) -> str:
    audio = as_audio(audio, label)
    caption = html.escape(label).replace("$", "<span>$</span>")
    if not len(audio):
        return f"<div>{caption} (no samples)</div>"
    if sample_rate not in MP3_RATES:
        audio, sample_rate = soxr.resample(audio, sample_rate, 48000), 48000
    encoded = io.BytesIO()
    soundfile.write(encoded, np.clip(audio, -1, 1), sample_rate, format="MP3")
    source = f"data:audio/mpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
    return f'<div><div>{caption}</div><audio controls src="{source}"></audio></div>'


def netron(model: ModelLike, height: int = 480) -> IFrame:
    """Browse a model in Netron, served on this machine's loopback address until the kernel ends.

    A content security policy keeps the page from reaching any other address.
    """
    require("netron", "show")
    content = as_model(model).SerializeToString()
    # Netron serves every file beside the model, so the model gets a folder to itself.
    folder = tempfile.TemporaryDirectory(prefix="audionnx-", ignore_cleanup_errors=True)
    atexit.register(folder.cleanup)
    path = Path(folder.name) / "model.onnx"
    path.write_bytes(content)
    server = subprocess.Popen(
        [sys.executable, "-P", "-c", _SERVER, path.name],
        cwd=folder.name,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    atexit.register(server.communicate)
    assert server.stdout
    port = server.stdout.readline().strip()
    if not port.isdigit():
        raise AudionnxError("Netron did not start. Run `netron MODEL` in a terminal to see why.")
    return IFrame(f"http://127.0.0.1:{int(port)}", width="100%", height=height)
