"""Write new nodes as expressions, such as `op.Add(x, 1)`. Every tool builds its nodes with this."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import constant
from audionnx.graph.analysis import Analysis
from audionnx.graph.sizes import Axis, Element, Size, axes_of

FLOAT, INT32, INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64
BOOL = ir.DataType.BOOL
END = np.iinfo(np.int64).max  # a Slice to the end of its axis

# Before these opsets, the inputs after the first were attributes.
_WERE_ATTRIBUTES = {
    "Slice": (10, ["starts", "ends", "axes"]),
    "Pad": (11, ["pads", "value"]),
    "Split": (13, ["split"]),
    "Squeeze": (13, ["axes"]),
    "Unsqueeze": (13, ["axes"]),
    "ReduceSum": (13, ["axes"]),
    "ReduceMax": (18, ["axes"]),
    "ReduceMean": (18, ["axes"]),
}
_SAME_TYPE = {"Add", "Sub", "Mul", "Div", "MatMul", "Conv", "Less", "Greater", "Range", "Equal"}


class Declined(Exception):
    """A rule met its operator, but cannot rewrite this use of it. The message says why."""


class Builder:
    """Collects new nodes in `nodes`, written for `opset`. Numbers and arrays become constants.

    With `names`, each node takes the next one. With an `analysis`, each node's shape is inferred
    as soon as it is written, and the methods from `shape` on can be used.
    """

    def __init__(
        self, opset: int, names: Iterator[str] | None = None, analysis: Analysis | None = None
    ) -> None:
        self.opset, self.names, self._analysis = opset, names, analysis
        self.nodes: list[ir.Node] = []

    def __getattr__(self, operator: str) -> Callable[..., ir.Value]:
        """`op.Relu(x)` writes a Relu, and so on for every standard operator."""
        if not operator[0].isupper():
            raise AttributeError(operator)
        return functools.partial(self.op, operator)

    def op(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.multi(operator, inputs, attributes, 1)[0]

    def multi(
        self, operator: str, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int
    ) -> Sequence[ir.Value]:
        """Write a node with several outputs."""
        since, names = _WERE_ATTRIBUTES.get(operator, (0, []))
        if self.opset < since:
            if any(isinstance(argument, ir.Value) for argument in inputs[1:]):
                self.require_opset(since)
            moved = {
                name: np.asarray(x).tolist() for name, x in zip(names, inputs[1:], strict=False)
            }
            inputs, attributes = inputs[:1], {**attributes, **moved}
        like = next((x.dtype for x in inputs if isinstance(x, ir.Value)), None)
        values = [self.value(x, like if operator in _SAME_TYPE else None) for x in inputs]
        return self.add(ir.node(operator, values, attributes, num_outputs=outputs))

    def copy(self, node: ir.Node, inputs: Sequence[Any], **changes: Any) -> Any:
        """The outputs of the same operator on other inputs. An attribute set to None is dropped."""
        attributes = {k: v for k, v in (dict(node.attributes) | changes).items() if v is not None}
        values, count = list(map(self.value, inputs)), len(node.outputs)
        return self.add(
            ir.node(node.op_type, values, attributes, domain=node.domain, num_outputs=count)
        )

    def add(self, node: ir.Node) -> Sequence[ir.Value]:
        """Take a finished node, and give its outputs."""
        if self.names:
            node.name = next(self.names)
            for index, value in enumerate(node.outputs):
                value.name = f"{node.name}_{index}"
        self.nodes.append(node)
        if self._analysis:
            self._analysis.infer(node)
        return node.outputs

    def value(self, content: Any, dtype: ir.DataType | None = None) -> Any:
        """A constant. Without a `dtype`, Python's numbers become int64 or float32."""
        if content is None or isinstance(content, ir.Value):
            return content
        array = np.array(content, dtype.numpy() if dtype else None, order="C")
        if dtype is None and not hasattr(content, "dtype") and array.dtype.kind != "b":
            array = array.astype(np.float32 if array.size and array.dtype.kind == "f" else np.int64)
        return self.add(ir.node("Constant", [], {"value": ir.tensor(array)}))[0]

    def new_name(self) -> str:
        assert self.names
        return next(self.names)

    def cast(self, x: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        if dtype is None:
            raise Declined("the element type of one of its inputs is unknown")
        return x if x.dtype == dtype else self.Cast(x, to=int(dtype))

    def zeros_like(self, x: ir.Value) -> ir.Value:
        return self.Sub(x, x)  # tract folds x * 0 to a shape that it may not know yet

    def require_opset(self, opset: int) -> None:
        if self.opset < opset:
            raise Declined(
                f"its replacement needs opset {opset}: export the model at that or later"
            )

    def constant(self, value: ir.Value | None, meaning: str) -> np.ndarray:
        if (array := constant(value)) is None:
            raise Declined(f"its {meaning} is not a constant: fix the inputs with fix_inputs")
        return array

    @property
    def analysis(self) -> Analysis:
        assert self._analysis
        return self._analysis

    def shape(self, value: ir.Value) -> list[Size]:
        if value.shape is None:
            raise Declined(f"the rank of {value.name!r} is unknown: declare the inputs' shapes")
        self.analysis.name_anonymous_dims(value)
        return axes_of(value)

    def rank(self, value: ir.Value) -> int:
        return len(self.shape(value))

    def sizes(self, value: ir.Value, meaning: str) -> list[Size]:
        if (sizes := self.analysis.sizes(value)) is None:
            raise Declined(f"its {meaning} cannot be worked out before the model runs")
        return list(sizes.flat)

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
            return self.value(size, INT64)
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
        return self.op(size.operator, *operands)

    def vector(self, sizes: Sequence[Size]) -> ir.Value:
        """Nodes that compute a list of sizes, such as a shape."""
        if all(isinstance(size, int) for size in sizes):
            return self.value(list(sizes), INT64)
        parts = [[s] if isinstance(s, int) else self.Unsqueeze(self.scalar(s), [0]) for s in sizes]
        return self.Concat(*parts, axis=0)

    def count_to(self, size: Size, dtype: ir.DataType = INT32) -> ir.Value:
        """0, 1, 2 and so on below `size`. Indices are int32, as tract is slow with int64."""
        self.require_opset(11)
        return self.cast(self.Range(0, self.scalar(size), 1), dtype)
