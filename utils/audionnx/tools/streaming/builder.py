"""Write a graph in which every shape is fixed and known as soon as its node is written."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from audionnx.core.errors import logged
from audionnx.core.model import editable, quiet_libraries
from audionnx.core.nodes import attribute
from audionnx.graph.analysis import Analysis
from audionnx.graph.builder import BOOL, INT64, Builder
from audionnx.graph.edit import serialised
from audionnx.graph.fold import FOLDABLE, evaluated
from audionnx.tools.streaming.signals import Blocked, array_of, shape_of


@dataclass
class State:
    """An input that an output refills. If `primed`, zeros may not be its right first value."""

    before: ir.Value
    after: ir.Value
    primed: bool = False


class ChunkBuilder(Builder):
    """A builder whose graph has state. A node of nothing but constants becomes a constant."""

    def __init__(self, opset: int) -> None:
        # Before opset 16, ONNX infers no shape for GreaterOrEqual or LessOrEqual.
        empty = ir.Graph([], [], nodes=[], opset_imports={"": max(opset, 16)})
        self.scope = "stream"  # new nodes are named after the offline node that they stand for
        names = (f"{self.scope}/{count}" for count in itertools.count())
        super().__init__(opset, names, Analysis(ir.Model(empty, ir_version=8), symbolic=False))
        self.states: list[State] = []
        self.fed: set[ir.Value] = set()  # what depends on the caller's inputs

    def value(self, content: Any, dtype: ir.DataType | None = None) -> Any:
        if content is None or isinstance(content, ir.Value):
            return content
        array = np.array(content, dtype.numpy() if dtype else None, order="C")
        made = self.input(array.shape, array.dtype)
        made.const_value = ir.tensor(array)
        return made

    def add(self, node: ir.Node) -> list[ir.Value]:
        while node.inputs and node.inputs[-1] is None:
            node.resize_inputs(len(node.inputs) - 1)
        given = [value for value in node.inputs if value is not None]
        if node.op_type in FOLDABLE and all(value.const_value is not None for value in given):
            with logged(f"A constant {node.op_type} is left to the runtime", Exception):
                results = evaluated(node, list(map(array_of, node.inputs)), self.opset)
                return list(map(self.value, results))
        # tract makes a symbolic size of whatever is cast to int64, and cannot compare booleans.
        if node.op_type == "Cast" and given[0].dtype == attribute(node, "to"):
            return given
        if node.op_type == "Cast" and (given[0].dtype, attribute(node, "to")) == (BOOL, INT64):
            return [self.Where(given[0], 1, 0)]
        if node.op_type == "Equal" and given[0].dtype == BOOL:
            return [self.Not(self.Xor(*given))]
        for value in super().add(node):
            if value.shape is None and node.op_type in _KEEP_SHAPE:
                value.type, value.shape = given[0].type, given[0].shape
            if value.shape is None:
                raise Blocked("does not suit the shapes of its inputs", _CHECK_SHAPES)
            if not value.shape.is_static():
                raise Blocked("gives a result whose shape depends on the data")
        if self.fed.intersection(given):
            self.fed.update(node.outputs)
        return list(node.outputs)

    def input(self, shape: Sequence[int], dtype: Any) -> ir.Value:
        kind = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
        return ir.Value(name=self.new_name(), shape=ir.Shape(shape), type=kind)

    def state(self, shape: Sequence[int], dtype: Any, primed: bool = False) -> State:
        """A new state. Set its `after`."""
        before = self.input(shape, dtype)
        self.states.append(State(before, before, primed))
        return self.states[-1]

    def cut(self, value: ir.Value, axis: int, start: int, stop: int) -> ir.Value:
        if (start, stop) == (0, shape_of(value)[axis]):
            return value
        return self.Slice(value, [start], [stop], [axis])

    def split(self, value: ir.Value, axis: int, *sizes: int) -> list[ir.Value]:
        """Parts of these sizes, and the rest."""
        parts = [*sizes, shape_of(value)[axis] - sum(sizes)]
        return list(self.multi("Split", [value, parts], {"axis": axis}, len(parts)))

    def reshape(self, value: ir.Value, shape: Iterable[int]) -> ir.Value:
        shape = list(map(int, shape))
        if shape == shape_of(value):
            return value
        if math.prod(shape) != math.prod(shape_of(value)):
            raise Blocked(f"cannot make {shape} of {shape_of(value)}", _CHECK_SHAPES)
        return self.Reshape(value, np.array(shape, np.int64))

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
        results = [ir.Value(name=name, shape=v.shape, type=v.type) for name, v in outputs.items()]
        needed = self.needed(outputs.values())
        nodes = [node for node in self.nodes if needed.intersection(node.outputs)]
        for value, result in zip(outputs.values(), results, strict=True):
            nodes.append(ir.node("Identity", [value], outputs=[result]))
        for name, value in inputs.items():
            value.name = name
        read = dict.fromkeys(value for node in nodes for value in node.inputs)
        weights = [value for value in read if array_of(value) is not None and not value.producer()]  # type: ignore[union-attr]
        graph = ir.GraphView(
            [*inputs.values()],
            results,
            nodes=nodes,
            initializers=weights,  # type: ignore[arg-type]
            name="streaming",
        )
        written = ir.serde.serialize_graph(graph)  # type: ignore[arg-type]
        opsets = [onnx.helper.make_opsetid("", self.opset)]
        model = editable(
            onnx.helper.make_model_gen_version(
                written, opset_imports=opsets, producer_name="audionnx"
            )
        )
        model.graph.sort()  # a first state is written after its readers
        with quiet_libraries():
            passes.IdentityEliminationPass()(model)
            passes.DeduplicateHashedInitializersPass()(model)
            passes.CommonSubexpressionEliminationPass()(model)
            passes.NameFixPass()(model)
        proto = serialised(model)
        proto.graph.ClearField("value_info")
        return proto


_KEEP_SHAPE = ("GroupNormalization", "MeanVarianceNormalization")  # ONNX infers nothing for these
_CHECK_SHAPES = (
    "Dynamic axes other than time are taken as 1: give their sizes with fix_inputs. If the model "
    "fails offline too, ask diagnose why."
)
