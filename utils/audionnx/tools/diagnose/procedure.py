"""`diagnose`: try the model, and list the hypotheses that suit its failure, likeliest first."""

from collections.abc import Iterator, Mapping

import numpy as np

from audionnx.core.errors import InputError, ModelFileError
from audionnx.core.inputs import plausible_feeds
from audionnx.core.model import ModelLike, as_model
from audionnx.core.report import shape_text
from audionnx.core.runtimes import Options, check_runtime
from audionnx.core.session import Session, attempt
from audionnx.core.state import ManyFeeds, Trial, as_trial
from audionnx.tools.diagnose.case import Case, is_finite, is_repeat, is_sound
from audionnx.tools.diagnose.causes import (
    feeding,
    loading,
    numbers,
    precision,
    runtime_faults,
    shapes,
)
from audionnx.tools.diagnose.causes.limits import last_position
from audionnx.tools.diagnose.causes.remedies import deciding_facts, with_remedies
from audionnx.tools.diagnose.causes.static_shapes import if_ranks, stale_records, stale_shapes
from audionnx.tools.diagnose.causes.suspects import with_rivals
from audionnx.tools.diagnose.causes.types import wrong_types
from audionnx.tools.diagnose.hypothesis import Hypothesis, best_of
from audionnx.tools.diagnose.result import NOTEBOOKS, Diagnosis
from audionnx.verify.judge import Judge
from audionnx.verify.messages import parse
from audionnx.verify.tracer import Tracer, ancestry
from audionnx.verify.verdict import Verdict

TIMEOUT_SECONDS = 60.0
SHORT = 8  # a length that fits any table of positions
# Other feeds might not show these faults.
_FEED_DEPENDENT = {"bad_size", "branches", "hang", "index", "not_finite", "too_long", "too_short"}
_FEED_DEPENDENT |= {"unknown", "wrong_feed", "wrong_length", "wrong_state", "wrong_value"}


def diagnose(
    model: ModelLike,
    feeds: ManyFeeds | None = None,
    runtime: str = "onnxruntime",
    *,
    options: Options | None = None,
    timeout: float = TIMEOUT_SECONDS,
    state: Mapping[str, str] | None = None,
) -> Diagnosis:
    """Find out whether a model works in a runtime, and if not, where the fault starts.

    Everything runs in child processes. See notebooks 09 and 10, and docs/diagnose.md.

    Args:
        model: A path or an `onnx.ModelProto`.
        feeds: One dict of arrays, or a list of them, as in `compare`. The default is made up.
        runtime: Its name, or a release such as `"onnxruntime==1.18.0"`.
        options: The runtime's settings.
        timeout: Seconds allowed for each load and each run.
        state: `{input: output}`, for a list of chunks. The default is what `find_state` finds.

    Example:
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[N] x) => (float[N] y) { [log] y = Log(x) }")
        >>> found = ax.diagnose(model, {"x": [1.0, -1.0]})
        >>> found.kind, found.origin, found.certain
        ('not_finite', 'log', True)
    """
    check_runtime(runtime)
    if not 0 < timeout < 1e6:
        raise InputError(f"timeout must be a positive number of seconds, not {timeout}.")
    try:
        proto = as_model(model)
    except (ModelFileError, FileNotFoundError) as error:
        found = _bad_file(error)
    else:
        with (
            Tracer(proto, 2 * timeout + 15) as tracer,
            Session(proto, runtime, options, timeout=timeout) as player,
        ):
            blank = Case(proto, {}, runtime, options or {}, timeout, tracer, player=player)
            found = _diagnose(blank, feeds, state)
        is_baked = found.kind == "baked_size" or (found.stage == "feed" and found.nearest_length)
        if is_baked and proto.producer_name == "pytorch":
            hint = "From PyTorch, `audionnx.export` keeps lengths dynamic, and checks the file."
            found = found.but(fix=f"{found.fix} {hint}")
    notebook = found.notebook or NOTEBOOKS.get(found.kind)
    return found.but(runtime=runtime, notebook=notebook and f"{notebook}.ipynb")


def _bad_file(error: Exception) -> Diagnosis:
    if isinstance(error, ModelFileError):
        return Diagnosis("bad_file", error.problem, error.advice, error.tensor, stage="file")
    return Diagnosis("bad_file", str(error), "Give the path of an .onnx file.", stage="file")


def _diagnose(blank: Case, feeds: ManyFeeds | None, state: Mapping[str, str] | None) -> Diagnosis:
    if feeds is None:
        return _examine_made_up(blank.but(feeds=plausible_feeds(blank.model)))
    if isinstance(feeds, Mapping) and (wrong := feeding.wrong_feed(blank, feeds)):
        return best_of(blank, [wrong]).but(stage="feed")
    try:
        trial = as_trial(blank.model, feeds, state)
    except InputError as error:
        if error.name is None or state:
            raise  # a mistake in the call, and no fault to find
        fix = error.advice or "Correct that feed."
        return Diagnosis("wrong_feed", error.problem, fix, error.name, stage="feed", certain=False)
    case = blank.but(feeds=trial.calls[0])
    found = _examine(case) if len(trial.calls) == 1 else _examine_series(case, trial)
    return found.but(*feeding.scale_notes(case.feeds), *feeding.state_notes(case.model, trial))


def _examine_series(case: Case, trial: Trial) -> Diagnosis:
    """Find the first call that goes wrong, and examine that one with the state that it had."""
    outcome = attempt(case.model, trial, case.runtime, case.options, timeout=case.timeout)
    spoiled = [index for index, outputs in enumerate(outcome.runs) if not is_sound(outputs)]
    if not outcome.loaded or not (outcome.failure or spoiled):
        return _examine(case, trial)
    index = min([*spoiled, len(outcome.runs)])
    one = case.but(feeds=trial.feeds_at(index, outcome.runs))
    needs_earlier_calls = outcome.failure and not spoiled and not one.outcome.failure
    if needs_earlier_calls:
        earlier = [trial.feeds_at(i, outcome.runs) for i in range(max(0, index - 8), index)]
        one = one.but(earlier=earlier, player=None)
    found = _examine(one)
    if found.ok and outcome.failure:
        gist = parse(outcome.failure.message).gist
        cause = f"Call {index} failed once, and not when it was made again: {gist}"
        return Diagnosis("unknown", cause, "Run the series again.", stage="run", certain=False)
    if found.ok:
        return _examine(case, trial)
    return found.but(f"This is call {index} of {len(trial.calls)}, counting from 0.")


def _examine_made_up(case: Case) -> Diagnosis:
    """A fault that other made-up feeds do not show is no fault of the model."""
    found, notes = _examine(case), []
    if found.kind in _FEED_DEPENDENT and case.outcome.loaded:
        floats = {name: a for name, a in case.feeds.items() if a.dtype.kind == "f"}
        positive = {name: np.array(abs(a) + 0.01, a.dtype) for name, a in floats.items()}
        others = [case.working_feeds or case.feeds | positive, plausible_feeds(case.model, SHORT)]
        for feeds in [] if found.kind == "hang" else others:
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
    if found.facts:
        found = found.but(
            fix=f"{found.fix} These sizes are made up. Put in those that its authors' code feeds "
            "it: a wrong size can run, and give wrong answers.",
            certain=False,
        )
    listed = ", ".join(f"{name!r} {shape_text(array.shape)}" for name, array in case.feeds.items())
    return found.but(
        f"No feeds were given, so these were made up: {listed}.", *notes, made_up_feeds=True
    )


def _examine(case: Case, series: Trial | None = None, *, vary: bool = True) -> Diagnosis:
    failure = case.outcome.failure
    if not failure:
        found = _check_result(case, series, vary)
        return found if found.ok else found.but(stage=found.stage or "result")
    if case.options and (bad := case.but(model=loading.NOTHING).attempt(0).failure):
        raise InputError(f"{case.runtime} does not take these options: {bad.message}")
    found = best_of(case, _why_it_fails(case) if case.outcome.loaded else _why_it_is_refused(case))
    failing, stopped = found.failing_node, case.named[-1] if case.named else None
    # tract can stop earlier, at a node that ONNX Runtime forgives.
    stops_early = case.runtime == "tract" and stopped and stopped.op not in ("If", "Loop", "Scan")
    if stopped and (not failing or (stops_early and case.failing_step)):
        failing = stopped.name
    return found.but(failing_node=failing, stage=found.stage or failure.stage, message=case.message)


def _why_it_is_refused(case: Case) -> Iterator[Hypothesis]:
    """The runtime would not load the model."""
    if version := loading.too_new(case):
        yield version
        return
    if case.has_hung or case.complaint.was_killed:
        yield from _in_the_runtime(case)
        return
    yield from deciding_facts(case)
    if found := loading.missing_operators(case) or loading.broken_graph(case):
        yield from [found] if case.failing_step else with_remedies(case, found)
        return
    clashes = wrong_types(case)
    yield from clashes
    if any(not clash.is_guess for clash in clashes):
        return
    yield from stale_shapes(case)
    if found := if_ranks(case):
        yield from [found] if case.failing_step else with_remedies(case, found)
    elif step := case.failing_step:
        # The runtime never saw the feeds, so what they break may be a second, separate fault.
        other, named = shapes.explain(case, step), {stopped.index for stopped in case.named}
        upstream = {value.step.index for value in ancestry(step.inputs) if value.step}
        is_structural = other.kind in ("baked_size", "branches", "too_long", "invalid_graph")
        if not named or step.index in named or (is_structural and named & upstream):
            yield from with_rivals(case, other.but(step=step))
            return
        note = f"These feeds would fail too: {other.cause} {other.fix}"
        sound = case.but(feeds=case.working_feeds or case.feeds, working_feeds=None)
        found = runtime_faults.refusal(sound).but(note)
        yield from with_remedies(sound, found) if case.working_feeds else [found]
    else:
        yield from _in_the_runtime(case)


def _why_it_fails(case: Case) -> Iterator[Hypothesis]:
    """The runtime loaded the model, and could not run it."""
    if step := case.failing_step:
        yield from last_position(case)
        yield from with_rivals(case, shapes.explain(case, step).but(step=step))
    elif case.outcome.runs and not case.complaint.was_killed:
        yield from runtime_faults.second_run(case)
    else:
        if not (case.has_hung or case.complaint.was_killed):
            yield from stale_shapes(case)
        yield from _in_the_runtime(case)


def _in_the_runtime(case: Case) -> Iterator[Hypothesis]:
    """No node of the model is at fault."""
    if case.complaint.was_killed:
        yield runtime_faults.killed(case)
    elif case.has_hung:
        if not case.outcome.loaded or case.trace.complete:
            yield from runtime_faults.optimisers(case)
        yield runtime_faults.hang(case)
    else:
        yield from runtime_faults.optimisers(case)
        yield from with_remedies(case, runtime_faults.refusal(case))


def _why_it_is_spoiled(case: Case, found: Hypothesis) -> Iterator[Hypothesis]:
    """An output is empty, or holds NaN or Inf."""
    yield from last_position(case)
    yield from precision.deeper_causes(case, found)
    yield from with_rivals(case, found)


def _why_it_differs(case: Case) -> Iterator[Hypothesis]:
    """The runtime gives other results than it should."""
    yield from stale_shapes(case)
    yield from runtime_faults.optimisers(case)
    yield from with_remedies(case, runtime_faults.wrong_result(case))


def _check_result(case: Case, series: Trial | None, vary: bool) -> Diagnosis:
    """Nothing was raised. That proves little."""
    if case.failing_step and case.reference.failure and case.reference.loaded:
        said = parse(case.reference.failure.message).gist
        note = f"Nothing was raised, but unoptimised ONNX Runtime says: {said}"
        return best_of(case, _why_it_fails(case)).but(note)
    if case.failing_step and case.failing_step.overhangs:
        note = "Nothing was raised: ONNX Runtime lets a window overhang."
        return best_of(case, _why_it_fails(case)).but(note)
    if dropout := precision.training_mode(case):
        return best_of(case, [dropout])
    # Between two float16 nodes ONNX Runtime may stay in float32, and so escape an overflow.
    escapes = is_finite(case.outcome.runs[0]) and not is_finite(case.trace.outputs)
    spoiled = numbers.spoiled_result(case) or shapes.empty_result(case)
    if spoiled and not escapes:
        return best_of(case, _why_it_is_spoiled(case, spoiled))
    notes = precision.batch_statistics(case)
    if spoiled:
        notes.append(f"This runtime gives finite results, but another may not: {spoiled.cause}")
    first, *later = case.outcome.runs
    is_unsteady = not case.noise and not all(is_repeat(first, run) for run in later)
    if is_unsteady and (symptom := case.symptom(case)) and symptom.kind == "runs differ":
        return best_of(case, runtime_faults.second_run(case))
    with case.judge(series) as judge:
        verdict = judge.verdict(case.model, case.runtime, case.options, vary=vary)
        if verdict.verdict in ("differs", "fails"):
            return _disagreement(case, judge, verdict).but(*notes)
    notes += verdict.notes
    if not verdict.matches:
        fix = "It ran with no error, but that alone does not show that its results are right."
        return Diagnosis("undecided", verdict.reason, fix, evidence=notes, certain=False)
    for value, _ in stale_records(case)[:1]:
        notes.append(f"The shape recorded for {value.name!r} is stale; tract would mind.")
    return Diagnosis("ok", evidence=notes, checked=str(verdict))


def _disagreement(case: Case, judge: Judge, verdict: Verdict) -> Diagnosis:
    """Go to the call that the verdict came from, with its noise, and find the node at fault."""
    trial, reference = verdict.trial, judge.reference(verdict.trial)
    assert trial and reference
    runs = reference.answer(trial).runs
    chunks = [found.first_chunk or 0 for found in verdict.outputs.values() if not found.agree]
    calls = [min(chunks)] if chunks else range(len(trial.calls))
    with Tracer(judge.quiet, case.timeout) as tracer:
        for index in calls:
            one = case.but(model=judge.quiet, feeds=trial.feeds_at(index, runs), tracer=tracer)
            if one.outcome.failure:
                found = _examine(one, vary=False)
            elif (symptom := one.symptom(one)) and symptom.kind == "wrong result":
                found = best_of(one, _why_it_differs(one))
            else:
                continue
            if trial is not judge.trial:
                found = found.but(f"It is right on your feeds, and not on {trial.label}.")
            return found.but(f"This is call {index}, counting from 0.") if index else found
    cause = (
        f"{verdict.reason} No single call shows it, so small differences may build up in its state."
    )
    return Diagnosis("wrong_result", cause, "Plot the drift that compare gives.", certain=False)
