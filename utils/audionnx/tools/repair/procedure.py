"""Apply the user's facts, find what else the target needs, and check it against the original."""

import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx
from numpy.typing import ArrayLike

from audionnx.core.errors import InputError
from audionnx.core.files import PathLike, as_path
from audionnx.core.model import ModelLike, as_model
from audionnx.core.report import shape_text
from audionnx.core.runtimes import check_runtime
from audionnx.core.session import attempt
from audionnx.core.signature import Feeds, check_names, input_specs
from audionnx.core.state import ManyFeeds
from audionnx.graph.edit import with_fed_defaults_required
from audionnx.graph.facts import Shapes
from audionnx.tools.ports.vectors import file_hash
from audionnx.tools.repair.decoder import LEAST_STEPS, check_together, split
from audionnx.tools.repair.evidence import doubts_from, unresponsive_outputs, vectors_from
from audionnx.tools.repair.front_end import with_front_end
from audionnx.tools.repair.request import GIVE_CHUNK, GIVE_FEEDS, Request
from audionnx.tools.repair.result import Repaired, Script
from audionnx.tools.repair.usage import Usage, usage_of
from audionnx.tools.rewrite.needed_facts import Attempt, Fact, with_fewest_facts
from audionnx.tools.rewrite.opsets.lowering import check_opset
from audionnx.tools.rewrite.plan import rewritten
from audionnx.tools.rewrite.result import Applied
from audionnx.verify.judge import Judge
from audionnx.verify.verdict import Verdict


def repair(
    model: ModelLike,
    target: str,
    feeds: ManyFeeds | None = None,
    *,
    shapes: Shapes | None = None,
    values: Feeds | None = None,
    opset: int | None = None,
    audio: PathLike | ArrayLike | None = None,
    chunk: int | None = None,
    context: int | None = None,
    sample_rate: int | None = None,
    state: Mapping[str, str] | None = None,
    features: str | None = None,
    cmvn: PathLike | None = None,
) -> Repaired:
    """Make a model work in a runtime, with as few of its inputs' sizes fixed as will do.

    It folds and rewrites the model, and checks the result against the original. A guess is listed
    in `.assumed`, and then `.verified` is false. See notebook 25 and docs/repair.md.

    A merged decoder that the target refuses is split. `.first` is then the model for the first
    step, and `.model` that for the rest (notebook 17).

    Args:
        model: A path or an `onnx.ModelProto`.
        target: The runtime to repair it for.
        feeds: One dict of arrays, or a list of chunks without their state. Any size or setting in
            them may be fixed in the result, if the target needs it.
        shapes, values: Facts to fix in any case, as in `fix_inputs`.
        opset: Lower the result to this opset and its IR version, as in `rewrite`.
        audio: A recording, as a path or as samples. A model that takes features needs
            `features` too, or it is checked only on made-up ones.
        chunk: How many new samples a call takes.
        context: How many samples from before the chunk go in front of it.
        sample_rate: The model's rate. The default is that in its inputs or metadata. With
            neither, 16000 is a guess.
        state: `{input: output}`. The default is what `find_state` finds.
        features: `"whisper"`, `"kaldi"` or `"sherpa-onnx"`. That front end is put before a model
            that takes mel features, so that the result takes a waveform (notebook 16).
        cmvn: The model's file of means and variances, which that front end then applies.

    Raises:
        InputError: Where only you can know. It names the argument to give.

    Example:
        >>> import numpy as np
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[n, 8, 1] x)"
        ...                        "=> (float[n, 5, 2] y) { y = DFT<onesided=1>(x) }")
        >>> result = ax.repair(model, "openvino", {"x": np.float32(range(16)).reshape(2, 8, 1)})
        >>> result.verified, result.assumed, result.save("repaired").name
        (True, [], 'repaired')
    """
    check_runtime(target)
    check_opset(opset)
    original = with_fed_defaults_required(as_model(model), feeds)
    specs = input_specs(original, optional=True)
    check_names([*(shapes or {}), *(values or {})], specs)
    constants = {name: specs[name].accept(value) for name, value in (values or {}).items()}
    if isinstance(feeds, Iterable) and not isinstance(feeds, Mapping):
        feeds = list(feeds)
    request = Request(feeds, shapes or {}, constants, state, audio, chunk, context, sample_rate)
    if features is None and cmvn is None:
        result = _repair(model, original, target, request, opset)
    else:
        front, request = with_front_end(original, request, features, cmvn)
        result = _repair(front.model, front.model, target, request, opset)
        result.applied.insert(0, Applied("features", front.summary, front.replaced))
        result.assumed[:0] = front.guesses
        result.notes.append(front.caution)
    for warning in result.warnings:
        warnings.warn(warning, stacklevel=2)
    is_loaded = isinstance(model, onnx.ModelProto)
    name = f"the graph {original.graph.name!r}" if is_loaded else as_path(model).name
    return dataclasses.replace(result, source=f"{name} (SHA-256 {file_hash(model)})")


def _repair(
    source: ModelLike, original: onnx.ModelProto, target: str, request: Request, opset: int | None
) -> Repaired:
    """`original` is `source`, loaded."""
    fixed = request.fixed_in(original)
    usage = usage_of(original, fixed, request)
    for name, spec in input_specs(fixed).items():
        for call in (call for call in usage.trial.calls if name in call):
            spec.accept(call[name])  # the feeds must suit the shapes

    with Judge(original, usage.trial, equal_nan=True) as judge:
        _check_that_it_runs(usage, judge)
        parts, applied, check = _parts(fixed, target, judge, usage, request, opset)
        reference = judge.reference()
        runs = reference.answer(judge.trial).runs if reference else []
        vectors = None if usage.halves else vectors_from(source, judge, usage, check)
    results = [part.result for part in parts]
    model, assumed = results[-1].model, []
    notes = list(dict.fromkeys(note for result in results for note in result.notes))

    facts = [f"{name!r} has shape {shape_text(shape)}" for name, shape in request.shapes.items()]
    facts += [str(Fact(name, None, value)) for name, value in request.values.items()]
    names = [*request.shapes, *request.values]
    for place, fact, is_guess in _facts(parts, usage, request):
        names.append(fact.name)
        if is_guess:
            flag = "values= (--value)" if fact.axis is None else "shapes= (--shape)"
            how = f"Confirm or change that with {flag}, or give real feeds= (--inputs)."
            assumed.append(f"In the model, {place}{fact}. {how}")
            continue
        facts.append(f"{place}{fact}")
        if fact.axis is not None:
            notes.append(
                f"The result takes only size {fact.content} on axis {fact.axis} of {fact.name!r}, "
                "the one that it was fed. For another size, repair the original again with feeds "
                "of that size."
            )
    if names:
        summary = "Fixes facts about the inputs, and folds what follows from them."
        applied.append(Applied("fix_inputs", summary, list(dict.fromkeys(names))))
    applied += {step.rule: step for result in results for step in result.applied}.values()

    assumed += usage.guesses + doubts_from(runs, usage)
    is_running = check.verdict not in ("fails", "not checked")
    deaf = unresponsive_outputs(model, target, usage) if is_running else []
    if deaf and usage.state and request.chunk and request.context is None:
        assumed.append("A chunk has no context. Give context= (--context), even if it is 0.")
    return Repaired(
        first=results[0].model,
        model=model,
        target=target,
        applied=applied,
        facts=facts,
        assumed=assumed,
        remaining=[blocker for result in results for blocker in result.remaining],
        check=check,
        warnings=deaf,
        notes=notes + [f"The script takes no recording. {gap}" for gap in usage.unknown],
        script=Script.of(model, usage, vectors, runs),
    )


def _check_that_it_runs(usage: Usage, judge: Judge) -> None:
    """Calls that we made are the first suspect when the original cannot run them."""
    trial, original = usage.trial, judge.original
    if not (usage.made_up or usage.halves or trial is usage.speech):
        return
    outcome = attempt(original, trial if usage.halves else trial.but(trial.calls[:2]))
    if not outcome.failure or not outcome.loaded:
        return
    if usage.halves or rewritten(original, "onnxruntime", judge).check.verdict == "fails":
        where, advice = trial.label, GIVE_FEEDS
        if usage.halves:
            where = f"step {len(outcome.runs) + 1} of decoding"
            advice += f" Make it a list of {LEAST_STEPS} steps, without the caches."
        elif usage.waveform:
            where, advice = f"{where}, which {usage.waveform}", f"{GIVE_CHUNK} {advice}"
        problem = " ".join(str(outcome.failure).split())[:400]
        raise InputError(f"The original fails on {where}. {problem}", advice=advice)


def _parts(
    model: onnx.ModelProto,
    target: str,
    judge: Judge,
    usage: Usage,
    request: Request,
    opset: int | None,
) -> tuple[list[Attempt], list[Applied], Verdict]:
    """The model made fit for the target, or else each half of a merged decoder."""
    reference = judge.reference() if usage.halves else None
    # Trying facts on a merged file that the target refuses is slow, and seldom helps.
    if not reference or not attempt(model, usage.trial, target).failure:
        whole = _fitted(model, target, judge, opset)
        if not reference or whole.result.check.verdict not in ("fails", "differs"):
            return [whole], [], whole.result.check
    assert usage.halves
    halves, applied = split(usage.halves, target, usage.trial, reference.answer(judge.trial).runs)
    parts = []
    for half, trial in halves:
        with Judge(half, trial, equal_nan=True) as its_judge:
            parts.append(_fitted(request.fixed_in(half), target, its_judge, opset))
    check = min((part.result.check for part in parts), key=lambda check: check.rank)
    if check.matches:
        check = check_together(parts[0].result.model, parts[1].result.model, target, judge)
    return parts, applied, check


def _fitted(model: onnx.ModelProto, target: str, judge: Judge, opset: int | None) -> Attempt:
    found = with_fewest_facts(model, target, judge, opset)
    if found.result.check.verdict != "fails" or not found.facts:
        return found
    plain = rewritten(model, target, judge, opset)  # facts that did not help stay out
    return Attempt(dataclasses.replace(plain, remaining=found.result.remaining), [])


def _facts(
    parts: Sequence[Attempt], usage: Usage, request: Request
) -> Iterator[tuple[str, Fact, bool]]:
    """Where each fact that the target needs was fixed, and whether it is a guess."""
    places = [""] if len(parts) == 1 else ["on the first step, ", "on later steps, "]
    # How much of a recording was checked says nothing of the next recording.
    is_whole = usage.trial is usage.speech and usage.waveform and usage.waveform.chunk is None
    for index, (place, part) in enumerate(zip(places, parts, strict=True)):
        is_continued = index >= len(request.calls())  # the user gave none of these steps
        for fact in part.facts:
            is_batch = fact.axis == 0 and not fact.is_length
            is_made_up = fact.name in usage.made_up or (usage.halves and request.feeds is None)
            is_unseen = (is_whole and fact.is_length) or (is_continued and not is_batch)
            yield place, fact, bool(is_made_up or is_unseen)
