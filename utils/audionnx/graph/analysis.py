"""What can be known about each value without running the model, kept fresh while it is edited."""

import itertools
import logging
import math
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext, registry

from audionnx.core.nodes import POOLS, bodies_of, constant, inputs, node_name, operator
from audionnx.graph.sizes import INTEGERS, MAX_ELEMENTS, Axis, Element, Size, as_array, evaluate

logger = logging.getLogger(__name__)


class Analysis(ShapeInferenceContext):
    """Shape inference that goes a node at a time, and carries on past one that it cannot read.

    With `symbolic`, lengths become formulas such as `N // 2`. Without, only ONNX's own inference
    is asked, which knows less, and so is the one to fold by.
    """

    def __init__(self, model: ir.Model, *, symbolic: bool = True) -> None:
        super().__init__(model.opset_imports)
        self.model = model
        self.ranges: dict[Size, ir.Value] = {}  # 0, 1, 2... by length, for rules to share
        self._sizes: dict[ir.Value, np.ndarray | None] = {}
        self._contents: dict[ir.Value, list[Any]] = {}
        self._symbols: dict[Size, ir.SymbolicDim] = {}
        self.reserve_symbol_names(str(n) for value in model.graph.inputs for n in value.shape or ())
        self._sources = [self._ask_onnx, self._from_sizes, self._join_branches]
        if symbolic:
            registry.collect()
            self._sources = [self._ask_library, self._sharpen, self._ask_onnx]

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
        if node.op_type == "Constant" and (
            tensor := ir.convenience.get_const_tensor(node.outputs[0])
        ):
            node.outputs[0].dtype, node.outputs[0].shape = (
                tensor.dtype,
                ir.Shape(tensor.shape.numpy()),
            )
            return
        for ask in (*self._sources, self._keep_loop_state, self._follow_sizes):
            try:
                ask(node)
            except Exception as error:  # an unknown shape only makes a rule decline
                logger.debug("%s knows nothing of %s: %r", ask.__name__, node_name(node), error)

    def infer_all(self) -> None:
        for node in self.model.graph:
            self.enter(node)
            self.infer(node)

    def enter(self, node: ir.Node) -> None:
        """Infer inside a node's subgraphs. A Loop's state keeps only the sizes that hold still."""
        carried = []
        for body in bodies_of(node):
            if operator(node) == "Loop":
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
                unchanged = [self._widen(state, after) for _, state, after in carried]
                settled = all(unchanged)

    def sizes(self, value: ir.Value) -> np.ndarray | None:
        """The elements of a small integer tensor, as an array of `Size`."""
        if value not in self._sizes:
            self._sizes[value] = None
            shape = value.shape
            if shape is None or not shape.is_static() or math.prod(shape.numpy()) > MAX_ELEMENTS:
                return None
            array = constant(value)
            if array is not None and array.dtype.kind in "bif" and _is_whole(array):
                whole = [int(number) for number in array.flat]
                self._sizes[value] = as_array(whole).reshape(array.shape)
            elif value.dtype in INTEGERS:
                elements = [Element(value, i) for i in range(math.prod(shape.numpy()))]
                self._sizes[value] = as_array(elements).reshape(shape.numpy())
        return self._sizes[value]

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

    def _ask_library(self, node: ir.Node) -> None:
        registry.get("", node.op_type, self.opset)(self, node)

    def _sharpen(self, node: ir.Node) -> None:
        """Two shapes that the library gives up on when their operands are computed."""
        result, (data, _, _, axes) = node.outputs[0], inputs(node, 4)
        if node.op_type == "ConstantOfShape" and result.shape is None:
            result.shape = ir.Shape(self.get_symbolic_value(data))  # type: ignore[arg-type]
        cut = constant(axes) if node.op_type == "Slice" else None
        if cut is not None and data.shape and result.shape:
            pairs = enumerate(zip(data.shape, result.shape, strict=True))
            cut = cut % len(data.shape)
            result.shape = ir.Shape(new if axis in cut else old for axis, (old, new) in pairs)

    def _ask_onnx(self, node: ir.Node) -> None:
        """ONNX's own inference is less sharp, but it knows every operator of every opset."""
        if bodies_of(node) or all(value.shape is not None for value in node.outputs):
            return
        # By position, since two inlined branches may have used one name.
        ports = [value and ir.Value(name=f"in{i}") for i, value in enumerate(node.inputs)]
        types, constants = {}, {}
        for port, value in zip(ports, node.inputs, strict=True):
            if port and value:
                types[str(port.name)] = ir.serde.serialize_value(value).type
                is_small = value.shape is not None and value.shape.is_static()
                is_small = is_small and math.prod(value.shape.numpy()) <= 1024  # type: ignore[union-attr]
                if is_small and (array := constant(value)) is not None:
                    constants[str(port.name)] = onnx.numpy_helper.from_array(array)
        outputs = [ir.Value(name=f"out{i}") for i in range(len(node.outputs))]
        # Inference has the wrong default for `onesided`, and until opset 22 it keeps a pool's
        # last window even where that lies wholly in the padding.
        attributes = ({"onesided": 1} if node.op_type == "STFT" else {}) | dict(node.attributes)
        schema = onnx.defs.get_schema(node.op_type, 22 if node.op_type in POOLS else self.opset)
        proto = ir.serde.serialize_node(ir.node(node.op_type, ports, attributes, outputs=outputs))
        opsets = [onnx.helper.make_opsetid("", self.opset)]
        found = onnx.shape_inference.infer_node_outputs(
            schema, proto, types, constants, None, opsets
        )
        for port, value in zip(outputs, node.outputs, strict=True):
            if port.name in found:
                value.type = (
                    ir.serde.deserialize_type_proto_for_type(found[port.name]) or value.type
                )
                value.shape = ir.serde.deserialize_type_proto_for_shape(found[port.name])

    def _from_sizes(self, node: ir.Node) -> None:
        """Shapes that ONNX gives up on once any one number in an operand is computed."""
        result, (data, second, _, axes) = node.outputs[0], inputs(node, 4)
        operand = {"ConstantOfShape": data, "Reshape": second, "Expand": second}.get(node.op_type)
        sizes = self.get_symbolic_value(operand) if operand and constant(operand) is None else None
        if node.op_type == "Slice" and data.shape and (cut := constant(axes)) is not None:
            if any(constant(bound) is None for bound in node.inputs[1:3]):
                cut = cut % len(data.shape)
                result.shape = ir.Shape(None if i in cut else n for i, n in enumerate(data.shape))
        elif sizes and node.op_type == "ConstantOfShape":
            result.shape = ir.Shape(sizes)
        elif sizes and node.op_type == "Reshape":
            result.shape = ir.Shape(None if size in (0, -1) else size for size in sizes)
        elif sizes and data.shape is not None:
            pairs = itertools.zip_longest(sizes[::-1], list(data.shape)[::-1], fillvalue=1)
            result.shape = ir.Shape([_broadcast(*pair) for pair in pairs][::-1])

    def _join_branches(self, node: ir.Node) -> None:
        """An undecided If gives the sizes that its branches have in common."""
        if node.op_type == "If":
            first, second = (branch.outputs for branch in bodies_of(node))
            for value, a, b in zip(node.outputs, first, second, strict=True):
                value.type = a.type or b.type or value.type
                if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
                    pairs = zip(a.shape, b.shape, strict=True)
                    value.shape = ir.Shape(n if n == other else None for n, other in pairs)

    def _keep_loop_state(self, node: ir.Node) -> None:
        if node.op_type == "Loop":
            for value, carried in zip(node.outputs, bodies_of(node)[0].inputs[2:], strict=False):
                value.shape = carried.shape

    def _follow_sizes(self, node: ir.Node) -> None:
        results = evaluate(node, [value and self.sizes(value) for value in node.inputs])
        for value, result in zip(node.outputs, results or (), strict=False):
            self._record(value, np.asarray(result, dtype=object))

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


def _broadcast(a: Any, b: Any) -> Any:
    if a == 1 or a == b:
        return b
    if b == 1:
        return a
    return next((size for size in (a, b) if isinstance(size, int)), None)


def _is_whole(array: np.ndarray) -> bool:
    return array.dtype.kind != "f" or bool(np.all(np.isfinite(array) & (array == array.round())))
