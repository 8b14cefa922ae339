"""What can be known about each value without running the model, kept fresh while it is edited."""

import contextlib
import math
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext, registry

from audionnx.rewrite.sizes import INTEGERS, MAX_ELEMENTS, Axis, Element, Size, as_array, evaluate


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


class Analysis(ShapeInferenceContext):
    """Shape inference that goes a node at a time, and carries on past one that it cannot read."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model.opset_imports)
        registry.collect()
        self.model = model
        self.ranges: dict[Size, ir.Value] = {}  # 0, 1, 2... by length, for rules to share
        self._sizes: dict[ir.Value, np.ndarray | None] = {}
        self._contents: dict[ir.Value, list[Any]] = {}
        self._symbols: dict[Size, ir.SymbolicDim] = {}
        self.reserve_symbol_names(str(n) for value in model.graph.inputs for n in value.shape or ())

    def infer(self, node: ir.Node) -> None:
        """Work out the type, shape and sizes of a node's outputs afresh."""
        for value in node.outputs:
            value.shape = value.const_value = None
            self._sizes.pop(value, None)
            self._contents.pop(value, None)
        for source in filter(None, node.inputs):
            self.name_anonymous_dims(source)
        if node.domain:
            return
        with contextlib.suppress(Exception):  # an unknown shape only makes a rule decline
            registry.get("", node.op_type, self.opset)(self, node)
        with contextlib.suppress(Exception):
            self._sharpen(node)
        if not subgraphs(node) and any(value.shape is None for value in node.outputs):
            with contextlib.suppress(Exception):
                self._ask_onnx(node)
        if node.op_type == "Loop" and (body := subgraphs(node)[0]):
            for value, carried in zip(node.outputs, body.inputs[2:], strict=False):
                value.shape = carried.shape
        with contextlib.suppress(Exception):
            results = evaluate(node, [value and self.sizes(value) for value in node.inputs])
            for value, result in zip(node.outputs, results or (), strict=False):
                self._record(value, np.asarray(result, dtype=object))

    def enter(self, node: ir.Node) -> None:
        """Infer inside a node's subgraphs. A Loop's state keeps only the sizes that hold still."""
        carried = []
        for body in subgraphs(node):
            if node.op_type == "Loop":
                carried = list(
                    zip(node.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False)
                )
            for first, state, after in carried:
                is_tensor = first and not isinstance(state.type, ir.SequenceType)
                state.shape = first.shape if first and is_tensor else None
                if first and after is state:  # tf2onnx carries the bound of its loop as a state
                    self._sizes[state] = self.sizes(first)
            settled = False
            while not settled:
                for inner in body:
                    self.enter(inner)
                    self.infer(inner)
                settled = all([self._widen(state, after) for _, state, after in carried])  # noqa: C419

    def sizes(self, value: ir.Value) -> np.ndarray | None:
        """The elements of a small integer tensor, as an array of `Size`."""
        if value not in self._sizes:
            self._sizes[value] = None
            shape = value.shape
            if shape is None or not shape.is_static() or math.prod(shape.numpy()) > MAX_ELEMENTS:
                return None
            array = self.constant(value)
            if array is not None and array.dtype.kind in "bif" and _is_whole(array):
                whole = [int(number) for number in array.flat]
                self._sizes[value] = as_array(whole).reshape(array.shape)
            elif value.dtype in INTEGERS:
                elements = [Element(value, i) for i in range(math.prod(shape.numpy()))]
                self._sizes[value] = as_array(elements).reshape(shape.numpy())
        return self._sizes[value]

    def constant(self, value: ir.Value | None) -> np.ndarray | None:
        """The contents of a value that no feed can change."""
        if value is None or value.is_graph_input():
            return None
        tensor = ir.convenience.get_const_tensor(value)
        return None if tensor is None else tensor.numpy()

    def set_symbolic_value(self, value: ir.Value, data: list[Any]) -> None:
        self._contents[value] = data  # the base class would write it into the model

    def get_symbolic_value(self, value: ir.Value) -> list[Any] | None:
        sizes = self.sizes(value) if value.dtype in INTEGERS else None
        if sizes is None or sizes.ndim > 1:
            return None
        contents = self._contents.get(value)
        if contents is None or len(contents) != sizes.size:
            contents = [self._symbol(size) for size in sizes.flat]
        return [s if isinstance(s, int) else c for s, c in zip(sizes.flat, contents, strict=True)]

    def _sharpen(self, node: ir.Node) -> None:
        """Two shapes that the library gives up on when their operands are computed."""
        result, given = node.outputs[0], [*node.inputs, None, None, None]
        if node.op_type == "ConstantOfShape" and given[0] and result.shape is None:
            result.shape = ir.Shape(self.get_symbolic_value(given[0]))  # type: ignore[arg-type]
        if node.op_type == "Slice" and given[0] and given[0].shape and result.shape:
            cut: Any = self.constant(given[3]) % len(result.shape)  # type: ignore[operator]
            pairs = enumerate(zip(given[0].shape, result.shape, strict=True))
            result.shape = ir.Shape(new if axis in cut else old for axis, (old, new) in pairs)

    def _ask_onnx(self, node: ir.Node) -> None:
        """ONNX's own inference is less sharp, but it knows every operator of every opset."""
        given = {str(value.name): value for value in node.inputs if value}
        types = {name: ir.serde.serialize_value(value).type for name, value in given.items()}
        constants = {
            name: onnx.numpy_helper.from_array(array)
            for name, value in given.items()
            if (array := self.constant(value)) is not None and array.size <= MAX_ELEMENTS
        }
        schema = onnx.defs.get_schema(node.op_type, self.opset)
        proto = ir.serde.serialize_node(node)
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, constants)
        for value in (value for value in node.outputs if value.name in found):
            value.type = ir.serde.deserialize_type_proto_for_type(found[str(value.name)])
            value.shape = ir.serde.deserialize_type_proto_for_shape(found[str(value.name)])

    def _symbol(self, size: Size) -> int | ir.SymbolicDim:
        if isinstance(size, int):
            return size
        if isinstance(size, Axis) and size.value.shape is not None:
            return size.value.shape[size.index]
        return self._symbols.setdefault(size, self.new_symbolic_dim())

    def _record(self, value: ir.Value, sizes: np.ndarray) -> None:
        value.shape = ir.Shape(sizes.shape)
        if sizes.size <= MAX_ELEMENTS:
            self._sizes[value] = sizes
            if value.dtype is not None and all(isinstance(size, int) for size in sizes.flat):
                value.const_value = ir.tensor(sizes.astype(value.dtype.numpy()))

    def _widen(self, state: ir.Value, after: ir.Value) -> bool:
        """Forget each size of `state` that a step may change. True if there was none."""
        old, new = state.shape, after.shape
        if old is None or old == new:
            return True
        self._sizes.pop(state, None)
        if new is None or len(old) != len(new):
            state.shape = None
            return False
        varying = set(self._symbols.values())
        changed = [i for i in range(len(old)) if old[i] != new[i] and old[i] not in varying]
        state.shape = ir.Shape(
            self._symbol(Element(state, -1 - i)) if i in changed else n for i, n in enumerate(old)
        )
        return not changed


def _is_whole(array: np.ndarray) -> bool:
    return array.dtype.kind != "f" or bool(np.all(np.isfinite(array) & (array == array.round())))
