"""What `repair` hands back."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from audionnx.core.files import PathLike
from audionnx.core.report import Block, Field, Report, Table
from audionnx.tools.repair.folder import Script, write_folder
from audionnx.tools.rewrite.result import Applied, Blocker, blocker_rows
from audionnx.verify.verdict import Verdict


@dataclass(frozen=True)
class Repaired(Report):
    """A model for one runtime, with what was done to it, what was guessed and what is left.

    `facts` are the sizes and values now fixed in the model, which you stated or fed it. `assumed`
    are the guesses, in the model or in its script. `warnings` are signs that it is fed wrongly.
    `source` names the original.
    """

    model: onnx.ModelProto = field(repr=False)
    target: str
    applied: list[Applied]
    facts: list[str]
    assumed: list[str]
    remaining: list[Blocker]
    check: Verdict
    warnings: list[str]
    notes: list[str]
    script: Script = field(repr=False)
    source: str = field(default="", kw_only=True)

    @property
    def verified(self) -> bool:
        """The target gave the original's outputs, and nothing was guessed."""
        return self.check.verdict == "matches" and not self.assumed

    @property
    def undecided(self) -> bool:
        """The target runs it, but on a guess, or with outputs that could not be checked."""
        return self.check.undecided or (self.check.verdict == "matches" and not self.verified)

    def save(self, folder: PathLike) -> Path:
        """Write the model, a README, vectors from the original and `run_model.py`.

        No file is ever replaced. docs/repair.md describes the folder.
        """
        return write_folder(
            folder, self.model, self.script, self.source, self._repr_markdown_(), self.doubts()
        )

    def doubts(self) -> list[str]:
        """What the saved script prints at every run."""
        doubts = [f"Assumed: {guess}" for guess in self.assumed]
        doubts += [f"Warning: {warning}" for warning in self.warnings]
        if self.check.verdict != "matches":
            doubts.insert(0, f"Not verified: {self.check}")
        return doubts

    def blocks(self) -> Iterator[Block]:
        if self.verified:
            yield Field("Result", f"verified in {self.target}{', but:' * bool(self.warnings)}")
        elif self.undecided:
            yield Field("Result", f"undecided. It runs in {self.target}, but is not verified.")
        else:
            yield Field("Result", f"not repaired for {self.target}")
        yield from (Field("Warning", warning) for warning in self.warnings)
        yield from (Field("Assumed", guess) for guess in self.assumed)
        if self.applied:
            yield Table(["applied", "what it does"], [(a.rule, a.summary) for a in self.applied])
        else:
            yield Field("Applied", "nothing")
        yield Field("Fixed in the model", "; ".join(self.facts) or "nothing")
        if self.script.waveform and not self.script.unknown:
            yield Field("A recording", self.script.waveform)
        if rows := blocker_rows(self.remaining, self.check):
            yield Table(["still blocked by", "operator", "why"], rows[:10])
        yield Field("Check, given those guesses" if self.assumed else "Check", self.check)
        yield from (Field("Note", note) for note in self.notes)
