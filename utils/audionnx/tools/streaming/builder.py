"""Write a graph in which every shape is fixed and known as soon as its node is written."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from audionnx.core.errors import logged
from audionnx.core.model import quiet_libraries
from audionnx.graph.fold import FOLDABLE, evaluated
from audionnx.tools.streaming.refusal import Blocked

SMALL = 64  # only a constant this small can be a shape, or a list of axes


@dataclass
class State:
    """An input that an output refills. If `primed`, zeros may not be its right first value."""

    before: ir.Value
    after: ir.Value
    primed: bool = False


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


class Builder:
    """Arrays among a node's inputs become constants, and so does a node of nothing else."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[ir.Node] = []
        self.states: list[State] = []
        self.fed: set[ir.Value] = set()  # what depends on the caller's inputs
        self.scope = "stream"  # new nodes are named after the offline node that they stand for

    def constant(self, array: Any) -> ir.Value:
        tensor = ir.tensor(np.array(array, order="C"))
        return ir.Value(
            const_value=tensor, shape=ir.Shape(np.shape(array)), type=ir.TensorType(tensor.dtype)
        )

    def input(self, shape: Sequence[int], dtype: Any, name: str | None = None) -> ir.Value:
        kind = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
        return ir.Value(name=name, shape=ir.Shape(shape), type=kind)

    def state(self, shape: Sequence[int], dtype: Any, primed: bool = False) -> State:
        """A new state. Set its `after`."""
        before = self.input(shape, dtype)
        self.states.append(State(before, before, primed))
        return self.states[-1]

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.multi(op_type, inputs, attributes, 1)[0]

    def multi(
        self, op_type: str, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int
    ) -> list[ir.Value]:
        values = [v if v is None or isinstance(v, ir.Value) else self.constant(v) for v in inputs]
        while values and values[-1] is None:
            values.pop()
        node = ir.node(op_type, values, attributes, num_outputs=outputs)
        if op_type in FOLDABLE and all(v is None or v.const_value is not None for v in values):
            with logged(f"A constant {op_type} is left to the runtime", Exception):
                results = evaluated(node, list(map(array_of, values)), self.opset)
                return list(map(self.constant, results))
        self._infer(node)
        node.name = f"{self.scope}/{op_type}_{len(self.nodes)}"
        for index, value in enumerate(node.outputs):
            value.name = f"{node.name}:{index}"
        self.nodes.append(node)
        if self.fed.intersection(values):
            self.fed.update(node.outputs)
        return list(node.outputs)

    def like(self, node: ir.Node, inputs: Sequence[Any], **changes: Any) -> list[ir.Value]:
        """An offline node again, on other inputs. A change to None drops an attribute."""
        attributes = {k: v for k, v in {**node.attributes, **changes}.items() if v is not None}
        return self.multi(node.op_type, inputs, attributes, len(node.outputs))

    def cut(self, value: ir.Value, axis: int, start: int, stop: int) -> ir.Value:
        if (start, stop) == (0, shape_of(value)[axis]):
            return value
        return self.op("Slice", value, [start], [stop], [axis])

    def split(self, value: ir.Value, axis: int, *sizes: int) -> list[ir.Value]:
        """Parts of these sizes, and the rest."""
        parts = [*sizes, shape_of(value)[axis] - sum(sizes)]
        return self.multi("Split", [value, parts], {"axis": axis}, len(parts))

    def reshape(self, value: ir.Value, shape: Iterable[int]) -> ir.Value:
        shape = list(map(int, shape))
        if shape == shape_of(value):
            return value
        if math.prod(shape) != math.prod(shape_of(value)):
            raise Blocked(f"cannot make {shape} of {shape_of(value)}", _CHECK_SHAPES)
        return self.op("Reshape", value, np.array(shape, np.int64))

    def needed(self, results: Iterable[ir.Value]) -> set[ir.Value]:
        """Everything that `results` depend on, in this call or through state in an earlier one."""
        refills = {state.before: state.after for state in self.states}
        found, pending = set(), list(results)
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                node = value.producer()
                pending += filter(None, node.inputs if node else [refills.get(value)])
        return found

    def model(
        self, inputs: Mapping[str, ir.Value], outputs: Mapping[str, ir.Value]
    ) -> onnx.ModelProto:
        """A copy of what the outputs need, so that the builder can be used further."""
        copies = {v: self.input(shape_of(v), dtype_of(v), name) for name, v in inputs.items()}
        nodes: list[ir.Node] = []
        weights: list[ir.Value] = []

        def copy_of(value: ir.Value | None) -> ir.Value | None:
            if value is not None and value not in copies:
                if node := value.producer():  # made after its reader, as a first state is
                    write(node)
                else:
                    copies[value] = self.constant(array_of(value))
                    copies[value].name = f"stream/constant_{len(weights)}"
                    weights.append(copies[value])
            return None if value is None else copies[value]

        def write(node: ir.Node) -> None:
            made = [self.input(shape_of(v), dtype_of(v), v.name) for v in node.outputs]
            given = list(map(copy_of, node.inputs))
            nodes.append(
                ir.node(node.op_type, given, node.attributes, outputs=made, name=node.name)
            )
            copies.update(zip(node.outputs, made, strict=True))

        needed = self.needed(outputs.values())
        for node in self.nodes:
            if needed.intersection(node.outputs) and node.outputs[0] not in copies:
                write(node)
        results: list[ir.Value] = []
        for name, value in outputs.items():
            result = copy_of(value)
            assert result is not None
            if result.producer() is None or result in results:
                made = self.input(shape_of(value), dtype_of(value))
                nodes.append(ir.node("Identity", [result], outputs=[made]))
                result = made
            result.name = name
            results.append(result)
        graph = ir.Graph(
            [copies[value] for value in inputs.values()],
            results,
            nodes=nodes,
            initializers=weights,
            opset_imports={"": self.opset},
            name="streaming",
        )
        version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", self.opset)])
        model = ir.Model(graph, ir_version=version, producer_name="audionnx")
        with quiet_libraries():
            passes.DeduplicateHashedInitializersPass()(model)
            passes.CommonSubexpressionEliminationPass()(model)
            passes.NameFixPass()(model)
            proto = ir.to_proto(model)
        proto.graph.ClearField("value_info")
        return proto

    def _infer(self, node: ir.Node) -> None:
        names = [f"in{i}" if value is not None else "" for i, value in enumerate(node.inputs)]
        results = [f"out{i}" for i in range(len(node.outputs))]
        proto = onnx.helper.make_node(node.op_type, names, results)
        proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
        types, data = {}, {}
        for name, value in zip(names, node.inputs, strict=True):
            if value is not None and value.dtype is not None:
                types[name] = onnx.helper.make_tensor_type_proto(value.dtype, shape_of(value))
                if (array := array_of(value)) is not None and array.size <= SMALL:
                    data[name] = onnx.numpy_helper.from_array(array, name)
        try:
            opset = max(self.opset, _INFERRED_SINCE.get(node.op_type, 0))
            schema = onnx.defs.get_schema(node.op_type, opset)
            opsets = [onnx.helper.make_opsetid("", opset)]
            found = onnx.shape_inference.infer_node_outputs(
                schema, proto, types, data, None, opsets
            )
        except Exception as error:  # three kinds, none with a common base
            raise Blocked(f"does not suit its inputs ({error})", _CHECK_SHAPES) from None
        for name, value in zip(results, node.outputs, strict=True):
            if name in found:
                value.type = ir.serde.deserialize_type_proto_for_type(found[name])
                value.shape = ir.serde.deserialize_type_proto_for_shape(found[name])
            if value.shape is None and node.op_type in _KEEP_SHAPE:
                value.type, value.shape = node.inputs[0].type, node.inputs[0].shape  # type: ignore[union-attr]
            if value.shape is None or not value.shape.is_static():
                raise Blocked("gives a result whose shape depends on the data")


_INFERRED_SINCE = {"GreaterOrEqual": 16, "LessOrEqual": 16}
_KEEP_SHAPE = ("GroupNormalization", "MeanVarianceNormalization")  # ONNX infers nothing for these
_CHECK_SHAPES = (
    "Dynamic axes other than time are taken as 1: give their sizes with fix_inputs. If the model "
    "fails offline too, ask diagnose why."
)
