"""Why a runtime refuses a model before it has seen any feed. See notebook 06."""

import contextlib
import re
from collections.abc import Iterator

import onnx
from onnx import helper

from audionnx.diagnose.case import Case
from audionnx.diagnose.result import (
    Diagnosis,
    Hop,
    at,
    mention,
    notebook_for,
    sentence,
    traced,
)
from audionnx.errors import RuntimeFailure
from audionnx.graph.describe import operator_name
from audionnx.graph.randomness import known_types
from audionnx.graph.walk import bodies
from audionnx.runtimes.child import ChildSession
from audionnx.runtimes.trace import reads


def too_new(case: Case) -> Diagnosis | None:
    upgrade = f"Upgrade {case.runtime.partition('==')[0]}, or "
    if limit := re.search(r"max supported IR version: (\d+)", case.message):
        cause = f"The file has IR version {case.model.ir_version}, and the limit is {limit[1]}."
        fix = f"set model.ir_version = {limit[1]}, which is safe unless it uses newer data types."
        return Diagnosis("version", f"The file format is too new. {cause}", upgrade + fix)
    if limit := re.search(r"Opset (\d+) is under.*domain (\S+) is till opset (\d+)", case.message):
        cause = (
            f"The file imports opset {limit[1]} of {limit[2]}, which is too new: "
            f"{case.runtime} stops at opset {limit[3]}."
        )
        return Diagnosis("version", cause, f"{upgrade}export at opset {limit[3]} or lower.")
    return None


def missing_operators(case: Case) -> Diagnosis | None:
    """A runtime stops at the first operator that it lacks, so ask about each one alone."""
    missing = dict(_refused_alone(case))
    if not missing:
        return None
    named = [step.index for step in case.named if step.index in missing]
    step = case.step_at(next(iter(named or missing)))
    listed = ", ".join(dict.fromkeys(missing.values()))
    fix = (
        f"Try audionnx.rewrite(model, {case.runtime.partition('==')[0]!r}), or export without them."
    )
    if " for " in listed:
        fix = f"Put a Cast to a supported type before each, or after. {fix}"
    return at(
        step, "missing_operator", f"{case.runtime} has no implementation of {listed}.", fix
    ).but(notebook=next(filter(None, map(notebook_for, missing.values())), None))


def _refused_alone(case: Case) -> Iterator[tuple[int, str]]:
    nodes = case.tracer.nodes
    if case.runtime == "openvino":  # which lists them all by itself
        listed = "".join(re.findall(r"No conversion rule found for operations: (.*)", case.message))
        ops = set(re.findall(r"(\w+)(?:-\d+)?(?:,|\s*$)", listed))
        yield from ((i, operator_name(n)) for i, n in enumerate(nodes) if n.op_type in ops)
        return
    types = {}
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        types = known_types(case.tracer.model)
    answers: dict[object, str] = {}
    with contextlib.ExitStack() as stack:
        child = None
        for index, node in enumerate(nodes):
            if node.op_type in ("Constant", "If", "Scan"):
                continue
            elements = [types[n].tensor_type.elem_type if n in types else 0 for n in reads(node)]
            key = (node.domain, node.op_type, *(() if case.runtime == "tract" else elements))
            if key not in answers:
                child = child or stack.enter_context(ChildSession(NOTHING, case.runtime))
                try:
                    child.reopen(_alone(case, node, elements))
                    answers[key] = ""
                except RuntimeFailure as failure:
                    answers[key] = failure.message
                    child = child if failure.kind == "error" else None
            absent = (
                rf"Unimplemented\({re.escape(node.op_type)}\)|No Op registered|not a registered"
            )
            if re.search(absent, answers[key]):
                yield index, operator_name(node)
            elif all(elements) and re.search(
                r"find an implementation|Type '.*is invalid", answers[key]
            ):
                dtypes = (helper.tensor_dtype_to_np_dtype(element).name for element in elements)
                yield index, f"{operator_name(node)} for {' and '.join(dict.fromkeys(dtypes))}"


def _alone(case: Case, node: onnx.NodeProto, elements: list[int]) -> onnx.ModelProto:
    shape = [1] if case.runtime == "tract" else None  # tract needs some shape, right or wrong
    inputs = [
        helper.make_tensor_value_info(name, 1 if shape else element or 1, shape)
        for name, element in zip(reads(node), elements, strict=True)
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    opsets = [*case.model.opset_import]
    if node.domain not in {"", *(opset.domain for opset in opsets)}:
        opsets.append(helper.make_opsetid(node.domain, 1))
    graph = helper.make_graph([node], "alone", inputs, outputs)
    return helper.make_model(graph, ir_version=case.model.ir_version, opset_imports=opsets)


NOTHING = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["": 13]> nothing (float[1] x) => (float[1] y) { y = Abs(x) }'
)


def broken_graph(case: Case) -> Diagnosis | None:
    """A node reads a value that nothing makes, or mixes types that must be the same."""
    graphs = [body for body, _ in bodies(case.tracer.model) if isinstance(body, onnx.GraphProto)]
    known = {"", *(name for node in case.tracer.nodes for name in node.output)}
    known.update(value.name for graph in graphs for value in graph.input)
    known.update(tensor.name for graph in graphs for tensor in graph.initializer)
    known.update(sparse.values.name for graph in graphs for sparse in graph.sparse_initializer)
    for index, node in enumerate(case.tracer.nodes):
        for name in (name for name in node.input if name not in known):
            step = case.step_at(index)
            cause = f"{sentence(mention(step))} reads {name!r}, which nothing in the graph makes."
            return at(step, "invalid_graph", cause, "Undo the edit that removed or renamed it.")
    for step in case.trace.steps:
        if step.problem == "unsupported" and "bound to different types" in step.error:
            given = [value for value in step.inputs[step.op == "Where" :] if value]
            odd = max(given[::-1], key=lambda v: (v.dtype != "float32", v.constant))
            path = [odd]
            while same := [value for value in path[-1].parents if value.dtype == odd.dtype]:
                path.append(same[0])
            usual = next(value.dtype for value in given if value.dtype != odd.dtype)
            cause = (
                f"{sentence(mention(path[-1]))} is {odd.dtype}, but {mention(step)} combines it "
                f"with {usual}, and ONNX never converts a type by itself."
            )
            found = traced("type_clash", cause, f"Cast it to {usual}.", path)
            return found.but(failing_node=step.name, trail=[*found.trail, Hop.of(step)])
    return None
