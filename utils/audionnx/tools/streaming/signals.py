"""What the walk knows about a tensor, and how it says that a model cannot stream.

A tensor is a `Signal`, `Pairs`, `Sizes`, or a plain value that has no time.

Lengths are not formulas. Each is a vector, with an entry for each of some thousands of consecutive
lengths of the recording. So any arithmetic on shapes works, padding to a multiple included.
sizes.py makes sure that those lengths stand for all others.
"""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.errors import InputError
from audionnx.core.nodes import attribute

NEEDS_THE_LENGTH = "computes with the recording's total length, which a stream does not know"
STATISTICS = (
    "Train with statistics that need no future: over the channels of one frame, a running mean "
    "(CumSum), or BatchNorm. Or do this step outside the model."
)
ATTENTION = (
    "Train with a mask that keeps each step to a fixed number of steps or blocks around it, and "
    "compute the mask from torch.arange or tril. Or export causal attention with a key-value cache."
)
FIXED_LENGTH = "Export the model again with a dynamic time axis, and no length as a Python number."
KEEP_ALL = "Let the model give every step, and pick from them outside it."
POSITIONS = (
    "Compute rotary angles and masks from torch.arange in forward(), and keep no table of them. Or "
    "encode positions with a convolution or a recurrent layer, which have no last one."
)
CUT_IT_OUT = "Cut the model before or after it with onnx.utils.extract_model, and stream the rest."
Size = Any  # an int, or a vector with an entry for each length of the recording


class NotStreamable(InputError):
    """A model cannot be made to stream. `node` is the name of the node in the way.

    Args:
        message: What the node does.
        node: Its name, or None if the result failed its check and no node is known to blame.
        advice: What to change.

    Example:
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[T] x) => (float[T] y) { [share] y = Softmax(x) }")
        >>> try:
        ...     ax.make_streaming(model, chunk=4)
        ... except ax.NotStreamable as refusal:
        ...     print(refusal.node)
        share
    """

    def __init__(self, message: str, node: str | None = None, *, advice: str = "") -> None:
        super().__init__(message, advice=advice)
        self.node = node


class Blocked(Exception):
    """A rule's refusal. The walk knows the node, and turns this into `NotStreamable`."""

    def __init__(self, problem: str, advice: str = CUT_IT_OUT, node: ir.Node | None = None) -> None:
        self.problem, self.advice = problem, advice
        self.node = node  # an earlier one, if that is to blame


class UnevenChunk(Exception):
    """The chunk must be `factor` times as long for every tensor to get a whole number of steps."""

    def __init__(self, factor: int) -> None:
        self.factor = factor
        self.sources: frozenset[str] = frozenset()  # the inputs behind the node that found it


class OtherRate(Exception):
    """Where two inputs meet, one turned out to need `factor` times the steps, or `extra` more."""

    def __init__(self, name: str, factor: Fraction, extra: np.ndarray | int = 0) -> None:
        self.name, self.factor, self.extra = name, factor, extra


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


QUERY, KEY = "query", "key"


@dataclass(frozen=True, eq=False)
class Pairs:
    """A tensor with two time axes, such as attention's scores: a note of how it is made."""

    value: ir.Value  # a stand-in, with one step on each time axis
    axes: tuple[int, int]
    length: np.ndarray
    node: ir.Node
    given: tuple[Any, ...]
    picks: list[tuple[int, ...]]  # for each input, which of `axes` its own time axes become

    @property
    def softmax_axis(self) -> int:
        return int(attribute(self.node, "axis", -1)) % len(shape_of(self.value))

    @property
    def is_softmax_over_time(self) -> bool:
        return self.node.op_type == "Softmax" and self.softmax_axis in self.axes

    def operands(self, roles: tuple[str, ...]) -> list[tuple[Any, tuple[str, ...]]]:
        """Each input with the roles of its time axes, if these are the roles of ours."""
        pairs = zip(self.given, self.picks, strict=True)
        return [(known, tuple(roles[pick] for pick in picks)) for known, picks in pairs]


Known = Signal | Pairs | Sizes | ir.Value


def shape_of(value: ir.Value) -> list[int]:
    assert value.shape is not None
    return list(value.shape.numpy())


def dtype_of(value: ir.Value) -> np.dtype:
    assert value.dtype is not None
    return value.dtype.numpy()


def array_of(value: object) -> np.ndarray | None:
    """The contents of a constant, and None for anything else."""
    if isinstance(value, ir.Value) and value.const_value is not None:
        return value.const_value.numpy()
    return None


def offline_shape(known: Known) -> list[Size]:
    if isinstance(known, Sizes):
        return list(known.table.shape[:-1])
    if isinstance(known, ir.Value):
        return shape_of(known)
    if isinstance(known, Pairs):
        sizes = enumerate(shape_of(known.value))
        return [known.length if axis in known.axes else size for axis, size in sizes]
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


def on_own_axis(signal: Signal) -> None:
    if signal.outer != 1:
        raise Blocked(
            "runs along an axis on which a Reshape has put several recordings end to end",
            "Keep the batch and the channels on axes of their own.",
        )
