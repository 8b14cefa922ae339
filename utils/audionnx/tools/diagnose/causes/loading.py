"""Why a runtime refuses a model before it has seen any feed. See notebook 09."""

import re
from collections.abc import Iterator

import onnx
from onnx import helper

from audionnx.core.nodes import all_nodes, graphs, operator, reads
from audionnx.core.session import attempt
from audionnx.core.state import Trial
from audionnx.graph.edit import known_types
from audionnx.tools.diagnose import cures
from audionnx.tools.diagnose.case import Case, Change
from audionnx.tools.diagnose.hypothesis import Hypothesis, at
from audionnx.tools.diagnose.result import mention, notebook_for
from audionnx.verify.messages import Complaint, parse

_QUANTIZED = re.compile(r"QLinear|DynamicQuantize(?!Linear)|Integer$|NBits$|^Q(?=Gemm)")


def too_new(case: Case) -> Hypothesis | None:
    if newest := case.complaint.newest_ir_version:
        cause = (
            f"The file format is too new: the file has IR version {case.model.ir_version}, "
            f"and the limit is {newest}."
        )
        edit = f"set model.ir_version = {newest}, which is safe unless it uses newer data types"
        changed = cures.with_ir_version(case.model, newest)
    elif limit := case.complaint.opset_limit:
        cause = (
            f"The file imports opset {limit.imported} of {limit.domain}, which is too new: "
            f"{case.runtime} stops at opset {limit.newest}."
        )
        edit = f"export at opset {limit.newest} or lower"
        if limit.domain not in {node.domain or "ai.onnx" for node in all_nodes(case.model)}:
            edit = f"remove the unused {limit.domain} entry from model.opset_import"
        changed = cures.with_opset(case.model, limit.domain, limit.newest)
    else:
        return None
    changes = [
        Change("with the older number in the file", changed, test=Case.runs),
        Change("in the installed release", runtime=case.family, test=Case.runs),
    ]
    found = Hypothesis("version", cause, f"Upgrade {case.family}, or {edit}.", changes=changes)
    after = case.but(model=changed)
    if after.message != case.message and (also := too_new(after)):
        return also.but(cause=f"{cause} {also.cause}", fix=f"{found.fix} Also: {also.fix}")
    return found


def missing_operators(case: Case) -> Hypothesis | None:
    """A runtime stops at the first operator that it lacks, so ask about each one alone."""
    missing = dict(_refused_alone(case))
    if not missing:
        return None
    named = [step.index for step in case.named if step.index in missing]
    step = case.step_at(next(iter(named or missing)))
    listed = ", ".join(dict.fromkeys(missing.values()))
    cause = f"{case.runtime} has no implementation of {listed}."
    fix = "Export the model without it."
    if (original := _QUANTIZED.sub("", step.node.op_type)) != step.node.op_type:
        cause += f" The quantizer put it in place of the {original}."
        fix = f"Quantize again with {original} left out of op_types_to_quantize"
        fix += (
            ", or with weight_type=QUInt8 for uint8 weights." if step.op == "ConvInteger" else "."
        )
    elif missing[step.index] != step.op:
        fix = "Put a Cast to a supported type before it, and another after it."
    notebook = next(filter(None, map(notebook_for, missing.values())), None)
    return at(step, "missing_operator", cause, fix, notebook=notebook)


def _refused_alone(case: Case) -> Iterator[tuple[int, str]]:
    nodes = case.tracer.nodes
    if case.runtime == "openvino":  # which lists them all by itself
        missing = case.complaint.missing_operators
        yield from ((i, operator(node)) for i, node in enumerate(nodes) if node.op_type in missing)
        return
    types = known_types(case.tracer.model)
    answers: dict[object, Complaint] = {}
    for index, node in enumerate(nodes):
        if operator(node) in ("Constant", "If", "Scan"):
            continue
        elements = [types[n].tensor_type.elem_type if n in types else 0 for n in reads(node)]
        key = (operator(node), *(() if case.runtime == "tract" else elements))
        if key not in answers:
            failure = attempt(
                _alone(case, node, elements), Trial("no call", []), case.runtime
            ).failure
            answers[key] = parse(failure.message if failure else "")
        answer = answers[key]
        if answer.lacks_operator and answer.missing_operators <= {node.op_type}:
            yield index, operator(node)
        elif all(elements) and answer.lacks_kernel:
            dtypes = (helper.tensor_dtype_to_np_dtype(element).name for element in elements)
            yield index, f"{operator(node)} for {' and '.join(dict.fromkeys(dtypes))}"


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


def broken_graph(case: Case) -> Hypothesis | None:
    """A node reads a value that nothing makes."""
    inner = graphs(case.tracer.model)
    known = {"", *(name for node in case.tracer.nodes for name in node.output)}
    known.update(value.name for graph in inner for value in graph.input)
    known.update(tensor.name for graph in inner for tensor in graph.initializer)
    known.update(sparse.values.name for graph in inner for sparse in graph.sparse_initializer)
    for index, node in enumerate(case.tracer.nodes):
        if missing := [name for name in node.input if name not in known]:
            step = case.step_at(index)
            cause = f"{mention(step)} reads {missing[0]!r}, which nothing in the graph makes."
            return at(step, "invalid_graph", cause, "Undo the edit that removed or renamed it.")
    return None
