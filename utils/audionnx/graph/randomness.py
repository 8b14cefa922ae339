"""Turn a model's random numbers into inputs, so that a run can be repeated. See notebook 13."""

import itertools

import onnx
import onnx.inliner

from audionnx.core.model import ModelLike, copy_of
from audionnx.core.nodes import RANDOM, all_nodes, attribute, operator, stored_tensors
from audionnx.graph.edit import known_types


def is_random(model: onnx.ModelProto) -> bool:
    """Whether two runs on the same feeds may rightly differ."""
    return any(operator(node) in RANDOM for node in all_nodes(model)) or bool(live_dropouts(model))


def live_dropouts(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The Dropout nodes that were exported in training mode."""
    dropouts = [n for n in all_nodes(model) if operator(n) == "Dropout" and any(n.input[2:])]
    stored = stored_tensors(model) if dropouts else {}

    def is_zero(name: str) -> bool:
        return name in stored and not onnx.numpy_helper.to_array(stored[name]).any()

    return [n for n in dropouts if n.input[2] in stored and not any(map(is_zero, n.input[1:]))]


def noise_as_inputs(model: ModelLike) -> tuple[onnx.ModelProto, dict[str, str]]:
    """A copy in which each Random node is an input, and `{new input: the node's output}`.

    Each node becomes an Identity of its new input, so every name stays as it was. A node inside
    a Loop or a Scan gets the same noise at every step.

    Args:
        model: A path or an `onnx.ModelProto`.

    Example:
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[2] x) => (float[2] y) { y = RandomNormalLike(x) }")
        >>> ax.noise_as_inputs(model)[1]
        {'noise_0': 'y'}
    """
    copy = copy_of(model)
    if not any(operator(node) in RANDOM for node in all_nodes(copy)):
        return copy, {}
    if copy.functions:
        copy = onnx.inliner.inline_local_functions(copy)
    types = known_types(copy)
    taken = {*types, *(name for node in all_nodes(copy) for name in node.output)}
    free_names = (name for i in itertools.count() if (name := f"noise_{i}") not in taken)
    replaced = {}
    for node in [node for node in all_nodes(copy) if operator(node) in RANDOM]:
        name = next(free_names)
        replaced[name] = node.output[0]
        copy.graph.input.append(_noise_input(name, node, types))
        node.CopyFrom(onnx.helper.make_node("Identity", [name], node.output, name=node.name))
    return copy, replaced


def _noise_input(
    name: str, node: onnx.NodeProto, types: dict[str, onnx.TypeProto]
) -> onnx.ValueInfoProto:
    known = types.get(node.output[0], onnx.TypeProto()).tensor_type
    shape = None
    if known.HasField("shape"):
        shape = [dim.dim_value if dim.HasField("dim_value") else None for dim in known.shape.dim]
    dtype = attribute(node, "dtype") or known.elem_type or onnx.TensorProto.FLOAT
    return onnx.helper.make_tensor_value_info(name, dtype, shape)
