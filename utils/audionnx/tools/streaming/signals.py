"""What the walk knows about a tensor: a `Signal`, `Sizes`, or a plain value that has no time.

Lengths are not formulas. Each is a vector, with an entry for each of some thousands of consecutive
lengths of the recording. So any arithmetic on shapes works, padding to a multiple included.
`growth` makes sure that those lengths stand for all others.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.tools.streaming.builder import array_of, shape_of
from audionnx.tools.streaming.refusal import Blocked

Size = Any  # an int, or a vector with an entry for each length of the recording


@dataclass(frozen=True, eq=False)
class Edges:
    """Padding that copies from the signal itself. It is left for the next window to fill in."""

    mode: str
    left: int
    right: Size


@dataclass(frozen=True, eq=False)
class Signal:
    """A tensor with a time axis. Step `i` of call `k` is the offline step `k * steps + i - delay`.

    Steps outside the offline tensor hold junk, unless `before` or `after` says what they hold.
    A negative delay means that the first steps, such as padding, lie before the first call.
    """

    value: ir.Value
    axis: int
    length: np.ndarray
    delay: int = 0
    outer: int = 1  # a Reshape has put this many rows of time end to end on the axis
    sources: frozenset[str] = frozenset()
    before: float | None = None
    after: float | None = None
    finite: bool = False  # the junk holds no NaN or Inf
    steady: bool = False  # the same at every step, so any delay suits it
    edges: Edges | None = None
    copy_of: tuple[int, "Signal"] | None = None  # it only repeats step 0 or -1 of that signal

    @property
    def shape(self) -> list[int]:
        return shape_of(self.value)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def steps(self) -> int:
        return self.shape[self.axis] // self.outer

    @property
    def is_head(self) -> bool:
        """Whether it is only the first few steps, however long the recording."""
        return bool(self.length.min() == self.length.max())

    def but(self, **changes: Any) -> "Signal":
        return replace(self, **changes)

    def computed(self, value: ir.Value, **changes: Any) -> "Signal":
        """Another tensor at the same times, of whose junk nothing is known."""
        unknown: dict[str, Any] = {"before": None, "after": None, "finite": False}
        return replace(self, value=value, **(unknown | changes))

    def along_time(self, size: int) -> list[int]:
        """The shape in which a vector broadcasts along the time axis."""
        return [size if axis == self.axis else 1 for axis in range(self.rank)]


@dataclass(frozen=True, eq=False)
class Sizes:
    """A small tensor worked out from the recording's length, which an extra last axis varies."""

    table: np.ndarray
    slopes: np.ndarray  # each entry's mean rise for a step of the recording, as a Fraction


Known = Signal | Sizes | ir.Value


def offline_shape(known: Known) -> list[Size]:
    if isinstance(known, Sizes):
        return list(known.table.shape[:-1])
    if isinstance(known, ir.Value):
        return shape_of(known)
    shape: list[Size] = list(known.shape)
    shape[known.axis] = known.length * known.outer
    return shape


def varies(size: Size) -> bool:
    return isinstance(size, np.ndarray)


def entries(known: Known | None, what: str) -> list[Size]:
    """The numbers in a shape, a list of pads or the like. Those that never vary are plain."""
    if isinstance(known, Sizes):
        rows = known.table.reshape(-1, known.table.shape[-1])
        return [row[0].item() if row.min() == row.max() else row for row in rows]
    return [] if known is None else fixed(known, what).ravel().tolist()


def fixed(known: Known | None, what: str) -> np.ndarray:
    array = array_of(known)
    if array is None:
        raise Blocked(f"has {what} that the data or the recording's length decides")
    return array


def axes_of(node: ir.Node, given: Known | None, rank: int) -> list[int]:
    """A node's axes, whether its opset has them as an attribute or as an input."""
    axes = node.attributes.get_ints("axes", ()) if given is None else fixed(given, "axes").ravel()
    return [int(axis) % rank for axis in axes]
