"""An adapter for each runtime: open a model file, and run it on a dict of arrays.

This file imports only NumPy and the runtime in use. So a child process starts quickly, and can use
an older release.
"""

import pkgutil
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from audionnx.core.errors import InputError, Stage, require
from audionnx.core.seam import tool

RUNTIMES = ("onnxruntime", "tract", "openvino")
WEB = "onnxruntime-web"  # it needs Node.js, so it runs only where it is named
RELEASE = re.compile(r"onnxruntime==(0|[1-9]\d{0,2})(\.(0|[1-9]\d{0,2})){2}", re.ASCII)
LARGE_INPUT = 1 << 20  # in bytes. To copy a decoder's caches takes almost as long as its step.

Options = Mapping[str, Any]
StageListener = Callable[[Stage], None]  # hears each stage begin, so that a crash can be placed


@dataclass(frozen=True)
class Job:
    """A model file to open. `options` may hold `threads`, and the runtime's own settings.

    `adapter` names a class, as `module:Class`, to open it with in place of the runtime's own.
    """

    path: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    options: Options = field(default_factory=dict)
    adapter: str | None = None


class Adapter(Protocol):
    """An open model. `device` says what really runs it."""

    version: str
    device: str

    def run(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Outputs by name, in arrays that no later call touches."""


class OrtAdapter:
    """Options: `threads`, `providers`, `disabled_optimizers`, any `SessionOptions` attribute
    (enums by name, such as `"ORT_DISABLE_ALL"`), and dotted session configuration keys."""

    def __init__(self, job: Job, entering: StageListener) -> None:
        import onnxruntime as ort

        options = dict(job.options)
        providers = options.pop("providers", ["CPUExecutionProvider"])
        disabled = options.pop("disabled_optimizers", None)
        settings = ort.SessionOptions()
        settings.log_severity_level = 4  # errors are raised anyway
        settings.intra_op_num_threads = options.pop("threads", 0)
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        for key, value in options.items():
            _set_ort_option(settings, key, value)
        self.session = ort.InferenceSession(
            job.path, settings, providers=providers, disabled_optimizers=disabled
        )
        self.version: str = ort.__version__
        self.device: str = _providers_at_work(self.session)
        self._outputs = list(job.outputs)

    def run(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(self._outputs, self.session.run(self._outputs, feeds), strict=True))


def _set_ort_option(settings: Any, key: str, value: Any) -> None:
    if "." in key:
        is_flag = isinstance(value, bool | np.bool_)  # only "1" is read as on
        settings.add_session_config_entry(key, str(int(value) if is_flag else value))
        return
    if not hasattr(settings, key):
        raise ValueError(f"ONNX Runtime's SessionOptions has no option {key!r}.")
    if choices := getattr(type(getattr(settings, key)), "__members__", None):
        name = getattr(value, "name", value)
        if name not in choices:
            raise ValueError(f"The option {key} takes one of {[*choices]}, not {value!r}.")
        value = choices[name]
    setattr(settings, key, value)


def _providers_at_work(session: Any) -> str:
    """A session lists every provider that it registered, even one that was given no node."""
    registered = session.get_providers()
    if not hasattr(session, "get_provider_graph_assignment_info"):  # before 1.24
        return " or ".join(registered)
    at_work = {part.ep_name for part in session.get_provider_graph_assignment_info()}
    return " and ".join(name for name in registered if name in at_work) or registered[-1]


class TractAdapter:
    """tract takes its inputs by position. It always uses one thread, and has no other settings."""

    def __init__(self, job: Job, entering: StageListener) -> None:
        tract = require("tract", "tract")
        if unknown := sorted(job.options.keys() - {"threads"}):
            raise ValueError(f"tract has no options, but was given {unknown}.")
        model = tract.onnx().load(job.path)
        entering("optimise")
        self._runnable = model.into_model().into_runnable()
        self.version: str = tract.version()
        self.device = "CPU"
        self._job = job

    def run(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if feeds.keys() != set(self._job.inputs):  # too few would be a segfault
            raise ValueError(f"tract takes exactly the inputs {list(self._job.inputs)}.")
        results = self._runnable.run([feeds[name] for name in self._job.inputs])
        return dict(zip(self._job.outputs, (r.to_numpy() for r in results), strict=True))


class OpenVinoAdapter:
    """Options: `threads`, and any property of OpenVINO's CPU plugin."""

    def __init__(self, job: Job, entering: StageListener) -> None:
        openvino = require("openvino", "openvino")
        # Left alone, OpenVINO computes in bfloat16 on processors that have it.
        settings = {"INFERENCE_PRECISION_HINT": "f32", **job.options}
        if threads := settings.pop("threads", None):
            settings["INFERENCE_NUM_THREADS"] = threads
        core = openvino.Core()
        model = core.read_model(job.path)
        entering("optimise")
        compiled = core.compile_model(model, "CPU", settings)
        self._request = compiled.create_infer_request()
        self.version: str = openvino.__version__.split("-")[0]
        self.device = "CPU"
        self._job = job
        self._shares = False
        # An input that feeds nothing is dropped, and one that is passed through may be renamed.
        self._ports = {
            name: index
            for index, port in enumerate(compiled.inputs)
            for name in port.get_names() & set(job.inputs)
        }
        if len(compiled.inputs) == len(job.inputs):
            self._ports = {name: index for index, name in enumerate(job.inputs)} | self._ports

    def run(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if feeds.keys() != set(self._job.inputs):  # a missing one would act as zeros
            raise ValueError(f"OpenVINO takes exactly the inputs {list(self._job.inputs)}.")
        for name in self._ports:
            _refuse_wide_integers(name, feeds[name])
        inputs = {index: feeds[name] for name, index in self._ports.items()}
        # Once the request holds a caller's array, a call that copies would write into that array.
        self._shares |= any(getattr(a, "nbytes", 0) >= LARGE_INPUT for a in inputs.values())
        if self._shares:
            inputs = {index: _lent(array) for index, array in inputs.items()}
        results = self._request.infer(inputs, share_inputs=self._shares)
        return dict(zip(self._job.outputs, results.to_tuple(), strict=True))


def _lent(array: np.ndarray) -> np.ndarray:
    """The array itself if it is large and OpenVINO can read it where it lies, or else a copy."""
    is_plain = isinstance(array, np.ndarray) and array.dtype == np.float32 and array.flags.carray
    return array if is_plain and array.nbytes >= LARGE_INPUT else np.array(array, order="C")


def _refuse_wide_integers(name: str, array: np.ndarray) -> None:
    is_wide = isinstance(array, np.ndarray) and array.dtype in (np.int64, np.uint64, np.uint32)
    if is_wide and not np.array_equal(array, array.astype(np.int32)):
        raise ValueError(
            f"OpenVINO computes {array.dtype} in 32 bits, and the values in {name!r} do not fit. "
            "Feed smaller ones, such as an offset from the start, or use another runtime."
        )


ADAPTERS: dict[str, Callable[[Job, StageListener], Adapter]] = {
    "onnxruntime": OrtAdapter,
    "tract": TractAdapter,
    "openvino": OpenVinoAdapter,
    WEB: lambda job, entering: tool("WebAdapter")(job, entering),
}


def open_adapter(runtime: str, job: Job, entering: StageListener = lambda stage: None) -> Adapter:
    adapter = pkgutil.resolve_name(job.adapter) if job.adapter else ADAPTERS[runtime]
    return adapter(job, entering)


def check_runtime(runtime: str) -> str:
    """The runtime's name without any release: `"onnxruntime"` for `"onnxruntime==1.18.0"`."""
    if not isinstance(runtime, str) or not (runtime in ADAPTERS or RELEASE.fullmatch(runtime)):
        raise InputError(
            f"There is no runtime {reprlib.repr(runtime)}. Choose from: {', '.join(ADAPTERS)}, "
            "or a release such as onnxruntime==1.18.0."
        )
    return runtime.partition("==")[0]


def family_of(runtime: str) -> str:
    """Whose code it runs. Two of one family share their faults, so neither confirms the other."""
    return "onnxruntime" if runtime == WEB else check_runtime(runtime)
