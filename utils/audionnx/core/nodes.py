"""Ask questions of a node, and visit every node, in If, Loop and Scan bodies too."""

import graphlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from audionnx.core.errors import logged

Node = onnx.NodeProto | ir.Node

# Operators that rearrange numbers without computing new ones.
MOVES = frozenset(
    """
    Concat Expand Flatten Gather GatherElements GatherND Identity Pad Reshape ScatterElements
    ScatterND Slice Split Squeeze Tile Transpose Unsqueeze
    """.split()
)
ELEMENTWISE = frozenset(
    """
    Abs Acos Add And Asin Atan Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu
    Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max
    Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Sub Sum Tan Tanh Where Xor
    """.split()
)
RECURRENT = ("LSTM", "GRU", "RNN")
POOLS = ("AveragePool", "LpPool", "MaxPool")
# Operators that multiply by 8-bit weights: the position of each weight, and of its zero point.
INTEGER_WEIGHTS = {
    "ConvInteger": [(1, 3)],
    "MatMulInteger": [(1, 3)],
    "QLinearConv": [(3, 5)],
    "QLinearMatMul": [(3, 5)],
    "com.microsoft::DynamicQuantizeLSTM": [(1, 9), (2, 11)],
    "com.microsoft::DynamicQuantizeMatMul": [(1, 3)],
    "com.microsoft::MatMulIntegerToFloat": [(1, 5)],
    "com.microsoft::QAttention": [(1, 7)],
    "com.microsoft::QGemm": [(3, 5)],
}
RANDOM = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)


def operator(node: Node | None) -> str:
    """`Conv` for a standard operator, and `com.microsoft::FusedConv` for any other.

    Match on this, never on `op_type`: another domain may give the same name another meaning.
    """
    if node is None:
        return ""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}::{node.op_type}"


def default_opset(model: onnx.ModelProto) -> int:
    """The version of the standard operators that a model uses, or 0 if it uses none."""
    return next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 0)


def node_name(node: Node) -> str:
    """A node's name. One that has none goes by its first output."""
    outputs = (value.name for value in node.outputs) if isinstance(node, ir.Node) else node.output
    return node.name or next(filter(None, outputs), node.op_type)


def attribute(node: Node, name: str, default: Any = None) -> Any:
    """An attribute's value, with text as `str`."""
    if isinstance(node, ir.Node):
        return node.attributes[name].value if name in node.attributes else default
    for candidate in node.attribute:
        if candidate.name == name:
            value = onnx.helper.get_attribute_value(candidate)
            return value.decode(errors="replace") if isinstance(value, bytes) else value
    return default


def inputs(node: ir.Node, count: int) -> list[Any]:
    """A node's first `count` inputs, with None for each that is left out."""
    return [*node.inputs, *[None] * count][:count]


def data_inputs(node: ir.Node) -> list[ir.Value | None]:
    """The inputs whose numbers a moving operator passes on. The others are indices and sizes."""
    if node.op_type == "Concat":
        return list(node.inputs)
    return list(node.inputs[0:3:2] if node.op_type.startswith("Scatter") else node.inputs[:1])


def bodies_of(node: ir.Node) -> list[ir.Graph]:
    """The branches of an If, or the body of a Loop or a Scan."""
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def reads(node: onnx.NodeProto) -> list[str]:
    """The names that a node needs: its inputs, and what its subgraphs take from around them."""
    names = [name for name in node.input if name]
    for _, graph in subgraphs(node):
        own = {value.name for value in graph.input} | {t.name for t in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner)]
        used += [value.name for value in graph.output]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(names))


def made_by(value: ir.Value | None, *operators: str) -> Any:
    """The node that makes a value, looking through Identity, if it is one of `operators`."""
    node = value.producer() if value else None
    while node and operator(node) == "Identity":
        node = inputs(node, 1)[0].producer()
    return node if operator(node) in operators else None


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def constant(value: ir.Value | None) -> np.ndarray | None:
    """The contents of a value that no feed can change, or None."""
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def stored_tensors(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    """Each initializer and each Constant node's tensor, by the name that nodes read it under."""
    stored = {tensor.name: tensor for graph in graphs(model) for tensor in graph.initializer}
    for node in all_nodes(model):
        if operator(node) == "Constant" and (tensor := attribute(node, "value")) is not None:
            stored[node.output[0]] = tensor
    return stored


def declaration(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    """An input or output of exactly this array's dtype and shape."""
    element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.helper.make_tensor_value_info(name, element, array.shape)


def in_order(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Each node after those that it reads from. Some converters leave them in another order."""
    nodes = list(nodes)
    producer = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs = {
        index: [producer[name] for name in reads(node) if name in producer]
        for index, node in enumerate(nodes)
    }
    if all(earlier < index for index in needs for earlier in needs[index]):
        return nodes
    with logged("No order exists, which is for the runtime to report", graphlib.CycleError):
        return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    return nodes


Body = onnx.GraphProto | onnx.FunctionProto


def subgraphs(node: onnx.NodeProto) -> Iterator[tuple[str, onnx.GraphProto]]:
    """The graphs that a node holds, each with the name of its attribute."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.name, attribute.g
        for graph in attribute.graphs:
            yield attribute.name, graph


def bodies(model: onnx.ModelProto) -> Iterator[tuple[Body, int]]:
    """The main graph, the local functions and every subgraph, each with its nesting depth."""
    pending: list[tuple[Body, int]] = [(function, 0) for function in model.functions]
    pending.append((model.graph, 0))
    while pending:
        body, depth = pending.pop()
        yield body, depth
        inner = [(graph, depth + 1) for node in body.node for _, graph in subgraphs(node)]
        pending.extend(reversed(inner))


def graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    """The main graph and every subgraph."""
    return [body for body, _ in bodies(model) if isinstance(body, onnx.GraphProto)]


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Every node, at any depth."""
    for body, _ in bodies(model):
        yield from body.node


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every stored tensor: initializers, and the values of Constant nodes."""
    for body, _ in bodies(model):
        sparse = []
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
            sparse += body.sparse_initializer
        for attribute in (attribute for node in body.node for attribute in node.attribute):
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("sparse_tensor"):
                sparse.append(attribute.sparse_tensor)
            yield from attribute.tensors
        for tensor in sparse:
            yield from (tensor.values, tensor.indices)
