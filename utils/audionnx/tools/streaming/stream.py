"""The result: what a caller must know to drive a streaming model, and a stream that does so."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace

import numpy as np
import onnx

from audionnx.core.errors import InputError, logged
from audionnx.core.find_state import find_state
from audionnx.core.inputs import plausible_feeds, role_of
from audionnx.core.live import NoCopies, OneCaller
from audionnx.core.marks import STREAMING, read_mark, write_mark
from audionnx.core.model import ModelLike, as_model
from audionnx.core.report import Block, Field, Report, Table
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
from audionnx.tools.streaming.timeline import LONG
from audionnx.verify.agreement import Tolerance, difference
from audionnx.verify.verdict import Verdict

NOISE, LOUD, PAUSED = "noise", "noise at full scale", "noise with a silence"
RUNTIME_SNR = 40  # in dB. A runtime's faults are far larger, and its rounding is far smaller.


@dataclass(frozen=True)
class Track:
    """An input or output that runs along time, with `steps` in each call.

    For `n` steps of the first input, its offline length is `n // chunk * steps`, plus the `extra`
    of the last pair `[rest, extra]` in `ends` whose `rest` is at most `n % chunk`, plus
    `slope` for each step beyond that `rest`.
    """

    axis: int
    steps: int
    ends: list[list[int]]
    slope: int = 0

    def length(self, count: int, chunk: int) -> int:
        calls, left_over = divmod(count, chunk)
        rest, extra = [pair for pair in self.ends if pair[0] <= left_over][-1]
        return max(calls * self.steps + extra + self.slope * (left_over - rest), 0)


@dataclass(frozen=True)
class Layout:
    """The offline model takes `n` steps if `n % period` is among `remainders`.

    It treats a recording of fewer than `shortest` steps in another way than the stream would.
    The inputs in `optional` give the recording's length, which need not be known before its end.
    Those in `unpadded` must not be less than that length.
    """

    chunk: int
    valid: str | None
    delay: dict[str, int]
    inputs: dict[str, Track]
    outputs: dict[str, Track]
    period: int
    remainders: list[int]
    shortest: int = 0
    optional: list[str] = field(default_factory=list)
    unpadded: list[str] = field(default_factory=list)

    def next_length(self, count: int) -> int:
        """The shortest length from `count` on that the offline model takes."""
        return count + min((rest - count) % self.period for rest in self.remainders)

    def write(self, model: onnx.ModelProto) -> None:
        write_mark(model, STREAMING, **asdict(self))

    @classmethod
    def read(cls, model: onnx.ModelProto) -> "Layout":
        mark = read_mark(model, STREAMING)
        with logged("The metadata on streaming is unusable", KeyError, TypeError, AttributeError):
            del mark["version"]
            for side in ("inputs", "outputs"):
                mark[side] = {name: Track(**track) for name, track in mark[side].items()}
            return cls(**mark)
        raise InputError(
            f"This model has no usable {STREAMING!r} in its metadata.",
            advice="Make it with make_streaming, or drive it with Stream.",
        )


class PieceStream(NoCopies):
    """`push` any number of steps at a time, then `flush`. Both give outputs by name.

    An input that has no time axis, such as a speaker's id, is kept until it is given again.
    A second thread is refused while a call is under way.
    """

    instead_of_a_copy = "Get another from the result's stream()."

    def __init__(
        self,
        model: onnx.ModelProto,
        state: Mapping[str, str],
        layout: Layout,
        runtime: str = "onnxruntime",
        options: Options | None = None,
    ) -> None:
        threads = {} if runtime == "tract" else {"threads": 1}
        self._stream = Stream(model, runtime, state, options={**threads, **(options or {})})
        self.layout, self._one_caller = layout, OneCaller("stream")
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
            self._waiting = {name: self._nothing[name] for name in self.layout.inputs}
            self._made = {name: self._nothing[name] for name in self.layout.outputs}
            self._given = dict.fromkeys(self.layout.outputs, 0)
            self._timeless: Arrays = {}
            for name in self.layout.optional:
                self._settings.pop(name, None)

    def push(self, feeds: Feeds) -> Arrays:
        """The output steps that these input steps complete. There may be none yet."""
        with self._one_caller:
            spared = {*self._settings, *self.layout.optional}
            needed = {n: spec for n, spec in self._specs.items() if n not in spared}
            arrays = check_feeds(feeds, needed, self._specs)
            for name, array in arrays.items():
                if array.dtype.kind == "f" and not np.isfinite(array).all():
                    raise InputError(f"Input {name!r} holds NaN or Inf. Repair or drop it.", name)
            tracks = self.layout.inputs
            steps = arrays[self._first].shape[tracks[self._first].axis]
            for name in arrays.keys() & self.layout.optional:
                if self._count(self._first) and steps and (arrays[name] == steps).all():
                    problem = f"Input {name!r} is the whole recording's length, not this piece's."
                    raise InputError(problem, name, advice="Leave it out.")
            self._refuse_padding(self._settings | arrays, self._count(self._first) + steps)
            self._settings |= {n: array.copy() for n, array in arrays.items() if n not in tracks}
            for name, track in tracks.items():
                self._waiting[name] = np.concatenate(
                    [self._waiting[name], arrays[name]], track.axis
                )
            calls = min(
                self._waiting[n].shape[track.axis] // track.steps for n, track in tracks.items()
            )
            self._advance([self.layout.chunk] * calls)
            return self._release(self._count(self._first))

    def _refuse_padding(self, given: Arrays, count: int) -> None:
        for name in given.keys() & self.layout.unpadded:
            if (length := given[name].item()) < count:
                raise InputError(
                    f"Input {name!r} is {length}, but this would make {count} steps. In padding, "
                    "the offline model's attention sees the whole recording, and a stream cannot.",
                    name,
                    advice="Push only the real steps, and then flush.",
                )

    def flush(self) -> Arrays:
        """The rest of the output. The stream is then ready for another recording.

        A length that the offline model refuses is padded with zeros to the next that it takes.
        """
        with self._one_caller:
            return self._flush()

    def _flush(self) -> Arrays:
        layout, chunk = self.layout, self.layout.chunk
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
        if layout.optional:  # an output that is made from the length needs one call that knows it
            calls = max(calls, self._calls + 1)
        valid = [min(max(total - k * chunk, 0), chunk) for k in range(self._calls, calls)]
        self._advance(valid, count)
        outputs = self._release(total)
        self.reset()
        return outputs

    def _count(self, name: str) -> int:
        track = self.layout.inputs[name]
        return self._calls * track.steps + self._waiting[name].shape[track.axis]

    def _advance(self, valid_counts: list[int], total: int | None = None) -> None:
        """`total` is the recording's length. Until that is known, its end is said to be far off."""
        layout = self.layout
        unknown = [self._specs[name] for name in layout.optional if name not in self._settings]
        length = total or self._count(self._first) + LONG
        lengths = {s.name: np.full([1] * len(s.shape or ()), length, s.dtype) for s in unknown}
        made = {name: [held] for name, held in self._made.items()}
        for valid in valid_counts:
            feeds = self._settings | lengths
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
            self._timeless = {} if unknown and not total else outputs
            self._calls += 1
        self._made = {n: np.concatenate(made[n], track.axis) for n, track in layout.outputs.items()}

    def _release(self, count: int) -> Arrays:
        """A model that crops its end makes steps that may turn out not to exist. Those wait,
        and so does all output while the recording may still turn out too short."""
        outputs = dict(self._timeless)
        for name, track in self.layout.outputs.items():
            certain = max(track.length(count, self.layout.chunk) - self._given[name], 0)
            if count < self.layout.shortest:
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
        chunk = np.pad(chunk, [(0, missing if at == axis else 0) for at in range(chunk.ndim)])
    return np.ascontiguousarray(chunk)


class StreamingModel(Report):
    """What `make_streaming` returns. Given a file that it wrote, this reads the same from there.

    `model` is an ordinary ONNX model, `state` is `{input: output}`, and `delay` is
    `{output: steps to drop}`. `check` says how it was checked, and `assumed` what was guessed.

    Args:
        model: A path or an `onnx.ModelProto` that `make_streaming` made.

    Example:
        >>> import audionnx as ax
        >>> offline = ax.parse_model("g (float[T] x) => (float[T] y)"
        ...                          "<int64 t = {0}> { y = CumSum(x, t) }")
        >>> saved = ax.make_streaming(offline, chunk=2).model
        >>> ax.StreamingModel(saved).stream().push({"x": [1, 2, 3, 4, 5]})["y"].tolist()
        [1.0, 3.0, 6.0, 10.0]
    """

    def __init__(self, model: ModelLike) -> None:
        self.model: onnx.ModelProto = as_model(model)
        self.layout = Layout.read(self.model)
        self.state: dict[str, str] = find_state(self.model)
        self.delay: dict[str, int] = dict(self.layout.delay)
        self.check: Verdict | None = None
        self.assumed: list[str] = []
        self._tried = {"onnxruntime"}

    @property
    def verdict(self) -> Verdict | None:
        """Another name for `check`."""
        return self.check

    def stream(self, runtime: str = "onnxruntime", options: Options | None = None) -> PieceStream:
        """A new stream with `push` and `flush`, on one thread unless `options` say otherwise.

        It stands on `Stream`, which cures or refuses what a runtime is known to get wrong. Another
        runtime must also give what ONNX Runtime gives on some noise.
        """
        stream = PieceStream(self.model, self.state, self.layout, runtime, options)
        if runtime not in self._tried:
            _require_same_as_onnx_runtime(self.model, self.state, self.layout, runtime)
            self._tried.add(runtime)
        return stream

    def blocks(self) -> Iterator[Block]:
        layout, specs = self.layout, input_specs(self.model)
        rows = [[name, "in", t.axis, t.steps, ""] for name, t in layout.inputs.items()]
        rows += [
            [name, "out", t.axis, t.steps, self.delay[name]] for name, t in layout.outputs.items()
        ]
        yield Table(["Name", "Side", "Time axis", "Steps a call", "Delay"], rows)
        size = sum(zeros_of(specs[name]).nbytes for name in self.state)
        yield Field("State", f"{size:,} bytes in {len(self.state)} of the inputs, zeros at first")
        if layout.valid:
            yield Field("End", f"feed {layout.valid!r} the number of real steps in each chunk")
        for name in layout.optional:
            yield Field("Optional", f"{name!r}, the whole recording's length")
        if len(layout.remainders) < layout.period:
            rests = " or ".join(map(str, layout.remainders[:8]))
            if len(layout.remainders) > 8:
                rests += " ..."
            yield Field("Lengths", f"the offline model takes {rests} modulo {layout.period}")
        if self.check:
            yield Field("Matches the offline model on", "; ".join(self.check.checked_on))
        for assumption in self.assumed:
            yield Field("Assumed", assumption)


def _require_same_as_onnx_runtime(
    model: onnx.ModelProto, state: Mapping[str, str], layout: Layout, runtime: str
) -> None:
    """A net for the faults that nobody has listed yet. It needs only the streaming model."""
    late = max(layout.delay[name] // track.steps for name, track in layout.outputs.items())
    count = layout.next_length(max((late + 8) * layout.chunk + 1, layout.shortest))
    given = plausible_feeds(model, layout.chunk)
    feeds = {name: given[name] for name in given.keys() - {*state, layout.valid, *layout.optional}}
    feeds |= made_up_noise(layout, given, count, NOISE)
    wanted, got = (
        streamed_whole(PieceStream(model, state, layout, name), feeds)
        for name in ("onnxruntime", runtime)
    )
    tolerance = Tolerance(min_snr=RUNTIME_SNR)
    for name in wanted:
        if not difference([wanted[name]], [got[name]], tolerance, equal_nan=True).agree:
            raise InputError(
                f"On noise, {runtime} does not give the {name!r} that ONNX Runtime gives.",
                advice=f"Try audionnx.rewrite(result.model, {runtime!r}).",
            )


def made_up_noise(layout: Layout, given: Arrays, count: int, kind: str) -> Arrays:
    """The inputs that run along time, with values drawn from `given`."""
    random, feeds = np.random.default_rng(count), {}
    for name, track in layout.inputs.items():
        shape = list(given[name].shape)
        shape[track.axis] = length = track.length(count, layout.chunk)
        feeds[name] = noise = random.choice(given[name].ravel(), shape)
        if noise.dtype.kind == "f":
            noise *= random.uniform(0.5, 1.5, shape).astype(noise.dtype)
            if kind == LOUD and 0 < (level := np.abs(noise).mean()) < 1:
                np.clip(noise / level, -1, 1, out=noise)
        if kind == PAUSED:
            is_mask = noise.dtype == bool or role_of(name, noise) in ("mask", "padding")
            pause = 1 if is_mask and not noise.any() else 0  # a mask may hide with either value
            np.moveaxis(noise, track.axis, 0)[length // 4 : 3 * length // 4] = pause
    return feeds


def streamed_whole(stream: PieceStream, feeds: Arrays) -> Arrays:
    most, outputs = stream.push(feeds), stream.flush()
    for name, track in stream.layout.outputs.items():
        outputs[name] = np.concatenate([most[name], outputs[name]], track.axis)
    return outputs
