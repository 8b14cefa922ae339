"""The model is sound and the runtime is not: crashes, hangs, optimisers and second runs."""

import re
import time

from audionnx.diagnose.capture import Tracer, ancestry, path_to
from audionnx.diagnose.case import UNOPTIMISED, Case, agreement
from audionnx.diagnose.lineage import Size, lineage, values_of
from audionnx.diagnose.loading import NOTHING
from audionnx.diagnose.reduce import excerpt, locate
from audionnx.diagnose.result import (
    Diagnosis,
    Hop,
    at,
    gist,
    mention,
    notebook_for,
    sentence,
    traced,
)
from audionnx.graph.exact import with_exact_transforms
from audionnx.graph.walk import subgraphs
from audionnx.report import shape_text
from audionnx.runtimes.child import ChildSession
from audionnx.runtimes.trace import Step

_MEMORY = {"enable_mem_pattern": False, "enable_mem_reuse": False}
# ONNX Runtime logs the names of its optimisers, but not of the rules inside the rule-based one.
_RULES = (
    "CastChainElimination CastElimination ClipQuantRewrite ConvAddFusion ConvBNFusion "
    "ConvMulFusion DivMulFusion EliminateDropout EliminateIdentity EliminateSlice "
    "ExpandElimination FuseReluClip GemmSumFusion GemmTransposeFusion LabelEncoderFusion "
    "MatMul_BatchNormalization_Fusion NoopElimination NotWhereFusion Pad_Fusion "
    "PreShapeNodeElimination ReluQuantRewrite UnsqueezeElimination"
)
_REPORT = "Send the runtime's makers the files that audionnx.reproducer writes."


def _is_cured(case: Case, **options: object) -> bool:
    trial = case.but(options={**case.options, **options})
    if case.outcome.failure:
        return not trial.attempt(4 if case.noise else 3).failure
    trial.reference = case.reference
    return trial.symptom(case) in (None, "not finite")


def optimiser(case: Case) -> Diagnosis | None:
    """ONNX Runtime is right with its optimisers off. Halve the list of them to find which."""
    start = time.monotonic()
    if not case.runtime.startswith("onnxruntime") or not _is_cured(case, **UNOPTIMISED):
        return None
    failure = case.outcome.failure
    brisk = case.but(timeout=min(case.timeout, 5 + 10 * (time.monotonic() - start)))
    brisk.outcome, brisk.reference = case.outcome, case.reference
    with ChildSession(NOTHING, case.runtime, {"log_severity_level": 1}) as child:
        logged = re.findall(r"GraphTransformer (\w+) modified", child.printed().replace("\0", ""))
    suspects = list(dict.fromkeys([*_RULES.split(), *(n for n in logged if "RuleBased" not in n)]))
    innocent: list[str] = []
    while len(suspects) > 1:
        half = len(suspects) // 2
        if _is_cured(brisk, disabled_optimizers=innocent + suspects[:half]):
            suspects = suspects[:half]
        else:
            innocent, suspects = innocent + suspects[:half], suspects[half:]
    if _is_cured(brisk, disabled_optimizers=suspects):
        culprit = f"optimiser {suspects[0]}"
        fix = f"Pass disabled_optimizers={suspects} to InferenceSession."
    else:
        levels = ("ORT_ENABLE_EXTENDED", "ORT_ENABLE_BASIC")
        safe = (level for level in levels if _is_cured(brisk, graph_optimization_level=level))
        culprit = "graph optimisation"
        fix = f"Set graph_optimization_level to {next(safe, 'ORT_DISABLE_ALL')}."
    acts = {"crash": "crashes on", "timeout": "hangs on", "error": "breaks"}
    act = acts[failure.kind] if failure else "changes the result of"
    step = case.named[-1] if case.named else None if act == "hangs on" else locate(case)
    cause = f"The {culprit} of {case.runtime} {act} this model, which is sound without it."
    stage = "optimise" if not case.outcome.loaded else None
    name = step.name if step else None
    return Diagnosis("optimiser", cause, f"{fix} {_REPORT}", failing_node=name, stage=stage)


def second_run(case: Case) -> Diagnosis:
    """The first run works, and a later one on the same feeds fails or differs."""
    is_ort = case.runtime.startswith("onnxruntime")
    last_resorts = {"enable_cpu_mem_arena": False, **UNOPTIMISED} if is_ort else {}
    settings: dict[str, object] = {}
    cures: list[str] = []
    for group in (_MEMORY if is_ort else {}, {**last_resorts, "threads": 1}):
        if not cures and case.runtime != "tract":
            settings |= group
            cures = [key for key, value in group.items() if _is_cured(case, **{key: value})]
    act = "fails" if case.outcome.failure else "gives another result"
    cause = f"The first run works and a later one on the same feeds {act}"
    if set(cures) & set(_MEMORY):
        cause += f", because of the way {case.runtime} reuses memory between runs."
    else:
        cause += f", so {case.runtime} keeps something from one run to the next."
    fixes = [f"set {' or '.join(f'{key}={settings[key]}' for key in cures)}"] if cures else []
    if "==" in case.runtime and case.but(runtime="onnxruntime").symptom(case) is None:
        fixes.append("move to the installed release of onnxruntime, which does not do this")
    fix = sentence(", or ".join(fixes or ["open a new session for each run"])) + "."
    tried = ", ".join(f"{key}={value}" for key, value in settings.items() if key not in cures)
    evidence = [f"These did not help: {tried}."] if tried else []
    return Diagnosis("second_run", cause, fix, evidence=evidence, certain=bool(fixes))


def hang(case: Case) -> Diagnosis:
    late = f"{case.runtime} gave no answer within {case.timeout:g} s"
    stuck = next((step for step in case.trace.steps if step.problem == "endless"), None)
    loop = stuck and _enclosing_loop(case, stuck)
    if not loop:
        busy = f", and most of the time goes in {mention(stuck)}" if stuck else ""
        cause = f"{late}{busy}: it hangs, or is only slow."
        fix = f"Try a shorter input or a longer timeout. If it never ends: {_REPORT}"
        return Diagnosis(
            "hang", cause, fix, failing_node=stuck.name if stuck else None, certain=False
        )
    count, fix = loop.input(0), "Give the loop a sensible trip count, and check its condition."
    seen = [loop.error] if loop.error else []
    if (count and 1e5 < count.high < 2**31 - 1) or (count and not count.constant):
        path = values_of(lineage(Size(count, 0, False)))
        path += [] if count.constant else case.back_to_input(path[-1])[0]
        cause = (
            f"{late}, because {mention(path[-1])} asks {mention(loop)} for {count.high:,} turns."
        )
        return traced("hang", cause, fix, path, failing_node=loop.name, evidence=seen)
    cause = f"{late}, because the condition of {mention(loop)} stays true."
    return at(loop, "hang", cause, fix).but(*seen, certain=False)


def _enclosing_loop(case: Case, step: Step) -> Step | None:
    for index, node in enumerate(case.tracer.nodes):
        inside = (inner for _, graph in subgraphs(node) for inner in graph.node)
        if node.op_type == "Loop" and (index == step.index or any(n is step.node for n in inside)):
            return step if index == step.index else case.step_at(index)
    return None


def refusal(case: Case) -> Diagnosis:
    """The runtime gives up, and no rule knows why. Say where, and whether the model is sound."""
    failure = case.outcome.failure
    assert failure
    step = case.named[-1] if case.named else locate(case)
    is_sound = case.trace.complete and not case.trace.failures
    if step and is_sound and (known := _earlier_mistake(case, step) or _known_quirk(case, step)):
        return known
    place = f"at {mention(step)}" if step else "on this model"
    first_aid = f"Try audionnx.rewrite(model, {case.runtime.partition('==')[0]!r})."
    fix = f"{first_aid} {_REPORT}"
    found = Diagnosis("refused", fix=fix, failing_node=step.name if step else None, certain=False)
    if step:
        found = found.but(*_operands(step), notebook=notebook_for(step.op))
        if len({value.dtype for value in step.inputs if value}) > 1 and step.op == "Pow":
            found = found.but(fix=f"Cast the exponent to the type of the base. {fix}")
    if "==" in case.runtime and not case.but(runtime="onnxruntime").outcome.failure:
        found = found.but(fix="Move to the installed release of onnxruntime, which runs it.")
    sound = ", although ONNX Runtime's kernels run the model node by node" if is_sound else ""
    if failure.kind == "crash":
        cause = f"{case.runtime} crashes {place}{sound}: a crash is a fault in the runtime."
        return found.but(kind="crash", cause=cause, certain=step is not None)
    cause = f"{case.runtime} gives up {place}{sound}, and no rule explains why."
    if not case.outcome.loaded and re.search("INVALID_GRAPH|invalid model", failure.message):
        cause = f"The graph breaks a rule of ONNX itself: {gist(failure.message)}"
        fix = "Undo the last edit to the model, or export it again."
        return Diagnosis("invalid_graph", cause, fix, found.failing_node, found.failing_node)
    if not is_sound:
        others = [
            f"ONNX Runtime fails at {mention(s)}: {gist(s.error)}"
            for s in case.trace.steps
            if s.problem
        ]
        return found.but(
            *others[:1],
            kind="unknown",
            cause=cause,
            fix=f"{first_aid} Run onnx.checker.check_model too.",
        )
    return found.but(cause=cause, origin=found.failing_node)


def _earlier_mistake(case: Case, step: Step) -> Diagnosis | None:
    """The runtime stops at a sound node because it silently got an earlier result wrong."""
    upstream = ancestry(step.inputs)
    before = {id(value.step.node) for value in upstream if value.step}
    nodes = [node for node in case.tracer.model.graph.node if id(node) in before]
    if case.noise or not nodes or not (part := excerpt(case, nodes)):
        return None
    with Tracer(part.model) as tracer:
        part = part.but(tracer=tracer)
        if part.symptom(part) != "wrong result" or not (found := wrong_result(part)).origin:
            return None
    cause = (
        f"{case.runtime} gives up at {mention(step)}, but it has already got a result wrong at "
        f"the {found.trail[0].op} node {found.origin!r}."
    )
    start = next((v for v in upstream if v.step and v.step.name == found.origin), None)
    hops = map(Hop.of, reversed(path_to(start, upstream))) if start else found.trail
    trail = [*hops, Hop.of(step)]
    return found.but(found.cause, kind="refused", cause=cause, failing_node=step.name, trail=trail)


def _known_quirk(case: Case, step: Step) -> Diagnosis | None:
    """One of `rewrite`'s rules gets the runtime past the node, or says what it would need."""
    from audionnx.rewrite import rules  # slow to import

    if case.outcome.failure and case.outcome.failure.kind == "crash":
        return None
    cause = f"{case.runtime} refuses the way that {mention(step)} is written."
    advice = f"Use audionnx.rewrite(model, {case.runtime.partition('==')[0]!r}, feeds)."
    found = at(step, "refused", cause, advice).but(*_operands(step), notebook=notebook_for(step.op))
    doubtful = None
    for rule in (getattr(rules, name) for name in rules.__all__):
        if step.op not in rule.operators:
            continue
        result = rule(case.model)
        for blocker in (blocker for blocker in result.remaining if blocker.node == step.name):
            need = blocker.reason.removeprefix(f"{rule.name}: ")
            doubtful = found.but(fix=f"{advice} It may decline, as {need}.", certain=False)
        if not any(step.name in change.nodes for change in result.applied):
            continue
        after, seen = case.but(model=result.model), "it runs"
        if after.outcome.failure:
            if not after.named or after.named[-1].name == step.name:
                continue
            seen = f"it stops at {mention(after.named[-1])} instead"
        return found.but(f"After the rule {rule.name} {seen}.", fix=f"{advice} {rule.summary}")
    return doubtful


def inexact_transform(case: Case) -> Diagnosis | None:
    """`ok`, where the only disagreement comes from ONNX Runtime's own Fourier transforms."""
    if not case.trace.complete or (model := with_exact_transforms(case.tracer.model)) is None:
        return None
    exact, plain = case.but(model=model).reference.runs, case.trace.outputs
    if not exact or agreement(exact[0], plain) >= case.tolerance:
        return None
    note = (
        "ONNX Runtime's float32 Fourier transform is inexact, and this model magnifies that to "
        f"under {case.tolerance:g} dB. audionnx.rewrite(model, 'onnxruntime', feeds) replaces it."
    )
    for wanted in (exact[0], plain):
        if all(agreement(wanted, run) >= case.tolerance for run in case.outcome.runs):
            return Diagnosis("ok", evidence=[note])
    return None


def wrong_result(case: Case) -> Diagnosis:
    """The runtime raises nothing, and disagrees with unoptimised ONNX Runtime."""
    wanted, got = case.reference.runs[0], case.outcome.runs[0]
    name = min(wanted, key=lambda name: agreement(wanted[name], got[name]))
    shapes = [shape_text(getattr(result[name], "shape", None)) for result in (got, wanted)]
    how = (
        f"shape {shapes[0]}, against {shapes[1]}" if shapes[0] != shapes[1] else "other values than"
    )
    cause = f"In {case.runtime}, output {name!r} has {how} in unoptimised ONNX Runtime"
    step = locate(case)
    fix = f"Try audionnx.rewrite(model, {case.runtime.partition('==')[0]!r}, feeds). {_REPORT}"
    if step is None:
        return Diagnosis("wrong_result", f"{cause}.", fix, certain=False)
    found = at(step, "wrong_result", f"{cause}, and they first part at {mention(step)}.", fix)
    return found.but(*_operands(step), notebook=notebook_for(step.op))


def _operands(step: Step) -> list[str]:
    given = ", ".join(f"{v.dtype} {shape_text(v.shape)}" for v in step.inputs if v)
    return [f"The inputs of that node are {given}."] if given else []
