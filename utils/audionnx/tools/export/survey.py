"""Choose the inputs that could tell a file from its module, and note PyTorch's answers to them.

It starts from the examples. Each input that takes a new path through the module's branches is then
varied in its turn, in level and in length, so that branches are also met in combination.
"""

import contextlib
import itertools
import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from audionnx.core.report import shape_text
from audionnx.core.signature import Arrays
from audionnx.core.state import Trial
from audionnx.tools.export.child import Unusable
from audionnx.tools.export.patches import convolved, lfilter_as
from audionnx.tools.export.runner import Runner, State, same, zeros
from audionnx.tools.export.subject import Axis, Subject
from audionnx.tools.export.watch import COMPARISONS, Record, Site, Watch

EXAMPLES, NEXT, OTHER = "your examples", "consecutive lengths", "short and far lengths"
AIMED, LEVELS = "the lengths that its code tests for", "other signals"
CONSECUTIVE, MOST_PATHS = 16, 16
FAR_VALUES, MOST_VALUES = 1 << 16, 1 << 22  # in an input: at a far length, and at any


@dataclass(frozen=True)
class Probe:
    """One trial, PyTorch's outputs for it, and what a trace of its first call met."""

    trial: Trial
    expected: list[Arrays]
    record: Record


@dataclass
class Survey:
    """`doubts` are reasons why a trace may be wrong although it passes every probe."""

    outputs: list[str]
    state: list[State]
    repeats: bool
    probes: list[Probe] = field(default_factory=list)
    paths: list[Probe] = field(default_factory=list)  # the first probe to take each
    rough: list[Trial] = field(default_factory=list)  # these look for gross faults only
    kept: list[Site] = field(default_factory=list)
    lost: list[Site] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


def survey(subject: Subject) -> Survey:
    return _Surveyor(subject).run()


class _Surveyor:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.runner = subject, Runner(subject)
        self.random = np.random.default_rng(0)
        self.seen: dict[int, Probe | None] = {}
        self.out_of_reach: set[Site] = set()
        self.keep: tuple[()] | None = ()
        self.base = min(subject.examples, key=_values)

    def run(self) -> Survey:
        runner, examples = self.runner, self.subject.examples
        for number, example in enumerate(examples, 1):
            try:
                outputs = runner.play([example])[0]
            except Exception as error:
                raise Unusable(f"Example {number} gives {type(error).__name__}: {error}") from error
        if not outputs:
            raise Unusable("It returns no tensor.")
        repeats = same(outputs, runner.play(examples[-1:])[0])
        runner.outputs, calls = list(outputs), self._calls()
        changing = runner.find_state(calls[0], calls[1])
        runner.state = [state for state in changing.values() if state]
        self.found = found = Survey(runner.outputs, list(runner.state), repeats)
        found.doubts += [
            f"The attribute {key!r} changes between calls, and is not a fixed set of tensors. "
            "Keep it in one tensor, or stop storing it."
            for (_, key), state in changing.items()
            if not state
        ]
        self._choose_how_to_watch()

        for number, example in sorted(enumerate(examples, 1), key=lambda one: _values(one[1])):
            self._try(EXAMPLES, f"example {number}", example)
        self._try("several calls in a row", "several calls in a row", *calls)
        if found.state:
            self._try("several calls in a row", "a longer stream", *calls * 5)
        for axes in self.subject.axes:
            for length in self._other_lengths(axes):
                self._at(OTHER, self.base, axes, length)
        if len(self.subject.axes) > 1:  # sizes that depend on each other have to move together
            for step in (0.5, 2, 3):
                self._try(OTHER, "all sizes changed", self._beyond_examples(step))
        for probe in itertools.islice(found.paths, MOST_PATHS):  # the list grows meanwhile
            self._vary(probe)
        records = [probe.record for probe in found.probes]
        on_values = {site for record in records for site in record.on_values}
        found.kept = _varying((record.kept for record in records), on_values)
        found.lost = _varying((record.lost for record in records), on_values)
        found.doubts += self._doubts()
        found.paths = [self._most_ordinary(probe) for probe in found.paths]
        return found

    def _most_ordinary(self, probe: Probe) -> Probe:
        """Of the probes on its path, the best to trace. A tiny input makes special cases."""
        alike = [one for one in self.found.probes if one.record.path == probe.record.path]
        return min(alike, key=lambda one: abs(_values(self._feeds(one)) - _values(self.base)))

    def _calls(self) -> list[Arrays]:
        """A short stream, in pieces of different lengths if the module takes those in a row."""
        noise = self._signal(self.base, self._noise)
        uneven = [noise, max(self.subject.examples, key=_values), self.base]
        try:
            if self.subject.axes:
                self.runner.play(uneven)
        except Exception:  # as when the examples differ in their batch
            uneven[1] = self._signal(self.base, self._noise)
        return [*uneven, self._signal(noise, lambda x: x / 2)]

    def _choose_how_to_watch(self) -> None:
        """Keep every number a tensor, unless the module's code cannot take that."""
        with contextlib.suppress(Exception):
            self._trace(self.base)  # this run finds the user's files
        self.keep = None
        try:
            self._trace(self.base)
        except Exception:
            self.keep = ()

    def _trace(self, feeds: Arrays, flip: Site | None = None) -> Record:
        watch = Watch(self.keep, flip)
        if not isinstance(self.subject.module, torch.jit.ScriptModule):
            self.runner.watch = watch
            with lfilter_as(convolved):  # its loop over the samples takes minutes to trace
                self.runner.traced(feeds)
        return watch.record

    def _try(self, label: str, detail: str, *calls: Arrays) -> Probe | None:
        """None if PyTorch itself refuses these inputs."""
        key = hash(tuple((x.shape, x.tobytes()) for feeds in calls for x in feeds.values()))
        if key in self.seen:
            return self.seen[key]
        self.seen[key] = None
        try:
            expected = self.runner.play(calls)
        except Exception:
            return None
        shapes = ", ".join(f"{name} {shape_text(x.shape)}" for name, x in calls[0].items())
        start = zeros(self.found.state)
        pairs = {name: f"next_{name}" for name in start}
        trial = Trial(label, [calls[0] | start, *calls[1:]], pairs, f"{detail} ({shapes})")
        try:
            # Code that never looked at its input takes the same path for any other.
            is_straight = self.found.paths and self.found.paths[0].record == Record()
            record = Record() if is_straight else self._trace(calls[0])
        except Exception as error:
            record = Record()
            if not any(probe.record == record for probe in self.found.probes):  # say it once
                self.found.doubts.append(
                    f"Its branches are unknown: tracing it gives {error!r:.200}."
                )
        probe = self.seen[key] = Probe(trial, expected, record)
        self.found.probes.append(probe)
        if all(record.path != other.record.path for other in self.found.paths):
            self.found.paths.append(probe)
        return probe

    def _feeds(self, probe: Probe) -> Arrays:
        return {name: probe.trial.calls[0][name] for name in self.subject.slots}

    def _vary(self, probe: Probe) -> None:
        feeds = self._feeds(probe)
        noise = self._signal(feeds, self._noise)
        self._try("silence", "silence", self._signal(feeds, np.zeros_like))
        self._try("full scale", "full scale", self._signal(noise, np.sign))
        self._try(LEVELS, "noise", noise)
        if probe.record.on_values:
            for gain in (-1, 1e-6, 1e-4, 1e-2, 0.1, 10, 100, 32768):
                scaled = self._signal(noise, partial(np.multiply, gain))
                self._try(LEVELS, f"noise times {gain:g}", scaled)
            for level in (-1, 1):
                shifted = self._signal(noise, partial(np.add, level))
                self._try(LEVELS, f"noise plus {level}", shifted)
        elif loud := self._try(LEVELS, "loud noise", self._signal(noise, lambda x: 100 * x)):
            self.found.rough.append(loud.trial)  # in case a look at the values went unnoticed
        for axes in self.subject.axes:
            length = _size(feeds, axes)
            shorter = {name: feeds[name] - feeds[name] // 3 for name in self._counts(axes)}
            self._try(LEVELS, "more padding", feeds | shorter)
            is_batch = max(_size(example, axes) for example in self.subject.examples) < 5
            for step in range(1, 4 if is_batch else CONSECUTIVE):
                self._at(NEXT, feeds, axes, length + step)
            for key in probe.record.sums:
                self._aim(probe, axes, key)

    def _aim(self, probe: Probe, axes: list[Axis], key: tuple[Site, str, int]) -> None:
        """Go to the length at which a comparison tips over, or a division leaves no remainder."""
        site, operation, _ = key
        feeds, (value, other) = self._feeds(probe), probe.record.sums[key]
        start, is_comparison = _size(feeds, axes), operation in COMPARISONS
        if not is_comparison and not other:
            return

        def gap(one: Probe) -> float:
            a, b = one.record.sums[key]
            return a - b if is_comparison else a - (value // other + 1) * other

        rest = [some for some in self.subject.axes if some is not axes]
        gaps = {
            _size(one.trial.calls[0], axes) - start: gap(one) - gap(probe)
            for one in self.found.probes
            if key in one.record.sums
            and all(_size(one.trial.calls[0], some) == _size(feeds, some) for some in rest)
        }
        # A count of frames grows steadily, and is best measured from afar. A remainder does not.
        series = [gaps[distance] for distance in sorted(gaps)]
        is_steady = series in (sorted(series), sorted(series, reverse=True))
        moved = [distance for distance in gaps if distance and gaps[distance]]
        if not moved or not math.isfinite(sum(series) + gap(probe)):
            return
        distance = max(moved, key=abs) if is_steady else min(moved, key=abs)
        slope, length, reached = gaps[distance] / distance, start, probe
        for _ in range(3):
            length -= round(gap(reached) / slope)
            arrived = self._at(AIMED, feeds, axes, length)
            if (
                not arrived
                or key not in arrived.record.sums
                or abs(gap(arrived)) >= abs(gap(reached))
            ):
                break
            reached = arrived
        unit = min(math.ceil(1 / abs(slope)), max(length, 1))
        near = [self._at(AIMED, feeds, axes, length + step) for step in (-unit, unit)]
        if length > start and not near[1]:
            self.out_of_reach.add(site)

    def _other_lengths(self, axes: list[Axis]) -> list[int]:
        sizes = [_size(example, axes) for example in self.subject.examples]
        least, most, step = min(sizes), max(sizes), math.gcd(*sizes)
        affordable = FAR_VALUES * _size(self.base, axes) // max(_values(self.base), 1)
        far = max(3 * most, min(40 * most, affordable))
        short = [n for n in (1, 2, 3, *(2**power + 1 for power in range(2, 24))) if n < least]
        scattered = self.random.integers(least, 2 * most, 4).tolist()
        # A module may take only whole frames, so some lengths are multiples of the examples' step.
        return [*short, least - step, most + step, *scattered, far // step * step]

    def _at(self, label: str, feeds: Arrays, axes: list[Axis], length: int) -> Probe | None:
        longest = max(_size(example, axes) for example in self.subject.examples)
        affordable = MOST_VALUES * _size(feeds, axes) // max(_values(feeds), 1)
        if not 1 <= length <= max(affordable, 4 * longest):
            return None
        return self._try(label, f"length {length}", self._resized(feeds, axes, length))

    def _resized(self, feeds: Arrays, axes: list[Axis], length: int) -> Arrays:
        """The signal is cut or repeated, and an input that counts its steps goes along."""
        old, resized = max(_size(feeds, axes), 1), dict(feeds)
        for name in self._counts(axes):
            resized[name] = np.asarray(
                -(-feeds[name].astype(int) * length // old), feeds[name].dtype
            )
        for name, axis in axes:
            if resized[name].size:
                resized[name] = resized[name].take(np.arange(length), axis, mode="wrap")
        return resized

    def _counts(self, axes: list[Axis]) -> list[str]:
        """Inputs such as `lengths`: a few integers, over half of the length and not above it."""
        return [
            name
            for name, x in self.base.items()
            if x.dtype.kind == "i" and x.ndim < 2 and name not in dict(axes)
            if all(
                0.5 < e[name].max(initial=0) / max(_size(e, axes), 1) <= 1
                for e in self.subject.examples
            )
        ]

    def _beyond_examples(self, step: float) -> Arrays:
        feeds, largest = self.base, max(self.subject.examples, key=_values)
        for axes in self.subject.axes:
            first, last = _size(self.base, axes), _size(largest, axes)
            feeds = self._resized(feeds, axes, max(round(first + step * (last - first)), 1))
        return feeds

    def _noise(self, like: np.ndarray) -> np.ndarray:
        """An example may be all zeros, on which a wrong file can look right."""
        values = like[np.isfinite(like)]
        level = (values.std() if values.size else 0) or 0.1
        return level * self.random.standard_normal(like.shape)

    def _signal(self, feeds: Arrays, change: Callable[[np.ndarray], np.ndarray]) -> Arrays:
        signals = {name: x for name, x in feeds.items() if x.dtype.kind == "f" and x.ndim}
        return feeds | {name: change(x).astype(x.dtype) for name, x in signals.items()}

    def _doubts(self) -> Iterator[str]:
        found = self.found
        if len(found.paths) > MOST_PATHS:
            yield f"Its branches make over {MOST_PATHS} paths, which is too many to try."
        for axes in self.subject.axes:
            tried = {_size(probe.trial.calls[0], axes) for probe in found.probes}
            if tried == {_size(example, axes) for example in self.subject.examples}:
                yield f"PyTorch took no other size on axis {axes[0][1]} of {axes[0][0]!r}."
        sides = defaultdict(set)
        met: dict[Site, Probe] = {}
        # Only first calls are watched, so a branch on the size of a growing state may tip later.
        grows = any(axes for state in found.state for axes in state.growing.values())
        for probe in found.paths:
            for site, taken in probe.record.path:
                sides[site].add(taken)
                is_far = probe.record.compared_at.get(site) in self.out_of_reach
                if is_far or grows or site in probe.record.on_values:
                    met.setdefault(site, probe)
        for site, probe in met.items():
            if len(sides[site]) == 1 and not self._only_raises(site, probe):
                yield f"No input took the other side of the branch in {site}. Add one that does."

    def _only_raises(self, site: Site, probe: Probe) -> bool:
        """Whether the other side is an `assert` or a `raise`, which has no result to get wrong."""
        try:
            self._trace(self._feeds(probe), flip=site)
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            statement = last.line or "raise"  # code typed at a prompt has no source
            return last.filename == site.file and statement.startswith(("raise", "assert"))
        return False


def _varying(records: Iterable[dict[Site, list[int]]], on_values: set[Site]) -> list[Site]:
    """The sites whose numbers depend on the input."""
    seen = defaultdict(set)
    for record in records:
        for site, digests in record.items():
            seen[site].add(frozenset(digests))
    return [site for site, kinds in seen.items() if len(kinds) > 1 or site in on_values]


def _size(feeds: Arrays, axes: list[Axis]) -> int:
    name, axis = axes[0]
    return int(feeds[name].shape[axis])


def _values(feeds: Arrays) -> int:
    return sum(array.size for array in feeds.values())
