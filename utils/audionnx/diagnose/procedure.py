"""`diagnose`: try the model, then ask each rule that suits the way in which it failed."""

import re

import numpy as np
import onnx

from audionnx.diagnose import feeding, loading, numbers, runtime_faults, shapes, static_shapes
from audionnx.diagnose.capture import Tracer, ancestry, with_noise
from audionnx.diagnose.case import Case, agreement
from audionnx.diagnose.lineage import Size, lineage
from audionnx.diagnose.result import NOTEBOOKS, Diagnosis, Hop, gist
from audionnx.errors import InputError, ModelFileError
from audionnx.graph.feeds import plausible_feeds
from audionnx.graph.load import ModelLike, as_model
from audionnx.graph.randomness import noise_as_inputs
from audionnx.graph.signature import Feeds, model_feeds
from audionnx.graph.walk import all_nodes
from audionnx.report import shape_text
from audionnx.runtimes.child import Options
from audionnx.runtimes.protocol import check_runtime

TIMEOUT_SECONDS = 60.0
SHORT = 8  # a length that fits any table of positions
# Other feeds might not show these faults.
_FEED_DEPENDENT = {"bad_size", "branches", "hang", "index", "not_finite", "too_long", "too_short"}
_FEED_DEPENDENT |= {"unknown", "wrong_feed", "wrong_length", "wrong_value"}


def diagnose(
    model: ModelLike,
    feeds: Feeds | None = None,
    runtime: str = "onnxruntime",
    *,
    options: Options | None = None,
    timeout: float = TIMEOUT_SECONDS,
) -> Diagnosis:
    """Find out whether a model works in a runtime, and if not, where the fault starts.

    Without `feeds` it makes plausible ones. `runtime` may name a release, such as
    `"onnxruntime==1.18.0"`. `timeout` applies to each load and each run. Everything runs in child
    processes. See notebooks 06 and 07.
    """
    check_runtime(runtime)
    if not 0 < timeout < 1e6:
        raise InputError(f"timeout must be a positive number of seconds, not {timeout}.")
    try:
        proto = as_model(model)
    except (ModelFileError, FileNotFoundError) as error:
        cause, _, fix = str(error).rpartition(". ")
        origin = getattr(error, "tensor", None)
        found = Diagnosis("bad_file", f"{cause}.", fix, origin, stage="file")
    else:
        found = _diagnose(proto, feeds, runtime, options or {}, timeout)
        if re.search("[Ee]xport.* dynamic", found.fix) and _is_dynamo_recurrent(proto):
            hint = "PyTorch keeps an LSTM's or a GRU's length open only with dynamo=False."
            found = found.but(fix=f"{found.fix} {hint}", notebook="04_export_and_stream_a_gru")
    notebook = found.notebook or NOTEBOOKS.get(found.kind)
    return found.but(runtime=runtime, notebook=notebook and f"{notebook}.ipynb")


def _is_dynamo_recurrent(model: onnx.ModelProto) -> bool:
    is_dynamo = model.producer_name == "pytorch" and model.ir_version >= 10
    return is_dynamo and any(node.op_type in ("GRU", "LSTM") for node in all_nodes(model))


def _diagnose(
    model: onnx.ModelProto, feeds: Feeds | None, runtime: str, options: Options, timeout: float
) -> Diagnosis:
    if feeds is not None and (found := feeding.wrong_feed(model, feeds)):
        return found.but(stage="feed")
    arrays = plausible_feeds(model) if feeds is None else model_feeds(model, feeds)
    with Tracer(model, 2 * timeout + 15) as tracer:
        case = Case(model, arrays, runtime, options, timeout, tracer)
        found = _examine(case) if feeds is not None else _examine_made_up(case)
    return found.but(*feeding.scale_notes(arrays))


def _examine_made_up(case: Case) -> Diagnosis:
    """A fault that other made-up feeds do not show is no fault of the model."""
    found, notes = _examine(case), []
    if found.kind in _FEED_DEPENDENT and case.outcome.loaded:
        floats = {name: a for name, a in case.feeds.items() if a.dtype.kind == "f"}
        positive = {name: np.array(abs(a) + 0.01, a.dtype) for name, a in floats.items()}
        others = [case.working_feeds or case.feeds | positive, plausible_feeds(case.model, SHORT)]
        for feeds in others * (found.kind != "hang"):
            other = case.but(feeds=feeds, working_feeds=None)
            if (again := _examine(other)).kind not in _FEED_DEPENDENT:
                notes = [f"The first made-up feeds failed, and these do not. {found.cause}"]
                case, found = other, again
                break
        else:
            found = found.but(
                cause=f"The made-up feeds may be all that is wrong. With them: {found.cause}",
                fix=f"Diagnose again with real feeds. If they fail too: {found.fix}",
                certain=False,
            )
    if found.kind == "needs_facts":
        found = found.but(
            fix=f"{found.fix} These sizes are made up. Put in those that its makers' code feeds "
            "it: a wrong size can run, and give wrong answers."
        )
    listed = ", ".join(f"{name!r} {shape_text(array.shape)}" for name, array in case.feeds.items())
    return found.but(
        f"No feeds were given, so these were made up: {listed}.", *notes, made_up_feeds=True
    )


def _examine(case: Case) -> Diagnosis:
    failure = case.outcome.failure
    if not failure:
        found = _check_result(case)
        return found if found.ok else found.but(stage="result")
    if case.options and (bad := case.but(model=loading.NOTHING).attempt(0).failure):
        raise InputError(f"{case.runtime} does not take these options: {bad.message}")
    found = _run_failure(case) if case.outcome.loaded else _load_failure(case)
    failing = found.failing_node or (case.named[-1].name if case.named else None)
    stage = found.stage or failure.stage
    return found.but(failing_node=failing, stage=stage, message=failure.message)


def _load_failure(case: Case) -> Diagnosis:
    assert case.outcome.failure
    if case.outcome.failure.kind == "timeout":
        return runtime_faults.optimiser(case) or runtime_faults.hang(case)
    found = (
        loading.too_new(case)
        or loading.missing_operators(case)
        or loading.broken_graph(case)
        or static_shapes.stale_shapes(case)
        or static_shapes.if_ranks(case)
    )
    notes = []
    if not found and (step := case.failing_step):
        # The runtime never saw the feeds, so what they break may be a second, separate fault.
        other, named = _node_failure(case), {stopped.index for stopped in case.named}
        upstream = {value.step.index for value in ancestry(step.inputs) if value.step}
        is_structural = other.kind in ("baked_size", "branches", "too_long", "invalid_graph")
        if not named or step.index in named or (is_structural and named & upstream):
            return other
        notes = [f"These feeds would fail too. {other.cause} {other.fix}"]
        case = case.but(feeds=case.working_feeds or case.feeds)
    found = found or runtime_faults.optimiser(case) or static_shapes.needs_facts(case)
    return (found or runtime_faults.refusal(case)).but(*notes)


def _run_failure(case: Case) -> Diagnosis:
    assert case.outcome.failure
    if case.failing_step:
        return _node_failure(case)
    if case.outcome.runs:
        return runtime_faults.second_run(case)
    if case.outcome.failure.kind == "timeout":
        return (case.trace.complete and runtime_faults.optimiser(case)) or runtime_faults.hang(case)
    return (
        static_shapes.stale_shapes(case)
        or runtime_faults.optimiser(case)
        or runtime_faults.refusal(case)
    )


def _node_failure(case: Case) -> Diagnosis:
    step = case.failing_step
    assert step
    found = shapes.explain(case, step)
    failing = step.name
    if case.named and case.runtime == "tract":
        stopped = case.named[-1]  # tract can stop earlier, at a node that ONNX Runtime forgives
        failing = failing if stopped.op in ("If", "Loop", "Scan") else stopped.name
    return found.but(failing_node=failing, trail=[*found.trail, Hop.of(step)])


def _check_result(case: Case) -> Diagnosis:
    """Nothing was raised. That proves little."""
    trace, notes = case.trace, []
    if case.failing_step and case.reference.failure and case.reference.loaded:
        said = gist(case.reference.failure.message)
        return _node_failure(case).but(
            f"Nothing was raised, but unoptimised ONNX Runtime says: {said}"
        )
    if case.failing_step and case.failing_step.overhangs:
        return _node_failure(case).but("Nothing was raised: ONNX Runtime lets a window overhang.")
    if found := numbers.spoiled_result(case) or _empty_result(case):
        return found
    if case.noise:
        model, feeds = with_noise(*noise_as_inputs(case.tracer.model), case.feeds, trace)
        with Tracer(model) as tracer:
            fixed = case.but(model=model, feeds=feeds, tracer=tracer)
            if not fixed.outcome.failure:
                return _check_result(fixed).but("The Random nodes were replayed, to compare runs.")
        return Diagnosis("ok", evidence=["The model is random, so its results were not compared."])
    if found := runtime_faults.inexact_transform(case):
        return found
    first, *later = case.outcome.runs
    expected = [trace.outputs] if trace.complete else []
    if expected and all(agreement(run, first) >= case.tolerance for run in expected + later):
        return Diagnosis("ok", evidence=_stale_note(case))
    if trace.complete:
        # A model may magnify rounding, or be random in a way of its own, such as Dropout.
        nudged = case.tracer.trace(case.feeds, jitter=1e-6)
        level = agreement(trace.outputs, nudged.outputs) - 20 if nudged.complete else np.inf
        if level < case.tolerance:
            case.tolerance = level
            notes.append("The model magnifies rounding or is random, so the comparison was loose.")
        if level < 0:
            notes.append("It showed only that the shapes agree. Compare spectrograms, or listen.")
    symptom = case.symptom(case)
    if symptom == "runs differ":
        return runtime_faults.second_run(case)
    if symptom == "wrong result":
        return runtime_faults.optimiser(case) or runtime_faults.wrong_result(case)
    if symptom and not trace.complete:
        cause = (
            f"The result is suspect ({symptom}), but the run could not be followed node by node."
        )
        return Diagnosis("unknown", cause, "Try a shorter input.", certain=False)
    if not case.reference.runs:
        notes.append("ONNX Runtime cannot load the model, so there was nothing to compare with.")
    return Diagnosis("ok", evidence=notes, certain=case.tolerance >= 0)


def _empty_result(case: Case) -> Diagnosis | None:
    """The first output is empty, and not because a search found nothing."""
    for name, value in list(case.trace.results.items())[:1]:
        if 0 in value.shape and not value.constant:
            size = Size(value, value.shape.index(0))
            maker = lineage(size)[-1].value.step
            if not maker or maker.op not in ("NonZero", "Compress", "Unique", "Loop"):
                return shapes.bad_size(case, size, f"output {name!r} is empty")
    return None


def _stale_note(case: Case) -> list[str]:
    stale = [value.name for value, _, wrong in static_shapes.contradictions(case) if wrong]
    return [f"The shape recorded for {name!r} is stale; tract would mind." for name in stale[:1]]
