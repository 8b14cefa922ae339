"""Find the nearest input length that works, by trying lengths."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from audionnx.core.inputs import dynamic_axes, is_state, resized
from audionnx.core.signature import Arrays, input_specs
from audionnx.tools.diagnose.case import Case
from audionnx.tools.diagnose.hypothesis import Hypothesis
from audionnx.tools.diagnose.lineage import Size, clashing
from audionnx.verify.trace import Trace

LONGEST = 1 << 22
# A search stops after this much work, counted in numbers computed, so that its answer does not
# depend on the machine. Starting a node costs about as much as computing this many numbers.
BUDGET, COST_OF_A_STEP = 2e9, 8000


class Lengths:
    """A search along one free axis: the one where `end` lies, or else the longest there is.

    Each search gives None if nothing that it tried works, or if its budget runs out.
    """

    def __init__(
        self, case: Case, end: Size | None = None, is_good: Callable[[Arrays], bool] | None = None
    ) -> None:
        self.case, self._test = case, is_good
        self._free = dynamic_axes(case.model, case.feeds)
        chosen = max(self._free[::-1], key=self._size, default=None)
        if end and end.is_axis and end.value.is_input:
            chosen = (end.value.name, end.index)
        self.axis = chosen if chosen in self._free else None
        self.length = self._size(self.axis) if self.axis else 0
        self._works = {self.length: False}
        self._spent = 0.0

    @property
    def is_time(self) -> bool:
        """The axis is its input's only free one, the batch aside, so it can hardly be features."""
        return self.axis is not None and all(
            axis in (0, self.axis[1]) for name, axis in self._free if name == self.axis[0]
        )

    def is_periodic(self, length: int) -> bool:
        """Twice a length that works works too, though the next one up does not."""
        return self.allows_twice(length) and not all(
            map(self._is_good, (length + 1, 2 * length - 1, 3 * length // 2 + 1))
        )

    def allows_twice(self, length: int) -> bool:
        return 2 * length <= LONGEST and self._is_good(2 * length)

    def advise(self, found: Hypothesis, length: int | None) -> Hypothesis:
        """`found`, with the length that was found added to its fix."""
        if length is None or self.axis is None:
            return found
        self.case.working_feeds = self.feeds_at(length)
        advice = (
            f"The nearest length found to work is {length} on axis {self.axis[1]} of "
            f"{self.axis[0]!r}, which has {self.length}."
        )
        if any(map(is_state, input_specs(self.case.model).values())):
            advice += " But a streaming model may be right only at its authors' chunk size."
        return found.but(fix=f"{found.fix} {advice}", nearest_length=length)

    def longer(self, limit: int = LONGEST) -> int | None:
        return self._first(1 << power for power in range(23) if self.length < 1 << power <= limit)

    def shorter(self) -> int | None:
        return self._first(1 << power for power in range(22, -1, -1) if 1 << power < self.length)

    def nearby(self, stride: int = 1, multiple: int = 1, reach: int = 160) -> int | None:
        """For faults that come and go with the length. About `stride` samples make a frame."""
        close = itertools.takewhile(lambda _: self._spent < 0.15 * BUDGET, self._around(1, reach))
        units = (multiple, *(stride << power for power in range(8)), *(1 << p for p in range(13)))
        rounded = {(self.length // unit + up) * unit for unit in units for up in (0, 1)}
        further = sorted({*self._around(stride, reach // 4), *rounded}, key=self._distance)
        found = self._first(itertools.chain(close, further))
        if found is None:
            return None
        mirrored = self._first([2 * self.length - found])
        return min(found, mirrored or found, key=self._distance)

    def reaching(self, size: Size, wanted: int) -> int | None:
        """The nearest length at which `size`, which grows with the length, becomes `wanted`."""
        growing = size.number < wanted

        def has_arrived(length: int) -> bool:
            steps = self._trace(length).steps
            seen = (v for s in steps for v in (*s.inputs, *s.outputs) if v)
            value = next((v for v in seen if v.name == size.value.name), None)
            if value is None or len(value.shape) != len(size.value.shape):
                return True  # something earlier fails, so this is too far
            number = Size(value, size.index, size.is_axis).number
            return number >= wanted if growing else number <= wanted

        far = self.length * 2 + 1 if growing else 0
        while self.axis and growing and far < LONGEST and not has_arrived(far):
            far *= 2
        return self._first([edge(self.length, far, has_arrived)]) if self.axis else None

    def _first(self, candidates: Iterable[int]) -> int | None:
        for length in (n for n in candidates if self.axis and 0 < n <= LONGEST):
            if self._is_good(length):
                low, high = sorted((length, self.length))
                failed = [n for n, works in self._works.items() if not works and low <= n <= high]
                return edge(max(failed, key=self._distance), length, self._is_good)
        return None

    def _is_good(self, length: int) -> bool:
        if length not in self._works:
            self._trace(length)
        return self._works[length]

    def _trace(self, length: int) -> Trace:
        trace = self.case.tracer.trace(self.feeds_at(length)) if self._spent < BUDGET else Trace()
        sizes = (math.prod(value.shape) for step in trace.steps for value in step.outputs)
        self._spent += 100 * COST_OF_A_STEP + COST_OF_A_STEP * len(trace.steps) + sum(sizes)
        emptied = [v for v in trace.results.values() if 0 in v.shape]
        is_empty = len(emptied) == len(trace.results)
        self._works[length] = trace.complete and not trace.failures and not is_empty
        self._works[length] &= not self._is_luck(trace)
        if self._test and self._works[length]:
            self._works[length] = self._test(self.feeds_at(length))
        return trace

    def _is_luck(self, trace: Trace) -> bool:
        """Sizes that still clash run all the same if one of them is 1, by broadcasting."""
        shapes, failed = trace.shapes, self.case.failing_step
        return any(
            shapes.get(a.value.name, ())[a.index :][:1]
            != shapes.get(b.value.name, ())[b.index :][:1]
            for a, b in (clashing(failed) if failed else ())
            if a.is_axis and b.is_axis
        )

    def feeds_at(self, length: int) -> Arrays:
        assert self.axis
        return resized(self.case.model, self.case.feeds, self.axis, length)

    def _around(self, stride: int, count: int) -> Iterator[int]:
        for distance in range(stride, stride * count + 1, stride):
            yield from (self.length + distance, self.length - distance)

    def _size(self, axis: tuple[str, int]) -> int:
        return int(self.case.feeds[axis[0]].shape[axis[1]])

    def _distance(self, length: int) -> tuple[int, int]:
        return abs(length - self.length), -length  # padding loses nothing, so it wins a tie


def edge(no: int, yes: int, test: Callable[[int], bool]) -> int:
    """The number nearest to `no` that passes the test, by halving."""
    while abs(yes - no) > 1:
        middle = (yes + no) // 2
        no, yes = (no, middle) if test(middle) else (middle, yes)
    return yes
