"""The record of one run, node by node: what each node read and what it made."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from audionnx.core.nodes import POOLS, attribute, operator
from audionnx.graph.window import windows_of

SMALL = 64  # tensors of up to this many numbers are recorded whole

Problem = Literal["error", "crash", "unsupported", "endless"]


@dataclass(eq=False, repr=False)
class Value:
    """A tensor as it was. `low` and `high` bound its finite numbers. A sequence has neither.

    `constant` says that no input of the model affects it. `source` is the value inside a
    subgraph that it is a copy of.
    """

    name: str
    dtype: str
    shape: tuple[int, ...] = ()
    step: "Step | None" = None
    constant: bool = False
    source: "Value | None" = None
    data: np.ndarray | None = None
    low: float = 0
    high: float = 0
    nans: int = 0
    infs: int = 0

    @classmethod
    def of(cls, name: str, content: Any, **known: Any) -> "Value":
        if not isinstance(content, np.ndarray):
            first = next(iter(content or ()), None)
            return cls(name, f"sequence of {getattr(first, 'dtype', 'float32')}", **known)
        value = cls(name, content.dtype.name, content.shape, **known)
        if content.dtype.kind not in "biuf":
            return value
        if content.size <= SMALL:
            value.data = content
        if content.size and content.dtype.kind == "f":
            finite = np.isfinite(content)
            if not finite.all():
                value.nans = int(np.isnan(content).sum())
                value.infs = int(content.size - finite.sum()) - value.nans
                content = content[finite]
        if content.size:
            value.low, value.high = content.min().item(), content.max().item()
        return value

    @property
    def finite(self) -> bool:
        return not (self.nans or self.infs)

    @property
    def is_input(self) -> bool:
        return self.step is None and not self.constant

    @property
    def numbers(self) -> list[Any]:
        """The contents of a small tensor, flat. A large one gives none."""
        return [] if self.data is None else self.data.ravel().tolist()

    @property
    def parents(self) -> list["Value"]:
        if self.source:
            return [self.source]
        return [value for value in self.step.inputs if value] if self.step else []


@dataclass(eq=False, repr=False)
class Step:
    """One visit to a node. `index` counts along `all_nodes`; the reader fills in the rest."""

    index: int
    inputs: list[Value | None]
    outputs: list[Value] = field(default_factory=list)
    arrays: dict[str, Any] = field(default_factory=dict)
    problem: Problem | None = None
    error: str = ""
    node: Any = None
    name: str = ""

    @property
    def op(self) -> str:
        return operator(self.node)

    @property
    def overhangs(self) -> bool:
        """A pool is wider than its input. PyTorch refuses that, and each runtime does its own."""
        if self.op not in POOLS or not (data := self.input(0)):
            return False
        if attribute(self.node, "ceil_mode") or "SAME" in attribute(self.node, "auto_pad", ""):
            return False
        return any(n < least for n, least in zip(data.shape[2:], self.window_needs, strict=False))

    @property
    def window_needs(self) -> list[int]:
        """The least size that a Conv or a pool needs on each axis after the channels."""
        weights = self.input(1)
        return [w.least_length for w in windows_of(self.node, weights.shape[2:] if weights else ())]

    def input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None


@dataclass(eq=False, repr=False)
class Trace:
    """Every step that could be taken, and those of the model's outputs that were reached."""

    steps: list[Step] = field(default_factory=list)
    results: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    complete: bool = False

    @property
    def kept(self) -> dict[str, Any]:
        """The arrays that the tracer was asked to keep, by name."""
        return {name: array for step in self.steps for name, array in step.arrays.items()}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {v.name: v.shape for step in self.steps for v in (*step.inputs, *step.outputs) if v}

    @property
    def failures(self) -> list[Step]:
        return [step for step in self.steps if step.problem in ("error", "crash") or step.overhangs]
