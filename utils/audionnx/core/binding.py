"""ONNX Runtime's IO binding: buffers made once, and state that never leaves them. Notebook 19."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from audionnx.core.signature import Arrays


class BoundSteps:
    """Steps of one shape. The state lives in two sets of buffers: each step reads one set and
    writes the other, so a step that fails leaves the first untouched."""

    def __init__(
        self, session: Any, feeds: Arrays, outputs: Arrays, state: Arrays, wiring: Mapping[str, str]
    ) -> None:
        """`feeds` and `outputs` are those of a finished step, and `state` is what it left."""
        from onnxruntime import OrtValue

        self.feeds = {name: array.copy() for name, array in feeds.items()}
        self.outputs = {name: np.empty_like(array) for name, array in outputs.items()}
        self._states = [{name: array.copy() for name, array in state.items()} for _ in range(2)]
        self._bindings = [session.io_binding(), session.io_binding()]
        for side, binding in enumerate(self._bindings):
            written = {wiring[name]: array for name, array in self._states[1 - side].items()}
            for name, array in (self.feeds | self._states[side]).items():
                binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(array))
            for name, array in (self.outputs | written).items():
                binding.bind_ortvalue_output(name, OrtValue.ortvalue_from_numpy(array))
        self._calls = [_direct_call(session, binding) for binding in self._bindings]
        self._side = 0

    @property
    def state(self) -> Arrays:
        """The live buffers. Copy them before handing them out."""
        return self._states[self._side]

    def step(self, feeds: Arrays) -> Arrays | None:
        """The outputs, copied out of the buffers; None if the feeds have other shapes."""
        for name, array in feeds.items():
            buffer = self.feeds[name]
            if buffer.shape != array.shape:
                return None
            buffer[...] = array
        self.advance()
        return {name: array.copy() for name, array in self.outputs.items()}

    def advance(self) -> None:
        """One step from what is in `feeds` into `outputs`, for a caller that copies by itself."""
        self._calls[self._side]()
        self._side ^= 1


def _direct_call(session: Any, binding: Any) -> Callable[[], None]:
    """The public method adds only checks for WebGPU, which cost a fortieth of a small step."""
    if hasattr(session, "_sess") and hasattr(binding, "_iobinding"):
        return functools.partial(session._sess.run_with_iobinding, binding._iobinding, None)
    return functools.partial(session.run_with_iobinding, binding)
