"""Apply the user's facts, find what else the target needs, and check it against the original."""

import dataclasses
import warnings
from collections.abc import Mapping

import numpy as np
import onnx
from numpy.typing import ArrayLike

from audionnx.core.errors import InputError
from audionnx.core.files import PathLike, as_path
from audionnx.core.model import ModelLike, as_model
from audionnx.core.report import shape_text
from audionnx.core.runtimes import check_runtime
from audionnx.core.session import attempt
from audionnx.core.signature import Arrays, Feeds, check_names, input_specs
from audionnx.core.state import ManyFeeds, Wiring
from audionnx.graph.edit import with_fed_defaults_required
from audionnx.graph.facts import Shapes, fix_inputs
from audionnx.graph.merged import as_merged
from audionnx.tools.ports.vectors import file_hash
from audionnx.tools.repair.decoder import repair_decoder
from audionnx.tools.repair.evidence import vectors_from
from audionnx.tools.repair.folder import Script
from audionnx.tools.repair.front_end import repair_with_features
from audionnx.tools.repair.response import spoiled_outputs, unresponsive_outputs
from audionnx.tools.repair.result import Repaired
from audionnx.tools.repair.usage import GIVE_CHUNK, GIVE_FEEDS, Request, Usage, usage_of
from audionnx.tools.rewrite.needed_facts import Fact, with_fewest_facts
from audionnx.tools.rewrite.opsets.lowering import check_opset
from audionnx.tools.rewrite.plan import rewritten
from audionnx.tools.rewrite.result import Applied
from audionnx.verify.judge import Judge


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
) -> Repaired:
    """Make a model work in a runtime, with as few of its inputs' sizes fixed as will do.

    It folds and rewrites the model, and checks the result against the original. A guess is listed
    in `.assumed`, and then `.verified` is false. See notebook 14 and docs/repair.md.

    A merged decoder that the target refuses is split. `.first` is then the model for the first
    step, and `.model` that for the rest (notebook 18).

    Args:
        model: A path or an `onnx.ModelProto`.
        target: The runtime to repair it for.
        feeds: One dict of arrays, or a list of chunks without their state. Any size or setting in
            them may be fixed in the result, if the target needs it.
        shapes, values: Facts to fix in any case, as in `fix_inputs`.
        opset: Lower the result to this opset and its IR version, as in `rewrite`.
        audio: A recording, as a path or as samples, for a model that takes a waveform.
        chunk: How many new samples a call takes.
        context: How many samples from before the chunk go in front of it.
        sample_rate: The model's rate. The default is that in its inputs or metadata. With
            neither, 16000 is a guess.
        state: `{input: output}`. The default is what `find_state` finds.
        features: `"whisper"` or `"kaldi"`. That front end is put before a model that takes mel
            features, so that the result takes a waveform (notebook 17).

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
    check_names(values or {}, specs)
    constants = {name: specs[name].accept(value) for name, value in (values or {}).items()}
    request = Request(feeds, constants, state, audio, chunk, context, sample_rate)

    def repair_part(part: onnx.ModelProto, asked: Request, facts: Shapes | None) -> Repaired:
        return _repair(model if part is original else part, part, target, asked, facts, opset)

    is_decoding = features is None and state != {} and not request.is_about_audio
    merged = as_merged(original) if is_decoding else None
    if features is not None:
        result = repair_with_features(original, features, request, shapes, repair_part)
    elif merged and merged.flag not in constants:
        result = repair_decoder(original, merged, target, request, shapes, repair_part)
    else:
        result = _repair(model, original, target, request, shapes, opset)
    return dataclasses.replace(result, source=_name_of(model))


def _name_of(model: ModelLike) -> str:
    if isinstance(model, onnx.ModelProto):
        return f"the graph {model.graph.name!r} (SHA-256 {file_hash(model)})"
    return f"{as_path(model).name} (SHA-256 {file_hash(model)})"


def _repair(
    model: ModelLike,
    original: onnx.ModelProto,
    target: str,
    request: Request,
    shapes: Shapes | None,
    opset: int | None,
) -> Repaired:
    """`original` is `model`, loaded."""
    constants, chunk, context = request.values, request.chunk, request.context
    fixed = original if not shapes and not constants else fix_inputs(original, shapes, constants)
    usage = usage_of(original, fixed, request)
    for name, spec in input_specs(fixed).items():
        for call in (call for call in usage.trial.calls if name in call):
            spec.accept(call[name])  # the feeds must suit the shapes

    with Judge(original, usage.trial, equal_nan=True) as judge:
        if usage.trial.label != "your feeds":
            _check_that_it_runs(original, usage, judge)
        found = with_fewest_facts(fixed, target, judge, opset)
        result = found.result
        if result.check.verdict == "fails" and found.facts:  # facts that did not help stay out
            found = dataclasses.replace(
                found, facts=[], result=rewritten(fixed, target, judge, opset)
            )
            result = dataclasses.replace(found.result, remaining=result.remaining)
        spoiled = spoiled_outputs(judge)
        vectors = vectors_from(model, judge, usage, result.check)

    facts = [f"{name!r} has shape {shape_text(shape)}" for name, shape in (shapes or {}).items()]
    facts += [str(Fact(name, None, value)) for name, value in constants.items()]
    guessed = [fact for fact in found.facts if _is_guess(fact, usage)]
    facts += [str(fact) for fact in found.facts if fact not in guessed]
    assumed = [f"In the model, {fact}. {_how_to_confirm(fact)}" for fact in guessed]
    assumed += usage.guesses + spoiled
    limits = [
        f"The result takes only size {fact.content} on axis {fact.axis} of {fact.name!r}, the one "
        "that it was fed. For another size, repair the original again with feeds of that size."
        for fact in found.facts
        if fact.axis is not None and fact not in guessed
    ]
    applied = result.applied
    if facts or guessed:
        names = dict.fromkeys([*(shapes or {}), *constants, *(fact.name for fact in found.facts)])
        summary = "Fixes facts about the inputs, and folds what follows from them."
        applied = [Applied("fix_inputs", summary, list(names)), *applied]

    runs = result.check.verdict not in ("fails", "not checked")
    doubts = unresponsive_outputs(result.model, target, usage) if runs else []
    if doubts and usage.state and chunk and context is None:
        assumed.append("A chunk has no context. Give context= (--context), even if it is 0.")
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=3)
    script = _script(original, result.model, target, usage)
    return Repaired(
        model=result.model,
        target=target,
        applied=applied,
        facts=facts,
        assumed=assumed,
        remaining=result.remaining,
        check=result.check,
        warnings=doubts,
        notes=result.notes
        + limits
        + [f"The script takes no recording. {gap}" for gap in usage.unknown],
        script=dataclasses.replace(script, vectors=vectors),
    )


def _check_that_it_runs(original: onnx.ModelProto, usage: Usage, judge: Judge) -> None:
    """Feeds that we made are the first suspect when the original cannot run them."""
    failure = attempt(original, usage.trial.but(usage.trial.calls[:2])).failure
    if not failure or failure.stage != "run":
        return
    if rewritten(original, "onnxruntime", judge).check.verdict == "fails":
        problem = f"The original fails on {usage.trial.label}"
        if usage.waveform:
            problem += f", which {usage.waveform}"
        advice = f"{GIVE_CHUNK} " * bool(usage.waveform) + GIVE_FEEDS
        raise InputError(f"{problem}. {' '.join(str(failure).split())[:400]}", advice=advice)


def _is_guess(fact: Fact, usage: Usage) -> bool:
    if fact.name in usage.made_up:
        return True
    # How much of a recording was checked says nothing of the next recording.
    is_whole = usage.trial is usage.speech and usage.waveform and usage.waveform.chunk is None
    return bool(is_whole and fact.is_length)


def _how_to_confirm(fact: Fact) -> str:
    flag = "values= (--value)" if fact.axis is None else "shapes= (--shape)"
    return f"Confirm or change that with {flag}, or give real feeds= (--inputs)."


def _script(
    original: onnx.ModelProto, repaired: onnx.ModelProto, target: str, usage: Usage
) -> Script:
    first, waveform, cautions = usage.trial.calls[0], usage.waveform, []
    if waveform and waveform.chunk is None:
        shape = input_specs(repaired)[waveform.input].shape or ()
        for size in (size for size in shape if isinstance(size, int) and size > 1):
            waveform = dataclasses.replace(waveform, chunk=size)
            cautions.append(f"The model takes only {size} samples, so a recording is cut up.")
    example = first | _fresh_state(original, usage.state, first)
    return Script(
        check_runtime(target), usage.state, example, waveform, None, cautions, usage.unknown
    )


def _fresh_state(model: onnx.ModelProto, state: dict[str, str], call: Arrays) -> Arrays:
    """The user's feeds may come from the middle of a stream."""
    growing = Wiring(model, state, None).growing
    zeros = {name: np.zeros_like(call[name]) for name in state if name not in growing}
    return Wiring(model, state, None, zeros).first_state(call)
