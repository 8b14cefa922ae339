"""A hypothesis says what is wrong and what change would cure it. One loop tests them all.

The files in `causes` only propose hypotheses. `best_of` tries their changes, and ranks them.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from audionnx.tools.diagnose.case import Case, Change
from audionnx.tools.diagnose.result import Diagnosis, Hop, name_of, sentence
from audionnx.verify.trace import Step, Value

MAX_TRIES = 24  # for one hypothesis


@dataclass(frozen=True)
class Hypothesis:
    """One possible cause, in the words that the user will read."""

    kind: str
    cause: str
    fix: str
    path: Sequence[Value] = ()  # from the failure back to the origin
    changes: Iterable[Change] = ()  # forms of the fix, of which one must cure
    step: Step | None = None  # where the fault shows
    origin: str | None = None  # where there is no path
    is_guess: bool = False  # nothing speaks for it unless its change cures
    has_rivals: bool = False  # the search goes on after its cure
    holds: Callable[[Change], bool] = lambda cure: True  # what else must be so, if it is true
    weight: int = 1  # decides between those that cure and hold
    certain: bool = True
    evidence: Sequence[str] = ()
    candidates: Sequence[str] = ()
    facts: Sequence[str] = ()
    nearest_length: int | None = None
    notebook: str | None = None
    stage: str | None = None

    @property
    def blamed(self) -> str | None:
        return name_of(self.path[-1]) if self.path else self.origin

    def but(self, *evidence: str, **fields: Any) -> "Hypothesis":
        """A copy with more evidence, and with these fields changed."""
        return dataclasses.replace(self, evidence=[*self.evidence, *evidence], **fields)


@dataclass(frozen=True)
class Tested:
    hypothesis: Hypothesis
    cure: Change | None
    holds: bool


def best_of(case: Case, hypotheses: Iterable[Hypothesis]) -> Diagnosis:
    """Test each hypothesis in turn. At least one must be no guess. The earlier wins a tie."""
    results = []
    for hypothesis in hypotheses:
        changes = itertools.islice(hypothesis.changes, MAX_TRIES)
        cure = next(filter(case.is_cured_by, changes), None)
        if cure or not hypothesis.is_guess:
            results.append(Tested(hypothesis, cure, bool(cure and hypothesis.holds(cure))))
        if cure and not hypothesis.has_rivals:
            break
    best, *others = sorted(results, key=_rank, reverse=True)
    return _diagnosis(best, others)


def at(step: Step, kind: str, cause: str, fix: str, **more: Any) -> Hypothesis:
    """A fault that starts in the very node where it shows."""
    return Hypothesis(kind, cause, fix, step=step, origin=step.name, **more)


def _rank(result: Tested) -> tuple[bool, bool, int]:
    return result.cure is not None, result.holds, result.hypothesis.weight if result.holds else 0


def _diagnosis(best: Tested, others: list[Tested]) -> Diagnosis:
    chosen = best.hypothesis
    rivals, doubts = dict[str | None, str](), list[str]()
    for other in others:
        name = other.hypothesis.blamed
        if other.cure and name != chosen.blamed and (other.holds or not best.holds):
            rivals.setdefault(name, f"{name!r}: it also runs {other.cure.how}")
        elif other.cure and not other.holds and not doubts:
            doubts.append(f"It also runs {other.cure.how}, but not at other lengths.")
    if best.cure and not best.holds:
        doubts.append("That cure fails at other lengths, so it may only hide the cause.")
    candidates = [*chosen.candidates, *rivals.values()]
    trail = [Hop.of(value) for value in dict.fromkeys(reversed(chosen.path))]
    if chosen.step and chosen.blamed and chosen.step.name not in [hop.name for hop in trail[-1:]]:
        trail.append(Hop.of(chosen.step))
    return Diagnosis(
        chosen.kind,
        sentence(chosen.cause),
        chosen.fix,
        chosen.blamed,
        chosen.step.name if chosen.step else None,
        trail,
        chosen.stage,
        notebook=chosen.notebook,
        nearest_length=chosen.nearest_length,
        certain=chosen.certain and best.holds and not candidates,
        evidence=[*chosen.evidence, *doubts],
        tested=f"It runs {best.cure.how}." if best.cure else None,
        candidates=candidates,
        facts=list(chosen.facts),
    )
