"""Faults in the shapes that a runtime works out before it runs anything. See notebook 06."""

import contextlib
import math
import re
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper, numpy_helper

from audionnx.diagnose.capture import ancestry, declaration, path_to
from audionnx.diagnose.case import Case
from audionnx.diagnose.lineage import Size, lineage, values_of
from audionnx.diagnose.result import (
    Diagnosis,
    Hop,
    at,
    gist,
    mention,
    name_of,
    traced,
)
from audionnx.graph.facts import fix_inputs
from audionnx.graph.signature import TensorSpec, input_specs
from audionnx.graph.walk import all_nodes, all_tensors, bodies, subgraphs
from audionnx.report import shape_text
from audionnx.runtimes.trace import Value, reads


def without_annotations(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for graph in (body for body, _ in bodies(copy) if isinstance(body, onnx.GraphProto)):
        graph.ClearField("value_info")
        for output in graph.output:
            if output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
    return copy


def contradictions(case: Case) -> Iterator[tuple[Value, TensorSpec, bool]]:
    """Each computed value that has a recorded shape, and whether the record is wrong."""
    graphs = [body for body, _ in bodies(case.tracer.model) if isinstance(body, onnx.GraphProto)]
    recorded = {v.name: TensorSpec.of(v) for g in graphs for v in (*g.value_info, *g.output)}
    for value in (v for step in case.trace.steps for v in step.outputs if v.name in recorded):
        spec = recorded[value.name]
        sizes = zip(spec.shape or (), value.shape, strict=False)
        wrong = spec.shape is not None and len(spec.shape) != len(value.shape)
        wrong |= any(isinstance(old, int) and old != new for old, new in sizes)
        if spec.dtype is not None:
            yield value, spec, wrong or spec.dtype.name != value.dtype


def stale_shapes(case: Case) -> Diagnosis | None:
    cleared = without_annotations(case.model)
    if cleared == case.model:
        return None
    for output in cleared.graph.output:
        if isinstance(array := case.trace.outputs.get(output.name), np.ndarray):
            output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    stale = [(value, spec) for value, spec, wrong in contradictions(case) if wrong]
    seen = "Without the records it runs."
    if after := case.but(model=cleared).attempt().failure:
        if not stale or gist(after.message) == gist(case.message):
            return None
        seen = f"Without the records it gets further: {gist(after.message)}"
    fix = "Clear graph.value_info and the outputs' shapes, as audionnx.fix_inputs does."
    named = case.named[-1].name if case.named else None
    if not stale:
        cause = f"What the file records about its tensors is not what {case.runtime} works out."
        return Diagnosis("stale_shapes", cause, fix, named, evidence=[seen])
    value, spec = stale[0]
    path = _resized_input(case, value, spec)
    cause = (
        f"The file records {spec} for {value.name!r}, but it is really {value.dtype} "
        f"{shape_text(value.shape)}: the record is stale"
    )
    cause += f", made for another size of {mention(path[-1])}." if path else "."
    failing = named or name_of(value)
    return traced(
        "stale_shapes", cause, fix, path or [value], evidence=[seen], failing_node=failing
    )


def _resized_input(case: Case, value: Value, spec: TensorSpec) -> list[Value]:
    """The way back to an input, if no record on it is right: the input changed after them all."""
    right = {v: s.shape for v, s, wrong in contradictions(case) if not wrong and s.shape}
    if spec.shape and len(spec.shape) == len(value.shape):
        for axis, old in enumerate(spec.shape):
            chain = lineage(Size(value, axis))
            sound = (s for s in chain if s.is_axis and s.value in right)
            is_stale = isinstance(old, int) and old != value.shape[axis]
            if is_stale and not any(right[s.value][s.index] == s.number for s in sound):
                return values_of(chain) if chain[-1].value.is_input else []
    return []


def if_ranks(case: Case) -> Diagnosis | None:
    """The branches of an If give different ranks, so nothing after it has a known rank."""
    if not _has_ifs(case):
        return None
    ranks = _branch_ranks(case)
    named = [step for step in case.named if step.index in ranks]
    found = ancestry(case.named[-1].inputs if case.named else [])
    path = []
    if not named and re.search(r"rank", case.message, re.IGNORECASE):
        upstream = [value for value in found if value.step and value.step.index in ranks]
        path = path_to(upstream[0], found) if upstream else []
        named = [value.step for value in upstream[:1] if value.step]
    fix = "Keep only the branch that is taken: audionnx.fix_inputs does so, given the input facts."
    if (
        not named
        and case.named
        and (facts := re.search(r"output_fact.*` \((.+ vs .+)\)", case.message))
    ):
        cause = f"The branches of {mention(case.named[-1])} give different shapes: {facts[1]}."
        return at(case.named[-1], "if_ranks", cause, fix)
    if not named:
        return None
    step = named[-1]
    cause = (
        f"The branches of {mention(step)} give rank {ranks[step.index][0]} and rank "
        f"{ranks[step.index][1]}, and {case.runtime} needs one rank before it runs anything."
    )
    if path:
        return traced("if_ranks", cause, fix, path)
    return at(step, "if_ranks", cause, fix)


def _has_ifs(case: Case) -> bool:
    return any(node.op_type == "If" for node in case.tracer.nodes)


def _branch_ranks(case: Case) -> dict[int, tuple[int, int]]:
    """The Ifs whose branches differ. The trace knows one rank, and inference finds the other."""
    hinted = without_annotations(case.tracer.model)
    for graph in (body for body, _ in bodies(hinted) if isinstance(body, onnx.GraphProto)):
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
        if node.op_type == "If":
            branches = dict(subgraphs(node))
            sides = (map(TensorSpec.of, branches[b].output) for b in ("then_branch", "else_branch"))
            for a, b in zip(*sides, strict=False):
                if a.shape is not None and b.shape is not None and len(a.shape) != len(b.shape):
                    differing[index] = len(a.shape), len(b.shape)
    return differing


def needs_facts(case: Case) -> Diagnosis | None:
    """The runtime takes the model once it is told the sizes, and the rate, that it will be fed."""
    if case.outcome.failure and case.outcome.failure.kind == "crash":
        return None  # facts might hide a crash, but their absence is not its cause
    specs = input_specs(case.model)
    shapes = {
        name: case.feeds[name].shape for name, spec in specs.items() if spec.dtype is not None
    }
    free = [name for name, shape in shapes.items() if specs[name].shape != shape]
    values = {
        n: case.feeds[n] for n in shapes if not shapes[n] and case.feeds[n].dtype.kind in "ib"
    }
    sized = without_annotations(case.model)
    for value in (value for value in sized.graph.input if value.name in free):
        value.CopyFrom(declaration(value.name, case.feeds[value.name]))
    after = case.but(model=sized) if free else case
    is_worth_folding = _has_ifs(case) or len(case.tracer.nodes) < 1000  # folding is slow
    if after.outcome.failure and (free or values) and is_worth_folding:
        with contextlib.suppress(Exception):  # only an experiment, and in other people's code
            feeds = {name: array for name, array in case.feeds.items() if name not in values}
            after = case.but(model=fix_inputs(case.model, shapes, values), feeds=feeds)
    else:
        values = {}
    seen = "With them it runs."
    if after.outcome.failure:
        if not (after.named and case.named and after.named[-1].index > case.named[-1].index):
            return None
        seen = f"With them it gets as far as {mention(after.named[-1])}: {gist(after.message)}"
    found = ancestry(case.named[-1].inputs if case.named else [])
    upstream = [value for value in found if value.is_input and value.name in (*free, *values)]
    origin = next((name for name in free if f'"{name}"' in case.message), None)
    origin = origin or (upstream[0].name if upstream else [*free, *values][0])
    facts = f"shapes={ {name: list(shapes[name]) for name in free} }"
    facts += f", values={ {name: v.item() for name, v in values.items()} }" if values else ""
    cause = (
        f"{case.runtime} cannot work out the model's shapes while input {origin!r} is only "
        f"known as {specs[origin]}."
    )
    fix = f"Give it the input facts: audionnx.fix_inputs(model, {facts})."
    if after.outcome.failure:
        fix += " That is not enough here, so try audionnx.rewrite too, with and without them."
    trail = [Hop.of(v) for v in path_to(upstream[0], found)[::-1]] if upstream else []
    return Diagnosis("needs_facts", cause, fix, origin, trail=trail, evidence=[seen])
