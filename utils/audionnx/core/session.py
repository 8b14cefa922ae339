"""Run a model in any runtime. All of audionnx runs its models through `Session`."""

import os
import tempfile
import warnings
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx

from audionnx.core.errors import InputError, MissingExtraError, RuntimeFailure, Stage
from audionnx.core.model import ModelLike, as_model
from audionnx.core.nodes import INTEGER_WEIGHTS, POOLS, all_nodes, operator, stored_tensors
from audionnx.core.runtimes import Adapter, Job, Options, check_runtime, family_of, open_adapter
from audionnx.core.signature import Arrays, Feeds, input_specs, model_feeds, output_specs
from audionnx.core.state import Trial
from audionnx.core.worker import Worker, idle_workers, timed_runs

TIMEOUT_SECONDS = 120.0
# Any other option may change the whole process, as flushing denormals does.
_LOCAL_OPTIONS = {"threads", "graph_optimization_level", "disabled_optimizers"}
_LOCAL_OPTIONS |= {"session.qdq_matmulnbits_accuracy_level"}
# ONNX Runtime gets so few operators wrong that a model without them needs no look at the rules.
DOUBTFUL_IN_ORT = frozenset({*POOLS, *INTEGER_WEIGHTS, "ScatterND"})


@dataclass(frozen=True)
class Outcome:
    """The outputs of each call that finished, and the failure that ended the series."""

    runs: list[Arrays]
    failure: RuntimeFailure | None = None

    @property
    def loaded(self) -> bool:
        return not self.failure or self.failure.stage == "run"


class Session:
    """A model held open in a runtime, for several runs. Use it in a `with` block.

    It loads on first use, in a child process, and every failure is a `RuntimeFailure`. Feeds go to
    the runtime unchecked, and the outputs are what the runtime gives, right or wrong.

    Args:
        model: A path or an `onnx.ModelProto`.
        runtime: Its name, or a release such as `"onnxruntime==1.18.0"`.
        options: `threads`, and the runtime's own settings.
        timeout: Seconds allowed for the load, and for each run.
        memory_limit: The most bytes that the child may use, on Linux. The default is 3/4 of all.
        fresh: Start a new process, and not one that has held another model.
        in_process: Run in this process. That is quicker, but a crash here is fatal.
        adapter: A class, as `module:Class`, to open the model with in place of the runtime's own.

    Example:
        >>> import numpy as np
        >>> import audionnx as ax
        >>> with ax.Session(ax.parse_model("g (float[N] x) => (float[N] y) { y = Neg(x) }")) as s:
        ...     [s.run({"x": np.ones(n, np.float32)})["y"].tolist() for n in (1, 2)]
        [[-1.0], [-1.0, -1.0]]
    """

    version: str
    device: str  # what really runs it
    load_seconds: float

    def __init__(
        self,
        model: ModelLike,
        runtime: str = "onnxruntime",
        options: Options | None = None,
        *,
        timeout: float = TIMEOUT_SECONDS,
        memory_limit: int | None = None,
        fresh: bool = False,
        in_process: bool = False,
        adapter: str | None = None,
    ) -> None:
        self.model = model if isinstance(model, onnx.ModelProto) else as_model(model)
        self.runtime, self.family = runtime, check_runtime(runtime)
        self.options, self.timeout = dict(options or {}), timeout
        if in_process and self.family != runtime:
            raise InputError(f"{runtime} can run only in a child process. Use run or Session.")
        self._memory_limit, self._in_process, self._adapter = memory_limit, in_process, adapter
        # An old release is asked for because of its bugs, and some of those corrupt memory.
        is_ordinary = self.family == runtime and self.options.keys() <= _LOCAL_OPTIONS
        self._is_shared = is_ordinary and not fresh
        self.local: Adapter | None = None  # the open model, if it is in this process
        self._worker: Worker | None = None
        self._refusal: RuntimeFailure | None = None
        self._printed = ""

    def load(self) -> Self:
        """Load the model now, if that has not been done."""
        if self._refusal:
            raise self._refusal
        if self.local or self._worker:
            return self
        self._stage: Stage = "load"
        # The model goes through a private file, because tract reads only from files.
        with tempfile.TemporaryDirectory(prefix="audionnx-", ignore_cleanup_errors=True) as folder:
            self._folder, path = folder + os.sep, Path(folder) / "model.onnx"
            path.write_bytes(self.model.SerializeToString())
            ends = [*input_specs(self.model)], [*output_specs(self.model)]
            job = Job(str(path), *ends, self.options, self._adapter)
            try:
                if self._in_process:
                    self._load_here(job)
                else:
                    self._load_in_child(job)
            except BaseException as error:
                self.close()
                self._refusal = error if isinstance(error, RuntimeFailure) else None
                raise
        self._stage = "run"
        return self

    def run(self, feeds: Arrays) -> Arrays:
        """Outputs by name."""
        if not self._in_process:
            return self.timed(feeds, 1)[0]
        local: Any = self.local or self.load().local
        try:
            return local.run(feeds)
        except Exception as error:
            raise RuntimeFailure(self.runtime, "run", str(error)) from error

    def timed(self, feeds: Arrays, repeats: int) -> tuple[Arrays, list[float]]:
        """The last of `repeats` runs, and the seconds that the runtime took for each."""
        if self._in_process:
            return timed_runs(self.load(), feeds, repeats)
        return self.call("run", dict(feeds), repeats)

    def play(self, trial: Trial) -> Outcome:
        """Make a series of calls, with the state carried. Here a failure is a result."""
        outcome = self._play_once(trial)
        if outcome.failure and "(SIGKILL" in outcome.failure.message:
            self._refusal = None  # the system may have been short of memory for other reasons
            return self._play_once(trial)
        return outcome

    def _play_once(self, trial: Trial) -> Outcome:
        runs: list[Arrays] = []
        try:
            for _, outputs in trial.play(self.load().run, self.model):
                runs.append(outputs)
        except RuntimeFailure as failure:
            return Outcome(runs, failure)
        return Outcome(runs)

    def call(self, method: str, *arguments: object) -> Any:
        """Call a method of the adapter in the child process."""
        return self.load()._ask((method, *arguments))

    def printed(self) -> str:
        """The end of what the child has written to its standard output and error."""
        return self._worker.printed() if self._worker else self._printed

    def close(self) -> None:
        """Let the model go. A later call would load it again."""
        worker, self._worker, self.local = self._worker, None, None
        if worker is None:
            return
        self._printed = worker.printed()
        self._stop_if_forgotten.detach()
        may_go_on = self._is_shared and self._is_healthy
        if may_go_on and worker.ask(("close",), self.timeout, self._enter)[0] == "ok":
            idle_workers.give_back(self._kind, worker)
        else:
            worker.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load_here(self, job: Job) -> None:
        try:
            self.local = open_adapter(self.family, job, self._enter)
        except MissingExtraError:
            raise
        except Exception as error:
            message = str(error).replace(self._folder, "")
            raise RuntimeFailure(self.runtime, self._stage, message) from error
        self.version, self.device = self.local.version, self.local.device

    def _load_in_child(self, job: Job) -> None:
        self._kind = self.runtime, self._memory_limit, os.getenv("PYTHONPATH")
        if self._is_shared:
            self._worker = idle_workers.take(self._kind)
        elif self.family == self.runtime:
            self._worker = Worker()
        else:
            from audionnx.core.releases import install_release

            self._worker = Worker(install_release(self.runtime))
        self._stop_if_forgotten = weakref.finalize(self, self._worker.stop)
        self._is_healthy = True
        self._worker.forget_printed()
        request = "open", self.family, job, self._memory_limit
        self.version, self.device, self.load_seconds = self._ask(request)

    def _enter(self, stage: Stage) -> None:
        self._stage = stage

    def _ask(self, request: object) -> Any:
        assert self._worker
        was_healthy, self._is_healthy = self._is_healthy, False
        try:
            kind, content = self._worker.ask(request, self.timeout, self._enter)
        except BaseException:  # after Ctrl-C, the next reply would answer this request
            self.close()
            raise
        # ONNX Runtime reports some corruptions of its memory as ordinary errors.
        may_be_corrupt = self.family == "onnxruntime" and not _is_a_refusal(content)
        is_clean = kind == "ok" or (kind == "error" and not may_be_corrupt)
        self._is_healthy = was_healthy and is_clean
        if kind == "ok":
            return content
        if kind != "error":
            self.close()
        message = content.replace(self._folder, "")
        raise RuntimeFailure(self.runtime, self._stage, message, kind)  # type: ignore[arg-type]


def _is_a_refusal(message: object) -> bool:
    """Whether ONNX Runtime turned a model down before it began to work on it."""
    return isinstance(message, str) and ("INVALID_GRAPH" in message or "NOT_IMPLEMENTED" in message)


def attempt(
    model: onnx.ModelProto,
    trial: Trial,
    runtime: str = "onnxruntime",
    options: Options | None = None,
    **settings: Any,
) -> Outcome:
    """Load a model, play one trial, and let it go. `settings` are those of `Session`."""
    with Session(model, runtime, options, **settings) as session:
        return session.play(trial)


def may_have_known_faults(model: onnx.ModelProto, runtime: str) -> bool:
    """Whether the rule table has to be asked before `runtime` can be trusted with this model."""
    if family_of(runtime) != "onnxruntime":
        return True
    return not DOUBTFUL_IN_ORT.isdisjoint(map(operator, all_nodes(model)))


def run(
    model: ModelLike,
    feeds: Feeds,
    runtime: str = "onnxruntime",
    *,
    options: Options | None = None,
    timeout: float = TIMEOUT_SECONDS,
    memory_limit: int | None = None,
) -> Arrays:
    """Run a model once in a child process, and return its outputs by name. See notebook 04.

    A wrong feed raises `InputError`. A runtime's error, crash or hang raises `RuntimeFailure`.
    The outputs are what the runtime gives, with its faults.

    Args:
        model: A path or an `onnx.ModelProto`.
        feeds: A dict of arrays by input name.
        runtime: Its name, or a release such as `"onnxruntime==1.18.0"`.
        options: `threads`, and the runtime's own settings.
        timeout: Seconds allowed for the load, and for the run.
        memory_limit: The most bytes that the child may use, on Linux.

    Example:
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[N] x) => (float[N] y) { y = Neg(x) }")
        >>> ax.run(model, {"x": [1.0, 2.0]}, "tract")["y"].tolist()
        [-1.0, -2.0]
    """
    model = as_model(model)
    arrays = model_feeds(model, feeds)
    for name, array in arrays.items():
        if isinstance(array, np.ndarray) and array.dtype.kind == "f" and np.isnan(array).any():
            warnings.warn(f"Input {name!r} holds NaN, so the outputs mean little.", stacklevel=2)
        if runtime == "openvino" and getattr(array, "dtype", None) == np.float64:
            warnings.warn(f"OpenVINO computes the float64 {name!r} in 32 bits.", stacklevel=2)
    if runtime == "openvino" and (wide := _wide_operand(model)):
        warnings.warn(f"OpenVINO computes int64 in 32 bits: {wide!r} does not fit.", stacklevel=2)
    with Session(model, runtime, options, timeout=timeout, memory_limit=memory_limit) as session:
        return session.run(arrays)


def _wide_operand(model: onnx.ModelProto) -> str | None:
    """A constant beyond 32 bits that is computed with, and is not only a Slice's end."""
    stored = {n: t for n, t in stored_tensors(model).items() if t.data_type in (t.INT64, t.UINT64)}
    for node in all_nodes(model):
        if operator(node) in ("Add", "Sub", "Mul", "Div", "Mod"):
            for name in stored.keys() & set(node.input):
                if np.any(np.abs(onnx.numpy_helper.to_array(stored[name]) * 1.0) >= 2**31):
                    return name
    return None


@dataclass(frozen=True)
class Setup:
    """One way to run a model, for `compare` and `first_difference`.

    Args:
        runtime: A runtime's name, or a release such as `"onnxruntime==1.18.0"`.
        options: Its settings, such as `providers` or `threads`. `compare` defaults to one thread.
        label: What to call it in the results.
        model: Another version of the model to run instead, such as an int8 one.

    Example:
        >>> import audionnx as ax
        >>> print(ax.Setup("onnxruntime", {"threads": 2}))
        onnxruntime (threads=2)
    """

    runtime: str = "onnxruntime"
    options: Options = field(default_factory=dict)
    label: str | None = None
    model: ModelLike | None = None

    def __str__(self) -> str:
        settings = ", ".join(f"{key}={value}" for key, value in self.options.items())
        return self.label or (f"{self.runtime} ({settings})" if settings else self.runtime)
