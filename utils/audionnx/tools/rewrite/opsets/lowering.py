"""Move a model to an older opset: by onnx's converter if that can, and else by rules."""

import dataclasses
import logging
import numbers

import onnx
from onnx import helper, version_converter

from audionnx.core.errors import InputError
from audionnx.core.model import copy_of, editable
from audionnx.core.nodes import all_nodes, default_opset, graphs, node_name
from audionnx.graph.builder import Declined
from audionnx.graph.edit import forget_shapes, remove_unused, serialised
from audionnx.graph.fold import fold
from audionnx.tools.rewrite.opsets.selection import rules_for
from audionnx.tools.rewrite.opsets.spelling import respell, schema_at
from audionnx.tools.rewrite.result import Applied, Blocker, Rewritten
from audionnx.tools.rewrite.sweep import MADE, apply_rules

logger = logging.getLogger(__name__)

OLDEST = 9
ROUNDS = 6  # a function's body may hold another function, and so on
# The same attributes mean something else in an older opset, which the checker cannot see.
_CHANGED = frozenset(
    """
    DFT DequantizeLinear Dropout GridSample GroupNormalization Hardmax LogSoftmax
    MeanVarianceNormalization Mod Pad QuantizeLinear Resize RoiAlign ScatterElements ScatterND
    Softmax Split
    """.split()
)


def check_opset(opset: object) -> None:
    newest = onnx.defs.onnx_opset_version()
    is_whole = isinstance(opset, numbers.Integral)
    if opset is not None and not (is_whole and opset in range(OLDEST, newest + 1)):
        raise InputError(f"The opset must be a whole number from {OLDEST} to {newest}: {opset!r}.")


def lower(model: onnx.ModelProto, opset: int) -> Rewritten:
    """A copy at `opset` or below, with the oldest IR version that allows it. Nothing is run.

    If anything is `remaining`, the copy is still at the model's own opset.
    """
    source, opset = default_opset(model), int(opset)
    if source <= opset:
        result = Rewritten(
            apply_rules(model, []).model if model.functions else copy_of(model), [], []
        )
    elif converted := _by_converter(model, opset):
        summary = f"onnx's version converter takes opset {source} to {opset}."
        result = Rewritten(converted, [Applied("opset", summary, _older(model, opset))], [])
    else:
        result = _by_rules(model, source, opset)
    version = max(4, helper.find_min_ir_version_for(result.model.opset_import, True))
    if version < model.ir_version and not result.remaining:
        result.model.ir_version = version
        summary = f"IR version {model.ir_version} becomes {version}."
        result.applied.append(Applied("ir_version", summary, [model.graph.name]))
    return result


def _by_converter(model: onnx.ModelProto, opset: int) -> onnx.ModelProto | None:
    """It has no way down for most operators, and knows nothing of the oldest runtimes."""
    if opset < 12 or model.functions or any(n.op_type in _CHANGED for n in all_nodes(model)):
        return None
    try:
        converted = version_converter.convert_version(model, opset)
        onnx.checker.check_model(converted, full_check=True)
    except Exception as error:
        logger.debug("The version converter gave up: %s", error)
        return None
    for graph in graphs(converted):
        graph.ClearField("value_info")
    _keep_ends(converted, model)
    return converted


def _by_rules(model: onnx.ModelProto, source: int, opset: int) -> Rewritten:
    chosen, latest = rules_for(source, opset), model
    applied: dict[str, Applied] = {}
    for _ in range(ROUNDS):
        edited = editable(latest)
        forget_shapes(edited)
        fold(edited)  # exporters compute what an older operator needs as a constant
        swept = apply_rules(serialised(edited), chosen)
        if not swept.applied:
            break
        latest = swept.model
        for change in swept.applied:
            before = applied[change.rule].nodes if change.rule in applied else []
            applied[change.rule] = dataclasses.replace(change, nodes=before + change.nodes)

    blockers = {blocker.node: blocker for blocker in swept.remaining}
    if swept.applied:
        blockers[None] = Blocker(None, None, "its operators are nested too deeply to spell out")
    for node in list(edited.graph.all_nodes()):
        try:
            if node.domain in ("", "ai.onnx"):
                respell(node, source, opset)
        except Declined as reason:
            name = node_name(node)
            blockers.setdefault(name, Blocker(name, node.op_type, str(reason)))
    if blockers:
        return Rewritten(copy_of(model), [], _in_users_names(model, list(blockers.values())))
    remove_unused(edited.graph)
    forget_shapes(edited)
    used = {node.domain for node in edited.graph.all_nodes()}
    for domain in edited.opset_imports.keys() - used:
        del edited.opset_imports[domain]
    edited.opset_imports[""] = opset
    lowered = serialised(edited)
    lowered.graph.ClearField("value_info")
    _keep_ends(lowered, model)
    summary = f"Nodes of opset {source} are written as in opset {opset}."
    return Rewritten(
        lowered, [*applied.values(), Applied("opset", summary, _older(model, opset))], []
    )


def _in_users_names(model: onnx.ModelProto, blockers: list[Blocker]) -> list[Blocker]:
    """A node that a rule wrote is reported as the one that it stands in for."""
    operators: dict[str | None, str] = {node_name(node): node.op_type for node in all_nodes(model)}
    found: dict[str | None, Blocker] = {}
    for blocker in blockers:
        name = blocker.node and blocker.node.partition(MADE)[0]
        if name != blocker.node:
            reason = f"its replacement needs {blocker.operator}, and {blocker.reason}"
            blocker = Blocker(name, operators.get(name), reason)
        found.setdefault(blocker.node, blocker)
    return list(found.values())


def _keep_ends(lowered: onnx.ModelProto, model: onnx.ModelProto) -> None:
    for end, declared in zip(lowered.graph.output, model.graph.output, strict=True):
        end.CopyFrom(declared)


def _older(model: onnx.ModelProto, opset: int) -> list[str]:
    """The nodes whose operator has another definition at `opset`."""

    def version(node: onnx.NodeProto, at: int) -> int | None:
        return getattr(schema_at(node.op_type, at), "since_version", None)

    source = default_opset(model)
    return [node_name(n) for n in all_nodes(model) if version(n, source) != version(n, opset)]
