"""Compare one trial's results with a reference, and ask another runtime when that is not enough.

A second opinion is needed in two cases. A runtime that agrees with itself has shown nothing. And a
runtime that differs from the reference may be the one that is right.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from audionnx.core.signature import Arrays
from audionnx.core.state import Trial
from audionnx.verify.agreement import (
    MEASURED,
    Difference,
    Tolerance,
    column,
    difference,
    holds_a_number,
    is_finite,
    nan_share,
)
from audionnx.verify.reference import Implementation
from audionnx.verify.rounding import DRAWS, Rounding
from audionnx.verify.verdict import Status, Verdict

OPINION_CALLS = 6  # onnx.reference is too slow for a whole recording
TELLING_SNR = 20.0  # below this, a result that rounding excuses could be anything
REMARKABLE_SNR = 60.0
_ASK_THE_SOURCE = "Check it against the framework that it came from."


@dataclass(frozen=True)
class Results:
    """What one implementation gave for a trial's calls, from the call `start` on."""

    name: str
    family: str
    runs: Sequence[Arrays]
    start: int = 0

    def during(self, other: "Results") -> "Results":
        first = other.start - self.start
        return replace(self, runs=self.runs[first : first + len(other.runs)], start=other.start)


@dataclass
class TrialCheck:
    """Checks results of one trial. `roundings` are asked in turn until one can be measured."""

    trial: Trial
    implementations: Sequence[Implementation]
    tolerance: Tolerance
    outputs: Sequence[str]
    may_be_empty: Collection[str]
    equal_nan: bool
    roundings: Sequence[Rounding] = ()
    _better_reference: Implementation | None = None
    _confirmed_by: str | None = None

    @property
    def reference(self) -> Implementation | None:
        """The first that runs the trial. OpenVINO hides errors, so it only gives opinions."""
        usable = (one for one in self.implementations if one.family != "openvino")
        able = (one for one in usable if one.runs_as_declared(self.trial))
        return self._better_reference or next(able, None)

    def assess(self, got: Results) -> Verdict:
        if (source := self.reference) is None:
            reason = f"{got.name} runs it, but nothing else runs the original on these feeds."
            return Verdict("no reference", f"{reason} {_ASK_THE_SOURCE}")
        reference = Results(source.name, source.family, source.answer(self.trial).runs)
        found = self.compare(reference, got)
        if found.verdict == "differs":
            return self._unless_reference_is_wrong(found, got, reference)
        if found.matches and got.family == reference.family:
            return self._if_confirmed(found, reference)
        if found.matches:
            self._confirmed_by = self._confirmed_by or got.name
        return found

    def compare(self, wanted: Results, got: Results, tolerance: Tolerance | None = None) -> Verdict:
        """More of the model's rounding is measured only while a result seems too far off."""
        tolerance, got = tolerance or self.tolerance, got.during(wanted)
        calls = slice(wanted.start, wanted.start + len(wanted.runs))
        found: dict[str, Difference] = {}
        for draws in DRAWS if tolerance.is_measured else [0]:
            for name in self.outputs:
                if name in found and found[name].agree:
                    continue
                ours, theirs = column(wanted.runs, name), column(got.runs, name)
                spreads = (r.spread(self.trial, name, draws, calls, ours) for r in self.roundings)
                spread = next((s for s in spreads if s is not None), None) if draws else 0.0
                found[name] = difference(ours, theirs, tolerance, spread, equal_nan=self.equal_nan)
        return self._worded(found, wanted, got, tolerance)

    def _if_confirmed(self, found: Verdict, reference: Results) -> Verdict:
        """The reference has only agreed with itself. Does anything independent agree too?"""
        # The middle of a recording is less likely to be silent than its start.
        start = max(0, (len(reference.runs) - OPINION_CALLS) // 2)
        trusted_dissent, first_dissent = None, None
        for other, opinion in [] if self._confirmed_by else self._opinions(reference, start):
            if self._agree(opinion, reference):
                self._confirmed_by = None if trusted_dissent else other.name
                break
            if trusted_dissent and self._agree(trusted_dissent, opinion):
                wrong = self.compare(trusted_dissent, reference)
                return replace(wrong, reason=f"{wrong.reason} {other.name} agrees with that.")
            first_dissent = first_dissent or opinion
            if other.trusted:
                trusted_dissent = opinion
        if self._confirmed_by:
            return replace(found, against=f"{found.against}, confirmed by {self._confirmed_by}")
        if first_dissent:
            wrong = self.compare(first_dissent, reference)
            doubt = f"{wrong.reason} Nothing here shows which is right."
            return replace(found, verdict="undecided", reason=f"{doubt} {_ASK_THE_SOURCE}")
        reason = f"Only {reference.name} runs it, so nothing independent was compared."
        return replace(found, verdict="no reference", reason=f"{reason} {_ASK_THE_SOURCE}")

    def _unless_reference_is_wrong(
        self, found: Verdict, got: Results, reference: Results
    ) -> Verdict:
        """Before a runtime is blamed, a third implementation is asked."""
        wrong = [output for output in found.outputs.values() if not output.agree]
        start = min(output.first_chunk or 0 for output in wrong)
        for other, opinion in self._opinions(reference, start, besides=got.family):
            if self._agree(opinion, reference):
                break
            if not self._agree(opinion, got):
                continue
            note = f"{reference.name} is the odd one out: {other.name} sides with {got.name}."
            if not other.trusted or other.answer(self.trial).failure:
                doubt = f"{found.reason} But {note} Two runtimes can share a mistake."
                return replace(found, verdict="undecided", reason=f"{doubt} {_ASK_THE_SOURCE}")
            self._better_reference, self._confirmed_by = other, got.name
            again = self.compare(
                Results(other.name, other.family, other.answer(self.trial).runs), got
            )
            return replace(again, notes=(*again.notes, note))
        return found

    def _opinions(
        self, reference: Results, start: int, besides: str = ""
    ) -> Iterator[tuple[Implementation, Results]]:
        """What each other implementation gives for a few calls, from the reference's state."""
        part = self.trial
        if start or len(part.calls) > OPINION_CALLS:
            part = part.part(slice(start, start + OPINION_CALLS), reference.runs)
        asked = {reference.family, besides}
        for other in self.implementations:
            if other.family in asked or (outcome := other.answer(part)).failure:
                continue
            asked.add(other.family)
            opinion = Results(other.name, other.family, outcome.runs, start)
            if not _overflows(opinion, reference):
                yield other, opinion

    def _agree(self, opinion: Results, results: Results) -> bool:
        """Opinions are held to the model's rounding, unless the caller has allowed more."""
        tolerances = dict.fromkeys([self.tolerance, MEASURED])
        return any(self.compare(opinion, results, t).verdict != "differs" for t in tolerances)

    def _worded(
        self, found: dict[str, Difference], wanted: Results, got: Results, tolerance: Tolerance
    ) -> Verdict:
        wrong = [name for name in found if not found[name].agree]
        name = min(wrong or found, key=lambda name: found[name].snr)
        worst = found[name]
        level = f"an SNR of only {worst.snr:.0f} dB against {wanted.name}"
        if not worst.same_shape and any(r.moves_shapes(self.trial) for r in self.roundings):
            reason = f"The length of {name!r} differs, but rounding alone changes it too."
            return Verdict("undecided", f"{reason} Use other feeds.", wanted.name, found)
        is_spoiled = self.equal_nan and nan_share(column(wanted.runs, name))
        if wrong and is_spoiled and all(map(is_finite, column(got.runs, name))):
            reason = (
                f"It is finite, but the original's {name!r} holds NaN, so nothing was compared."
            )
            return Verdict("no reference", f"{reason} {_ASK_THE_SOURCE}", wanted.name, found)
        if wrong:
            is_numeric = worst.same_shape and worst.same_dtype and worst.max_error < float("inf")
            how = level if is_numeric else f"{worst.problem}, against {wanted.name}"
            if len(self.trial.calls) > 1:
                how += f", from chunk {wanted.start + (worst.first_chunk or 0)}"
            return Verdict("differs", f"In {got.name}, {name!r} has {how}.", wanted.name, found)
        if blank := why_nothing_was_compared(wanted.runs, found, self.may_be_empty):
            has_nan = any(nan_share(column(got.runs, name)) for name in found)
            status: Status = "undecided" if has_nan else "no reference"
            return Verdict(status, f"{blank} Use other feeds.", wanted.name, found)
        if tolerance.is_measured and worst.snr < TELLING_SNR:
            reason = (
                f"In {got.name}, {name!r} has {level}, but the model's own rounding moves it as "
                "much, so a fault could hide there. Use other feeds, or judge it by its task."
            )
            return Verdict("undecided", reason, wanted.name, found)
        reason = f"It agrees {tolerance}."
        if tolerance.is_measured and worst.snr < REMARKABLE_SNR:
            reason += f" For {name!r} that is only {worst.snr:.0f} dB."
        return Verdict("matches", reason, wanted.name, found)


def why_nothing_was_compared(
    runs: Sequence[Arrays], outputs: Collection[str], may_be_empty: Collection[str]
) -> str | None:
    """Two results that are empty or NaN are equal without showing anything."""
    for name in outputs:
        values = column(runs, name)
        if share := nan_share(values):
            return f"In the original too, {share:.0%} of {name!r} is NaN. Ask diagnose why."
        if name not in may_be_empty and not any(map(holds_a_number, values)):
            return f"The original's {name!r} is empty or infinite, so it was not compared."
    return None


def _overflows(opinion: Results, reference: Results) -> bool:
    """Whether it is not finite where the reference is. Two that overflow alike outvote nobody."""
    for got, wanted in zip(opinion.runs, reference.during(opinion).runs, strict=True):
        if any(is_finite(wanted[name]) and not is_finite(got[name]) for name in got):
            return True
    return False
