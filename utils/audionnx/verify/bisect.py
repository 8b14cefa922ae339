"""The one bisection: halve a list of suspects, or a graph, until one is left."""

import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from audionnx.core.nodes import declaration, graphs, in_order, operator, reads, subgraphs
from audionnx.core.signature import Arrays
from audionnx.verify.tracer import Tracer

Item = TypeVar("Item")


def shortest_prefix(items: Sequence[Item], is_enough: Callable[[Sequence[Item]], bool]) -> int:
    """How many items from the start it takes, given that all of them are enough."""
    return 1 + bisect.bisect_left(range(1, len(items)), True, key=lambda n: is_enough(items[:n]))


def fewest(items: Sequence[Item], is_enough: Callable[[list[Item]], bool]) -> list[Item]:
    """A subset that is enough, and from which nothing can go. All of `items` must be enough.

    Earlier items are preferred. Each one that is needed costs about log2(len(items)) tries.
    """
    needed: list[Item] = []
    while items and not is_enough(needed):
        count = shortest_prefix(items, lambda some: is_enough([*some, *needed]))
        needed.insert(0, items[count - 1])
        items = items[: count - 1]
    return needed


@dataclass(frozen=True)
class Part:
    """Some nodes of a model as a model of their own, with what they were fed in the whole."""

    model: onnx.ModelProto
    feeds: Arrays


class Cutter:
    """Cuts parts out of one run. Exposing every tensor would stop the fusions that may be at
    fault, so a part's outputs are only what crosses the cut.

    `fixed_shapes` gives the part's new inputs their sizes. `sizes_as_floats` is for tract, which
    may hold an int64 as a symbol that it cannot hand out.
    """

    def __init__(
        self, tracer: Tracer, feeds: Arrays, *, fixed_shapes: bool, sizes_as_floats: bool
    ) -> None:
        self.tracer, self.feeds = tracer, feeds
        self._fixed_shapes, self._sizes_as_floats = fixed_shapes, sizes_as_floats
        whole = graphs(tracer.model)
        self._stored = {tensor.name: tensor for graph in whole for tensor in graph.initializer}
        self._recorded = [value for graph in whole for value in graph.value_info]
        self._results = {value.name for graph in whole for value in graph.output}
        steps = tracer.trace(feeds).steps
        self._seen = {v.name: v for step in steps for v in (*step.inputs, *step.outputs) if v}

    def first_faulty(self, shows: Callable[[Part], bool]) -> onnx.NodeProto | None:
        """The first node with which the model shows a fault, inside subgraphs too."""

        def is_enough(nodes: Sequence[onnx.NodeProto], rest: Sequence[onnx.NodeProto]) -> bool:
            part = self.cut(nodes, rest[len(nodes) :])
            return part is not None and shows(part)

        found, lists = None, [in_order(self.tracer.model.graph.node)]
        while nodes := next((some for some in lists if some and is_enough(some, some)), None):
            found = nodes[shortest_prefix(nodes, lambda some: is_enough(some, nodes)) - 1]
            lists = [in_order(graph.node) for _, graph in subgraphs(found)]
        return found

    def cut(
        self, nodes: Sequence[onnx.NodeProto], later: Iterable[onnx.NodeProto] = ()
    ) -> Part | None:
        """These nodes alone. None if what they were fed is not known, or they compute nothing."""
        whole = self.tracer.model
        made = [name for node in nodes for name in node.output if name]
        needed = {name for node in nodes for name in reads(node)}
        graph = helper.make_graph(nodes, "excerpt", [], [])
        feeds = self._feed(graph, sorted(needed - set(made)))
        if feeds is None:
            return None
        crossing = self._results | {name for node in later for name in reads(node)}
        constants = {node.output[0] for node in nodes if operator(node) == "Constant"}
        for name in made:
            if (name in crossing or name not in needed) and name not in constants:
                self._expose(graph, name)
        inner = needed.intersection(made) - {value.name for value in graph.output}
        graph.value_info.extend(value for value in self._recorded if value.name in inner)
        ir_version = max(4, whole.ir_version)
        model = helper.make_model(graph, ir_version=ir_version, opset_imports=whole.opset_import)
        return Part(model, feeds) if graph.output else None

    def _feed(self, graph: onnx.GraphProto, names: list[str]) -> Arrays | None:
        declared = {v.name: v for v in self.tracer.model.graph.input if v.name in self.feeds}
        inner = [name for name in names if name not in self._stored and name not in declared]
        arrays = self.feeds | (self.tracer.trace(self.feeds, inner).kept if inner else {})
        if not all(isinstance(arrays.get(name), np.ndarray) for name in inner):
            return None
        for name in names:
            if name in declared:
                graph.input.append(declared[name])
            elif name in self._stored:
                graph.initializer.append(self._stored[name])
            elif name in self._seen and self._seen[name].constant:
                graph.initializer.append(numpy_helper.from_array(arrays[name], name))
            else:
                graph.input.append(declaration(name, arrays[name]))
                for size in (
                    graph.input[-1].type.tensor_type.shape.dim if not self._fixed_shapes else ()
                ):
                    size.Clear()
        return {value.name: arrays[value.name] for value in graph.input}

    def _expose(self, graph: onnx.GraphProto, name: str) -> None:
        declared = next((v for v in self.tracer.model.graph.output if v.name == name), None)
        dtype = self._seen[name].dtype if name in self._seen else ""
        if declared is not None:
            graph.output.append(declared)
        elif self._sizes_as_floats and dtype == "int64":
            graph.node.append(
                helper.make_node("Cast", [name], [f"{name}.float"], to=onnx.TensorProto.DOUBLE)
            )
            graph.output.add(name=f"{name}.float")
        elif not dtype.startswith("sequence"):
            graph.output.add(name=name)


def up_to(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto | None:
    """Another version of a model, cut at those of these tensors that it has too."""
    nodes = in_order(model.graph.node)
    made = {name for node in nodes for name in node.output}
    outputs = [name for name in names if name in made]
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(reads(node))
    graph = helper.make_graph(
        kept[::-1],
        "excerpt",
        [value for value in model.graph.input if value.name in needed],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [tensor for tensor in model.graph.initializer if tensor.name in needed],
    )
    ir_version = max(4, model.ir_version)
    part = helper.make_model(graph, ir_version=ir_version, opset_imports=model.opset_import)
    return part if outputs else None
