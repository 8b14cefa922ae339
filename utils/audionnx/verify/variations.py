"""More to check a model on than the feeds given: all that could tell two versions apart."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import onnx

from audionnx.core.errors import InputError
from audionnx.core.find_state import find_state
from audionnx.core.inputs import dynamic_axes, resized, role_of
from audionnx.core.model import copy_of
from audionnx.core.nodes import graphs, operator, subgraphs
from audionnx.core.signature import Arrays, output_specs
from audionnx.core.state import Trial

logger = logging.getLogger(__name__)

CALLS = 3
LONG = 50_000  # numbers in one input
CONSECUTIVE = 6  # lengths in a row, so that each remainder of a small stride is met
FAR_SAMPLES = 70_001
LONG_COUNT = 2**24 + 1  # the first whole number that float32 cannot hold: 17.5 minutes of samples
OTHER_LENGTHS = "other lengths"


class Variations:
    """Each method gives some trials of one kind. The first that the model can run is used."""

    def __init__(self, model: onnx.ModelProto, trial: Trial) -> None:
        self.model, self.trial, self.first = model, trial, trial.calls[0]
        self.state = dict(trial.state) or _state_of(model)
        self.fed = {name: value for name, value in self.first.items() if name not in self.state}
        self.signals = {
            name: value
            for name, value in self.fed.items()
            if isinstance(value, np.ndarray) and role_of(name, value) != "state"
        }
        self.sounds = [name for name, array in self.signals.items() if _is_sound(name, array)]

    def kinds(
        self, version: onnx.ModelProto, chosen: Mapping[object, Trial | None]
    ) -> Iterator[tuple[object, Iterable[Trial]]]:
        """Each kind, with its trials. `chosen` holds the one that was used of each earlier kind."""
        yield "state", self.with_state_carried()
        yield "count", self.after_a_long_time()
        yield "silence", self.in_silence()
        yield "signal", self.with_a_signal()
        yield "loud", self.at_full_scale()
        yield "batch", self.in_a_batch()
        if axis := self.longest_axis(version):
            short, *others = self.other_lengths(axis)
            yield (axis, "short"), self.at_lengths(axis, short)
            if first := chosen[axis, "short"]:
                start = first.calls[0][axis[0]].shape[axis[1]]
                others = [[start + step] for step in range(1, CONSECUTIVE)] + others
            for lengths in others:
                yield (axis, *lengths), self.at_lengths(axis, lengths)

    @property
    def caches(self) -> list[str]:
        """The outputs that are state. A decoder may rightly leave one of them empty."""
        return list(self.state.values())

    def after_a_long_time(self) -> list[Trial]:
        counts = {
            name: self.first[name] + np.array(LONG_COUNT, self.first[name].dtype)
            for name in self.state.keys() & self.first.keys()
            if self.first[name].dtype in (np.int32, np.int64, np.float64)
            and self.first[name].size <= 4
        }
        calls = [
            self.first | {n: np.asarray(a) for n, a in counts.items()},
            *[self.fed] * (CALLS - 1),
        ]
        return [Trial("a count past 2^24", calls, self.state)] if counts else []

    def at_full_scale(self) -> list[Trial]:
        """The same signs, as loud as audio can be, or as the feeds' own peak if that is more."""
        source = self.trial if self._audible else next(iter(self.with_a_signal()), None)
        if source is None:
            return []
        name = max(self.sounds, key=lambda name: self.signals[name].size)
        loudest = max(source.calls, key=lambda call: float(np.abs(call[name] * 1.0).sum()))
        signal = np.nan_to_num(loudest[name].astype(float), posinf=0, neginf=0)
        limit = max(32767 if loudest[name].dtype == np.int16 else 1, np.abs(signal).max())
        loud = np.clip(signal * limit / max(np.abs(signal).mean(), 1e-30), -limit, limit)
        call = self.first | loudest | {name: loud.astype(loudest[name].dtype)}
        return [Trial("full scale", [call])]

    def in_a_batch(self) -> list[Trial]:
        """Every dynamic axis of size 1 is doubled, since a state's may have another name."""
        feeds, axes = self._heard, dynamic_axes(self.model, self._heard)
        single = [(name, axis) for name, axis in axes if feeds[name].shape[axis] == 1]
        for name, axis in single:
            other = feeds[name] / 2 if _is_sound(name, feeds[name]) else feeds[name]
            feeds = feeds | {
                name: np.concatenate([feeds[name], other.astype(feeds[name].dtype)], axis)
            }
        return [Trial("a batch of two", [feeds])] if single else []

    def with_state_carried(self) -> list[Trial]:
        if not self.state or (self.trial.state and len(self.trial.calls) > 1):
            return []
        return [Trial("carried state", [self.first, *[self.fed] * (CALLS - 1)], self.state)]

    @property
    def is_silent(self) -> bool:
        """The feeds could hold a signal, and hold zeros, which most faults leave as they are."""
        return bool(self.sounds) and not self._audible

    def in_silence(self) -> list[Trial]:
        if not self._audible:
            return []
        name = max(self._audible, key=lambda name: self.signals[name].size)
        silent = [call | {name: np.zeros_like(call[name])} for call in self.trial.calls[:CALLS]]
        return [self.trial.but(silent, "silence")]

    def with_a_signal(self) -> list[Trial]:
        """For feeds that show little: silent ones, or those of a model that only decides."""
        kinds = [spec.dtype.kind for spec in output_specs(self.model).values() if spec.dtype]
        if not self.is_silent and (not kinds or "f" in kinds):
            return []
        names, draw = self.sounds, np.random.default_rng(0).standard_normal

        def noisy(call: Arrays, shaped: Callable[[np.ndarray], np.ndarray]) -> Arrays:
            peaks = {name: 8000 if call[name].dtype == np.int16 else 0.3 for name in names}
            noise = {name: peaks[name] * shaped(draw(call[name].shape)) for name in names}
            return call | {name: noise[name].astype(call[name].dtype) for name in names}

        shapes = (np.positive, np.exp) if names else ()  # features may have to be above zero
        calls = [self.first, *[self.fed] * (CALLS - 1)] if self.state else [self.first]
        return [
            Trial("a made-up signal", [noisy(call, shaped) for call in calls], self.state)
            for shaped in shapes
        ]

    @functools.cached_property
    def _audible(self) -> list[str]:
        return [name for name in self.sounds if any(call[name].any() for call in self.trial.calls)]

    def longest_axis(self, version: onnx.ModelProto) -> tuple[str, int] | None:
        """Among those that this version of the model leaves dynamic."""
        axes = [
            (name, axis) for name, axis in dynamic_axes(version, self.first) if name in self.signals
        ]
        return max(reversed(axes), key=self._size, default=None)

    def other_lengths(self, axis: tuple[str, int]) -> list[list[int]]:
        """A short length, the next one and a far one. Each has stand-ins, in case it is refused."""
        length, array = self._size(axis), self.first[axis[0]]
        if length <= 1:
            return [[2, 3]]
        short = [max(length // 16, 5), length // 4, length // 2, length - length // 3]
        far = [length + length // 3 + 1 if array.size > LONG else 3 * length + 1, 2 * length]
        if array.dtype.kind == "f" and array.size <= 2 * length and length >= 256:  # a waveform
            far.insert(0, max(far[0], FAR_SAMPLES))
        return [[n for n in some if 0 < n != length] for some in (short, [length + 1], far)]

    def at_lengths(self, axis: tuple[str, int], lengths: list[int]) -> Iterator[Trial]:
        for length in lengths:
            if length != self._heard[axis[0]].shape[axis[1]]:
                detail = f"size {length} on axis {axis[1]} of {axis[0]!r}"
                yield Trial(
                    OTHER_LENGTHS, [resized(self.model, self._heard, axis, length)], {}, detail
                )

    @functools.cached_property
    def _heard(self) -> Arrays:
        """The whole feeds of one call, which is not silent if any is not."""
        calls = (
            self.trial.calls
            if self._audible
            else [c for t in self.with_a_signal() for c in t.calls]
        )
        names = self._audible or list(self.signals)
        return self.first | next((c for c in calls if any(np.any(c.get(n)) for n in names)), {})

    def _size(self, axis: tuple[str, int]) -> int:
        return int(self.first[axis[0]].shape[axis[1]])


def branches(model: onnx.ModelProto) -> Iterator[dict[str, bool]]:
    """For each branch, the choices that lead into it. An If goes by its first output."""
    pending: list[tuple[onnx.GraphProto, dict[str, bool]]] = [(model.graph, {})]
    while pending:
        graph, choices = pending.pop()
        for node in graph.node:
            for side, inner in subgraphs(node):
                if operator(node) == "If":
                    yield (further := choices | {node.output[0]: side == "then_branch"})
                pending.append((inner, further if operator(node) == "If" else choices))


def with_branches_taken(model: onnx.ModelProto, choices: dict[str, bool]) -> onnx.ModelProto | None:
    """A copy whose Ifs always choose so. None if it lacks the last of them."""
    model, found = copy_of(model), set()
    for node in [node for graph in graphs(model) for node in graph.node]:
        if operator(node) == "If" and (name := node.output[0]) in choices:
            found.add(name)
            node.input[0] = f"{name}/chosen"
            choice = onnx.numpy_helper.from_array(np.array(choices[name]), node.input[0])
            model.graph.initializer.append(choice)
    return model if list(choices)[-1] in found else None


def _is_sound(name: str, array: np.ndarray) -> bool:
    """Audio or features. A float input that is called a mask may be a denoiser's gains."""
    is_gain = role_of(name, array) == "mask" and array.dtype.kind == "f"
    return (role_of(name, array) == "signal" or is_gain) and array.size > 4


def _state_of(model: onnx.ModelProto) -> dict[str, str]:
    try:
        return find_state(model)
    except InputError as error:
        logger.debug("No state is carried: %s", error)
        return {}
