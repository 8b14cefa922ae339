"""float16 for every node but some.

ONNX Runtime's converter has a block list, but it rounds to float16 between two blocked nodes,
clamps the constants that they share with others, and misplaces their Casts in a subgraph. So it
converts everything, once, and the Casts are placed here.
"""

from collections.abc import Collection, Mapping

import onnx
from onnx import TensorProto, helper

from audionnx.core.model import copy_of
from audionnx.core.nodes import MOVES, RANDOM, all_nodes, default_opset, operator, subgraphs
from audionnx.tools.precision.source import Source, set_nodes

HALF = "/float16"  # added to a tensor's name. The plain name is always the float32 one.


class Float16:
    """`candidates` are the nodes that can be converted. `unconverted` says why others cannot."""

    def __init__(self, source: Source, unbounded: Mapping[str, str]) -> None:
        from onnxruntime.transformers.float16 import convert_float_to_float16

        self.source = source
        converted = convert_float_to_float16(
            copy_of(source.whole), op_block_list=[], disable_shape_infer=True
        )
        self._nodes = {node.name: node for node in all_nodes(converted)}
        self._weights = [t for t in converted.graph.initializer if t.name in source.weights]
        for tensor in self._weights:
            tensor.name += HALF
        self.candidates: list[str] = []
        self.unconverted: dict[str, str] = {}
        for name, node in source.nodes.items():
            if any(map(source.is_float, (*node.input, *node.output))) and not any(subgraphs(node)):
                if obstacle := self._obstacle(node) or unbounded.get(name):
                    self.unconverted[name] = obstacle
                elif operator(node) not in ("Shape", "Size"):
                    self.candidates.append(name)

    def build(self, kept: Collection[str], *, strict: bool = False) -> onnx.ModelProto:
        """With `strict`, a model to measure with, in which each result is rounded to float16.

        On a CPU, ONNX Runtime runs a chain of float16 nodes in float32, which hides overflow.
        """
        narrow = set(self.candidates).difference(kept)
        return self.source.rebuilt(
            lambda graph: self._convert(graph, narrow, set(), set(), strict), self._weights
        )

    def _convert(
        self,
        graph: onnx.GraphProto,
        narrow: set[str],
        halves: set[str],
        cast: set[str],
        strict: bool,
    ) -> None:
        """`halves` are the tensors that are made in float16. `cast` are those that have both."""
        source, nodes = self.source, []

        def read(name: str, as_half: bool) -> str:
            if not source.is_float(name):
                return name
            wanted, other = (name + HALF, name) if as_half else (name, name + HALF)
            if (name in halves) != as_half and name not in cast and name not in source.weights:
                nodes.append(_cast(other, wanted, as_half))
                cast.add(name)
            return wanted

        for node in graph.node:
            signals = [n for n in node.input if source.is_float(n) and n not in source.weights]
            as_half = node.name in narrow
            if operator(node) in MOVES and signals and halves.isdisjoint(signals):
                as_half = False  # moving numbers about is no reason to round them
            if operator(node) in ("Shape", "Size"):
                as_half = not halves.isdisjoint(signals)
            node.input[:] = [read(name, as_half) for name in node.input]
            for _, body in subgraphs(node):
                self._convert(body, narrow, set(halves), set(cast), strict)
            made = [name for name in node.output if as_half and source.is_float(name)]
            halves.update(made)
            if as_half and strict:
                nodes += self._rounded(node, made)
                continue
            if as_half:
                node.output[:] = [name + HALF if name in made else name for name in node.output]
                node.ClearField("attribute")
                node.attribute.extend(self._nodes[node.name].attribute)
            nodes.append(node)
        for value in graph.output:
            read(value.name, as_half=False)
        set_nodes(graph, nodes)

    def _rounded(self, node: onnx.NodeProto, made: list[str]) -> list[onnx.NodeProto]:
        """float32 arithmetic between float16 inputs and outputs."""
        before = []
        for index, name in enumerate(self.source.nodes[node.name].input):
            if self.source.is_float(name):
                node.input[index] = f"{node.name}/input_{index}"
                before.append(_cast(name + HALF, node.input[index], as_half=False))
        node.output[:] = [f"{name}/exact" if name in made else name for name in node.output]
        return [*before, node, *(_cast(f"{name}/exact", name + HALF, True) for name in made)]

    def _obstacle(self, node: onnx.NodeProto) -> str | None:
        source, ends = self.source, [name for name in (*node.input, *node.output) if name]
        if operator(node) in RANDOM:
            return "random numbers are drawn in float32"
        if operator(node) != node.op_type or not all(map(source.element, ends)):
            return "its types are not known to ONNX"
        if source.counts.intersection(node.output):
            return "it computes with sizes or positions, and float16 cannot count past 2048"
        schema = onnx.defs.get_schema(node.op_type, default_opset(source.model))
        for names, ports in ((node.input, schema.inputs), (node.output, schema.outputs)):
            for index, name in enumerate(names):
                allowed = ports[min(index, len(ports) - 1)].types
                if source.is_float(name) and "tensor(float16)" not in allowed:
                    return "the operator takes no float16"
        return "its scales must be float32" if node.op_type in ("Resize", "Upsample") else None


def _cast(name: str, result: str, as_half: bool) -> onnx.NodeProto:
    to = TensorProto.FLOAT16 if as_half else TensorProto.FLOAT
    return helper.make_node("Cast", [name], [result], f"{result}/Cast", to=to)
