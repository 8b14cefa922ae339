"""Feed a streaming model pieces of any size, and get exactly the offline output back."""

import copy
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx

from audionnx.core.errors import InputError
from audionnx.core.live import OneCaller
from audionnx.core.runtimes import Options
from audionnx.core.signature import (
    Arrays,
    Feeds,
    TensorSpec,
    check_feeds,
    input_specs,
    output_specs,
)
from audionnx.core.stream import Stream
from audionnx.tools.streaming.layout import Layout


class PieceStream:
    """`push` any number of steps at a time, then `flush`. Both give outputs by name.

    An input that has no time axis, such as a speaker's id, is kept until it is given again.
    A second thread is refused while a call is under way. A copy goes on with state of its own.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        state: Mapping[str, str],
        layout: Layout,
        runtime: str = "onnxruntime",
        options: Options | None = None,
    ) -> None:
        self._arguments = model, state, layout, runtime, options
        threads = {} if runtime == "tract" else {"threads": 1}
        self._stream = Stream(model, runtime, state, options={**threads, **(options or {})})
        self._layout, self._one_caller = layout, OneCaller("stream")
        specs = input_specs(model)
        self._specs = {n: s for n, s in specs.items() if n not in state and n != layout.valid}
        self._nothing: Arrays = {}
        for name, track in layout.inputs.items():
            shape = list(specs[name].shape or ())
            shape[track.axis] = "time"
            self._specs[name] = replace(specs[name], shape=tuple(shape))
        for tracks, declared in ((layout.inputs, specs), (layout.outputs, output_specs(model))):
            for name, track in tracks.items():
                self._nothing[name] = _span(zeros_of(declared[name]), track.axis, 0, 0)
        self._first = next(iter(layout.inputs))
        self._settings: Arrays = {}
        self.reset()

    def reset(self) -> None:
        """Forget the recording so far."""
        with self._one_caller:
            self._stream.reset()
            self._calls = 0
            self._waiting = {name: self._nothing[name] for name in self._layout.inputs}
            self._made = {name: self._nothing[name] for name in self._layout.outputs}
            self._given = dict.fromkeys(self._layout.outputs, 0)
            self._timeless: Arrays = {}

    def push(self, feeds: Feeds) -> Arrays:
        """The output steps that these input steps complete. There may be none yet."""
        with self._one_caller:
            return self._push(feeds)

    def flush(self) -> Arrays:
        """The rest of the output. The stream is then ready for another recording.

        A length that the offline model refuses is padded with zeros to the next that it takes.
        """
        with self._one_caller:
            return self._flush()

    def __copy__(self) -> "PieceStream":
        twin = PieceStream(*self._arguments)
        with self._one_caller:
            twin._stream.restore(self._stream.snapshot())
            for name in ("_calls", "_waiting", "_made", "_given", "_timeless", "_settings"):
                setattr(twin, name, copy.deepcopy(getattr(self, name)))
        return twin

    def __deepcopy__(self, memo: object) -> "PieceStream":
        return copy.copy(self)

    def _push(self, feeds: Feeds) -> Arrays:
        needed = {n: s for n, s in self._specs.items() if n not in self._settings}
        arrays = check_feeds(feeds, needed, self._specs)
        for name, array in arrays.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise InputError(f"Input {name!r} holds NaN or Inf. Repair or drop it.", name)
        tracks = self._layout.inputs
        self._settings |= {n: array.copy() for n, array in arrays.items() if n not in tracks}
        for name, track in tracks.items():
            self._waiting[name] = np.concatenate([self._waiting[name], arrays[name]], track.axis)
        calls = min(
            self._waiting[n].shape[track.axis] // track.steps for n, track in tracks.items()
        )
        self._advance([self._layout.chunk] * calls)
        return self._release(self._count(self._first))

    def _flush(self) -> Arrays:
        layout, chunk = self._layout, self._layout.chunk
        if not (count := self._count(self._first)):
            self.reset()
            return dict(self._made)
        total = layout.next_length(count)
        if total < layout.shortest:
            raise InputError(
                f"The recording has {count} steps. The offline model treats one of fewer than "
                f"{layout.shortest} in another way, which a stream cannot follow.",
                advice="Push more, or call reset and give this recording to the offline model.",
            )
        for name, track in layout.inputs.items():
            least, most = track.length(count, chunk), track.length(total, chunk)
            if not least <= self._count(name) <= most:
                raise InputError(
                    f"Input {name!r} has had {self._count(name)} steps, but {count} steps of "
                    f"{self._first!r} go with {most}. Push the rest, or call reset.",
                    name,
                )
        calls = max(
            -(-(track.length(total, chunk) + layout.delay[name]) // track.steps)
            for name, track in layout.outputs.items()
        )
        self._advance([min(max(total - k * chunk, 0), chunk) for k in range(self._calls, calls)])
        outputs = self._release(total)
        self.reset()
        return outputs

    def _count(self, name: str) -> int:
        track = self._layout.inputs[name]
        return self._calls * track.steps + self._waiting[name].shape[track.axis]

    def _advance(self, valid_counts: list[int]) -> None:
        layout = self._layout
        made = {name: [held] for name, held in self._made.items()}
        for valid in valid_counts:
            feeds = dict(self._settings)
            for name, track in layout.inputs.items():
                feeds[name] = _chunk_of(self._waiting[name], track.axis, track.steps)
            if layout.valid:
                feeds[layout.valid] = np.array(valid, np.int64)
            outputs = self._stream.step_unchecked(feeds)
            for name, track in layout.inputs.items():
                self._waiting[name] = _span(self._waiting[name], track.axis, track.steps, None)
            for name, track in layout.outputs.items():
                early = max(layout.delay[name] - self._calls * track.steps, 0)
                made[name].append(_span(outputs.pop(name), track.axis, early, None))
            self._timeless = outputs
            self._calls += 1
        self._made = {n: np.concatenate(made[n], track.axis) for n, track in layout.outputs.items()}

    def _release(self, count: int) -> Arrays:
        """A model that crops its end makes steps that may turn out not to exist. Those wait,
        and so does all output while the recording may still turn out too short."""
        outputs = dict(self._timeless)
        for name, track in self._layout.outputs.items():
            certain = max(track.length(count, self._layout.chunk) - self._given[name], 0)
            if count < self._layout.shortest:
                certain = 0
            outputs[name] = _span(self._made[name], track.axis, 0, certain)
            self._made[name] = _span(self._made[name], track.axis, certain, None).copy()
            self._given[name] += outputs[name].shape[track.axis]
        return outputs


def zeros_of(spec: TensorSpec) -> np.ndarray:
    return np.zeros([int(size or 0) for size in spec.shape or ()], spec.dtype)


def _span(array: np.ndarray, axis: int, start: int, stop: int | None) -> np.ndarray:
    return array[(slice(None),) * axis + (slice(start, stop),)]


def _chunk_of(array: np.ndarray, axis: int, steps: int) -> np.ndarray:
    chunk = _span(array, axis, 0, steps)
    if missing := steps - chunk.shape[axis]:
        chunk = np.pad(chunk, [(0, missing * (place == axis)) for place in range(chunk.ndim)])
    return np.ascontiguousarray(chunk)
