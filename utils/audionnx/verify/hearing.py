"""Choose the reference for one trial, and notice when the reference is the odd one out."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from audionnx.graph.signature import Arrays
from audionnx.runtimes.trials import Trial
from audionnx.verify.agreement import (
    MEASURED,
    Difference,
    Tolerance,
    difference,
    holds_a_number,
    is_finite,
    nan_share,
)
from audionnx.verify.reference import Witness
from audionnx.verify.rounding import Rounding, column
from audionnx.verify.verdict import Verdict

DRAWS = (0, 2, 8)  # more of the model's rounding is measured only while a result seems too far
OPINION_CALLS = 6  # onnx.reference is too slow for a whole recording
TELLING_SNR = 20.0  # below this, a result that rounding excuses could be anything
REMARKABLE_SNR = 60.0
_ASK_THE_SOURCE = "Check it against the framework that it came from."


@dataclass(frozen=True)
class Account:
    """What one implementation gave for a trial's calls, from the call `start` on."""

    name: str
    family: str
    runs: Sequence[Arrays]
    start: int = 0

    def during(self, other: "Account") -> "Account":
        first = other.start - self.start
        return replace(self, runs=self.runs[first : first + len(other.runs)], start=other.start)


class Hearing:
    """Judges accounts of one trial. `roundings` are asked in turn until one can be measured."""

    def __init__(
        self,
        trial: Trial,
        witnesses: Sequence[Witness],
        tolerance: Tolerance,
        outputs: Sequence[str],
        equal_nan: bool,
    ) -> None:
        self.trial, self.witnesses, self.tolerance = trial, witnesses, tolerance
        self.outputs, self.equal_nan = outputs, equal_nan
        self.roundings: Sequence[Rounding] = ()
        self.may_be_empty: Collection[str] = ()
        self._overruled_by: Witness | None = None
        self._confirmed_by: str | None = None

    @property
    def reference(self) -> Witness | None:
        """The first that runs the trial. OpenVINO hides errors, so it only gives opinions."""
        able = (
            w for w in self.witnesses if w.family != "openvino" and not w.answer(self.trial).failure
        )
        return self._overruled_by or next(able, None)

    def assess(self, account: Account) -> Verdict:
        if (witness := self.reference) is None:
            reason = f"{account.name} runs it, but nothing else runs the original on these feeds."
            return Verdict("undecided", f"{reason} {_ASK_THE_SOURCE}", lacks_reference=True)
        reference = Account(witness.name, witness.family, witness.answer(self.trial).runs)
        found = self.compare(reference, account)
        if found.status == "differs":
            return self._unless_reference_is_odd(found, account, reference)
        if found.matches and account.family == reference.family:
            return self._if_confirmed(found, reference)
        if found.matches:
            self._confirmed_by = self._confirmed_by or account.name
        return found

    def compare(self, wanted: Account, got: Account, tolerance: Tolerance | None = None) -> Verdict:
        tolerance, got = tolerance or self.tolerance, got.during(wanted)
        span = slice(wanted.start, wanted.start + len(wanted.runs))
        found: dict[str, Difference] = {}
        for count in DRAWS if tolerance.is_measured else DRAWS[:1]:
            for output in self.outputs:
                if output not in found or not found[output].agree:
                    ours, theirs = column(wanted.runs, output), column(got.runs, output)
                    spreads = (
                        r.spread(self.trial, output, count, span, ours) for r in self.roundings
                    )
                    spread = next((s for s in spreads if s is not None), None) if count else 0.0
                    found[output] = difference(
                        ours, theirs, tolerance, spread, equal_nan=self.equal_nan
                    )
            if all(output.agree for output in found.values()):
                break
        return self._worded(found, wanted, got, tolerance)

    def _if_confirmed(self, found: Verdict, reference: Account) -> Verdict:
        """A runtime that agrees with itself has shown nothing, until another agrees too."""
        # The middle of a recording is less likely to be silent than its start.
        start = max(0, (len(reference.runs) - OPINION_CALLS) // 2)
        objections: list[tuple[Witness, Account, Verdict]] = []
        for witness, opinion in self._opinions(reference, start) if not self._confirmed_by else ():
            if _overflows(opinion, reference):
                continue
            if self._sides_with(opinion, reference):
                if not any(objector.trusted for objector, *_ in objections):
                    self._confirmed_by = witness.name
                break
            for objector, objection, verdict in objections:
                if objector.trusted and self._sides_with(objection, opinion):
                    return replace(
                        verdict, reason=f"{verdict.reason} {witness.name} agrees with that."
                    )
            objections.append((witness, opinion, self.compare(opinion, reference)))
        if self._confirmed_by:
            return replace(found, against=f"{found.against}, confirmed by {self._confirmed_by}")
        if objections:
            doubt = f"{objections[0][2].reason} Nothing here shows which is right."
            return replace(found, status="undecided", reason=f"{doubt} {_ASK_THE_SOURCE}")
        reason = f"Only {reference.name} runs it, so nothing independent was compared."
        return replace(
            found, status="undecided", reason=f"{reason} {_ASK_THE_SOURCE}", lacks_reference=True
        )

    def _unless_reference_is_odd(
        self, found: Verdict, account: Account, reference: Account
    ) -> Verdict:
        """Before a runtime is blamed, a third implementation is asked to take a side."""
        if any(output.problem == "NaN or Inf" for output in found.outputs.values()):
            return found  # two runtimes that overflow alike do not outvote a finite result
        start = min(
            output.first_chunk or 0 for output in found.outputs.values() if not output.agree
        )
        for witness, opinion in self._opinions(reference, start, besides=account.family):
            if self._sides_with(opinion, reference):
                break
            if self._sides_with(opinion, account):
                note = (
                    f"{reference.name} is the odd one out: "
                    f"{witness.name} sides with {account.name}."
                )
                whole = witness.answer(self.trial) if witness.trusted else None
                if whole is None or whole.failure:
                    doubt = f"{found.reason} But {note} Two runtimes can share a mistake."
                    return replace(found, status="undecided", reason=f"{doubt} {_ASK_THE_SOURCE}")
                self._overruled_by, self._confirmed_by = witness, account.name
                again = self.compare(Account(witness.name, witness.family, whole.runs), account)
                return replace(again, notes=(*again.notes, note))
        return found

    def _opinions(
        self, reference: Account, start: int, besides: str = ""
    ) -> Iterator[tuple[Witness, Account]]:
        """What each other implementation gives for a few calls, from the reference's state."""
        part = self.trial
        if start or len(part.calls) > OPINION_CALLS:
            part = part.part(slice(start, start + OPINION_CALLS), reference.runs)
        asked = {reference.family, besides}
        for witness in self.witnesses:
            if witness.family not in asked and not (outcome := witness.answer(part)).failure:
                asked.add(witness.family)
                yield witness, Account(witness.name, witness.family, outcome.runs, start)

    def _sides_with(self, opinion: Account, account: Account) -> bool:
        """Witnesses are held to the model's rounding, unless the caller has allowed more."""
        tolerances = dict.fromkeys([self.tolerance, MEASURED])
        return any(self.compare(opinion, account, t).status != "differs" for t in tolerances)

    def _worded(
        self, found: dict[str, Difference], wanted: Account, got: Account, tolerance: Tolerance
    ) -> Verdict:
        wrong = [output for output in found if not found[output].agree]
        output = min(wrong or found, key=lambda output: found[output].snr)
        worst = found[output]
        level = f"an SNR of only {worst.snr:.0f} dB against {wanted.name}"
        verdict = Verdict("matches", f"It agrees {tolerance}.", wanted.name, found)
        if not worst.same_shape and any(r.moves_shapes(self.trial) for r in self.roundings):
            reason = f"The length of {output!r} differs, but rounding alone changes it too."
            return replace(verdict, status="undecided", reason=f"{reason} Use other feeds.")
        if wrong:
            how = f"{worst.problem}, against {wanted.name}"
            if worst.same_shape and worst.same_dtype and worst.max_error < float("inf"):
                how = level
            if len(self.trial.calls) > 1:
                how += f", from chunk {wanted.start + (worst.first_chunk or 0)}"
            return replace(
                verdict, status="differs", reason=f"In {got.name}, {output!r} has {how}."
            )
        for name in found:
            values = column(wanted.runs, name)
            if share := nan_share(values):
                reason = f"In the original too, {share:.0%} of {name!r} is NaN. Ask diagnose why."
            elif name not in self.may_be_empty and not any(map(holds_a_number, values)):
                reason = f"The original's {name!r} is empty or infinite, so it was not compared."
            else:
                continue
            advice = f"{reason} Use other feeds."
            return replace(verdict, status="undecided", reason=advice, lacks_reference=True)
        if tolerance.is_measured and worst.snr < TELLING_SNR:
            reason = (
                f"In {got.name}, {output!r} has {level}, but the model's own rounding moves it as "
                "much, so a fault could hide there. Use other feeds, or judge it by its task."
            )
            return replace(verdict, status="undecided", reason=reason)
        if tolerance.is_measured and worst.snr < REMARKABLE_SNR:
            return replace(
                verdict, reason=f"{verdict.reason} For {output!r} that is only {worst.snr:.0f} dB."
            )
        return verdict


def _overflows(opinion: Account, reference: Account) -> bool:
    """Whether it is not finite where the reference is. It then says nothing of that result."""
    pairs = zip(opinion.runs, reference.during(opinion).runs, strict=True)
    return any(
        is_finite(wanted[name]) > is_finite(got[name]) for got, wanted in pairs for name in got
    )
