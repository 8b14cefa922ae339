"""`repair(features=...)`: join a front end to the model, and say what that takes on trust."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
import onnx

from audionnx.core.errors import InputError
from audionnx.core.inputs import SAMPLE_RATE
from audionnx.core.signature import input_specs
from audionnx.graph.facts import Shapes, fix_inputs
from audionnx.tools.features.attach import attach_features
from audionnx.tools.repair.result import Repaired
from audionnx.tools.repair.usage import GIVE_CHUNK, Request, sample_rate_of, state_for
from audionnx.tools.rewrite.result import Applied

Repair = Callable[[onnx.ModelProto, Request, Shapes | None], Repaired]


def repair_with_features(
    original: onnx.ModelProto, kind: str, request: Request, shapes: Shapes | None, repair: Repair
) -> Repaired:
    """The joined model is what is repaired, and what the result is checked against."""
    if not isinstance(request.feeds, Mapping | None):
        raise InputError(
            "With features= (--features), the chunks come from the recording.",
            advice="Give one dict of the model's other inputs as feeds, or none.",
        )
    state, given = state_for(original, request), {**(request.feeds or {}), **request.values}
    specs = input_specs(fix_inputs(original, shapes) if shapes else original)
    free = {name: spec for name, spec in specs.items() if name not in state and name not in given}
    stated = sample_rate_of(original, {n: np.asarray(v) for n, v in given.items()}, request)
    rate = stated or SAMPLE_RATE
    found = attach_features(original, kind, free, rate)
    recipe, guesses = found.recipe, list(found.guesses)

    chunk, context, overlap = request.chunk, request.context, recipe.frame - recipe.hop
    if state and kind == "whisper":
        raise InputError(
            "This model streams, and Whisper's features cannot be made chunk by chunk: their floor "
            "depends on the loudest moment of the whole recording.",
            advice="Make them first with whisper_features, and pass their chunks as feeds=.",
        )
    if state and chunk is None and context is None and found.frames:
        chunk = found.frames * recipe.hop
        guesses.append(
            f"Each call moves on by all of its {found.frames} frames. A model that looks ahead "
            f"moves on by fewer, at {recipe.hop} samples each. {GIVE_CHUNK}"
        )
    if state and chunk is not None:
        if chunk % recipe.hop:
            problem = f"A chunk of {chunk} samples is not a whole number of frames."
            raise InputError(problem, advice=f"Choose a multiple of {recipe.hop}.")
        if context is None:  # a frame is longer than its hop, so chunks have to overlap
            context = overlap + max(0, (found.frames or 0) * recipe.hop - chunk)

    changed = dataclasses.replace(
        request,
        state=state,
        chunk=chunk,
        context=context,
        sample_rate=rate if kind == "whisper" else stated,
    )
    others = {name: shape for name, shape in (shapes or {}).items() if name not in found.replaced}
    result = repair(found.model, changed, others)

    summary = (
        f"Computes {', '.join(map(repr, found.replaced))} from {found.audio!r}: {kind.title()}'s "
        f"features with {recipe.n_mels} bins, at {rate} Hz."
    )
    caution = (
        "The check's original is your model behind this front end. That it was trained on "
        f"{kind.title()}'s default features, with no CMVN outside its graph, is your word: no run "
        "can show it. audionnx.check_features compares them with its authors' own."
    )
    return dataclasses.replace(
        result,
        applied=[Applied("features", summary, found.replaced), *result.applied],
        assumed=guesses + result.assumed,
        notes=[*result.notes, caution],
    )
