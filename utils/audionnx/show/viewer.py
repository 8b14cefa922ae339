"""Netron, inside the notebook."""

import atexit
import subprocess
import sys
import tempfile
from pathlib import Path

from IPython.display import IFrame

from audionnx.core.errors import AudionnxError, require
from audionnx.core.model import ModelLike, as_model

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
