"""Faults in the shapes that a runtime works out before it runs anything. See notebook 09."""

import math
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper, numpy_helper

from audionnx.core.model import without_recorded_shapes
from audionnx.core.nodes import all_nodes, all_tensors, graphs, operator, reads, subgraphs
from audionnx.core.report import shape_text
from audionnx.core.signature import TensorSpec
from audionnx.tools.diagnose import cures
from audionnx.tools.diagnose.case import Case, Change
from audionnx.tools.diagnose.hypothesis import Hypothesis, at
from audionnx.tools.diagnose.lineage import Size, lineage, values_of
from audionnx.tools.diagnose.result import mention
from audionnx.verify.trace import Value
from audionnx.verify.tracer import ancestry, path_to


def records(case: Case) -> Iterator[tuple[Value, TensorSpec]]:
    """Each computed value that has a recorded type, with that record."""
    by_node = {}
    for graph in graphs(case.tracer.model):  # two branches may each have a value of one name
        own = {value.name: TensorSpec.of(value) for value in (*graph.value_info, *graph.output)}
        by_node.update(dict.fromkeys(map(id, graph.node), own))
    for step in case.trace.steps:
        for value in step.outputs:
            if (spec := by_node[id(step.node)].get(value.name)) and spec.dtype is not None:
                yield value, spec


def stale_records(case: Case) -> list[tuple[Value, TensorSpec]]:
    return [(value, spec) for value, spec in records(case) if _is_stale(value, spec)]


def _is_stale(value: Value, spec: TensorSpec) -> bool:
    shape = value.shape if spec.shape is None else spec.shape
    if len(shape) != len(value.shape) or str(spec.dtype) != value.dtype:
        return True
    sizes = zip(shape, value.shape, strict=True)
    return any(isinstance(old, int) and old != new for old, new in sizes)


def stale_shapes(case: Case) -> Iterator[Hypothesis]:
    """A runtime refuses a stale record, or its optimiser trusts it and folds the wrong size in."""
    cleared = cures.without_records(case.model, case.trace.outputs)
    changes = [Change("without the records", cleared, test=Case.is_right)]
    cause = f"what the file records about its tensors is not what {case.runtime} works out."
    fix = "Clear graph.value_info and the outputs' shapes, as audionnx.fix_inputs does."
    found = Hypothesis("stale_shapes", cause, fix, changes=changes, is_guess=True)
    if stale := stale_records(case):
        value, spec = stale[0]
        path = _resized_input(case, value, spec)
        cause = (
            f"the file records {spec} for {value.name!r}, but it is really {value.dtype} "
            f"{shape_text(value.shape)}: the record is stale"
        )
        cause += f", made for another size of {mention(path[-1])}." if path else "."
        step = case.named[-1] if case.named else value.step
        yield found.but(cause=cause, path=path or [value], step=step)
    elif case.outcome.failure and cleared != case.model:
        yield found.but(origin=case.named[-1].name if case.named else None)


def _resized_input(case: Case, value: Value, spec: TensorSpec) -> list[Value]:
    """The way back to an input, if no record on it is right: the input changed after them all."""
    right = {v: s.shape for v, s in records(case) if s.shape and not _is_stale(v, s)}
    if spec.shape and len(spec.shape) == len(value.shape):
        for axis, old in enumerate(spec.shape):
            chain = lineage(Size(value, axis))
            sound = (s for s in chain if s.is_axis and s.value in right)
            is_stale = isinstance(old, int) and old != value.shape[axis]
            if is_stale and not any(right[s.value][s.index] == s.number for s in sound):
                return values_of(chain) if chain[-1].value.is_input else []
    return []


def if_ranks(case: Case) -> Hypothesis | None:
    """The branches of an If give different ranks, so nothing after it has a known rank."""
    if not any(operator(node) == "If" for node in case.tracer.nodes):
        return None
    ranks = _branch_ranks(case)
    named = [step for step in case.named if step.index in ranks]
    found = ancestry(case.named[-1].inputs if case.named else [])
    path = []
    if not named and case.complaint.is_about_rank:
        upstream = [value for value in found if value.step and value.step.index in ranks]
        path = path_to(upstream[0], found) if upstream else []
        named = [value.step for value in upstream[:1] if value.step]
    fix = "Export it again with branches of one shape, or with only the branch that is taken."
    if not named and case.named and (shapes := case.complaint.branch_shapes):
        cause = f"The branches of {mention(case.named[-1])} give different shapes: {shapes}."
        return at(case.named[-1], "if_ranks", cause, fix)
    if not named:
        return None
    step = named[-1]
    cause = (
        f"The branches of {mention(step)} give rank {ranks[step.index][0]} and rank "
        f"{ranks[step.index][1]}, and {case.runtime} needs one rank before it runs anything."
    )
    if path:
        return Hypothesis("if_ranks", cause, fix, path)
    return at(step, "if_ranks", cause, fix)


def _branch_ranks(case: Case) -> dict[int, tuple[int, int]]:
    """The Ifs whose branches differ. The trace knows one rank, and inference finds the other."""
    hinted = without_recorded_shapes(case.tracer.model)
    for graph in graphs(hinted):
        outputs = {output.name: output for output in graph.output}
        for name in (name for node in graph.node for name in node.output):
            if (value := case.values.get(name)) and "sequence" not in value.dtype:
                element = helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
                hint = helper.make_tensor_value_info(name, element, [None] * len(value.shape))
                (outputs.get(name) or graph.value_info.add()).CopyFrom(hint)
    # Inference sees the types around a subgraph but not the values, and Squeeze needs its axes.
    small = {t.name: t for t in all_tensors(hinted) if t.name and math.prod(t.dims) < 9}
    small |= {
        n: numpy_helper.from_array(v.data, n)
        for n, v in case.values.items()
        if v.constant and v.data is not None
    }
    for node in list(all_nodes(hinted)):
        for _, graph in subgraphs(node):
            graph.initializer.extend(small[n] for n in reads(node) if n in small)
    differing = {}
    for index, node in enumerate(all_nodes(onnx.shape_inference.infer_shapes(hinted))):
        if operator(node) == "If":
            branches = dict(subgraphs(node))
            sides = (map(TensorSpec.of, branches[b].output) for b in ("then_branch", "else_branch"))
            for a, b in zip(*sides, strict=False):
                if a.shape is not None and b.shape is not None and len(a.shape) != len(b.shape):
                    differing[index] = len(a.shape), len(b.shape)
    return differing
