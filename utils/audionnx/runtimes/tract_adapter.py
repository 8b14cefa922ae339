"""tract, which takes inputs by position and has no settings."""

from collections.abc import Mapping

import numpy as np

from audionnx.extras import require
from audionnx.runtimes.protocol import Job, StageListener

tract = require("tract", "tract")


class TractSession:
    """tract always uses one thread, so `threads` is accepted and changes nothing."""

    def __init__(self, job: Job, entering: StageListener) -> None:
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
