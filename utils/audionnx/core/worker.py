"""A child process that holds one model, so that a runtime's crash cannot take the kernel with it.

`Worker` is the parent's end, and `serve` the child's. They talk in pickles, over a private pipe
that no user's file passes through.
"""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import IO, Any

import numpy as np

from audionnx.core.errors import MissingExtraError, logged, require
from audionnx.core.runtimes import RUNTIMES, StageListener, open_adapter

IDLE_SECONDS = 20.0
_START = (
    "import sys; sys.path.append(sys.argv[2]); sys.path[:0] = sys.argv[3:]; "
    "from audionnx.core.worker import serve; serve(int(sys.argv[1]))"
)


class Worker:
    """`packages` is a folder to import from before any other."""

    def __init__(self, packages: Path | None = None) -> None:
        folders = [Path(__file__).parents[2], *filter(None, [packages])]
        self._turn = threading.Lock()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            # -P keeps a stray numpy.py in the working folder from being imported.
            [sys.executable, "-P", "-c", _START, str(os.getpid()), *map(str, folders)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"RUST_BACKTRACE": "0"},
        )

    def ask(self, request: object, timeout: float, entering: StageListener) -> tuple[str, Any]:
        """`("ok", answer)`, or a kind of failure and its text."""
        assert self._process.stdin and self._process.stdout
        watchdog = threading.Timer(timeout, self._process.kill)
        with self._turn:  # or a thread could read the reply to another's request
            watchdog.start()
            started = time.monotonic()
            try:
                _send(self._process.stdin, request)
                kind, content = pickle.load(self._process.stdout)
                while kind == "stage":
                    entering(content)
                    kind, content = pickle.load(self._process.stdout)
                return kind, content
            except (EOFError, OSError, pickle.UnpicklingError):
                self._process.wait()
                if time.monotonic() - started < timeout:
                    return "crash", self._last_words()
                return (
                    "timeout",
                    f"no answer within {timeout:g} s. If it is only slow, raise timeout.",
                )
            finally:
                watchdog.cancel()

    def printed(self) -> str:
        """The end of what it has written to its standard output and error."""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - (1 << 18)))
        return self._log.read().decode(errors="replace")

    def forget_printed(self) -> None:
        self._log.seek(0)
        self._log.truncate()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        self._process.kill()
        with logged("A pipe to a dead worker did not close", OSError), self._log, self._process:
            pass  # leaving the block closes the pipes and reaps the process

    def _last_words(self) -> str:
        code = self._process.returncode
        ending = f"exit code {code}"
        if -code in signal.valid_signals():
            ending = f"{signal.Signals(-code).name}, {signal.strsignal(-code)}"
        if ending.startswith("SIGKILL"):
            ending += ": from outside, as when the system is short of memory"
        self._log.seek(0)
        printed = self._log.read(2000).decode(errors="replace").strip()
        return f"its process crashed ({ending}).\n{printed}".strip()


class IdleWorkers:
    """Healthy workers wait a little for the next model. Starting Python costs more than most do."""

    def __init__(self) -> None:
        self._waiting: dict[Worker, tuple[object, threading.Timer]] = {}
        atexit.register(self.stop_all)
        if hasattr(os, "register_at_fork"):  # a forked process must not use its parent's pipes
            os.register_at_fork(after_in_child=self._waiting.clear)

    def take(self, kind: object) -> Worker:
        for worker, (its_kind, timer) in reversed(self._waiting.copy().items()):
            if its_kind != kind or not worker.is_alive:
                continue
            if self._waiting.pop(worker, None):  # else another thread has just taken it
                timer.cancel()
                return worker
        return Worker()

    def give_back(self, kind: object, worker: Worker) -> None:
        timer = threading.Timer(IDLE_SECONDS, self._stop, [worker])
        timer.daemon = True
        self._waiting[worker] = kind, timer
        timer.start()

    def stop_all(self) -> None:
        for worker in self._waiting.copy():
            self._stop(worker)

    def _stop(self, worker: Worker) -> None:
        if self._waiting.pop(worker, None):  # else another thread has just taken it
            worker.stop()


idle_workers = IdleWorkers()


def serve(parent: int) -> None:
    """The child's main loop: answer requests until the parent closes the pipe."""
    # Runtimes print to standard output, so replies get a private copy of it.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    threading.Thread(target=exit_with_parent, args=(parent,), daemon=True).start()
    adapter: Any = None

    def answer(request: str, *arguments: Any) -> Any:
        nonlocal adapter
        if request == "run":
            return timed_runs(adapter, *arguments)
        if request not in ("open", "close"):
            return getattr(adapter, request)(*arguments)
        adapter = None
        if request == "close":
            return None
        runtime, job, memory_limit = arguments
        limit_memory(memory_limit)
        if runtime in RUNTIMES:
            require(runtime, runtime)  # importing is no part of the load time
        start = time.perf_counter()
        adapter = open_adapter(runtime, job, lambda stage: _send(replies, ("stage", stage)))
        return adapter.version, adapter.device, time.perf_counter() - start

    with contextlib.suppress(EOFError, BrokenPipeError):
        while request := pickle.load(sys.stdin.buffer):
            try:
                reply = "ok", answer(*request)
            except Exception as error:
                kind = "missing" if isinstance(error, MissingExtraError) else "error"
                reply = kind, str(error) or repr(error)
            _send(replies, reply)


def timed_runs(adapter: Any, feeds: Any, repeats: int) -> tuple[Any, list[float]]:
    outputs, seconds = None, []
    for _ in range(repeats):
        start = time.perf_counter()
        outputs = adapter.run(feeds)
        seconds.append(time.perf_counter() - start)
    return outputs, seconds


def limit_memory(limit: int | None) -> None:
    """Make a runaway allocation fail here, before the system has to kill something."""
    if sys.platform == "win32":
        return
    import resource

    with logged("The system's own memory limit stays", ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        limit = limit or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * 3 // 4
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def exit_with_parent(pid: int) -> None:
    """A hung runtime must not outlive a kernel that was restarted.

    `os.getppid` cannot tell: on Windows it never changes, and in a venv it names a launcher.
    """
    time.sleep(1)  # many workers have finished by then, and are spared the import
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    os._exit(1)


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # NumPy's own pickles do not cross between its versions 1 and 2.
        if isinstance(value, np.ndarray):
            content = value.ravel().tolist() if value.dtype.hasobject else value.tobytes()
            return _array, (value.dtype.str, value.shape, content)
        return NotImplemented


def _array(dtype: str, shape: tuple[int, ...], content: Any) -> np.ndarray:
    flat = np.array(content, object) if dtype == "|O" else np.frombuffer(content, dtype).copy()
    return flat.reshape(shape)


def _send(pipe: IO[bytes], message: object) -> None:
    _Writer(pipe, protocol=4).dump(message)
    pipe.flush()
