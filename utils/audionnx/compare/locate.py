"""Find the first node at which two runtimes part, by bisection. See notebook 11."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from audionnx.compare.difference import difference
from audionnx.compare.noise import with_fixed_noise
from audionnx.compare.runtimes import Setup, SetupLike, as_setups
from audionnx.errors import InputError, RuntimeFailure
from audionnx.graph.edit import editable, quiet_libraries
from audionnx.graph.load import ModelLike, as_model
from audionnx.graph.signature import Arrays, Feeds, model_feeds
from audionnx.progress import progress
from audionnx.report import Block, Field, Report
from audionnx.runtimes.child import ChildSession


@dataclass(frozen=True)
class Parting(Report):
    """Where two runtimes part. `node` is None if they agree. An unnamed node goes by its output."""

    node: str | None
    operator: str | None = None
    tensor: str | None = None
    problem: str | None = None

    def blocks(self) -> Iterator[Block]:
        if self.node is None:
            yield "The two runtimes agree."
        else:
            yield Field("They part at", f"{self.node} ({self.operator})")
            yield Field(f"Its result {self.tensor}" if self.tensor else "There", self.problem)


def first_difference(
    model: ModelLike,
    feeds: Feeds,
    runtimes: Sequence[SetupLike] = ("onnxruntime", "openvino"),
    *,
    rtol: float = 1e-3,
    atol: float | None = None,
) -> Parting:
    """The node before which the two runtimes agree, and after which they do not.

    Exposing every tensor would stop the fusions that may be at fault. So the graph is cut at one
    place at a time, and only what crosses the cut is compared. A node inside an If or a Loop is
    reported as that If or Loop.
    """
    model, setups = as_model(model), as_setups(runtimes)
    if len(setups) != 2:
        raise InputError("first_difference takes exactly two runtimes; the first is the reference.")
    arrays = model_feeds(model, feeds)
    model, noise = with_fixed_noise(model, arrays)
    arrays |= noise
    found = _probe(model, arrays, setups, rtol, atol)
    if found is None:
        return Parting(None)
    edited = _typed(model)
    if culprits := [value for value in edited.graph.outputs if value.name == found[0]]:
        edited.graph.outputs[:] = culprits
    RemoveUnusedNodesPass()(edited)
    nodes = list(edited.graph)
    if not nodes:
        return Parting(found[0] or "the model", "no node", *found)
    agrees, differs = 0, len(nodes)
    with progress("Bisecting", len(nodes).bit_length(), " cuts") as bar:
        while differs - agrees > 1:
            middle = (agrees + differs) // 2
            part = _cut(edited, middle)
            if part and (result := _probe(part, arrays, setups, rtol, atol)):
                differs, found = middle, result
            else:
                agrees = middle
            bar.update()
    node = nodes[differs - 1]
    return Parting(node.name or node.outputs[0].name, node.op_type, *found)


def _typed(model: onnx.ModelProto) -> ir.Model:
    """A sorted copy in which values know their types, but only the recorded ones their shapes."""
    edited, inferred = editable(model), model
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        inferred = onnx.shape_inference.infer_shapes(model)
    types = {v.name: v.type.tensor_type.elem_type for v in inferred.graph.value_info}
    edited.graph.sort()
    for value in (value for node in edited.graph for value in node.outputs):
        if value.type is None and types.get(value.name):
            value.dtype = ir.DataType(types[value.name])
    return edited


def _cut(model: ir.Model, count: int) -> onnx.ModelProto | None:
    """The first `count` nodes, with every tensor that later nodes need as an output."""
    part = model.clone()
    graph, nodes = part.graph, list(part.graph)
    before = set(ir.traversal.RecursiveGraphIterator(nodes[:count]))  # type: ignore[arg-type]
    crossing = [
        value
        for node in nodes[:count]
        for value in node.outputs
        if node.op_type != "Constant"
        and not isinstance(value.type, ir.SequenceType)
        and (value.is_graph_output() or not before.issuperset(value.consumers()))
    ]
    graph.outputs.clear()
    for value in crossing:
        if value.dtype is not None and value.dtype.is_integer():  # tract cannot return a size
            graph.append(ir.node("Cast", [value], {"to": ir.DataType.FLOAT}))
            cast = graph[-1].outputs[0]
            cast.name, value.name = value.name, f"{value.name} before its cast"
            cast.dtype, value = ir.DataType.FLOAT, cast
        graph.outputs.append(value)
    RemoveUnusedNodesPass()(part)
    with quiet_libraries():
        return ir.to_proto(part) if crossing else None


def _probe(
    model: onnx.ModelProto, feeds: Arrays, setups: list[Setup], rtol: float, atol: float | None
) -> tuple[str | None, str] | None:
    """The first output that differs and how, or None."""
    results = []
    for setup in setups:
        try:
            with ChildSession(model, setup.runtime, setup.options) as child:
                results.append(child.run(feeds))
        except RuntimeFailure as failure:
            if failure.kind == "missing" or not results:
                raise  # with no reference, there is nothing to part from
            return None, f"{setup} fails: {' '.join(failure.message.split())[:300]}"
    for name, wanted in results[0].items():
        if problem := difference([wanted], [results[1][name]], rtol, atol).problem:
            return name, f"{problem} in {setups[1]}"
    return None
