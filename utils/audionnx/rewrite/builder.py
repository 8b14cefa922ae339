"""Write replacement nodes as expressions, such as `op.Add(x, 1)`, at the model's own opset."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.graph.analysis import Analysis
from audionnx.graph.nodes import constant
from audionnx.graph.sizes import Axis, Element, Size, axes_of

FLOAT, INT32, INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64
BOOL = ir.DataType.BOOL

# Before these opsets, the inputs after the first were attributes.
_WERE_ATTRIBUTES = {
    "Slice": (10, ["starts", "ends", "axes"]),
    "Pad": (11, ["pads", "value"]),
    "Squeeze": (13, ["axes"]),
    "Unsqueeze": (13, ["axes"]),
    "ReduceSum": (13, ["axes"]),
    "ReduceMax": (18, ["axes"]),
}
_SAME_TYPE = {"Add", "Sub", "Mul", "Div", "MatMul", "Conv", "Less", "Greater", "Range", "Equal"}


class Declined(Exception):
    """A rule met its operator, but cannot rewrite this use of it. The message says why."""


class Builder:
    """Collects nodes, and infers each one's shape at once. Numbers and arrays become constants."""

    def __init__(self, analysis: Analysis, names: Iterator[str]) -> None:
        self.analysis, self.names = analysis, names
        self.nodes: list[ir.Node] = []

    def __getattr__(self, operator: str) -> Callable[..., ir.Value]:
        return functools.partial(self._write, operator)

    def _write(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        since, names = _WERE_ATTRIBUTES.get(operator, (0, []))
        if self.analysis.opset < since:
            if any(isinstance(argument, ir.Value) for argument in inputs[1:]):
                self.require_opset(since)
            inputs, attributes = inputs[:1], attributes | dict(zip(names, inputs[1:], strict=False))
        like = next((x.dtype for x in inputs if isinstance(x, ir.Value)), None)
        dtype = like if operator in _SAME_TYPE else INT64
        return self.add(ir.node(operator, [self.value(x, dtype) for x in inputs], attributes))[0]

    def add(self, node: ir.Node) -> Sequence[ir.Value]:
        """Take a finished node, and give its outputs."""
        node.name = next(self.names)
        for value, suffix in zip(node.outputs, itertools.count()):
            value.name = f"{node.name}_{suffix}"
        self.nodes.append(node)
        self.analysis.infer(node)
        return node.outputs

    def copy(self, node: ir.Node, inputs: Sequence[ir.Value | None], **changes: Any) -> Any:
        """The outputs of the same operator on other inputs. An attribute set to None is dropped."""
        attributes = {k: v for k, v in (dict(node.attributes) | changes).items() if v is not None}
        count = len(node.outputs)
        return self.add(
            ir.node(node.op_type, inputs, attributes, domain=node.domain, num_outputs=count)
        )

    def value(self, content: Any, dtype: ir.DataType | None = INT64) -> Any:
        if content is None or isinstance(content, ir.Value):
            return content
        array = np.asarray(content, dtype=(dtype or FLOAT).numpy())
        return self.Constant(value=ir.tensor(array.copy()))

    def cast(self, x: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        if dtype is None:
            raise Declined("the element type of one of its inputs is unknown")
        return x if x.dtype == dtype else self.Cast(x, to=int(dtype))

    def zeros_like(self, x: ir.Value) -> ir.Value:
        return self.Sub(x, x)  # tract folds x * 0 to a shape that it may not know yet

    def move_axis(self, x: ir.Value, source: int, destination: int) -> ir.Value:
        order = list(range(self.rank(x)))
        order.insert(destination % len(order), order.pop(source))
        return x if order == sorted(order) else self.Transpose(x, perm=order)

    def pad(self, x: ir.Value, axis: int, before: int, after: int) -> ir.Value:
        pads = np.zeros((2, self.rank(x)), dtype=int)
        pads[:, axis] = before, after
        return self.Pad(x, pads.ravel().tolist()) if pads.any() else x

    def scalar(self, size: Size, leaf: Callable[[Any], ir.Value] | None = None) -> ir.Value:
        """Nodes that compute a size, in int64. `leaf` may supply its unknowns instead."""
        if isinstance(size, int):
            return self.value(size)
        if isinstance(size, Axis | Element) and leaf:
            return leaf(size)
        if isinstance(size, Axis):
            return self.Gather(self.Shape(size.value), size.index)
        if isinstance(size, Element):
            if self.rank(size.value):
                return self.cast(self.Gather(self.Reshape(size.value, [-1]), size.index), INT64)
            return self.cast(size.value, INT64)
        operands = [self.scalar(operand, leaf) for operand in size.operands]
        for i in {"Where": [0], "And": [0, 1]}.get(size.operator, []):
            operands[i] = self.cast(operands[i], BOOL)
        if size.operator in ("Add", "Sub", "Mul", "Div"):  # a comparison counts as 0 or 1
            operands = [self.cast(x, INT64) if x.dtype == BOOL else x for x in operands]
        return self._write(size.operator, *operands)

    def vector(self, sizes: Sequence[Size]) -> ir.Value:
        """Nodes that compute a list of sizes, such as a shape."""
        if all(isinstance(size, int) for size in sizes):
            return self.value(list(sizes))
        parts = [[s] if isinstance(s, int) else self.Unsqueeze(self.scalar(s), [0]) for s in sizes]
        return self.Concat(*parts, axis=0)

    def count_to(self, size: Size, dtype: ir.DataType = INT32) -> ir.Value:
        """0, 1, 2 and so on below `size`. Indices are int32, as tract is slow with int64."""
        self.require_opset(11)
        return self.cast(self.Range(0, self.scalar(size), 1), dtype)

    def shape(self, value: ir.Value) -> list[Size]:
        if value.shape is None:
            raise Declined(f"the rank of {value.name!r} is unknown: declare the inputs' shapes")
        self.analysis.name_anonymous_dims(value)
        return axes_of(value)

    def rank(self, value: ir.Value) -> int:
        return len(self.shape(value))

    def constant(self, value: ir.Value | None, meaning: str) -> np.ndarray:
        if (array := constant(value)) is None:
            raise Declined(f"its {meaning} is not a constant: fix the inputs with fix_inputs")
        return array

    def sizes(self, value: ir.Value, meaning: str) -> list[Size]:
        if (sizes := self.analysis.sizes(value)) is None:
            raise Declined(f"its {meaning} cannot be worked out before the model runs")
        return list(sizes.flat)

    def require_opset(self, opset: int) -> None:
        if self.analysis.opset < opset:
            raise Declined(
                f"its replacement needs opset {opset}: export the model at that or later"
            )
