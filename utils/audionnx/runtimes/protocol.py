"""What every adapter offers. Adapters import only NumPy and their runtime, so that a child
process starts quickly and can use an older release."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from audionnx.errors import InputError, Stage

RUNTIMES = ("onnxruntime", "tract", "openvino")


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


def check_runtime(runtime: str) -> None:
    if runtime not in RUNTIMES:
        raise InputError(f"There is no runtime {runtime!r}. Choose from: {', '.join(RUNTIMES)}.")


def open_adapter(runtime: str, job: Job, entering: StageListener = lambda stage: None) -> Session:
    """Open `job` in this process. `entering` hears each stage begin, so a crash can be placed."""
    check_runtime(runtime)
    if runtime == "onnxruntime":
        from audionnx.runtimes.ort_adapter import OrtSession

        return OrtSession(job)
    if runtime == "tract":
        from audionnx.runtimes.tract_adapter import TractSession

        return TractSession(job, entering)
    from audionnx.runtimes.openvino_adapter import OpenVinoSession

    return OpenVinoSession(job, entering)
