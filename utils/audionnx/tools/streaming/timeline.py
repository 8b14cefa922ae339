"""The three tools that every rule uses: a cache of past steps, a delay line, and a mask."""

import functools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.tools.streaming.builder import ChunkBuilder, State
from audionnx.tools.streaming.signals import (
    Blocked,
    OtherRate,
    Signal,
    Size,
    Sizes,
    UnevenChunk,
    dtype_of,
    varies,
)

LONG = 1 << 15  # lengths are followed from about here, beyond the reach of any clamp
MIN_PROBES = 4096
MAX_CHUNK = 1 << 20
NO_LIMIT = 10**9  # exporters write "to the end" as this, or more


class Timeline:
    """One attempt at a streaming graph, for one chunk size."""

    def __init__(self, opset: int, chunk: int, traced: int | None = None) -> None:
        self.build, self.chunk = ChunkBuilder(opset), chunk
        self.traced = traced  # the one length that the offline model takes, if it has one
        self._whole_calls = -(-LONG // chunk)
        self.lengths = self._whole_calls * chunk + np.arange(max(2 * chunk + 1, MIN_PROBES))
        self.allowed = np.ones(self.lengths.size, bool)  # which of them the offline model takes
        self.period = chunk  # every size repeats after this many steps, but for a fixed rise
        self.inputs: dict[str, Signal] = {}
        self.settled: set[str] = set()  # inputs whose rate is known
        self.valid = self.build.input([], np.int64)
        self.clock = self.build.state([1], np.int64)  # counts calls, and stops once it is past use
        self.counter = self.build.state([1], np.int64)  # counts on, for a Range along time
        self.counter.after = self.build.Add(self.counter.before, [1])
        self.ramps: dict[ir.Value, tuple[np.ndarray, np.ndarray]] = {}  # first call, and rise
        self.cycle = 1  # calls after which every remainder of a ramp repeats
        self.priming_only: list[tuple[ir.Value, ir.Value]] = []  # masked, and unmasked
        self.earliest = self.latest = self.longest_cache = 0  # in calls
        self.filled_in: dict[Signal, Signal] = {}  # reflections, by the signal that had them open
        self.shortest = 0, ""  # the length below which a node behaves differently, and that node
        self.starved = 0, ""  # the length below which a node is short of steps, and that node
        self.drifting: list[str] = []  # nodes whose own rounding grows with time, offline
        self.origins: dict[Signal, tuple[ir.Node, list[Any]]] = {}  # each one's node and inputs
        self.blind: ir.Node | None = None  # attention in which an input may hide every key
        self.attended = 0  # the most steps a call that any attention takes
        self._buffers: dict[tuple[ir.Value, int], ir.Value] = {}
        self._masked: dict[object, Signal] = {}

    def steps_in(self, length: np.ndarray) -> int:
        """How much a length grows with each chunk."""
        for factor in range(1, length.size // (2 * self.chunk) + 1):
            growth = length[factor * self.chunk :] - length[: -factor * self.chunk]
            if growth.min() == growth.max() > 0:
                if factor > 1:
                    raise UnevenChunk(factor)
                return int(growth[0])
        raise Blocked("gives a length that does not grow in step with the recording's")

    def table(self, signal: Signal) -> np.ndarray:
        """The offline length, less `steps` for each whole chunk, by the input steps left over."""
        return signal.length[: self.chunk + 1] - self._whole_calls * signal.steps

    def as_traced(self, signal: Signal) -> int:
        """Its offline length in a model that takes one length only."""
        calls, left_over = divmod(self.traced or 0, self.chunk)
        return int(self.table(signal)[left_over]) + calls * signal.steps

    def note(self, signal: Signal) -> None:
        self.earliest = min(self.earliest, signal.delay // signal.steps)
        self.latest = max(self.latest, signal.delay // signal.steps + 1)

    def require(self, holds: Size, problem: str, advice: str) -> None:
        """The offline model takes only the lengths for which this holds."""
        self.allowed &= holds
        if not self.allowed[: self.chunk].any() or not self.allowed[self.chunk :].any():
            raise Blocked(problem, advice)

    def slope(self, size: np.ndarray) -> Fraction:
        """The mean rise of a whole number for each step of the recording."""
        return Fraction(int(size[self.period]) - int(size[0]), self.period)

    def sizes(self, rows: Sequence[Size]) -> Sizes:
        """A shape, of whole numbers."""
        table = np.stack([np.broadcast_to(row, self.lengths.shape) for row in rows])
        return Sizes(table, np.array([self.slope(row) for row in table]))

    def rounded(self, slope: Fraction) -> Fraction:
        """A size is rounded, so its pattern repeats only once it has risen by a whole number."""
        self.period *= (slope * self.period).denominator
        if self.period > MAX_CHUNK:
            raise Blocked(
                f"rounds a size that grows by {float(slope):.9g} a step, which suits no chunk",
                "Scale lengths by a simple fraction, or do this step outside the model.",
            )
        if 2 * self.period >= self.lengths.size:
            raise UnevenChunk(self.period // self.chunk)
        return slope

    def compared(self, gap: np.ndarray, slope: Fraction, *, tie_differs: bool = False) -> None:
        """The sign of `gap` decides something, and may change far from the lengths followed."""
        if not slope or abs(gap[0] - float(slope) * self.lengths[0]) > NO_LIMIT / 2:
            return
        settled = self.settled_from(gap, slope, tie_differs=tie_differs)
        if settled > self.lengths[0]:
            raise Blocked(
                f"treats a recording of over about {round(settled, -1)} steps differently",
                "Take that limit out of the model, and apply it outside.",
            )
        self.shortest = max(self.shortest, (settled, self.build.scope))

    def settled_from(self, gap: np.ndarray, slope: Fraction, *, tie_differs: bool = False) -> int:
        """The length from which `gap` has the sign of its slope, or is zero if that is as good."""
        periods = gap[: self.period] / float(slope * self.period)
        back = np.ceil(periods) if tie_differs else np.floor(periods) + 1
        return int((self.lengths[: self.period] - back * self.period).max()) + 1

    def single(self, size: Size, what: str) -> int:
        """A number that has to be the same for every length that the model takes."""
        if varies(size) and np.ptp(size[self.allowed]):
            raise Blocked(
                f"has {what} that depends on the recording's total length",
                "Pad and crop by fixed amounts at the start; only the end may vary.",
            )
        return int(size[self.allowed][0] if varies(size) else size)

    def divide(self, steps: int, stride: int) -> int:
        if steps % stride:
            raise UnevenChunk(stride // math.gcd(steps, stride))
        return steps // stride

    def buffer(self, signal: Signal, past: int) -> ir.Value:
        """This call's steps, with the `past` steps before them in front."""
        if past <= 0:
            return signal.value
        if (signal.value, past) not in self._buffers:
            cache, value = self._cache(signal, past)
            joined = self.build.Concat(cache.before, value, axis=signal.axis)
            cache.after = self.build.cut(joined, signal.axis, signal.steps, signal.steps + past)
            self._buffers[signal.value, past] = joined
        return self._buffers[signal.value, past]

    def delayed(self, signal: Signal, delay: int) -> Signal:
        """The same signal, at least this late."""
        if delay <= signal.delay:
            return signal
        if signal.steady:
            return signal.but(delay=delay)
        shape, axis = signal.shape, signal.axis
        rows = self.unfolded(signal)
        late = self._delay_line(rows, delay - signal.delay)
        result = signal.but(value=self.build.reshape(late, shape), axis=axis, delay=delay)
        self.note(result)
        return result

    def unfolded(self, signal: Signal) -> Signal:
        """With time alone on its axis."""
        if signal.outer == 1:
            return signal
        shape = signal.shape
        shape[signal.axis : signal.axis + 1] = signal.outer, signal.steps
        value = self.build.reshape(signal.value, shape)
        return signal.but(value=value, axis=signal.axis + 1, outer=1)

    def aligned(self, signals: Sequence[Signal]) -> list[Signal]:
        """Where branches meet, the earlier ones wait for the latest."""
        lead = max(signals, key=lambda signal: (not signal.steady, signal.delay))
        for other in signals:
            self._match_inputs(lead, other)
            problem = "joins tensors that do not run along time together"
            advice = "Each step may depend on nearby steps only, not on the first or last one."
            if lead.is_head != other.is_head or not (other.steady or other.outer == lead.outer):
                raise Blocked(problem, advice)
            same = lead.length * lead.outer == other.length * other.outer
            self.require(same, problem, advice)
        sources = frozenset().union(*(signal.sources for signal in signals))
        shared = {"length": lead.length, "outer": lead.outer, "sources": sources}
        return [
            self.delayed(signal, lead.delay).but(delay=lead.delay, **shared) for signal in signals
        ]

    def masked(self, signal: Signal, fill: float, start: bool, end: bool) -> Signal:
        """With `fill` before the first offline step, after the last, or both.

        Zero state is not zero padding: a bias upstream has made something of the silence.
        """
        start, end = start and signal.before != fill, end and signal.after != fill
        if not (start or end):
            return signal
        key = signal.value, signal.delay, signal.length.tobytes(), fill, start, end
        if key not in self._masked:
            self._masked[key] = self._mask(
                self.in_time(signal) if end else signal, fill, start, end
            )
        return self._masked[key]

    def without_nan(self, signal: Signal) -> Signal:
        """Junk in the state is harmless, but a NaN there would alarm whoever looks."""
        is_float = dtype_of(signal.value).kind == "f"
        if is_float and signal.delay > 0 and not signal.finite and signal.before is None:
            return self.masked(signal, 0, True, False)
        return signal

    def in_time(self, signal: Signal) -> Signal:
        """Late enough that no step after the end comes before `valid` has told of the end."""
        return self.delayed(signal, -int(self.table(signal)[0]))

    def places(self, signal: Signal, past: int = 0) -> np.ndarray:
        """The steps of a buffer, on the scale of `start` and `end`."""
        return np.arange(-past, signal.steps) - signal.delay

    def start(self, signal: Signal) -> ir.Value:
        self.note(signal)
        return self.build.Mul(self.clock.before, [-signal.steps])

    def end(self, signal: Signal) -> ir.Value:
        calls, steps = self._since_the_end
        within = self.build.Gather(self.table(signal)[:0:-1], steps)
        return self.build.Sub(within, self.build.Mul(calls, [signal.steps]))

    def bound_counts(self, outputs: Iterable[ir.Value]) -> None:
        """OpenVINO holds int64 in 32 bits, which a count of samples would outgrow in a day."""
        if self.build.needed(outputs).isdisjoint(self.ramps):
            self.counter.after = self.build.Mod(self.counter.after, [self.cycle])
        limit = self.latest + self.longest_cache - self.earliest + 1
        self.clock.after = self.build.Min(self.build.Add(self.clock.before, [1]), [limit])

    def restarted(self, state: ir.Value, first: ir.Value, call: int) -> ir.Value:
        """`first` in one call, and `state` in all others."""
        return self.build.Where(self.build.Equal(self.clock.before, [call]), first, state)

    def prime(self, state: State, first: np.ndarray) -> None:
        """Let the zeros of the first call stand for `first`."""
        readers = state.before.uses()
        value = self.restarted(state.before, self.build.value(first), 0)
        for node, index in readers:
            node.replace_input_with(index, value)

    @functools.cached_property
    def _since_the_end(self) -> tuple[ir.Value, ir.Value]:
        """How many input steps have been missing so far, as whole chunks and a rest."""
        op = self.build
        missing = self.build.state([1], np.int64)
        valid = op.Min(op.Max(self.valid, [0]), [self.chunk])
        missing.after = op.Add(missing.before, op.Sub([self.chunk], valid))
        calls = op.Div(missing.after, [self.chunk])
        return calls, op.Sub(missing.after, op.Mul(calls, [self.chunk]))

    def _delay_line(self, signal: Signal, past: int) -> ir.Value:
        steps, axis = signal.steps, signal.axis
        for (value, kept), joined in self._buffers.items():
            if value is signal.value and kept >= past:
                return self.build.cut(joined, axis, kept - past, kept - past + steps)
        if past >= steps:
            return self.build.cut(self.buffer(signal, past), axis, 0, steps)
        # Two nodes instead of three, and a Split copies faster than a Slice.
        cache, value = self._cache(signal, past)
        now, cache.after = self.build.split(value, axis, steps - past)
        return self.build.Concat(cache.before, now, axis=axis)

    def _cache(self, signal: Signal, past: int) -> tuple[State, ir.Value]:
        """A state for `past` steps, and the value to refill it from."""
        shape, value = signal.shape, self.without_nan(signal).value
        shape[signal.axis] = past
        self.longest_cache = max(self.longest_cache, -(-past // signal.steps))
        primed = signal.delay < 0 or bool(signal.before)
        return self.build.state(shape, dtype_of(value), primed), value

    def _mask(self, signal: Signal, fill: float, start: bool, end: bool) -> Signal:
        op, rows, dtype = self.build, self.unfolded(signal), dtype_of(signal.value)
        places = self.places(rows).reshape(rows.along_time(-1))
        tests = [op.GreaterOrEqual(places, self.start(rows))] if start else []
        tests += [op.Less(places, self.end(rows))] if end else []
        real = op.And(*tests) if start and end else tests[0]
        if signal.finite and fill == 0 and dtype.kind == "f":  # several times quicker than Where
            value = op.Mul(rows.value, op.Cast(real, to=ir.DataType.from_numpy(dtype)))
        else:
            value = op.Where(real, rows.value, np.array(fill, dtype))
        value = self.build.reshape(value, signal.shape)
        if not end and signal.delay <= 0:
            self.priming_only.append((value, signal.value))
        return signal.but(
            value=value,
            before=fill if start else signal.before,
            after=fill if end else signal.after,
            finite=fill == 0 and (signal.finite or (end and (start or signal.before == 0))),
            steady=False,
        )

    def _match_inputs(self, one: Signal, other: Signal) -> None:
        """The first meeting of two inputs shows how their lengths are related."""
        if not one.sources or not other.sources or one.is_head or other.is_head:
            return
        known, new = sorted((one, other), key=lambda signal: not signal.sources & self.settled)
        if new.sources & self.settled:
            return
        name, steps = min(new.sources), new.shape[new.axis]
        if steps != known.shape[known.axis]:
            if not known.sources & self.settled and known.sources & new.sources:
                return
            raise OtherRate(name, Fraction(known.shape[known.axis], steps))
        if known.sources & self.settled:
            missing = known.length * known.outer - new.length * new.outer
            if (extra := missing * self.inputs[name].steps // steps).any():
                raise OtherRate(name, Fraction(1), extra)
            self.settled |= new.sources
