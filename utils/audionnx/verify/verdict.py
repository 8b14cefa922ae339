"""What a check concludes. Every tool reports its result with this one type."""

from dataclasses import dataclass, field
from typing import Literal

from audionnx.core.errors import RuntimeFailure
from audionnx.core.state import Trial
from audionnx.verify.agreement import Difference

# From worst to best. "undecided" means that the evidence conflicts, and "no reference" that there
# was nothing to compare with. Only "matches" is a success.
Status = Literal["not checked", "fails", "differs", "undecided", "loads", "no reference", "matches"]


@dataclass(frozen=True)
class Verdict:
    """Whether a result is right: `against` what, `checked_on` what, and how close (`snr`).

    `outputs` has the difference in each output, and `trial` is the one that decided it.
    """

    verdict: Status
    reason: str
    against: str | None = None
    outputs: dict[str, Difference] = field(default_factory=dict, repr=False)
    checked_on: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    trial: Trial | None = field(default=None, repr=False, compare=False)
    failure: RuntimeFailure | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of_failure(cls, failure: RuntimeFailure) -> "Verdict":
        verdict: Status = "not checked" if failure.kind == "missing" else "fails"
        return cls(verdict, " ".join(str(failure).split()), failure=failure)

    @property
    def matches(self) -> bool:
        return self.verdict == "matches"

    @property
    def undecided(self) -> bool:
        """It ran, but whether its outputs are right could not be told."""
        return self.verdict in ("undecided", "no reference")

    @property
    def rank(self) -> int:
        """Higher is better."""
        return Status.__args__.index(self.verdict)  # type: ignore[attr-defined]

    @property
    def snr(self) -> float | None:
        """That of the worst output, if any was compared."""
        if self.verdict == "no reference":
            return None
        return min((output.snr for output in self.outputs.values()), default=None)

    @property
    def detail(self) -> str:
        if not self.matches or not self.checked_on:
            return self.reason
        *others, last = self.checked_on
        on = f"{', '.join(others)} and {last}" if others else last
        return f"{self.reason} Against: the original in {self.against}. On: {on}."

    def __str__(self) -> str:
        return f"{'undecided' if self.undecided else self.verdict}. {self.detail}"
