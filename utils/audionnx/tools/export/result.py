"""What `export` hands back."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx

from audionnx.core.report import Block, Field, Report
from audionnx.verify.verdict import Verdict


@dataclass(frozen=True)
class Exported(Report):
    """The best file that was found, or None, and what it took. Rely on it only if `verified`.

    `tried` says why each other way of exporting was given up.
    """

    model: onnx.ModelProto | None = field(repr=False)
    check: Verdict
    applied: list[str] = field(default_factory=list)
    remaining: list[str] = field(default_factory=list)
    state: dict[str, str] = field(default_factory=dict)
    tried: dict[str, str] = field(default_factory=dict)

    @property
    def verified(self) -> bool:
        """ONNX Runtime gave PyTorch's outputs on every input tried, and no doubt is left."""
        return self.check.matches

    def blocks(self) -> Iterator[Block]:
        yield Field("Verified", "yes" if self.verified else "no")
        yield from (Field("Applied", step) for step in self.applied)
        if self.verified:
            yield Field("Check", self.check)
        else:
            yield from (Field("Remaining", problem) for problem in self.remaining)
            yield from (Field(f"Tried {route}", why) for route, why in self.tried.items())
        yield from (Field("Note", note) for note in self.check.notes)
