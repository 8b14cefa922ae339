"""Run a model in a child process, so that a crash or a hang is an error and the kernel lives."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import onnx

from audionnx.errors import RuntimeFailure, Stage
from audionnx.graph.signature import Arrays, input_specs, output_specs
from audionnx.runtimes.protocol import Job, check_runtime
from audionnx.runtimes.releases import install_release
from audionnx.runtimes.wire import receive, send

TIMEOUT_SECONDS = 120.0
Options = Mapping[str, Any]

_START_WORKER = (
    "import sys; sys.path.append(sys.argv[1]); sys.path[:0] = sys.argv[2:]; "
    "from audionnx.runtimes.worker import main; main()"
)


@contextlib.contextmanager
def written_job(model: onnx.ModelProto, options: Options | None) -> Iterator[Job]:
    """The model in a private temporary file, because tract reads only from files."""
    with tempfile.TemporaryDirectory(prefix="audionnx-", ignore_cleanup_errors=True) as folder:
        path = Path(folder) / "model.onnx"
        path.write_bytes(model.SerializeToString())
        yield Job(str(path), [*input_specs(model)], [*output_specs(model)], dict(options or {}))


class ChildSession:
    """A model held open in a child process. Use it in a `with` block.

    Feeds go to the runtime unchecked. Every failure is a `RuntimeFailure`. `timeout` applies to
    loading and to each call. On Linux, `memory_limit` defaults to 3/4 of the machine's bytes.
    `runtime` may name a release, as in `"onnxruntime==1.18.0"`.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        runtime: str = "onnxruntime",
        options: Options | None = None,
        *,
        timeout: float = TIMEOUT_SECONDS,
        memory_limit: int | None = None,
    ) -> None:
        name = check_runtime(runtime)
        folders = [
            Path(__file__).parents[2],
            *([install_release(runtime)] if name != runtime else []),
        ]
        self.runtime, self.timeout = runtime, timeout
        self._stage: Stage = "load"
        with contextlib.ExitStack() as resources:
            job = resources.enter_context(written_job(model, options))
            self._folder = os.path.dirname(job.path) + os.sep
            self._log = resources.enter_context(tempfile.TemporaryFile())
            self._process = subprocess.Popen(
                # -P keeps a stray numpy.py in the working folder from being imported.
                [sys.executable, "-P", "-c", _START_WORKER, *map(str, folders)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | {"RUST_BACKTRACE": "0"},
            )
            resources.callback(self._stop)
            self.version, self.device, self.load_seconds = self._ask((name, job, memory_limit))
            self._resources = resources.pop_all()
        self._stage = "run"

    def run(self, feeds: Arrays) -> Arrays:
        """Outputs by name."""
        return self.timed(feeds, 1)[0]

    def timed(self, feeds: Arrays, repeats: int) -> tuple[Arrays, list[float]]:
        """The last of `repeats` runs, and the seconds that each took inside the child."""
        outputs, seconds = self._ask(("run", dict(feeds), repeats))
        return outputs, seconds

    def reopen(self, model: onnx.ModelProto, options: Options | None = None) -> None:
        """Open another model in the same process, which is quicker than starting a new one."""
        with written_job(model, options) as job:
            self._ask(("open", job))

    def call(self, method: str, *arguments: object) -> Any:
        """Call a method that only this session's adapter has."""
        return self._ask((method, *arguments))

    def printed(self) -> str:
        """The end of what the child has written to its standard output and error."""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - (1 << 18)))
        return self._log.read().decode(errors="replace")

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stop(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError), self._process:
            pass  # leaving the block closes the pipes and reaps the process

    def _ask(self, request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self._process.kill()

        watchdog = threading.Timer(self.timeout, expire)
        watchdog.start()
        try:
            send(self._process.stdin, request)
            kind, content = receive(self._process.stdout)
            while kind == "stage":
                self._stage = content
                kind, content = receive(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self._process.wait()
            kind, content = "crash", self._last_words()
            if expired.is_set():
                kind = "timeout"
                content = f"no answer within {self.timeout:g} s. If it is only slow, raise timeout."
        finally:
            watchdog.cancel()
        if kind != "ok":
            raise RuntimeFailure(self.runtime, self._stage, content.replace(self._folder, ""), kind)
        return content

    def _last_words(self) -> str:
        code = self._process.returncode
        ending = f"exit code {code}"
        if -code in signal.valid_signals():
            ending = f"{signal.Signals(-code).name}, {signal.strsignal(-code)}"
        self._log.seek(0)
        printed = self._log.read(2000).decode(errors="replace").strip()
        return f"its process crashed ({ending}).\n{printed}".strip()
