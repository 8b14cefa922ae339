"""Call a function in a child process, so that its patches, crashes and hangs stay there."""

import contextlib
import faulthandler
import io
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
import torch

from audionnx.core.worker import exit_with_parent, limit_memory

# A fork takes any module as it is, and does not import PyTorch again. It is safe only on Linux.
FORKS = sys.platform == "linux"
_START = (
    "import pickle, sys; sys.path[:] = sys.argv[3:]; "
    "from audionnx.tools.export.child import _serve; "
    "_serve(lambda: pickle.load(sys.stdin.buffer)(), sys.argv[1], int(sys.argv[2]))"
)


class Failed(Exception):
    """The child raised an error, crashed or hung."""


class Unusable(Failed):
    """The module does not run on the user's own examples."""


def in_child(task: Callable[[], Any], timeout: float) -> Any:
    """What `task` returns. Whatever it prints is dropped."""
    with tempfile.TemporaryDirectory(prefix="audionnx-") as folder:
        answer = Path(folder) / "answer"
        child = _fork(task, str(answer)) if FORKS else _spawn(task, str(answer))
        try:
            code = child.wait(timeout)
        except psutil.TimeoutExpired:
            raise Failed(
                f"No answer within {timeout:g} s. If it is only slow, raise timeout."
            ) from None
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
                child.wait()
        if code or not answer.exists():
            raise Failed(f"Its process crashed ({getattr(code, 'name', code)}).")
        result = pickle.loads(answer.read_bytes())
    if isinstance(result, Exception):
        raise result
    return result


def _fork(task: Callable[[], Any], answer: str) -> psutil.Process:
    parent = os.getpid()
    with warnings.catch_warnings(action="ignore"):  # about threads, which the child does not use
        if not (pid := os.fork()):
            _serve(task, answer, parent)
    return psutil.Process(pid)


def _spawn(task: Callable[[], Any], answer: str) -> psutil.Process:
    with tempfile.TemporaryFile() as request:
        try:
            _Pickler(request).dump(task)
        except Exception as error:
            raise Failed(f"It cannot be copied to another process: {error}") from error
        request.seek(0)
        command = [sys.executable, "-c", _START, answer, str(os.getpid()), *sys.path]
        return psutil.Popen(command, stdin=request, stderr=subprocess.DEVNULL)


def _serve(task: Callable[[], Any], answer: str, parent: int) -> None:
    """Never returns: a fork must not go on to run its parent's program."""
    try:
        sys.stdout = sys.stderr = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
        for stream in (1, 2):
            os.dup2(sys.stdout.fileno(), stream)
        warnings.simplefilter("ignore")
        logging.disable()
        faulthandler.disable()
        threading.Thread(target=exit_with_parent, args=(parent,), daemon=True).start()
        limit_memory(None)
        torch.set_num_threads(1)  # a fork has lost its parent's pool, and would wait for it
        try:
            result = task()
        except Failed as error:
            result = error
        except Exception as error:
            result = Failed(f"{type(error).__name__}: {error}")
        Path(answer).write_bytes(cloudpickle.dumps(result))
        os._exit(0)
    finally:
        os._exit(1)


class _Pickler(cloudpickle.Pickler):
    """Also copies the two kinds of module that refuse to be pickled."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.jit.ScriptModule):
            return torch.jit.load, (io.BytesIO(value.save_to_buffer()),)
        if isinstance(value, torch.nn.Module) and "parametrizations" in value._modules:
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)
