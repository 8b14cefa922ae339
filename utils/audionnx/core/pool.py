"""Many streams in one call, as a server with many callers needs. See notebook 19."""

import threading
from collections.abc import Hashable, Mapping

import numpy as np

from audionnx.core.errors import InputError
from audionnx.core.live import NoCopies
from audionnx.core.model import ModelLike, as_model
from audionnx.core.runtimes import Options
from audionnx.core.seam import tool
from audionnx.core.signature import Arrays, Feeds, require_tensors
from audionnx.core.state import Wiring, next_state, refuse_hidden_state
from audionnx.core.stream import Stream


class StreamPool(NoCopies):
    """One fixed-shape model and a state for each caller. See notebook 19.

    Callers `join` and `leave` at any time, and each `step` advances those that have a chunk ready,
    in a single call to the runtime. Threads may share a pool: their calls take turns, and
    two at once for the same caller are refused.

    Args:
        model: A path or an `onnx.ModelProto`, with the shapes of one caller's chunk.
        runtime: `"onnxruntime"`, `"tract"` or `"openvino"`.
        state: `{input: output}`. The default is what `find_state` finds.
        options: The runtime's settings.

    Example:
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[1] x, float[1] h) => (float[1] y, float[1] h_out) {"
        ...               "h_out = Add(x, h)  y = Neg(h_out) }")
        >>> pool = ax.StreamPool(model)
        >>> pool.join("first")
        >>> [pool.step({"first": {"x": [2.0]}})["first"]["y"].item() for _ in range(2)]
        [-2.0, -4.0]
    """

    def __init__(
        self,
        model: ModelLike,
        runtime: str = "onnxruntime",
        state: Mapping[str, str] | None = None,
        *,
        options: Options | None = None,
    ) -> None:
        model = as_model(model)
        require_tensors(model, "A StreamPool")
        self._wiring = Wiring(model, state, None)
        if state is None:
            refuse_hidden_state(model, self._wiring.state)
        self._together = Stream(
            tool("batch_over_streams")(model), runtime, state={}, options=options
        )
        self._states: dict[Hashable, Arrays | None] = {}
        self._turn, self._door = threading.Lock(), threading.Lock()
        self._stepping: set[Hashable] = set()

    @property
    def callers(self) -> list[Hashable]:
        return list(self._states)

    def join(self, caller: Hashable) -> None:
        """Add a caller, with fresh state."""
        with self._turn:
            if caller in self._states:
                raise InputError(f"{caller!r} has already joined. Let it leave, to start afresh.")
            self._states[caller] = None

    def leave(self, caller: Hashable) -> None:
        """Forget a caller and its state."""
        with self._turn:
            self._state_of(caller)
            del self._states[caller]

    def step(self, feeds: Mapping[Hashable, Feeds]) -> dict[Hashable, Arrays]:
        """Each caller's outputs for its feeds. If this raises, no caller has advanced."""
        if not isinstance(feeds, Mapping):
            raise InputError("step takes a dict of {caller: feeds}, for callers that have joined.")
        with self._door:
            if busy := self._stepping.intersection(feeds):
                raise InputError(
                    f"Two threads stepped the caller {busy.pop()!r} at once.",
                    advice="Feed each caller from one thread, so that its chunks stay in order.",
                )
            self._stepping.update(feeds)
        try:
            with self._turn:
                return self._step(feeds)
        finally:
            with self._door:
                self._stepping.difference_update(feeds)

    def _step(self, feeds: Mapping[Hashable, Feeds]) -> dict[Hashable, Arrays]:
        rows = []
        for caller, given in feeds.items():
            state = self._state_of(caller)
            try:
                checked = self._wiring.check(given)
            except InputError as error:
                raise InputError(f"Caller {caller!r}: {error}", error.name) from None
            rows.append(checked | (state or self._wiring.first_state(checked)))
        if not rows:
            return {}
        stacked = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        results = self._together.step_unchecked(stacked)
        carried, outputs = self._wiring.state, {}
        for row, caller in enumerate(feeds):
            # Copies, or one idle caller would keep a whole batch alive.
            own = {name: array[row].copy() for name, array in results.items()}
            self._states[caller] = next_state(carried, rows[row], own, self._wiring.kept)
            outputs[caller] = {name: own[name] for name in own if name not in carried.values()}
        return outputs

    def _state_of(self, caller: Hashable) -> Arrays | None:
        if caller not in self._states:
            raise InputError(f"{caller!r} has not joined. Call join({caller!r}) first.")
        return self._states[caller]
