"""The arithmetic of a sliding window, which convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from audionnx.core.nodes import Node, attribute


@dataclass(frozen=True)
class Window:
    """A window along one axis. `before` and `after` are its padding."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    auto_pad: str = "NOTSET"
    rounds_up: bool = False  # ceil_mode: a last window may hang over the end

    @property
    def span(self) -> int:
        """How many steps one window covers."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def is_same(self) -> bool:
        """Whether it pads itself so that the length only shrinks by the stride."""
        return self.auto_pad.startswith("SAME")

    @property
    def least_length(self) -> int:
        """The shortest input that holds one window."""
        return self.span - self.before - self.after

    def padded(self, length: int) -> "Window":
        """The same window, with the padding that `auto_pad` stands for at this length."""
        if not self.is_same:
            return self
        return self.with_padding(max(self.span - (length % self.stride or self.stride), 0))

    def with_padding(self, total: int) -> "Window":
        """`total` shared between the two ends, with the odd step where `auto_pad` puts it."""
        before = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
        return replace(self, before=before, after=total - before, auto_pad="NOTSET")


def windows_of(node: Node, kernel: Sequence[int] = ()) -> list[Window]:
    """One for each axis after the channels. `kernel` is for a node that does not state its own."""
    kernel = attribute(node, "kernel_shape") or kernel
    rank = len(kernel)
    strides, dilations = (attribute(node, name) or [1] * rank for name in ("strides", "dilations"))
    pads = attribute(node, "pads") or [0] * 2 * rank
    modes = attribute(node, "auto_pad", "NOTSET"), bool(attribute(node, "ceil_mode"))
    axes = zip(kernel, strides, dilations, pads, pads[rank:], strict=False)
    return [Window(*axis, *modes) for axis in axes]


def pads_of(windows: Sequence[Window]) -> list[int]:
    """Their padding in ONNX's order: every start, and then every end."""
    return [window.before for window in windows] + [window.after for window in windows]
