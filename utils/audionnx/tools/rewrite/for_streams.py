"""What `Stream` asks of the rules: a model with no known fault, in a form that its runtime runs."""

import itertools
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from audionnx.core.errors import InputError, RuntimeFailure, logged
from audionnx.core.nodes import MOVES, all_nodes, node_name, operator
from audionnx.core.session import Session, attempt
from audionnx.core.signature import Arrays, Dimension, input_specs
from audionnx.core.state import Trial, Wiring
from audionnx.core.stream import FULLNESS
from audionnx.graph.builder import FLOAT, Builder
from audionnx.graph.edit import serialised
from audionnx.graph.facts import fix_inputs
from audionnx.graph.halves import untied
from audionnx.graph.sizes import INTEGERS
from audionnx.tools.rewrite.result import Blocker
from audionnx.tools.rewrite.rule import OPENVINO, TRACT
from audionnx.tools.rewrite.sweep import apply_rules, faults_in, with_types
from audionnx.tools.rewrite.whole_model import clear_shapes, join_axes
from audionnx.verify.judge import Judge

LARGEST_SETTING = 16  # a constant with more elements is data, and is not built into the model
_FLOATS = (FLOAT, ir.DataType.FLOAT16)


def without_known_faults(model: onnx.ModelProto, runtime: str) -> onnx.ModelProto:
    """The model with every known fault of `runtime` cured. Raises `InputError` if one stays."""
    if found := faults_in(model, runtime):
        cures = dict.fromkeys(fault.cure for fault, _ in found if fault.cure)
        model = apply_rules(model, list(cures)).model
        if found := faults_in(model, runtime):
            raise _refusal(found[0][1])
    if runtime == OPENVINO:
        return _with_integers_watched(model)
    return untied(model) if runtime == TRACT else model


def form_that_runs(
    session: Session, wiring: Wiring, feeds: Arrays, failure: RuntimeFailure | None
) -> onnx.ModelProto:
    """The session's model or, if that met a `failure` on `feeds`, one with more of it fixed."""
    model, runtime, trial = session.model, session.runtime, Trial("the first chunk", [feeds])
    # tract finds out only when it runs that it has no size for a cache's axis.
    may_help = failure and (failure.stage != "run" or (wiring.growing and runtime == TRACT))
    if failure and may_help and failure.kind not in ("missing", "timeout"):
        for model in _forms(session.model, wiring, feeds):
            if not (failure := attempt(model, trial, runtime, session.options).failure):
                break
    if failure:
        raise failure
    if runtime != "onnxruntime" and "Scan" in map(operator, all_nodes(model)):
        with Judge(model, trial) as judge:
            found = judge.verdict(model, runtime, session.options, vary=False)
        if found.verdict == "differs":
            raise InputError(
                f"{runtime} runs this model's Scan wrongly. {found.reason}",
                advice="Use ONNX Runtime, or the model before batch_over_time.",
            )
    return model


def _forms(model: onnx.ModelProto, wiring: Wiring, feeds: Arrays) -> Iterator[onnx.ModelProto]:
    settings = {
        n: a for n, a in feeds.items() if n in wiring.constants and a.size <= LARGEST_SETTING
    }
    shapes: dict[str, list[Dimension]] = {
        name: list(array.shape) for name, array in feeds.items() if name not in settings
    }
    growing = {name: growth.axis for name, growth in wiring.growing.items() if name in feeds}
    if not growing:
        yield fix_inputs(model, shapes, settings)
        return
    # A decoder's prompt, mask and caches all change length. Only its batch is safe to fix.
    named = clear_shapes(model).model
    yield join_axes(named).model
    for name, spec in input_specs(named).items():
        for axis, size in enumerate(spec.shape or () if name in shapes else ()):
            is_batch = shapes[name][axis] == 1 and (axis == 0 or name in growing)
            if axis == growing.get(name) or not is_batch:
                shapes[name][axis] = size
    with logged("The batch cannot be fixed", InputError):
        yield join_axes(fix_inputs(named, shapes, settings)).model


def _with_integers_watched(model: onnx.ModelProto) -> onnx.ModelProto:
    """For OpenVINO: a copy whose extra output reaches 1 when a count is too large to be right.

    OpenVINO adds and multiplies integers in 32 bits, and does all else with them in float32. That
    is exact below 2^24, which a count of samples passes after 17.5 minutes. It has no float64 at
    all, so a clock that is kept in float64 is refused.
    """
    # A size is small, and a float32 signal loses nothing. Only the other inputs can grow.
    if all(spec.dtype in (np.float32, np.float16) for spec in input_specs(model).values()):
        return model
    edited = with_types(model)
    counts = {value for value in edited.graph.inputs if value.dtype not in _FLOATS}
    op = Builder(edited.opset_imports[""], (f"{FULLNESS}_{i}" for i in itertools.count()))
    shares = []
    for node in edited.graph.all_nodes():
        if operator(node) in ("Shape", "Size") or not counts.intersection(node.inputs):
            continue
        counts.update(value for value in node.outputs if value.dtype not in _FLOATS)
        if operator(node) in MOVES | {"Cast"}:
            continue
        if any(value.dtype == ir.DataType.DOUBLE for value in node.outputs):
            reason = f"{OPENVINO} computes float64 in float32, with no error"
            raise _refusal(Blocker(node_name(node), operator(node), reason))
        operands = [value for value in node.inputs if value and value.dtype in INTEGERS]
        if node.graph is not edited.graph or not counts.intersection(operands):
            continue
        if operator(node) in ("Add", "Sub", "Mul"):  # done in float32 too, which cannot wrap
            watched, limit = op.copy(node, [op.cast(v, FLOAT) for v in operands]), 2**31
        else:
            watched, limit = [op.cast(v, FLOAT) for v in operands if v in counts], 2**24
        for value in watched:
            flat = op.Concat(op.Reshape(value, [-1]), np.zeros(1, np.float32), axis=0)
            shares.append(op.Div(op.ReduceMax(op.Abs(flat)), np.float32(limit)))
    if not shares:
        return model
    largest = op.ReduceMax(op.Concat(*shares, axis=0))
    largest.name, largest.type = FULLNESS, ir.TensorType(FLOAT)
    edited.graph.extend(op.nodes)
    edited.graph.outputs.append(largest)
    return serialised(edited)


def _refusal(blocker: Blocker) -> InputError:
    return InputError(
        f"The {blocker.operator} node {blocker.node!r} would give wrong results: {blocker.reason}.",
        advice="No rule removes that from this model. Use another runtime.",
    )
