"""A model tidied for conversion, and the walk that builds a mixed-precision version of it."""

import math
from collections.abc import Callable, Collection, Iterable

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from audionnx.core.errors import logged
from audionnx.core.model import copy_of, editable
from audionnx.core.nodes import all_nodes, constant, graphs, node_name, operator
from audionnx.graph.edit import forget_shapes, known_types, remove_unused, serialised
from audionnx.graph.fold import evaluated, fold

_REARRANGING = ("Concat", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


class Source:
    """`model` has unique names, and no constants but those in `weights`, which it leaves out.

    The converters pass over weights in Constant nodes, in subgraphs and behind a Transpose.
    With `rearranged`, those last are stored as their node reads them, even if that takes a copy.
    `names` gives each node's name in the user's file. Inputs named in `fed` stay inputs.
    """

    def __init__(
        self, original: onnx.ModelProto, fed: Collection[str], *, rearranged: bool
    ) -> None:
        edited, given = _opened(original, fed)
        fold(edited)
        if serialised(edited).ByteSize() > 1.1 * original.ByteSize():  # it stored tables of indices
            edited, given = _opened(original, fed)
            passes.InlinePass()(edited)
            edited.graph.sort()
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(edited)
        passes.LiftSubgraphInitializersToMainGraphPass()(edited)
        if rearranged:
            _store_rearranged(edited)
        passes.DeduplicateInitializersPass()(edited)
        remove_unused(edited.graph)
        given = {node: given.get(node, node_name(node)) for node in edited.graph.all_nodes()}
        _name_uniquely(edited)
        self.names = {str(node.name): name for node, name in given.items()}
        forget_shapes(edited)
        whole = serialised(edited)
        for end, declared in zip(whole.graph.output, original.graph.output, strict=True):
            end.CopyFrom(declared)
        self.types = known_types(whole)
        inputs = {value.name for value in whole.graph.input}
        self.weights = {t.name: t for t in whole.graph.initializer if t.name not in inputs}
        self.whole = whole
        self.model = copy_of(whole)
        self.model.graph.ClearField("initializer")
        self.model.graph.initializer.extend(t for t in whole.graph.initializer if t.name in inputs)
        for graph in graphs(self.model):
            graph.ClearField("value_info")
        self.nodes = {node.name: node for node in all_nodes(self.model)}
        self.counts: set[str] = set()  # integers that were cast to float, and met no weights since
        for node in filter(self._is_counting, self.nodes.values()):
            self.counts.update(node.output)

    def element(self, name: str) -> int:
        """A tensor's element type, or 0 for a sequence and for what inference cannot tell."""
        return self.types[name].tensor_type.elem_type if name in self.types else 0

    def is_float(self, name: str) -> bool:
        return self.element(name) == onnx.TensorProto.FLOAT

    def array(self, name: str) -> np.ndarray:
        return onnx.numpy_helper.to_array(self.weights[name])

    def _is_counting(self, node: onnx.NodeProto) -> bool:
        if node.op_type == "Cast" and self.element(node.input[0]) == onnx.TensorProto.INT64:
            return True
        floats = [name for name in node.input if self.is_float(name)]
        others = [name for name in floats if name not in self.counts]
        is_scalar = [n in self.weights and math.prod(self.weights[n].dims) == 1 for n in others]
        return len(others) < len(floats) and all(is_scalar)

    def rebuilt(
        self, edit: Callable[[onnx.GraphProto], None], tensors: Iterable[onnx.TensorProto]
    ) -> onnx.ModelProto:
        """A copy that `edit` has changed, with those of the weights and `tensors` that it reads."""
        model = copy_of(self.model)
        edit(model.graph)
        used = {name for node in all_nodes(model) for name in node.input}
        used |= {value.name for graph in graphs(model) for value in graph.output}
        stored = self.weights | {tensor.name: tensor for tensor in tensors}
        model.graph.initializer.extend(t for name, t in stored.items() if name in used)
        return model


def _opened(original: onnx.ModelProto, fed: Collection[str]) -> tuple[ir.Model, dict[ir.Node, str]]:
    """A copy to edit, and the name that each of its nodes came with."""
    edited = editable(original)
    edited.ir_version = max(4, edited.ir_version)
    for value in list(edited.graph.inputs):
        if value.is_initializer() and value.name not in fed:
            edited.graph.inputs.remove(value)  # old exporters list every weight as an input
    forget_shapes(edited)
    return edited, {node: node_name(node) for node in edited.graph.all_nodes()}


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    copies = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(copies.node)


def _store_rearranged(model: ir.Model) -> None:
    """Weights may reach their node through moves that are too large for `fold`.

    A tied embedding goes through a Transpose, and an LSTM's gates through Slice and Concat.
    """
    stored: dict[object, ir.Value] = {}
    for node in model.graph.all_nodes():
        if operator(node) not in _REARRANGING or node.outputs[0].is_graph_output():
            continue
        arrays = [constant(value) for value in node.inputs]
        if any(value and a is None for value, a in zip(node.inputs, arrays, strict=True)):
            continue
        settings = {name: found.value for name, found in node.attributes.items()}
        if (key := (node.op_type, *node.inputs, str(settings))) not in stored:
            with logged(f"{node_name(node)} is left to the runtime", Exception):
                (result,) = evaluated(node, arrays, model.opset_imports[""])
                name = f"{node.outputs[0].name}_stored_{len(stored)}"
                stored[key] = ir.val(name, const_value=ir.tensor(result))
                model.graph.register_initializer(stored[key])
        if key in stored:
            node.outputs[0].replace_all_uses_with(stored[key])


def _name_uniquely(model: ir.Model) -> None:
    """ONNX lets nodes go unnamed, and two branches of an If use the same names."""

    def claim(name: str, taken: set[str]) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    ends = {*model.graph.inputs, *model.graph.outputs, *model.graph.initializers.values()}
    values = {str(value.name) for value in ends}
    nodes: set[str] = set()
    for graph in model.graphs():
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            if value.name and value not in ends:
                value.name = claim(value.name, values)
        for node in graph:
            node.name = claim(node_name(node), nodes)
