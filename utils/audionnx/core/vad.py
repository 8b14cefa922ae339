"""Silero's voice activity detector, for whole recordings and for live audio. Notebooks 05, 19."""

import functools
import hashlib
import importlib.metadata
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike

from audionnx.core.assets import model_path
from audionnx.core.audio import Audio, as_audio
from audionnx.core.decoding import LOUDEST_PLAUSIBLE
from audionnx.core.errors import InputError, RuntimeFailure, logged
from audionnx.core.files import atomic_write, cache_dir
from audionnx.core.find_state import find_state
from audionnx.core.live import OneCaller, Resumable
from audionnx.core.marks import RATE, origin_of
from audionnx.core.model import ModelLike, copy_of, fingerprint
from audionnx.core.nodes import all_tensors
from audionnx.core.report import progress
from audionnx.core.runtimes import check_runtime
from audionnx.core.seam import tool
from audionnx.core.segments import find_segments
from audionnx.core.session import Session
from audionnx.core.signature import Arrays, input_specs
from audionnx.core.stream import Stream

logger = logging.getLogger(__name__)

_MOST_ENERGY, _FLOAT32 = LOUDEST_PLAUSIBLE**2, np.dtype(np.float32)
BLOCK_CHUNKS = 128  # enough to fill a matrix product, few enough to stay in the processor's cache


class _Buffers(NamedTuple):
    """Views of the runtime's input (its context, its chunk, the next context) and output."""

    head: Audio
    body: Audio
    tail: Audio
    score: Audio
    advance: Callable[[], None]


class SileroVad(Resumable):
    """Speech probabilities from any Silero release. See notebook 05.

    Releases with one state take `chunk` = 32 ms after `context` = 4 ms. Older ones with separate
    h and c take 96 ms and no context. It computes on one thread.

    Threads may share `probabilities` and `segments`, whose calls take turns. `push` holds one live
    stream, so it refuses two threads at once: give each its own, or use a `StreamPool`.

    Args:
        model: A path or an `onnx.ModelProto`. The default is release 6.2.3.
        runtime: `"onnxruntime"`, `"tract"` or `"openvino"`.
        sample_rate: 16000 or 8000.
        fast: In ONNX Runtime, make the model faster as notebook 19 does.

    Example:
        >>> import audionnx as ax
        >>> speech = ax.load_audio(ax.data_path("speech.flac"))
        >>> ax.SileroVad().push(speech[24_000:32_000]).max() > 0.9
        np.True_
    """

    _waiting: Audio  # the context, and the start of the next chunk

    def __init__(
        self,
        model: ModelLike | None = None,
        runtime: str = "onnxruntime",
        sample_rate: int = 16000,
        *,
        fast: bool = True,
    ) -> None:
        check_runtime(runtime)
        if sample_rate not in (8000, 16000):
            raise InputError(
                f"Silero works at 8000 or 16000 Hz, not {sample_rate!r}. "
                "Resample first, for example with load_audio(path, 16000)."
            )
        self._source = copy_of(model_path("silero_vad") if model is None else model)
        self.runtime, self.sample_rate = runtime, int(sample_rate)
        self.identity = f"SileroVad at {self.sample_rate} Hz of model {fingerprint(self._source)}"
        self.origin = (origin := origin_of(self._source)) and f"{origin} at {self.sample_rate} Hz"
        self._fast = fast and runtime == "onnxruntime"
        self.model = self._prepared("fixed", self._fixed)
        self.state = find_state(self.model)
        (audio,) = (
            spec for spec in input_specs(self.model).values() if spec.name not in self.state
        )
        self._input, self._width = audio.name, int(audio.shape[-1])  # type: ignore[index, arg-type]
        has_context = self._width == self.sample_rate * 36 // 1000  # 32 ms after 4 ms
        self.context = self.sample_rate * 4 // 1000 if has_context else 0
        self.chunk = self._width - self.context
        # On tensors this small, plain allocation is quicker than ONNX Runtime's arena.
        self._live = self._stream("streamline", enable_cpu_mem_arena=False)
        self._buffers: _Buffers | None = None
        self._turn, self._one_caller = threading.Lock(), OneCaller("SileroVad")
        self._lock = self._one_caller.lock
        self.reset()

    def probabilities(self, audio: ArrayLike) -> Audio:
        """One for each chunk, from fresh state, with the last chunk padded with zeros.

        This leaves the state of `push` alone.
        """
        samples = as_audio(audio)
        with self._turn:
            return self._from_fresh_state(samples)

    def _from_fresh_state(self, samples: Audio) -> Audio:
        stream = self._whole
        stream.reset()
        count = -(-len(samples) // self.chunk)
        result = np.empty(count, np.float32)
        is_batched = len(stream.wiring.fed[self._input].shape or ()) == 3
        with progress("Finding speech", count, " chunks") as bar:
            for first in range(0, count, BLOCK_CHUNKS):
                size = min(BLOCK_CHUNKS, count - first)
                start, end = first * self.chunk - self.context, (first + size) * self.chunk
                block = samples[max(0, start) : end]
                if len(block) < end - start:
                    block = np.pad(block, (max(0, -start), max(0, end - len(samples))))
                windows = np.lib.stride_tricks.sliding_window_view(block, self._width)
                windows = windows[:: self.chunk, None].copy()
                result[first : first + size] = np.concatenate(
                    [self._speech(stream, w) for w in ([windows] if is_batched else windows)]
                )
                bar.update(size)
        return result

    def segments(self, audio: ArrayLike, **settings: Any) -> list[tuple[int, int]]:
        """`(start, end)` of each stretch of speech, in samples. `settings`: see `find_segments`."""
        samples = as_audio(audio)
        probabilities = self.probabilities(samples)
        return find_segments(probabilities, len(samples), self.chunk, self.sample_rate, **settings)

    def push(self, samples: ArrayLike) -> Audio:
        """Take live audio of any length. Gives a probability for each chunk that it completes."""
        # Each call of a Python function costs a hundredth of the step, so this path makes few.
        if not self._lock.acquire(False):
            raise self._one_caller.refusal()
        try:
            if (buffers := self._buffers) is None or self._waiting is not buffers.tail:
                return self._push_any(samples)
            head, body, tail, score, advance = buffers
            try:  # a quick look, which NaN fails; `as_audio` examines whatever does not pass
                is_sound = (
                    type(samples) is np.ndarray
                    and samples.dtype is _FLOAT32
                    and samples.shape == body.shape
                    and float(samples.dot(samples)) <= _MOST_ENERGY
                )
            except (RuntimeWarning, FloatingPointError):  # an overflow, where those are raised
                is_sound = False
            if not is_sound:
                return self._push_any(samples)
            head[...] = tail
            self._waiting = head  # so that a step which fails loses nothing
            body[...] = samples
            advance()
            self._waiting = tail
            return score.copy()
        finally:
            self._lock.release()

    def _use_buffers(self) -> None:
        """Between whole chunks, the context waits at the end of the runtime's own input."""
        if (bound := self._live.bound) is not None and len(self._waiting) == self.context:
            window, (scores,) = bound.feeds[self._input][0], bound.outputs.values()
            head, body, tail = window[: self.context], window[self.context :], window[self.chunk :]
            tail[...] = self._waiting
            self._buffers = _Buffers(head, body, tail, scores.ravel()[-1:], bound.advance)
            self._waiting = tail

    def _push_any(self, samples: ArrayLike) -> Audio:
        audio = as_audio(samples)
        self._waiting = self._waiting.copy()  # it may be a view of the buffer that a step fills
        result = self._steps(audio)
        self._use_buffers()
        return result

    def _steps(self, audio: Audio) -> Audio:
        waiting = np.concatenate((self._waiting, audio))
        if len(waiting) == self._width:  # one step needs no snapshot to go back to
            result = self._speech(self._live, waiting[None])
            self._waiting = waiting[self.chunk :]
            return result
        starts = range(0, len(waiting) - self._width + 1, self.chunk)
        result, before = np.empty(len(starts), np.float32), self._live.snapshot()
        try:
            for index, start in enumerate(starts):
                result[index] = self._speech(self._live, waiting[None, start:][:, : self._width])[0]
        except BaseException:
            self._live.restore(before)
            raise
        self._waiting = waiting[len(starts) * self.chunk :].copy()
        return result

    def reset(self) -> None:
        """Make the next `push` the start of a new recording."""
        with self._one_caller:
            self._live.reset()
            self._waiting = np.zeros(self.context, np.float32)

    def snapshot(self) -> Arrays:
        with self._one_caller:
            return {"waiting samples": self._waiting.copy(), **self._live.snapshot()}

    def restore(self, snapshot: Arrays) -> None:
        state = dict(snapshot)
        waiting = as_audio(state.pop("waiting samples", np.zeros(self._width)), "The saved audio")
        if not self.context <= len(waiting) < self._width:
            raise InputError("This is not a snapshot of a SileroVad with these settings.")
        with self._one_caller:
            self._live.restore(state)
            self._waiting = waiting.copy()

    @functools.cached_property
    def _whole(self) -> Stream:
        return self._stream("batch_over_time")

    def _speech(self, stream: Stream, windows: np.ndarray) -> Audio:
        (scores,) = stream.step_unchecked({self._input: windows}).values()
        return scores.reshape(len(windows), -1)[:, -1]  # where there are two classes, the second

    def _stream(self, transformation: str, **fast_options: Any) -> Stream:
        def make() -> onnx.ModelProto:
            try:
                return self._tried(tool(transformation)(self.model))
            except (InputError, RuntimeFailure) as error:
                logger.debug("%s is not used: %s", transformation, error)
                return self.model  # slower, but it has run

        model = self._prepared(transformation, make) if self._fast else self.model
        options = {"threads": 1, **(fast_options if self._fast else {})}
        return Stream(model, self.runtime, self.state, options=options, trusted=True)

    def _prepared(self, step: str, make: Callable[[], onnx.ModelProto]) -> onnx.ModelProto:
        return prepared(f"{self.identity} {self.runtime} {step}", make)

    def _tried(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """Only a model that has run in a child process is cached, and so trusted."""
        feeds = {
            name: np.zeros([s if isinstance(s, int) else 2 for s in spec.shape or ()], spec.dtype)
            for name, spec in input_specs(model).items()
        }
        with Session(model, self.runtime) as child:
            child.run(feeds)
        return model

    def _has_two_rates(self, names: list[str]) -> bool:
        """Some files take a rate, yet use the same weights whatever it is."""
        models = (
            tool("fix_inputs")(self._source, None, dict.fromkeys(names, hz)) for hz in (8000, 16000)
        )
        narrow, wide = ({t.raw_data for t in all_tensors(m) if len(t.dims) > 1} for m in models)
        return narrow != wide

    def _fixed(self) -> onnx.ModelProto:
        """The model for one stream at our rate. Its inputs are told apart by type and rank."""
        specs = input_specs(self._source).values()
        rates = [s.name for s in specs if s.dtype == np.int64]
        audio = [s for s in specs if s.dtype == np.float32 and len(s.shape or ()) == 2]
        state = [s for s in specs if s.dtype == np.float32 and len(s.shape or ()) == 3]
        layout = (len(audio), len(self._source.graph.output) - len(state))
        if layout != (1, 1) or not state or len(specs) != len(rates) + 1 + len(state):
            found = ", ".join(f"{s.name!r} ({s})" for s in specs)
            raise InputError(
                f"This does not look like a Silero VAD, which takes [batch, samples] and state. "
                f"Its inputs are {found}. Use Stream for other models."
            )
        width = (audio[0].shape or ())[1]
        usual = self.sample_rate * (36 if len(state) == 1 else 96) // 1000
        stated = {entry.key: entry.value for entry in self._source.metadata_props}.get(RATE)
        if not rates and stated in ("8000", "16000"):
            made_for = int(stated)
        elif isinstance(width, int):
            made_for = {288: 8000, 576: 16000}.get(width, self.sample_rate)
        else:
            made_for = 8000 if self.sample_rate == 8000 and self._has_two_rates(rates) else 16000
        if made_for != self.sample_rate:
            raise InputError(
                f"This Silero file works only at {made_for} Hz. Resample the audio, or use the "
                "stock silero_vad.onnx, which has both rates."
            )
        shapes = {s.name: [n if isinstance(n, int) else 1 for n in s.shape or ()] for s in state}
        shapes[audio[0].name] = [1, width if isinstance(width, int) else usual]
        return self._tried(
            tool("fix_inputs")(self._source, shapes, dict.fromkeys(rates, self.sample_rate))
        )


def prepared(key: str, make: Callable[[], onnx.ModelProto]) -> onnx.ModelProto:
    """What `make` returns, from the cache if `key` and the libraries are as they were then.

    A damaged entry is made again, and a cache that cannot be written is simply not used.
    """
    name = hashlib.sha256(f"{key} {_libraries()}".encode()).hexdigest()
    path = cache_dir() / "prepared" / name
    with logged("The cache has no such model", OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return onnx.ModelProto.FromString(stored[32:])
    model = make()
    content = model.SerializeToString()
    with logged("The model is not cached", OSError), atomic_write(path, overwrite=True) as file:
        file.write(hashlib.sha256(content).digest() + content)
    return model


@functools.cache
def _libraries() -> str:
    """Our own source stands for our version, which does not change with every edit."""
    source = hashlib.sha256()
    for layer in ("core", "graph", "tools/batching"):
        for path in sorted((Path(__file__).parents[1] / layer).rglob("*.py")):
            source.update(path.read_bytes())
    versions = [source.hexdigest()]
    for name in ("onnx", "onnx-ir", "onnxscript", "onnxruntime", "tract", "openvino"):
        with logged("A runtime is absent", importlib.metadata.PackageNotFoundError):
            versions.append(importlib.metadata.version(name))
    return " ".join(versions)
