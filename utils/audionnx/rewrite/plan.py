"""Choose the rules that a target needs, apply them, and check the result."""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence

import onnx

from audionnx.graph.load import ModelLike, as_model
from audionnx.graph.signature import Feeds, model_feeds
from audionnx.graph.walk import all_nodes
from audionnx.rewrite import rules
from audionnx.rewrite.check import MIN_SNR, Checker
from audionnx.rewrite.result import Applied, Blocker, Check, Rewritten
from audionnx.rewrite.rule import Rule, apply_rules
from audionnx.rewrite.rules.complex_pairs import LEFTOVERS
from audionnx.rewrite.whole_model import clear_shapes, fold_ifs
from audionnx.runtimes.protocol import check_runtime

Step = Callable[[onnx.ModelProto], Rewritten]

_EVERYWHERE = [rules.repeated_axes, rules.complex_pairs, rules.index_types, rules.stft, rules.dft]
_EVERYWHERE += [rules.scatter_reduction]
_QUIRKS = [rules.ranks, rules.defaults, rules.auto_pad, rules.squeeze_axes]
_LOOPS = [rules.sequences, rules.duration_expansion]
# These change what a file computes, to what TensorFlow computes.
_CONVERTER_FAULTS = [rules.ceil_division, rules.transposed_padding]
_TRACT_GAPS = [rules.loop_to_scan, rules.col2im, rules.mixed_power, rules.random_like]
_TRACT_SIZES = [
    *(rules.integer_data, rules.dynamic_pad, rules.dynamic_reshape, rules.dynamic_expand),
    *(rules.dynamic_slice, rules.slice_from_end, rules.shape_arithmetic, rules.shared_range),
]
# For each target: the rules that it always gets, and those for when that is not enough.
PLANS: dict[str, tuple[list[Rule], list[Rule]]] = {
    "onnxruntime": ([*_EVERYWHERE, rules.float64], [*_QUIRKS, *_LOOPS]),
    "tract": (
        [*_EVERYWHERE, *_QUIRKS, *_LOOPS, *_TRACT_GAPS],
        [*_TRACT_SIZES, rules.float64, rules.integer_outputs],
    ),
    # OpenVINO runs a Loop of fixed size rightly, and some Scans wrongly.
    "openvino": ([*_EVERYWHERE, *_QUIRKS, *_LOOPS, rules.col2im], [rules.loop_to_scan]),
}
# Rules to go without if their result fails. A model can magnify the transforms' new rounding,
# and only ONNX Runtime's ScatterND races.
_OPTIONAL = {
    "onnxruntime": [rules.stft, rules.dft],
    "tract": [rules.scatter_reduction],
    "openvino": [rules.scatter_reduction],
}


def rewrite(
    model: ModelLike, target: str, feeds: Feeds | None = None, *, min_snr: float = MIN_SNR
) -> Rewritten:
    """A copy of `model` that the runtime `target` can run, with its lengths still dynamic.

    The result is loaded in the target. Given `feeds`, it is run there too, and must come within
    `min_snr` dB of the original. `.remaining` is empty only if nothing is known to be wrong.
    See notebooks 08 to 10.
    """
    family = check_runtime(target)
    original = as_model(model)
    arrays = None if feeds is None else model_feeds(original, feeds)
    check = Checker(original, target, arrays, min_snr)
    tried: list[Rewritten] = []
    for candidate in _candidates(original, family, checked=feeds is not None):
        known = next((earlier.check for earlier in tried if earlier.model == candidate.model), None)
        tried.append(dataclasses.replace(candidate, check=known or check(candidate.model)))
        if tried[-1].check.verdict in ("matches", "no reference", "loads"):
            return _report(tried[-1], original, family)
    # A rule must not break a model that the target ran rightly as it was.
    is_untried = feeds is not None and all(earlier.applied for earlier in tried)
    if is_untried and (verdict := check(original)).verdict == "matches":
        tried.append(Rewritten(copy.deepcopy(original), [], [], verdict))
    return _report(tried[-1], original, family)


def _candidates(original: onnx.ModelProto, target: str, checked: bool) -> Iterator[Rewritten]:
    """Versions of the model to try in the target, the least changed first."""
    always, if_needed = PLANS[target]
    if any(node.op_type in LEFTOVERS for node in all_nodes(original)):
        always = _CONVERTER_FAULTS + always  # such a file has no meaning but TensorFlow's
    if target == "openvino" and _loops_over_a_started_list(original):
        always = [*always, rules.loop_to_scan]  # it would silently drop the list's first items
    untouched = onnx.ModelProto()
    untouched.CopyFrom(original)
    first = _then(Rewritten(untouched, [], []), _sweep(always))
    if first.applied and target == "tract":
        first = _then(_then(Rewritten(untouched, [], []), clear_shapes), _sweep(always))
        if not checked:  # tract may load what it then cannot run, and no run will show it
            yield _then(first, _sweep(if_needed))
    yield first
    if any(change.rule == rule.name for change in first.applied for rule in _OPTIONAL[target]):
        needed = [rule for rule in always if rule not in _OPTIONAL[target]]
        yield _then(Rewritten(untouched, [], []), _sweep(needed))
    later = _then(first, clear_shapes)
    if target == "tract" and not first.applied:
        yield later
    yield _then(_then(_then(later, fold_ifs), _sweep(always)), _sweep(if_needed))


def _loops_over_a_started_list(model: onnx.ModelProto) -> bool:
    nodes, makers = list(all_nodes(model)), ("SequenceConstruct", "SequenceInsert")
    started = {node.output[0] for node in nodes if node.op_type in makers}
    return any(node.op_type == "Loop" and started.intersection(node.input) for node in nodes)


def _sweep(chosen: Sequence[Rule]) -> Step:
    return functools.partial(apply_rules, rules=chosen)


def _then(earlier: Rewritten, step: Step) -> Rewritten:
    """`earlier` after one more step. A step that applies nothing leaves the model as it was."""
    try:
        new = step(earlier.model)
    except Exception as error:  # such as a graph that onnx-ir cannot read
        blocker = Blocker(None, None, f"its graph could not be edited: {error!r}")
        new = Rewritten(earlier.model, [], [blocker])
    applied: dict[str, Applied] = {}
    for change in earlier.applied + new.applied:
        before = applied[change.rule].nodes if change.rule in applied else []
        applied[change.rule] = dataclasses.replace(change, nodes=before + change.nodes)
    model = new.model if new.applied else earlier.model
    alive = {None, *(node.name or node.output[0] for node in all_nodes(model))}
    blockers = {b.node: b for b in earlier.remaining + new.remaining if b.node in alive}
    return Rewritten(model, list(applied.values()), list(blockers.values()))


def _report(result: Rewritten, original: onnx.ModelProto, target: str) -> Rewritten:
    """What a rule passed over is a blocker only if the target fails, or may be silently wrong."""
    remaining, notes = result.remaining, []
    if result.check.verdict in ("fails", "differs"):
        remaining = [*remaining, _blocker(result.check, result.model)]
    elif target == "openvino" and not result.verified:
        # It loads a Loop with ragged results, or a one-sided DFT, and then gives the wrong shape.
        ragged = {b.node for b in _then(result, rules.loop_to_scan).remaining}
        remaining = [b for b in remaining if b.operator in ("Loop", "DFT") and b.node in ragged]
        for change in (change for change in result.applied if change.rule == "loop_to_scan"):
            doubt = "it became a Scan, and OpenVINO runs some Scans wrongly: check it with feeds"
            remaining += [Blocker(node, "Loop", doubt) for node in change.nodes]
    elif result.check.verdict != "not checked":
        remaining = []
    if target == "onnxruntime":  # a race may spare the one run that was checked
        notes += [
            f"{b.node!r} was left as it is, because {b.reason}. If its indices repeat, give "
            "ONNX Runtime one thread, or it will now and then lose an update."
            for b in result.remaining
            if rules.scatter_reduction.name in b.reason and b not in remaining
        ]
    if "tf2onnx" in original.producer_name:
        mended = {change.rule for change in result.applied}
        unmended = [rule for rule in _CONVERTER_FAULTS if rule.name not in mended]
        for fault in _then(Rewritten(original, [], []), _sweep(unmended)).applied:
            notes.append(
                f"At {fault.nodes[0]!r} this file may differ from TensorFlow, in every runtime. "
                f"If so, apply the rule {fault.rule} (notebook 10)."
            )
    return dataclasses.replace(result, remaining=remaining, notes=notes)


def _blocker(check: Check, model: onnx.ModelProto) -> Blocker:
    """The target's complaint, at the node that it names."""
    quoted = set(re.findall(r"""(?=["']([^"']+)["'])""", check.detail))
    quoted.update(re.findall(r"(?:Building node|Operation name:) (\S+)", check.detail))
    for node in all_nodes(model) if check.verdict == "fails" else ():
        if (name := node.name or node.output[0]) in quoted:
            return Blocker(name, node.op_type, check.detail)
    return Blocker(None, None, check.detail)
