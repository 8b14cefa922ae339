"""The nodes that no measurement can clear for float16, since the feeds do not bound their values.

A running sum passes on a second of audio, and overflows in a minute. A branch that was not taken
has shown nothing. Both stay in float32, and so does what follows, until it has a bound again.
"""

from collections.abc import Iterator, Mapping, Sequence

import onnx

from audionnx.core.nodes import MOVES, attribute, subgraphs
from audionnx.core.signature import Arrays
from audionnx.tools.precision.source import Source
from audionnx.verify.tracer import Tracer

SUM = "it belongs to a running sum, which would outgrow float16 in a long recording"
BRANCH = "it belongs to a branch that your feeds do not take, so it could not be measured"
_SUMS = ("ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare")
_MEANS = ("GlobalAveragePool", "ReduceMean")  # only their inner sums grow
_BOUNDED = ("Atan", "Cos", "Log", "Sigmoid", "Sign", "Sin", "Softmax", "Tanh")
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "GRU", "LSTM", "MatMul", "RNN")


def unbounded_nodes(
    source: Source, state: Mapping[str, str], calls: Sequence[Arrays]
) -> dict[str, str]:
    """Each such node's name, with the reason. `calls` are whole feeds."""
    found = dict.fromkeys(_unfed(source, calls), BRANCH)
    values = {name: BRANCH for node in found for name in source.nodes[node].output}

    def follow(graph: onnx.GraphProto, carried: Mapping[str, str]) -> None:
        values.update({old: SUM for old, new in carried.items() if _adds_up(graph, old, new)})
        for node in graph.node:
            read = list(node.input)
            for _, body in subgraphs(node):
                inputs, outputs = ([end.name for end in ends] for ends in (body.input, body.output))
                first = 1 if node.op_type == "Loop" else 0  # a Loop's first input is its count
                given = zip(inputs, node.input, strict=False)
                values.update({inner: values[outer] for inner, outer in given if outer in values})
                follow(body, dict(zip(inputs[first:], outputs, strict=False)))
                read += outputs
            why = next((values[name] for name in read if name in values), None)
            if node.op_type == "CumSum" or (node.op_type in _SUMS and _spans_time(source, node)):
                why = SUM
            if why or (node.op_type in _MEANS and _spans_time(source, node)):
                found.setdefault(node.name, why or SUM)
            if why and not _is_bounded(source, node, values):
                values.update({name: why for name in node.output if source.is_float(name)})

    follow(source.model.graph, state)
    return found | dict.fromkeys(_leading_into(source, found), BRANCH)


def _is_bounded(source: Source, node: onnx.NodeProto, values: Mapping[str, str]) -> bool:
    """A sum over another sum, or over a count, is a mean."""
    if node.op_type == "Div" and values.get(node.input[0]) == SUM:
        return values.get(node.input[1]) == SUM or node.input[1] in source.counts
    return node.op_type in _BOUNDED


def _spans_time(source: Source, node: onnx.NodeProto) -> bool:
    """Whether a reduction runs along an axis whose size the inputs may change."""
    inputs = (end.type.tensor_type.shape.dim for end in source.model.graph.input)
    if all(dim.dim_value for dims in inputs for dim in dims):
        return False
    dims = source.types.get(node.input[0], onnx.TypeProto()).tensor_type.shape.dim
    axes = attribute(node, "axes")
    if len(node.input) > 1 and node.input[1] in source.weights:
        axes = source.array(node.input[1]).ravel().tolist()
    if node.op_type == "GlobalAveragePool":
        axes = range(2, len(dims))
    return not dims or not all(dims[axis].dim_value for axis in axes or range(len(dims)))


def _adds_up(graph: onnx.GraphProto, old: str, new: str) -> bool:
    """Whether a state's new value is its old one plus something."""
    has_sum = {old: False}
    for node in graph.node:
        is_sum = node.op_type in ("Add", "Sub", "Sum", "CumSum")
        reached = [has_sum[name] for name in node.input if name in has_sum]
        if reached and (is_sum or node.op_type in MOVES):
            has_sum |= dict.fromkeys(node.output, is_sum or any(reached))
    return has_sum.get(new, False)


def _unfed(source: Source, calls: Sequence[Arrays]) -> Iterator[str]:
    """The nodes that compute floats in those branches of an If that no call takes."""
    branches = [
        [
            node
            for node in body.node
            if node.op_type not in MOVES and any(map(source.is_float, node.output))
            if not any(subgraphs(node))
        ]
        for owner in source.nodes.values()
        if owner.op_type == "If"
        for _, body in subgraphs(owner)
    ]
    unseen = {next(filter(None, nodes[0].output)): nodes for nodes in branches if nodes}
    if not unseen:
        return
    with Tracer(source.whole) as tracer:
        for feeds in calls:
            seen = tracer.trace(feeds, unseen).kept if unseen else {}
            unseen = {name: nodes for name, nodes in unseen.items() if name not in seen}
    yield from (node.name for nodes in unseen.values() for node in nodes)


def _leading_into(source: Source, found: Mapping[str, str]) -> set[str]:
    """What an unmeasured node reads may be out of range too. This goes back to the last layer."""
    makers = {name: node for node in source.nodes.values() for name in node.output}
    pending = [source.nodes[name] for name, why in found.items() if why == BRANCH]
    names: set[str] = set()
    while pending:
        for maker in map(makers.get, filter(source.is_float, pending.pop().input)):
            if maker and maker.name not in names and maker.name not in found:
                names.add(maker.name)
                if maker.op_type not in _LAYERS:
                    pending.append(maker)
    return names
