"""Turn a model's random numbers into inputs, so that a run can be repeated. See notebook 07."""

import itertools

import onnx
import onnx.inliner

from audionnx.graph.load import ModelLike, as_model
from audionnx.graph.walk import all_nodes, bodies

RANDOM_OPERATORS = frozenset(
    {
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)


def is_random(model: onnx.ModelProto) -> bool:
    """Whether two runs on the same feeds may rightly differ."""
    return any(node.op_type in RANDOM_OPERATORS for node in all_nodes(model))


def noise_as_inputs(model: ModelLike) -> tuple[onnx.ModelProto, dict[str, str]]:
    """A copy in which each Random node is an input, and `{new input: the node's output}`.

    Each node becomes an Identity of its new input, so every name stays as it was. A node inside
    a Loop or a Scan gets the same noise at every step.
    """
    copy = onnx.ModelProto()
    copy.CopyFrom(as_model(model))
    if not is_random(copy):
        return copy, {}
    if copy.functions:
        copy = onnx.inliner.inline_local_functions(copy)
    types = known_types(copy)
    taken = {*types, *(name for node in all_nodes(copy) for name in node.output)}
    free_names = (name for i in itertools.count() if (name := f"noise_{i}") not in taken)
    replaced = {}
    for node in [node for node in all_nodes(copy) if node.op_type in RANDOM_OPERATORS]:
        name = next(free_names)
        replaced[name] = node.output[0]
        copy.graph.input.append(_noise_input(name, node, types))
        node.CopyFrom(onnx.helper.make_node("Identity", [name], node.output, name=node.name))
    return copy, replaced


def known_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    types: dict[str, onnx.TypeProto] = {}
    for body, _ in bodies(onnx.shape_inference.infer_shapes(model)):
        if isinstance(body, onnx.GraphProto):
            types |= {v.name: v.type for v in (*body.input, *body.value_info, *body.output)}
            for tensor in body.initializer:
                types[tensor.name] = onnx.helper.make_tensor_type_proto(
                    tensor.data_type, tensor.dims
                )
    return types


def _noise_input(
    name: str, node: onnx.NodeProto, types: dict[str, onnx.TypeProto]
) -> onnx.ValueInfoProto:
    known = types.get(node.output[0], onnx.TypeProto()).tensor_type
    stated = next((attribute.i for attribute in node.attribute if attribute.name == "dtype"), 0)
    shape = None
    if known.HasField("shape"):
        shape = [dim.dim_value if dim.HasField("dim_value") else None for dim in known.shape.dim]
    dtype = stated or known.elem_type or onnx.TensorProto.FLOAT
    return onnx.helper.make_tensor_value_info(name, dtype, shape)
