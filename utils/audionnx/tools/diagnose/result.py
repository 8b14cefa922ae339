"""What `diagnose` returns."""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from audionnx.core.report import Block, Field, Report, Table, shape_text
from audionnx.core.runtimes import RUNTIMES
from audionnx.verify.messages import parse
from audionnx.verify.trace import Step, Value

_KINDS_BY_NOTEBOOK = {
    "02_load_and_inspect": "bad_file version wrong_feed",
    "04_set_input_shapes": "needs_facts",
    "05_stream_an_lstm": "wrong_state",
    "03_export_your_own_pytorch_model": "baked_size training_mode",
    "11_compare_runtimes": "undecided",
    "09_errors_while_loading": "invalid_graph missing_operator type_clash stale_shapes "
    "if_ranks refused crash killed hang optimiser wrong_result",
    "10_errors_while_running": "too_short too_long wrong_length wrong_value index branches "
    "bad_size not_finite second_run unknown",
}
NOTEBOOKS = {kind: name for name, kinds in _KINDS_BY_NOTEBOOK.items() for kind in kinds.split()}
_NOTEBOOKS_BY_OPERATOR = {
    r"Sequence|^Loop$": "12_loops_and_sequences",
    r"RFFT|Complex|^(Real|Imag)$": "15_convert_from_tensorflow",
    r"STFT|DFT|Col2Im": "14_the_stft",
}
SHOWN_HOPS = 24


@dataclass(frozen=True)
class Hop:
    """One stop on a trail: an input, a constant or a node, and the tensor that it gave."""

    name: str
    op: str
    dtype: str = ""
    shape: tuple[int, ...] | None = None
    values: str = ""

    @classmethod
    def of(cls, stop: Value | Step) -> "Hop":
        if isinstance(stop, Step):
            return cls(stop.name, stop.op, values="fails" if stop.problem else "")
        op = stop.step.op if stop.step else "constant" if stop.constant else "input"
        return cls(name_of(stop), op, stop.dtype, stop.shape, contents(stop))

    @property
    def tensor(self) -> str:
        return "" if self.shape is None else f"{self.dtype} {shape_text(self.shape)}"


@dataclass(frozen=True)
class Diagnosis(Report):
    """Why a model fails. docs/diagnose.md describes each field.

    An unnamed node goes by the name of its first output. `trail` runs from the origin to the
    failure. `certain` is true only if the fix was applied, the failure went, and no change to
    another suspect cured it too.
    """

    kind: str
    cause: str = ""
    fix: str = ""
    origin: str | None = None
    failing_node: str | None = None
    trail: list[Hop] = field(default_factory=list)
    stage: str | None = None
    runtime: str = ""
    notebook: str | None = None
    nearest_length: int | None = None
    certain: bool = True
    made_up_feeds: bool = False
    message: str = ""
    evidence: list[str] = field(default_factory=list)
    tested: str | None = None
    candidates: list[str] = field(default_factory=list)
    checked: str | None = None
    facts: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.kind == "ok"

    @property
    def undecided(self) -> bool:
        """It ran, but whether its results are right could not be told."""
        return self.kind == "undecided"

    def but(self, *evidence: str, **changes: Any) -> "Diagnosis":
        """A copy with more evidence, and with these fields changed."""
        return dataclasses.replace(self, evidence=[*self.evidence, *evidence], **changes)

    def as_dict(self) -> dict[str, Any]:
        """What `audionnx doctor --json` prints."""
        fields = dataclasses.asdict(self)
        return {"format": 1, "ok": self.ok, "undecided": self.undecided, **fields}

    def blocks(self) -> Iterator[Block]:
        verdict = self.kind if self.ok or self.undecided else f"fails at the {self.stage} stage"
        label = "Why" if self.undecided else "Cause" if self.certain else "Cause (not certain)"
        lines = {
            "Verdict": f"{verdict} in {self.runtime}",
            "Runtime's words": parse(self.message).gist,
            "Failing node": self.failing_node,
            "Origin": self.origin,
            label: self.cause,
            "Note" if self.undecided else "Fix": self.fix,
            "Tested": self.tested,
            "Checked": self.checked,
            "Notebook": self.notebook,
        }
        yield from (Field(label, text) for label, text in lines.items() if text)
        yield from (Field("Other suspect", line) for line in self.candidates)
        yield from (Field("Evidence", line) for line in self.evidence)
        if len(self.trail) > 1:
            rows = [(hop.name, hop.op, hop.tensor, hop.values) for hop in self.trail]
            if (hidden := len(rows) - SHOWN_HOPS) > 1:
                rows[SHOWN_HOPS // 2 : -SHOWN_HOPS // 2] = [(f"({hidden} more)", "", "", "")]
            yield Table(["trail", "operator", "gives", "values"], rows)


def notebook_for(op: str) -> str | None:
    """The notebook on rewriting this operator, if there is one."""
    return next(
        (n for pattern, n in _NOTEBOOKS_BY_OPERATOR.items() if re.search(pattern, op)), None
    )


def name_of(value: Value) -> str:
    return value.step.name if value.step else value.name


def mention(thing: Value | Step) -> str:
    """A value or a node as a sentence names it."""
    if step := thing if isinstance(thing, Step) else thing.step:
        return f"the {step.op} node {step.name!r}"
    role = "the constant" if isinstance(thing, Value) and thing.constant else "input"
    return f"{role} {thing.name!r}"


def sentence(text: str) -> str:
    """`text` with a capital, unless it starts with a runtime's name."""
    return text if text.startswith(RUNTIMES) else text[:1].upper() + text[1:]


def contents(value: Value) -> str:
    """A few numbers in full; otherwise only what is odd, or the range of whole numbers."""
    numbers = value.numbers
    if 0 < len(numbers) <= 6:
        text = ", ".join(f"{n:.4g}" if isinstance(n, float) else str(n) for n in numbers)
        return f"[{text}]" if value.shape else text
    if 0 in value.shape:
        return "empty"
    if not value.finite:
        counts = {"NaN": value.nans, "Inf": value.infs}
        return ", ".join(f"{count:,} {word}" for word, count in counts.items() if count)
    if "int" in value.dtype:
        return f"{value.low} to {value.high}"
    return "all 0" if value.low == value.high == 0 and value.dtype.startswith("float") else ""
