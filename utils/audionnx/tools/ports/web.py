"""The runtime "onnxruntime-web": the WebAssembly build that browsers run, here under Node.js.

web_host.mjs is the other end of the pipe. A message is the length of a piece of JSON, that JSON,
and then the bytes of the arrays that it lists.
"""

import json
import os
import subprocess
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from audionnx.core.errors import DownloadError, MissingExtraError
from audionnx.core.runtimes import Job, Options, StageListener
from audionnx.tools.ports.examples import install_node_port

HOST = Path(__file__).with_name("web_host.mjs")
LEVELS = {
    "ORT_DISABLE_ALL": "disabled",
    "ORT_ENABLE_BASIC": "basic",
    "ORT_ENABLE_EXTENDED": "extended",
    "ORT_ENABLE_ALL": "all",
}
NamedArrays = Mapping[str, np.ndarray]


class Node:
    """A Node.js process that holds at most one model."""

    def __init__(self) -> None:
        try:
            beside_packages = install_node_port()
        except DownloadError as error:
            raise MissingExtraError(str(error)) from error
        command = ["node", str(HOST), str(beside_packages), str(os.getpid())]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.stop = weakref.finalize(self, _stop, self._process)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: dict[str, Any], arrays: NamedArrays) -> tuple[dict, NamedArrays]:
        try:
            self._send(request, arrays)
            reply, results = self._receive()
        except (OSError, EOFError) as error:
            self.stop()
            raise RuntimeError("Node.js crashed while it held the model.") from error
        except BaseException:  # after Ctrl-C, the next reply would answer this request
            self.stop()
            raise
        if reply.get("fatal"):
            self.stop()
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply, results

    def _send(self, request: dict[str, Any], arrays: NamedArrays) -> None:
        assert self._process.stdin
        listed = [(name, a.dtype.name, a.shape, a.nbytes) for name, a in arrays.items()]
        line = json.dumps(request | {"arrays": listed}).encode()
        self._process.stdin.write(len(line).to_bytes(4, "little") + line)
        self._process.stdin.writelines(array.tobytes() for array in arrays.values())
        self._process.stdin.flush()

    def _receive(self) -> tuple[dict, NamedArrays]:
        reply = json.loads(self._read(int.from_bytes(self._read(4), "little")))
        return reply, {
            name: np.frombuffer(self._read(size), dtype).reshape(shape).copy()
            for name, dtype, shape, size in reply["arrays"]
        }

    def _read(self, size: int) -> bytes:
        assert self._process.stdout
        if len(content := self._process.stdout.read(size)) < size:
            raise EOFError
        return content


def _stop(process: subprocess.Popen) -> None:
    process.kill()
    process.communicate()


# Node takes longer to start than most models take to load, so one waits for the next model. The key
# is the owner's process id, because a forked process must not use its parent's pipes.
_spare: dict[int, Node] = {}


class WebAdapter:
    """Options: `graph_optimization_level`, and dotted session configuration keys.

    It always uses one thread, as a page does unless its server isolates it.
    """

    def __init__(self, job: Job, entering: StageListener) -> None:
        self._model = np.fromfile(job.path, np.uint8)
        self._options = _session_options(job.options)
        self._outputs = list(job.outputs)
        self.device = "WebAssembly"
        self._open()

    def _open(self) -> None:
        spare = _spare.pop(os.getpid(), None)
        self._node = spare if spare and spare.is_alive else Node()
        weakref.finalize(self, _spare.__setitem__, os.getpid(), self._node)
        reply, _ = self._node.ask({"open": self._options}, {"model": self._model})
        self.version: str = reply["version"]

    def run(self, feeds: NamedArrays) -> dict[str, np.ndarray]:
        for name, array in feeds.items():
            if not isinstance(array, np.ndarray | np.generic) or array.dtype.kind not in "biuf":
                raise ValueError(f"{name!r} is not an array of numbers, and only those reach Node.")
        if not self._node.is_alive:  # Ctrl-C ends Node too, and a stream must outlive that
            self._open()
        _, results = self._node.ask({}, feeds)
        return {name: results[name] for name in self._outputs}


def _session_options(options: Options) -> dict[str, Any]:
    """Python's spelling of the options, in JavaScript's."""
    settings: dict[str, Any] = {"extra": {}}
    for key, value in options.items():
        if key == "graph_optimization_level":
            if (level := getattr(value, "name", value)) not in LEVELS:
                raise ValueError(f"The option {key} takes one of {[*LEVELS]}, not {value!r}.")
            settings["graphOptimizationLevel"] = LEVELS[level]
        elif "." in key:
            settings["extra"][key] = str(int(value) if isinstance(value, bool) else value)
        elif key != "threads":
            raise ValueError(f"onnxruntime-web has no option {key!r}.")
    return settings
