"""Choose the rules that a target needs, apply them, and check the result."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx

from audionnx.core.marks import mark_source
from audionnx.core.model import ModelLike, as_model, copy_of, fingerprint
from audionnx.core.nodes import all_nodes, bodies_of, default_opset, node_name, operator
from audionnx.core.runtimes import check_runtime, family_of
from audionnx.core.session import attempt
from audionnx.core.state import ManyFeeds, Trial, as_trial
from audionnx.graph.edit import with_fed_defaults_required
from audionnx.tools.rewrite.opsets.lowering import check_opset, lower
from audionnx.tools.rewrite.result import Applied, Blocker, Rewritten
from audionnx.tools.rewrite.rule import ORT, TRACT, Rule, rules_for, table
from audionnx.tools.rewrite.rules.fourier.complex_pairs import is_leftover
from audionnx.tools.rewrite.sweep import apply_rules, faults_in, with_types
from audionnx.tools.rewrite.whole_model import clear_shapes, fold_constants, join_axes
from audionnx.verify.agreement import Tolerance
from audionnx.verify.judge import Judge
from audionnx.verify.messages import named_nodes, parse
from audionnx.verify.verdict import Verdict

logger = logging.getLogger(__name__)

Step = Callable[[onnx.ModelProto], Rewritten]


def rewrite(
    model: ModelLike,
    target: str,
    feeds: ManyFeeds | None = None,
    *,
    min_snr: float | None = None,
    state: Mapping[str, str] | None = None,
    opset: int | None = None,
) -> Rewritten:
    """A copy of a model that a runtime can run, with its lengths still dynamic. Notebooks 12 to 15.

    `.verified` says that the copy, run in the target, gave what the original should.
    `.remaining` is empty only if nothing is known to be wrong.

    Args:
        model: A path or an `onnx.ModelProto`.
        target: The runtime to rewrite it for.
        feeds: One dict of arrays, or a list of them, as in `compare`. Without any, the result
            is only loaded.
        min_snr: Replaces the measured tolerance by this many decibels for each whole output.
        state: `{input: output}`, for a list of chunks. The default is what `find_state` finds.
        opset: Lower the copy to this opset, from 9 up, and to its IR version. What that opset
            cannot express is listed in `.remaining`. See notebook 21.

    Example:
        >>> import numpy as np
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[1, 8, 1] x)"
        ...                        "=> (float[1, 5, 2] y) { y = DFT<onesided=1>(x) }")
        >>> result = ax.rewrite(model, "openvino", {"x": np.float32(range(8)).reshape(1, 8, 1)})
        >>> result.verified, [change.rule for change in result.applied]
        (True, ['dft'])
    """
    check_runtime(target)
    check_opset(opset)
    original, tolerance = as_model(model), Tolerance(min_snr=min_snr)
    if feeds is None:
        return rewritten(original, target, None, opset)
    if check_runtime(target) != "onnxruntime":
        original = with_fed_defaults_required(original, feeds)
    with Judge(original, as_trial(original, feeds, state), tolerance, equal_nan=True) as judge:
        return rewritten(original, target, judge, opset)


def rewritten(
    model: onnx.ModelProto, target: str, judge: Judge | None, opset: int | None = None
) -> Rewritten:
    """The first version of `model` that passes in `target`, or else the one that came closest."""
    family = family_of(target)
    verdicts: dict[str, Verdict] = {}  # by fingerprint, since two versions may turn out equal

    def checked(version: Rewritten) -> Rewritten:
        if opset is not None:
            version = _lowered(version, opset, target)
            if version.check.verdict == "fails":
                return version
        if (key := fingerprint(version.model)) not in verdicts:
            verdicts[key] = check(version.model, target, judge)
        return dataclasses.replace(version, check=verdicts[key])

    tried: list[Rewritten] = []
    for version in _versions(model, family, is_run=judge is not None):
        tried.append(checked(version))
        if tried[-1].check.verdict in ("matches", "no reference", "loads", "not checked"):
            return _report(tried[-1], model, family)
        failure = tried[-1].check.failure
        limit = failure and parse(failure.message).opset_limit
        if limit and limit.domain == "ai.onnx" and opset is None:
            return rewritten(model, target, judge, limit.newest)
        failing = failing_nodes(tried[-1])
        if family == TRACT and failing and operator(failing[-1]) == "If":
            break  # only facts about the inputs decide an If
    # A rule must not break a model that the target ran rightly as it was.
    if judge and (untouched := checked(Rewritten(copy_of(model), [], []))).verified:
        return _report(untouched, model, family)
    return _report(max(reversed(tried), key=_closeness), model, family)


def _closeness(result: Rewritten) -> tuple[int, bool]:
    """A last resort that did not help is left out of the report."""
    return result.check.rank, not any(
        table()[c.rule].last for c in result.applied if c.rule in table()
    )


def failing_nodes(result: Rewritten) -> list[onnx.NodeProto]:
    """The nodes that the target's error names: an If or a Loop before the nodes inside it."""
    if not result.check.failure:
        return []
    nodes = list(all_nodes(result.model))
    return [nodes[i] for i in named_nodes(result.check.failure.message, result.model)]


def check(model: onnx.ModelProto, target: str, judge: Judge | None) -> Verdict:
    if judge is not None:
        found = judge.verdict(model, target)
        if found.matches and (faults := faults_in(model, check_runtime(target))):
            _, blocker = faults[0]
            doubt = f"It agreed on what was tried, but at {blocker.node!r} {blocker.reason}."
            return dataclasses.replace(found, verdict="undecided", reason=doubt)
        return found
    if failure := attempt(model, Trial("nothing", []), target).failure:
        return Verdict.of_failure(failure)
    advice = "Pass feeds to compare its outputs with the original's."
    return Verdict("loads", f"It was not run in {target}. {advice}")


def _versions(original: onnx.ModelProto, target: str, is_run: bool) -> Iterator[Rewritten]:
    """Versions of the model to try in the target, each with more rules than the last."""
    first_rules, later_rules = rules_for(target, "first"), rules_for(target, "later")
    if any(map(is_leftover, all_nodes(original))):  # such a file has no meaning but TensorFlow's
        first_rules = _tensorflow_rules() + first_rules
    start = Rewritten(copy_of(original), [], [])
    # tract needs every axis named, and equal axes named alike.
    for_tract = [clear_shapes, join_axes] if target == TRACT else []

    # Only ONNX Runtime copes with most Ifs, and folding them first leaves far less to edit.
    is_folded = target != ORT and "If" in map(operator, all_nodes(original))
    if is_folded:
        start = _then(start, fold_constants)
        if target == TRACT and _has_if_of_two_ranks(start.model):
            yield _then(start, clear_shapes)  # no rule helps: only facts about the inputs do
            return
        if "If" in map(operator, all_nodes(start.model)):
            start = _then(start, *for_tract)
    with _editing(start):
        first_rules += [fault.cure for fault, _ in faults_in(start.model, target) if fault.cure]
        first_rules = list(dict.fromkeys(first_rules))

    version = _then(start, _sweep(first_rules))
    if version.applied and target == TRACT:
        version = _then(start, clear_shapes, _sweep(first_rules))
        if not is_run:  # tract may load what it then cannot run, and no run will show it
            yield _then(version, _sweep(later_rules))
    yield (plain := version)

    optional = [rule for rule in first_rules if target in rule.optional]
    if {change.rule for change in version.applied} & {rule.name for rule in optional}:
        yield _then(start, _sweep([rule for rule in first_rules if rule not in optional]))

    version = _then(version, *for_tract or [clear_shapes])
    if for_tract:
        yield version
    if not is_folded:
        yield _then(version, _sweep(later_rules))
        yield (version := _then(version, fold_constants, _sweep(first_rules)))
        version = _then(version, *for_tract)
    yield (version := _then(version, _sweep(later_rules)))
    last_rules = rules_for(target, "last")
    for rule in last_rules:
        if not rule.edit_model:  # a model may need several of these
            yield (version := _then(version, _sweep([rule])))
    for base, rule in itertools.product([plain, version], last_rules):
        if rule.edit_model:
            yield _then(base, _sweep([rule]))


def _has_if_of_two_ranks(model: onnx.ModelProto) -> bool:
    if "If" not in map(operator, all_nodes(model)):
        return False
    ifs = [node for node in with_types(model).graph.all_nodes() if operator(node) == "If"]
    pairs = [p for node in ifs for p in zip(*(b.outputs for b in bodies_of(node)), strict=False)]
    return any(a.shape and b.shape and len(a.shape) != len(b.shape) for a, b in pairs)


def _tensorflow_rules() -> list[Rule]:
    return [rule for rule in table().values() if rule.follows_tensorflow]


def _lowered(earlier: Rewritten, opset: int, target: str) -> Rewritten:
    """`earlier` at an older opset. If that cannot be, it fails, whatever the target would say."""
    new = Rewritten(earlier.model, [], [])
    with _editing(new):
        new = lower(earlier.model, opset)
    source = default_opset(earlier.model)
    if new.remaining:
        detail = f"It cannot be written in opset {opset}, and is still in opset {source}."
        return Rewritten(earlier.model, earlier.applied, new.remaining, Verdict("fails", detail))
    notes = []
    if source < opset:
        notes.append(f"It stays in opset {source}, which a runtime for opset {opset} reads too.")
    if others := sorted({operator(n) for n in all_nodes(new.model) if operator(n) != n.op_type}):
        notes.append(f"The opset does not cover {', '.join(others)}, which are left as they were.")
    if target == "onnxruntime":
        notes.append(
            "An old release may lack a kernel for some type that its opset allows. To check in "
            "one, name it as the runtime, such as onnxruntime==1.18.0."
        )
    return dataclasses.replace(_then(earlier, lambda _: new), notes=notes)


def _sweep(chosen: Sequence[Rule]) -> Step:
    return functools.partial(apply_rules, rules=chosen)


@contextlib.contextmanager
def _editing(result: Rewritten) -> Iterator[None]:
    """A graph that cannot be edited is a blocker to report, never a crash."""
    try:
        yield
    except Exception as error:
        logger.debug("The graph could not be edited.", exc_info=True)
        result.remaining.append(Blocker(None, None, f"its graph could not be edited: {error!r}"))


def _then(earlier: Rewritten, *steps: Step) -> Rewritten:
    """`earlier` after more steps. A step that applies nothing leaves the model as it was."""
    for step in steps:
        new = Rewritten(earlier.model, [], [])
        with _editing(new):
            new = step(earlier.model)
        applied: dict[str, Applied] = {}
        for change in earlier.applied + new.applied:
            before = applied[change.rule].nodes if change.rule in applied else []
            applied[change.rule] = dataclasses.replace(change, nodes=before + change.nodes)
        model = new.model if new.applied else earlier.model
        alive = {None, *map(node_name, all_nodes(model))}
        blockers = {b.node: b for b in earlier.remaining + new.remaining if b.node in alive}
        earlier = Rewritten(model, list(applied.values()), list(blockers.values()))
    return earlier


def _report(result: Rewritten, original: onnx.ModelProto, target: str) -> Rewritten:
    """What a rule passed over is a blocker only if the target fails, or may be silently wrong."""
    remaining, notes = [], [*result.check.notes, *result.notes]
    if result.check.verdict in ("fails", "differs", "undecided"):
        remaining = [*result.remaining, _blocker(result)]
    elif result.check.verdict == "not checked":
        remaining = result.remaining
    if not result.verified:
        remaining = [*_silent_risks(result, target), *remaining]
    if "tf2onnx" in original.producer_name:
        corrected = {change.rule for change in result.applied}
        uncorrected = [rule for rule in _tensorflow_rules() if rule.name not in corrected]
        for fault in _then(Rewritten(original, [], []), _sweep(uncorrected)).applied:
            notes.append(
                f"At {fault.nodes[0]!r} this file may differ from TensorFlow, in every runtime. "
                f"If so, apply the rule {fault.rule} (notebook 15)."
            )
    if result.applied:
        mark_source(result.model, original, ["rewrite", target])
    return dataclasses.replace(result, remaining=remaining, notes=notes)


def _silent_risks(result: Rewritten, target: str) -> list[Blocker]:
    """What the target is known to get wrong, in a model that no comparison has cleared."""
    risks = Rewritten(result.model, [], [])
    with _editing(Rewritten(result.model, [], [])):
        risks.remaining.extend(blocker for _, blocker in faults_in(result.model, target))
    if target == "openvino":
        # It loads a Loop with ragged results, and then gives the wrong shape.
        ragged = {b.node for b in _then(result, _sweep([table()["loop_to_scan"]])).remaining}
        risks.remaining.extend(
            b
            for b in result.remaining
            if b.operator == "Loop" and b.node in ragged and result.check.verdict != "fails"
        )
        for change in result.applied:
            if change.rule == "loop_to_scan":
                doubt = (
                    "it became a Scan, and OpenVINO runs some Scans wrongly: check it with feeds"
                )
                risks.remaining.extend(Blocker(node, "Loop", doubt) for node in change.nodes)
    return risks.remaining


def _blocker(result: Rewritten) -> Blocker:
    """The target's complaint, at the node that it names."""
    if nodes := failing_nodes(result):
        return Blocker(node_name(nodes[0]), operator(nodes[0]), result.check.detail)
    return Blocker(None, None, result.check.detail)
