"""What `rewrite` hands back."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx

from audionnx.core.report import Block, Field, Report, Table
from audionnx.verify.verdict import Verdict

NOT_RUN = Verdict("not checked", "The model was not run.")


@dataclass(frozen=True)
class Applied:
    """A rule that changed the model, and the nodes that it replaced."""

    rule: str
    summary: str
    nodes: list[str]


@dataclass(frozen=True)
class Blocker:
    """Something that still stands in the target's way. `node` is None if no one node is."""

    node: str | None
    operator: str | None
    reason: str


def blocker_rows(remaining: list[Blocker], check: Verdict) -> list[tuple[str, str, str]]:
    """A table's rows, without the one that would only repeat the check."""
    shown = [b for b in remaining if b.node or b.reason != check.detail]
    return [(b.node or "the model", b.operator or "", b.reason) for b in shown]


@dataclass(frozen=True)
class Rewritten(Report):
    """A rewritten model, what was done to it, what still blocks it, and how it was checked."""

    model: onnx.ModelProto = field(repr=False)
    applied: list[Applied]
    remaining: list[Blocker]
    check: Verdict = NOT_RUN
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Nothing is known to be wrong. Only `verified` says that the outputs were compared."""
        return not self.remaining

    @property
    def verified(self) -> bool:
        """The target ran the model on the feeds, and gave the original's outputs."""
        return self.check.verdict == "matches"

    def blocks(self) -> Iterator[Block]:
        if self.applied:
            rows = [(rule.rule, len(rule.nodes), rule.summary) for rule in self.applied]
            yield Table(["rule applied", "places", "what it does"], rows)
        else:
            yield Field("Applied", "nothing")
        if lines := blocker_rows(self.remaining, self.check):
            yield Table(["still blocked by", "operator", "why"], lines[:10])
            if len(lines) > 10:
                yield f"`remaining` holds {len(lines) - 10} more."
        yield Field("Check", self.check)
        for note in self.notes:
            yield Field("Note", note)
