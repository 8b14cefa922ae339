"""Why a model cannot stream, and what to change."""

from fractions import Fraction

import numpy as np

from audionnx.core.errors import InputError

NEEDS_THE_LENGTH = "computes with the recording's total length, which a stream does not know"
STATISTICS = (
    "Train with statistics that need no future: over the channels of one frame, a running mean "
    "(CumSum), or BatchNorm. Or do this step outside the model."
)
ATTENTION = (
    "Train with a recurrent or convolutional layer there, or with causal attention and export it "
    "with a key-value cache."
)
FIXED_LENGTH = "Export the model again with a dynamic time axis, and no length as a Python number."
KEEP_ALL = "Let the model give every step, and pick from them outside it."
POSITIONS = "Encode positions with a convolution or a recurrent layer, which have no last one."
CUT_IT_OUT = "Cut the model before or after it with onnx.utils.extract_model, and stream the rest."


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

    def __init__(self, problem: str, advice: str = CUT_IT_OUT) -> None:
        self.problem, self.advice = problem, advice


class UnevenChunk(Exception):
    """The chunk must be `factor` times as long for every tensor to get a whole number of steps."""

    def __init__(self, factor: int) -> None:
        self.factor = factor
        self.sources: frozenset[str] = frozenset()  # the inputs behind the node that found it


class OtherRate(Exception):
    """Where two inputs meet, one turned out to need `factor` times the steps, or `extra` more."""

    def __init__(self, name: str, factor: Fraction, extra: np.ndarray | int = 0) -> None:
        self.name, self.factor, self.extra = name, factor, extra
