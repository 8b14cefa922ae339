"""Find the nodes that a runtime is known to get wrong, and keep them out of a stream."""

import itertools
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from audionnx.errors import InputError
from audionnx.graph.analysis import Analysis
from audionnx.graph.edit import editable, quiet_libraries, serialised
from audionnx.graph.nodes import MOVES, node_name, operator
from audionnx.graph.walk import all_nodes
from audionnx.rewrite.builder import FLOAT, Builder
from audionnx.rewrite.result import Blocker
from audionnx.rewrite.rule import OPENVINO, Fault, faults_of
from audionnx.rewrite.sweep import MADE, apply_rules
from audionnx.tracing.tracer import inlined


def hazards_in(model: onnx.ModelProto, runtime: str) -> Iterator[tuple[Fault, Blocker]]:
    """Each node that `runtime` is known to get wrong."""
    present = set(map(operator, all_nodes(model)))
    known = [fault for fault in faults_of(runtime) if present.intersection(fault.operators)]
    if not known:
        return
    for node in _with_types(model).graph.all_nodes():
        for fault in known:
            if operator(node) in fault.operators and fault.when(node):
                name = node_name(node).partition(MADE)[0]
                yield fault, Blocker(name, operator(node), f"{runtime} {fault.what}, with no error")


def cured(model: onnx.ModelProto, runtime: str) -> onnx.ModelProto:
    """The model with every known fault of `runtime` removed. Raises `InputError` if one stays."""
    found = list(hazards_in(model, runtime))
    if found:
        cures = dict.fromkeys(fault.cure for fault, _ in found if fault.cure)
        model = apply_rules(model, list(cures)).model
        found = list(hazards_in(model, runtime))
    if found:
        raise _refusal(found[0][1])
    return model


def with_integers_watched(model: onnx.ModelProto, output: str) -> onnx.ModelProto:
    """For OpenVINO: a copy whose extra `output` reaches 1 when a count is too large to be right.

    OpenVINO adds and multiplies integers in 32 bits, and does all else with them in float32. That
    is exact below 2^24, which a count of samples passes after 17.5 minutes. It has no float64 at
    all, so a clock that is kept in float64 is refused.
    """
    edited = _with_types(model)
    # A size is small, and a float32 signal loses nothing. Only the other inputs can grow.
    counts = {v for v in edited.graph.inputs if v.dtype not in (FLOAT, ir.DataType.FLOAT16)}
    op, shares = (
        Builder(Analysis(edited, symbolic=False), (f"{output}_{i}" for i in itertools.count())),
        [],
    )
    for node in edited.graph.all_nodes():
        if operator(node) in ("Shape", "Size") or not counts.intersection(node.inputs):
            continue
        counts.update(v for v in node.outputs if v.dtype not in (FLOAT, ir.DataType.FLOAT16))
        if operator(node) in MOVES | {"Cast"}:
            continue
        if any(value.dtype == ir.DataType.DOUBLE for value in node.outputs):
            reason = f"{OPENVINO} computes float64 in float32, with no error"
            raise _refusal(Blocker(node_name(node), operator(node), reason))
        operands = [
            v for v in node.inputs if v and v.dtype in (ir.DataType.INT32, ir.DataType.INT64)
        ]
        if node.graph is not edited.graph or not counts.intersection(operands):
            continue
        if operator(node) in ("Add", "Sub", "Mul"):  # done in float32 too, which cannot wrap
            watched, limit = op.copy(node, [op.cast(v, FLOAT) for v in operands]), 2**31
        else:
            watched, limit = [op.cast(v, FLOAT) for v in operands if v in counts], 2**24
        for value in watched:
            flat = op.Concat(op.Reshape(value, [-1]), op.value(np.zeros(1), FLOAT), axis=0)
            shares.append(op.Div(op.ReduceMax(op.Abs(flat)), limit))
    if not shares:
        return model
    largest = op.ReduceMax(op.Concat(*shares, axis=0))
    largest.name, largest.type = output, ir.TensorType(FLOAT)
    edited.graph.extend(op.nodes)
    edited.graph.outputs.append(largest)
    return serialised(edited)


def _with_types(model: onnx.ModelProto) -> ir.Model:
    edited = editable(inlined(model))
    with quiet_libraries():
        edited.graph.sort()
        Analysis(edited, symbolic=False).infer_all()
    return edited


def _refusal(blocker: Blocker) -> InputError:
    return InputError(
        f"The {blocker.operator} node {blocker.node!r} would give wrong results: {blocker.reason}.",
        advice="No rule removes that from this model. Use another runtime.",
    )
