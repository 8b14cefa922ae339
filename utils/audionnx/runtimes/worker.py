"""The child process: it opens one model, then answers requests until its input closes."""

import contextlib
import os
import sys
import threading
import time
from typing import IO, Any

from audionnx.errors import MissingExtraError
from audionnx.runtimes.protocol import Session, open_adapter
from audionnx.runtimes.wire import receive, send


def limit_memory(limit: int | None) -> None:
    """Make a runaway allocation fail here, before the system has to kill something."""
    if sys.platform == "win32":
        return
    import resource

    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        limit = limit or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * 3 // 4
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def exit_with_parent() -> None:
    """A hung runtime must not outlive a kernel that was restarted."""
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def timed_runs(session: Session, feeds: Any, repeats: int) -> tuple[Any, list[float]]:
    outputs, seconds = None, []
    for _ in range(repeats):
        start = time.perf_counter()
        outputs = session.run(feeds)
        seconds.append(time.perf_counter() - start)
    return outputs, seconds


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    runtime, job, memory_limit = receive(requests)
    limit_memory(memory_limit)
    try:
        with contextlib.suppress(ImportError):
            __import__(runtime)  # importing is no part of the load time
        start = time.perf_counter()
        session = open_adapter(runtime, job, lambda stage: send(replies, ("stage", stage)))
    except Exception as error:
        kind = "missing" if isinstance(error, MissingExtraError) else "error"
        send(replies, (kind, str(error) or repr(error)))
        return
    send(replies, ("ok", (session.version, session.device, time.perf_counter() - start)))
    while True:
        request, *arguments = receive(requests)
        try:
            answer: Any = None
            if request == "open":
                session = open_adapter(runtime, *arguments)
            elif request == "run":
                answer = timed_runs(session, *arguments)
            else:
                answer = getattr(session, request)(*arguments)
            reply: tuple[str, Any] = ("ok", answer)
        except Exception as error:
            reply = ("error", str(error) or repr(error))
        send(replies, reply)


def main() -> None:
    # Runtimes print to standard output, so replies get a private copy of it.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, BrokenPipeError):
        serve(sys.stdin.buffer, replies)
