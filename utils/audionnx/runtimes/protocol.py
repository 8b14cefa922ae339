"""What every adapter offers. Adapters import only NumPy and their runtime, so that a child
process starts quickly and can use an older release."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from audionnx.errors import InputError, Stage

RUNTIMES = ("onnxruntime", "tract", "openvino")
RELEASE = re.compile(r"onnxruntime==(0|[1-9]\d{0,2})(\.(0|[1-9]\d{0,2})){2}", re.ASCII)


@dataclass(frozen=True)
class Job:
    """A model file to open. `options` may hold `threads`, and the runtime's own settings."""

    path: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    options: Mapping[str, Any] = field(default_factory=dict)


class Session(Protocol):
    """An open model. `device` says what really runs it."""

    version: str
    device: str

    def run(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Outputs by name, in arrays that no later call touches."""


StageListener = Callable[[Stage], None]


def check_runtime(runtime: str) -> str:
    """The runtime's name without any release: `"onnxruntime"` for `"onnxruntime==1.18.0"`."""
    if runtime not in RUNTIMES and not (isinstance(runtime, str) and RELEASE.fullmatch(runtime)):
        raise InputError(
            f"There is no runtime {runtime!r}. Choose from: {', '.join(RUNTIMES)}, "
            "or a release such as onnxruntime==1.18.0."
        )
    return runtime.partition("==")[0]


def open_adapter(runtime: str, job: Job, entering: StageListener = lambda stage: None) -> Session:
    """Open `job` in this process. `entering` hears each stage begin, so a crash can be placed."""
    if check_runtime(runtime) != runtime:
        raise InputError(
            f"{runtime} can run only in a child process. Use run, diagnose or ChildSession."
        )
    if runtime == "onnxruntime" and job.options.get("stepwise"):
        from audionnx.runtimes.stepper import Stepper

        return Stepper(job)
    if runtime == "onnxruntime":
        from audionnx.runtimes.ort_adapter import OrtSession

        return OrtSession(job)
    if runtime == "tract":
        from audionnx.runtimes.tract_adapter import TractSession

        return TractSession(job, entering)
    from audionnx.runtimes.openvino_adapter import OpenVinoSession

    return OpenVinoSession(job, entering)
