"""Questions about one node or one constant, for protobuf nodes and onnx-ir nodes alike."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from audionnx.graph.walk import all_nodes, graphs, subgraphs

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


def is_wide(tensor: onnx.TensorProto) -> bool:
    """Whether it holds a whole number that does not fit in 32 bits."""
    is_long = tensor.data_type in (onnx.TensorProto.INT64, onnx.TensorProto.UINT64)
    return is_long and bool(np.any(np.abs(onnx.numpy_helper.to_array(tensor) * 1.0) >= 2**31))
