"""The model is sound and the runtime is not: crashes, hangs, optimisers and second runs."""

import time
from collections.abc import Iterator

import numpy as np

from audionnx.core.nodes import in_order, operator, subgraphs
from audionnx.core.report import shape_text
from audionnx.core.session import Session
from audionnx.tools.diagnose import cures
from audionnx.tools.diagnose.case import Case, Change, Symptom
from audionnx.tools.diagnose.causes.loading import NOTHING
from audionnx.tools.diagnose.hypothesis import Hypothesis, at
from audionnx.tools.diagnose.lineage import Size, lineage, values_of
from audionnx.tools.diagnose.reduce import as_case, cutter_for, locate
from audionnx.tools.diagnose.result import mention, notebook_for, sentence
from audionnx.tools.rewrite.sweep import faults_in
from audionnx.verify.bisect import fewest
from audionnx.verify.messages import logged_optimisers, parse
from audionnx.verify.reference import UNOPTIMISED
from audionnx.verify.trace import Step
from audionnx.verify.tracer import Tracer, ancestry, path_to

_MEMORY = {"enable_mem_pattern": False, "enable_mem_reuse": False}
_LAST_RESORTS = {"enable_cpu_mem_arena": False, **UNOPTIMISED}
# ONNX Runtime logs the names of its optimisers, but not of the rules inside the rule-based one.
_RULES = (
    "CastChainElimination CastElimination ClipQuantRewrite ConvAddFusion ConvBNFusion "
    "ConvMulFusion DivMulFusion EliminateDropout EliminateIdentity EliminateSlice "
    "ExpandElimination FuseReluClip GemmSumFusion GemmTransposeFusion LabelEncoderFusion "
    "MatMul_BatchNormalization_Fusion NoopElimination NotWhereFusion Pad_Fusion "
    "PreShapeNodeElimination ReluQuantRewrite UnsqueezeElimination"
)
_REPORT = "Send the runtime's authors the files that audionnx.reproducer writes."


def _setting(case: Case, **options: object) -> Change:
    return Change(
        "rightly with that setting", options={**case.options, **options}, test=Case.is_right
    )


def optimisers(case: Case) -> Iterator[Hypothesis]:
    """ONNX Runtime is right with its optimisers off. Halve the list of them to find which."""
    start = time.monotonic()
    if case.family != "onnxruntime" or not case.is_cured_by(_setting(case, **UNOPTIMISED)):
        return
    failure = case.outcome.failure
    acts = {"crash": "crashes on", "timeout": "hangs on", "error": "breaks"}
    act = acts[failure.kind] if failure else "changes the result of"
    if failure and failure.kind == "timeout":  # each try that hangs costs the whole timeout
        case.timeout, step = min(case.timeout, 5 + 10 * (time.monotonic() - start)), None
    else:
        step = case.named[-1] if case.named else locate(case)
    with Session(NOTHING, case.runtime, {"log_severity_level": 1}).load() as child:
        logged = logged_optimisers(child.printed())
    suspects = list(dict.fromkeys([*_RULES.split(), *(n for n in logged if "RuleBased" not in n)]))

    def is_enough(names: list[str]) -> bool:
        return bool(names) and case.is_cured_by(_setting(case, disabled_optimizers=names))

    def blaming(culprit: str, fix: str, change: Change) -> Hypothesis:
        cause = f"The {culprit} of {case.runtime} {act} this model, which is sound without it."
        found = Hypothesis("optimiser", cause, f"{fix} {_REPORT}", (), [change], step)
        return found.but(is_guess=True, stage=None if case.outcome.loaded else "optimise")

    if is_enough(suspects) and len(guilty := fewest(suspects, is_enough)) <= 3:
        fix = f"Pass disabled_optimizers={guilty} to InferenceSession."
        change = _setting(case, disabled_optimizers=guilty)
        yield blaming(f"optimiser {' and '.join(guilty)}", fix, change)
    for level in ("ORT_ENABLE_EXTENDED", "ORT_ENABLE_BASIC", "ORT_DISABLE_ALL"):
        change = _setting(case, graph_optimization_level=level)
        yield blaming("graph optimisation", f"Set graph_optimization_level to {level}.", change)


def second_run(case: Case) -> Iterator[Hypothesis]:
    """The first run works, and a later one fails or differs."""
    act = "fails" if case.outcome.failure else "gives another result"
    cause = f"The first run works and a later one {act}: {case.runtime}"
    kept = f"{cause} keeps something from one run to the next."
    found = Hypothesis("second_run", kept, "Open a new session for each run.")
    yield found
    settings: dict[str, object] = {} if case.runtime == "tract" else {"threads": 1}
    if case.family == "onnxruntime":
        settings = {**_MEMORY, **_LAST_RESORTS, **settings}
    for key, value in settings.items():
        words = f"{cause} reuses memory between runs, wrongly." if key in _MEMORY else kept
        changes = [_setting(case, **{key: value})]
        yield found.but(cause=words, fix=f"Set {key}={value}.", changes=changes, is_guess=True)
    if "==" in case.runtime:
        newer = Change("in the installed release", runtime=case.family, test=Case.is_right)
        yield found.but(fix="Upgrade ONNX Runtime.", changes=[newer], is_guess=True)


def hang(case: Case) -> Hypothesis:
    late = f"{case.runtime} gave no answer within {case.timeout:g} s"
    stuck = next((step for step in case.trace.steps if step.problem == "endless"), None)
    loop = stuck and _enclosing_loop(case, stuck)
    if not loop:
        busy = f", and most of the time goes in {mention(stuck)}" if stuck else ""
        cause = f"{late}{busy}: it hangs, or is only slow."
        fix = f"Try a shorter input or a longer timeout. If it never ends: {_REPORT}"
        return Hypothesis("hang", cause, fix, step=stuck)
    count, fix = loop.input(0), "Give the loop a sensible trip count, and check its condition."
    seen = [loop.error] if loop.error else []
    if (count and 1e5 < count.high < 2**31 - 1) or (count and not count.constant):
        path = values_of(lineage(Size(count, 0, False)))
        path += [] if count.constant else case.back_to_input(path[-1])[0]
        cause = (
            f"{late}, because {mention(path[-1])} asks {mention(loop)} for {count.high:,} turns."
        )
        short = cures.with_node_before(case.tracer.model, loop, 0, "Min", np.int64(3))
        change = Change("with a count of 3", short, test=Case.runs)
        return Hypothesis("hang", cause, fix, path, [change], loop, evidence=seen)
    cause = f"{late}, because the condition of {mention(loop)} stays true."
    return at(loop, "hang", cause, fix).but(*seen)


def _enclosing_loop(case: Case, step: Step) -> Step | None:
    for index, node in enumerate(case.tracer.nodes):
        inside = (inner for _, graph in subgraphs(node) for inner in graph.node)
        if operator(node) == "Loop" and (
            index == step.index or any(n is step.node for n in inside)
        ):
            return step if index == step.index else case.step_at(index)
    return None


def killed(case: Case) -> Hypothesis:
    cause = (
        f"The process that ran {case.runtime} was killed from outside, twice. The system does that "
        "when it is short of memory, and it says nothing about the model."
    )
    return Hypothesis("killed", cause, "Close other programs, or use a shorter input.")


def refusal(case: Case) -> Hypothesis:
    """The runtime gives up, and no rule knows why. Say where, and whether the model is sound."""
    failure = case.outcome.failure
    assert failure
    step = case.named[-1] if case.named else locate(case)
    is_sound = case.trace.complete and not case.trace.failures
    if step and is_sound and (known := _earlier_mistake(case, step)):
        return known
    place = f"at {mention(step)}" if step else "on this model"
    found = Hypothesis("refused", "", _REPORT, step=step)
    if step:
        found = found.but(*_operands(step), notebook=notebook_for(step.op))
    sound = ", although ONNX Runtime's kernels run the model node by node" if is_sound else ""
    if failure.kind == "crash":
        cause = f"{case.runtime} crashes {place}{sound}: a crash is a fault in the runtime."
        return found.but(kind="crash", cause=cause)
    cause = f"{case.runtime} gives up {place}{sound}."
    if not case.outcome.loaded and case.complaint.is_invalid_graph:
        cause = f"The graph breaks a rule of ONNX itself: {case.complaint.gist}"
        fix = "Undo the last edit to the model, or export it again."
        return Hypothesis(
            "invalid_graph", cause, fix, step=step, origin=step.name if step else None
        )
    if not is_sound:
        stopped = (s for s in case.trace.steps if s.problem)
        seen = [f"ONNX Runtime fails at {mention(s)}: {parse(s.error).gist}" for s in stopped]
        fix = "Run onnx.checker.check_model on it, and look at that node's definition."
        return found.but(*seen[:1], kind="unknown", cause=cause, fix=fix)
    return found.but(cause=cause, origin=step.name if step else None)


def _earlier_mistake(case: Case, step: Step) -> Hypothesis | None:
    """The runtime stops at a sound node because it silently got an earlier result wrong."""
    upstream = ancestry(step.inputs)
    before = {id(value.step.node) for value in upstream if value.step}
    nodes = [node for node in case.tracer.model.graph.node if id(node) in before]
    if case.noise or not nodes or not (cut := cutter_for(case).cut(in_order(nodes), [step.node])):
        return None
    with Tracer(cut.model) as tracer:
        part = as_case(cut, case).but(tracer=tracer)
        if part.symptom(part) != Symptom("wrong result"):
            return None
        found = wrong_result(part)
    if value := next((v for v in upstream if v.step and v.step.name == found.origin), None):
        cause = (
            f"{case.runtime} gives up at {mention(step)}, but is already wrong at {mention(value)}."
        )
        path = path_to(value, upstream)
        return found.but(found.cause, kind="refused", cause=cause, step=step, path=path)
    return None


def wrong_result(case: Case) -> Hypothesis:
    """The runtime raises nothing, and gives other results than it should."""
    reason, step = case.verdicts[0].reason, locate(case)
    if step is None:
        return Hypothesis("wrong_result", reason, _REPORT)
    cause = f"{reason} They first part at {mention(step)}."
    known = [b.reason for _, b in faults_in(case.model, case.family) if b.node == step.name]
    if known:
        cause += f" {sentence(known[0])}."
    found = at(step, "wrong_result", cause, _REPORT)
    return found.but(*_operands(step), notebook=notebook_for(step.op))


def _operands(step: Step) -> list[str]:
    given = ", ".join(f"{v.dtype} {shape_text(v.shape)}" for v in step.inputs if v)
    return [f"The inputs of that node are {given}."] if given else []
