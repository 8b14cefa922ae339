"""The small edits that every tool needs."""

import logging
from collections.abc import Mapping

import onnx
import onnx.inliner
import onnx_ir as ir

from audionnx.core.model import copy_of, quiet_libraries
from audionnx.core.nodes import bodies_of, graphs, is_used

logger = logging.getLogger(__name__)


def serialised(model: ir.Model) -> onnx.ModelProto:
    with quiet_libraries():
        return ir.to_proto(model)


def forget_shapes(model: ir.Model) -> None:
    """Drop the recorded shapes of computed values. They go stale, and tract enforces them."""
    for graph in model.graphs():
        for node in graph:
            for value in node.outputs:
                value.shape = None


def known_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """The type of every value that ONNX's own inference can work out, by name."""
    try:
        model = onnx.shape_inference.infer_shapes(model)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        logger.debug("Only the recorded types are known: %s", error)
    types: dict[str, onnx.TypeProto] = {}
    for graph in graphs(model):
        types |= {v.name: v.type for v in (*graph.input, *graph.value_info, *graph.output)}
        for tensor in graph.initializer:
            types[tensor.name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    return types


def detach(node: ir.Node) -> None:
    """Stop a node, and all inside its subgraphs, from counting as a user of anything."""
    for inner in ir.traversal.RecursiveGraphIterator([node]):  # type: ignore[arg-type]
        for index in range(len(inner.inputs)):
            inner.replace_input_with(index, None)


def remove_unused(graph: ir.Graph) -> None:
    """onnx-ir's own pass keeps what a removed Loop used to read, and drops `training_mode`."""
    for node in reversed(graph):
        if any(map(is_used, node.outputs)):
            for body in bodies_of(node):
                remove_unused(body)
        else:
            detach(node)
            graph.remove(node)
    for name, value in list(graph.initializers.items()):
        if not (is_used(value) or value.is_graph_input()):
            del graph.initializers[name]


def with_fed_defaults_required(model: onnx.ModelProto, feeds: object) -> onnx.ModelProto:
    """An input whose default the feeds override loses it. Only ONNX Runtime would let them."""
    first = feeds[0] if isinstance(feeds, list | tuple) and feeds else feeds
    fed = {v.name for v in model.graph.input if isinstance(first, Mapping) and v.name in first}
    kept = [tensor for tensor in model.graph.initializer if tensor.name not in fed]
    if len(kept) == len(model.graph.initializer):
        return model
    changed = copy_of(model)
    changed.graph.ClearField("initializer")
    changed.graph.initializer.extend(kept)
    return changed


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its local functions written out, or as it is if that fails."""
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except Exception as error:  # a broken function is for the runtime to report
        logger.debug("The local functions stay as they are: %r", error)
        return model
