"""Join the traces of a module's paths into one graph, which chooses among them with `If`.

Each value is renamed after how it is computed. Whatever two traces share then has one name, so
each weight is stored once, and the work before a branch is done once.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence

import onnx
from onnx import helper

from audionnx.core.nodes import reads, subgraphs


class Trace:
    """`model` has `count` outputs, and then the condition of each branch in `forks`."""

    def __init__(self, model: onnx.ModelProto, forks: Sequence[bool], count: int) -> None:
        self.model, self.forks = model, forks
        names, repeats = {}, Counter[str]()
        for weight in model.graph.initializer:
            old, weight.name = weight.name, ""
            names[old] = weight.name = _name(weight)
        for node in model.graph.node:
            _rename_reads(node, names)
            outputs, label = list(node.output), node.name
            node.output[:], node.name = [""] * len(outputs), ""
            name = _name(node)
            repeats[name] += 1  # two draws of noise are not one value
            node.name = f"{label}_{name}_{repeats[name]}"
            new = {old: f"{name}_{repeats[name]}_{i}" for i, old in enumerate(outputs) if old}
            node.output[:] = [new.get(old, "") for old in outputs]
            names |= new
        ends = [names.get(output.name, output.name) for output in model.graph.output]
        self.outputs, self.conditions = ends[:count], ends[count:]


def joined(traces: Sequence[Trace]) -> onnx.ModelProto:
    model, count = traces[0].model, len(traces[0].outputs)
    graph = _graph(traces, 0, set(), model.graph.output[:count], "")
    graph.input.extend(model.graph.input)
    graph.initializer.extend(
        {w.name: w for t in traces for w in t.model.graph.initializer}.values()
    )
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _graph(
    traces: Sequence[Trace],
    depth: int,
    known: set[str],
    ends: Sequence[onnx.ValueInfoProto],
    path: str,
) -> onnx.GraphProto:
    first, names = traces[0], [path + end.name for end in ends]
    nodes = needed(first.model.graph, first.conditions[depth : depth + 1] or first.outputs, known)
    if len(traces) == 1:
        pairs = zip(first.outputs, names, strict=True)
        nodes += [helper.make_node("Identity", [value], [name]) for value, name in pairs]
    else:
        known = known | {name for node in nodes for name in node.output}
        sides = {
            f"{word}_branch": _graph(
                [t for t in traces if t.forks[depth] == side],
                depth + 1,
                known,
                ends,
                f"{path}{word}/",
            )
            for word, side in (("then", True), ("else", False))
        }
        nodes.append(helper.make_node("If", [first.conditions[depth]], names, f"{path}If", **sides))
    outputs = [
        helper.make_tensor_value_info(name, end.type.tensor_type.elem_type, None)
        for name, end in zip(names, ends, strict=True)
    ]
    return helper.make_graph(nodes, path or "main", [], outputs)


def needed(graph: onnx.GraphProto, values: Sequence[str], known: set[str]) -> list[onnx.NodeProto]:
    """The nodes that compute `values` from what is `known`, in order."""
    wanted, nodes = set(values) - known, []
    for node in reversed(graph.node):
        if not wanted.isdisjoint(node.output):
            nodes.append(node)
            wanted |= set(reads(node)) - known - {""}
    return nodes[::-1]


def _rename_reads(node: onnx.NodeProto, names: dict[str, str]) -> None:
    node.input[:] = [names.get(name, name) for name in node.input]
    for _, body in subgraphs(node):
        for inner in body.node:
            _rename_reads(inner, names)


def _name(proto: onnx.NodeProto | onnx.TensorProto) -> str:
    return "v" + hashlib.sha256(proto.SerializeToString(deterministic=True)).hexdigest()[:16]
