"""Work out before the model runs whatever does not depend on its data. See notebook 04.

These are all the passes, and none changes what a model computes:

1. Local functions are inlined.
2. A node whose inputs are all constant becomes its result, if its operator is in `FOLDABLE`.
3. A size that shape inference knows for certain becomes a constant.
4. An If with a constant condition becomes the branch that it takes.
5. An Identity, and a Cast, Reshape, Expand or Dropout that does nothing, is bypassed.
6. What nothing reads is removed, and equal constants are stored once.

There is no algebra and no fusion. onnxscript's default rules take 1e-9 for zero, and so delete
the epsilon in `Log(x + eps)`.
"""

import logging
import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx_ir.passes import common as passes

from audionnx.core.model import quiet_libraries
from audionnx.core.nodes import (
    ELEMENTWISE,
    MOVES,
    attribute,
    bodies_of,
    constant,
    inputs,
    is_used,
    node_name,
    operator,
)
from audionnx.graph.analysis import Analysis
from audionnx.graph.edit import detach, remove_unused

logger = logging.getLogger(__name__)

# onnx.reference computes these. The tests hold it to ONNX Runtime on each.
FOLDABLE = (MOVES | ELEMENTWISE) | frozenset(
    """
    ArgMax ArgMin BlackmanWindow CastLike ConstantOfShape Conv CumSum Einsum EyeLike Gemm
    HammingWindow HannWindow MatMul NonZero Range ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Shape Size Trilu
    """.split()
)
# Only a model that must have no constant node left gives up its small weights for these.
FOLDABLE_IF_NEEDED = frozenset({"DequantizeLinear", "LayerNormalization", "Softmax"})
SMALL_INPUT, LARGEST_RESULT, LARGEST_IF_NEEDED = 1 << 13, 1 << 18, 1 << 26  # in elements


def fold(model: ir.Model, *, everything: bool = False) -> None:
    """Apply the passes in place, and leave on each value the shape that is certain.

    Results that would make the file much larger are left to the runtime, unless `everything`.
    """
    with quiet_libraries():
        if model.functions:
            passes.InlinePass()(model)
        model.graph.sort()
        declared = {v: v.shape and v.shape.copy() for g in model.graphs() for v in g.inputs}
        _fold_graph(model.graph, Analysis(model, symbolic=False), everything)
        for value, shape in declared.items():  # the analysis has made up names for unnamed axes
            value.shape = shape
        remove_unused(model.graph)
        for node in model.graph.all_nodes():
            node.name = node_name(node)  # or the next pass invents one that the user cannot find
        passes.NameFixPass()(model)  # two inlined branches may have used one name
        _store_constants(model.graph)
        passes.DeduplicateInitializersPass()(model)


def evaluator_of(node: onnx.NodeProto, opsets: dict[str, int]) -> ReferenceEvaluator:
    """Given a bare node, ReferenceEvaluator ignores `opsets` and takes the newest definition."""
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name]
        for names in (node.input, node.output)
    )
    return ReferenceEvaluator(onnx.helper.make_graph([node], "one", inputs, outputs), opsets=opsets)


def evaluated(node: ir.Node, arrays: list[np.ndarray | None], opset: int) -> list[np.ndarray]:
    """What ONNX's reference implementation of one node gives for these inputs."""
    ports = [ir.Value(name=f"in{i}") if a is not None else None for i, a in enumerate(arrays)]
    outputs = [ir.Value(name=f"out{i}") for i in range(len(node.outputs))]
    alone = ir.node(node.op_type, ports, node.attributes, outputs=outputs)
    feeds = {f"in{i}": array for i, array in enumerate(arrays) if array is not None}
    with np.errstate(all="ignore"):
        results = evaluator_of(ir.to_proto(alone), {"": opset}).run(None, feeds)
    return [np.array(result, order="C") for result in results]


def _fold_graph(graph: ir.Graph, analysis: Analysis, everything: bool) -> None:
    for node in graph:  # nodes that are put in after the current one are visited too
        if operator(node) == "If" and _inline_branch(graph, node):
            continue
        if operator(node) != "If":
            analysis.enter(node)
        for body in bodies_of(node):
            _fold_graph(body, analysis, everything)
        analysis.infer(node)
        if operator(node) == "Constant":
            continue
        if _does_nothing(node):
            _bypass(graph, node)
        elif results := _results(node, analysis.opset, everything):
            made = [ir.node("Constant", [], {"value": ir.tensor(result)}) for result in results]
            _replace(graph, node, made, [new.outputs[0] for new in made])


def _inline_branch(graph: ir.Graph, node: ir.Node) -> bool:
    condition = constant(node.inputs[0])
    if condition is None or condition.size != 1:
        return False
    branch = attribute(node, "then_branch" if condition.item() else "else_branch")
    nodes, results = list(branch), list(branch.outputs)
    branch.outputs.clear()
    branch.remove(nodes)
    for name in list(branch.initializers):
        weight = branch.initializers.pop(name)
        nodes.insert(0, ir.Node("", "Constant", [], [ir.AttrTensor("value", weight.const_value)]))
        nodes[0].outputs[0].name = name
        weight.replace_all_uses_with(nodes[0].outputs[0])
        results = [nodes[0].outputs[0] if value is weight else value for value in results]
    ends = [ir.node("Identity", [value]) for value in results]
    _replace(graph, node, nodes + ends, [end.outputs[0] for end in ends])
    return True


def _replace(graph: ir.Graph, node: ir.Node, nodes: list[ir.Node], made: list[ir.Value]) -> None:
    for old, new in zip(node.outputs, made, strict=True):
        new.name, new.type = old.name, old.type
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.insert_after(node, nodes)
    detach(node)
    graph.remove(node)


def _does_nothing(node: ir.Node) -> bool:
    source, _, training = inputs(node, 3)
    result = node.outputs[0] if node.outputs else None
    if source is None or result is None or any(map(is_used, node.outputs[1:])):
        return False
    match operator(node):
        case "Cast" | "CastLike":
            return source.dtype is not None and source.dtype == result.dtype
        case "Reshape" | "Expand":
            return (
                source.shape is not None
                and source.shape.is_static()
                and source.shape == result.shape
            )
        case "Dropout":
            mode = constant(training)
            return training is None or (mode is not None and not mode.any())
    return operator(node) == "Identity"


def _bypass(graph: ir.Graph, node: ir.Node) -> None:
    source, result = inputs(node, 1)[0], node.outputs[0]
    if result.is_graph_output():
        # An output keeps its name, and must be made by a node of its own graph.
        producer = source.producer()
        if producer is None or producer.graph is not graph or source.is_graph_output():
            return
        source.name, source.type = result.name, source.type or result.type
    result.replace_all_uses_with(source, replace_graph_outputs=True)
    detach(node)
    graph.remove(node)


def _results(node: ir.Node, opset: int, everything: bool) -> list[np.ndarray] | None:
    """The node's outputs, if they are the same on every run and are worth storing."""
    arrays = [constant(value) for value in node.inputs]
    if any(value is not None and a is None for value, a in zip(node.inputs, arrays, strict=True)):
        sizes = [constant(value) for value in node.outputs]  # what the analysis has worked out
        return None if any(array is None for array in sizes) else sizes  # type: ignore[return-value]
    if operator(node) not in (FOLDABLE | FOLDABLE_IF_NEEDED if everything else FOLDABLE):
        return None
    if not _is_worth_storing(node, [a for a in arrays if a is not None], everything):
        return None
    if operator(node) == "Slice" and _starts_before_its_data(arrays):
        return None
    try:
        results = evaluated(node, arrays, opset)
    except Exception as error:  # such as a bad index, in a branch that is never taken
        logger.debug("%s is left to the runtime: %r", node_name(node), error)
        return None
    for value, result in zip(node.outputs, results, strict=False):
        is_static = value.shape is not None and value.shape.is_static()
        has_type = value.dtype is not None and result.dtype == value.dtype.numpy()
        if not has_type or (is_static and value.shape != ir.Shape(result.shape)):
            logger.debug("%s is not folded: its result is not as inferred", node_name(node))
            return None
    return results if len(results) == len(node.outputs) else None


def _starts_before_its_data(arrays: list[np.ndarray | None]) -> bool:
    """Stepping backwards from there, ONNX takes the first element, and onnx.reference none."""
    data, starts, _, _, steps = [*arrays, None, None, None, None][:5]
    if data is None or starts is None or steps is None:
        return False
    return bool(np.any((steps < 0) & (starts < -min(data.shape, default=0))))


def _is_worth_storing(node: ir.Node, arrays: list[np.ndarray], everything: bool) -> bool:
    size = 0
    for value in node.outputs:
        if value.shape is None or not value.shape.is_static():
            return node.op_type == "NonZero"  # no larger than its input's indices
        size += math.prod(value.shape.numpy())
    if everything:
        return size <= LARGEST_IF_NEEDED
    if sum(array.size for array in arrays) <= SMALL_INPUT:
        return size <= LARGEST_RESULT
    given = zip(filter(None, node.inputs), arrays, strict=True)
    freed = sum(array.nbytes for value, array in given if len(value.uses()) == 1)
    width = node.outputs[0].dtype.itemsize if node.outputs[0].dtype else 8
    return size <= SMALL_INPUT or size * width <= freed


def _store_constants(graph: ir.Graph) -> None:
    """The main graph's Constant nodes become initializers, so that only real work is drawn."""
    for node in graph:
        if operator(node) == "Constant" and not node.outputs[0].is_graph_output():
            (old,) = node.outputs
            tensor = ir.convenience.get_const_tensor(old)
            assert tensor is not None
            new = ir.Value(name=old.name, type=ir.TensorType(tensor.dtype), const_value=tensor)
            new.shape = ir.Shape(tensor.shape.numpy())
            old.replace_all_uses_with(new)
            graph.remove(node)
            graph.register_initializer(new)
