"""Search for the fewest nodes that must stay in float32."""

import contextlib
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from audionnx.core.errors import RuntimeFailure
from audionnx.tools.precision.half import Float16
from audionnx.tools.precision.integer import Int8
from audionnx.tools.precision.measure import Extremes, Meter, decibels
from audionnx.verify.bisect import fewest
from audionnx.verify.verdict import Verdict

GROUPS = 32  # how many runs are spent on ranking the nodes
FEW = 3  # up to this many kept nodes keep their float32 weights too


class _OutOfTries(Exception):
    pass


class Search:
    """Builds and measures each mixture of converted and kept nodes once. `tick` counts them."""

    def __init__(
        self, converter: Float16 | Int8, meter: Meter, runtime: str, tick: Callable[[], object]
    ) -> None:
        self.converter, self.meter, self.runtime, self._tick = converter, meter, runtime, tick
        self.extremes = Extremes(meter) if isinstance(converter, Float16) else None
        self.on_feeds: dict[frozenset[str], Verdict] = {}  # by the nodes that were kept
        self.stopped_early = False
        self._scores: dict[tuple[frozenset[str], frozenset[str]], float] = {}

    def score(self, kept: Collection[str], packed: Collection[str] = ()) -> float:
        """The SNR in the runtime. For float16, it is the lowest of that, the SNR with every result
        rounded, and the target plus what it has to spare on silence and at full scale."""
        if (key := (frozenset(kept), frozenset(packed))) not in self._scores:
            self._tick()
            self.on_feeds[key[0]] = verdict = self._check(kept, packed)
            snr = decibels(verdict)
            if verdict.matches and self.extremes and isinstance(self.converter, Float16):
                margin = self.extremes.margin(self.converter.build(kept, strict=True))
                snr = min(snr, self.meter.target + margin)
            self._scores[key] = snr
        return self._scores[key]

    def failure(self, kept: Collection[str]) -> RuntimeFailure | None:
        """What the runtime said, if this mixture was tried and it failed."""
        verdict = self.on_feeds.get(frozenset(kept))
        return verdict.failure if verdict else None

    def _check(self, kept: Collection[str], packed: Collection[str]) -> Verdict:
        if isinstance(self.converter, Int8):
            return self.meter.check(self.converter.build(kept, packed), self.runtime)
        strict = self.meter.check(self.converter.build(kept, strict=True))
        if not strict.matches:
            return replace(strict, failure=None)  # it is not the user's runtime that failed
        return min(self.meter.check(self.converter.build(kept), self.runtime), strict, key=decibels)

    def nodes_to_keep(self) -> tuple[list[str], list[str]]:
        """Those nodes, and those of them whose weights can be int8 all the same."""
        ranked, score, target = self._by_harm(), self.score, self.meter.target
        if isinstance(self.converter, Float16) or score(ranked[:FEW]) >= target:
            return self._fewest(ranked, lambda some: score(some) >= target), []
        # The loss is spread out, and keeping many nodes' weights would keep most of the file.
        # 1 dB is left for the integer arithmetic.
        whole = self._fewest(ranked, lambda some: score(ranked, {*ranked} - {*some}) >= target + 1)
        rest = [name for name in ranked if name not in whole]
        packed = self._fewest(rest, lambda some: score(whole + some, some) >= target)
        return [name for name in ranked if name in whole or name in packed], packed

    def _by_harm(self) -> list[str]:
        """The nodes that do most harm when converted alone come first. Many are tried in groups."""
        nodes = self.converter.candidates
        size = math.ceil(len(nodes) / GROUPS)
        groups = [nodes[start : start + size] for start in range(0, len(nodes), size)]
        groups.sort(key=lambda group: self.score(set(nodes).difference(group)))
        return [name for group in groups for name in group]

    def _fewest(self, nodes: Sequence[str], is_enough: Callable[[list[str]], bool]) -> list[str]:
        """The smallest set that was measured to be enough. Rounding errors can cancel in others."""
        # A large model is slow to try. Counting bytes, not seconds, gives every machine one result.
        tries = max(14, min(120, 400_000_000 // self.converter.source.whole.ByteSize()))
        answers = {frozenset(nodes): True}

        def ask(some: list[str]) -> bool:
            if frozenset(some) not in answers:
                if len(answers) > tries:
                    self.stopped_early = True
                    raise _OutOfTries
                answers[frozenset(some)] = is_enough(some)
            return answers[frozenset(some)]

        with contextlib.suppress(_OutOfTries):
            fewest(nodes, ask)
        best = min((some for some, enough in answers.items() if enough), key=len)
        return [name for name in nodes if name in best]
