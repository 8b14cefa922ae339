"""`repair(features=...)`: join a front end to the model, and work out the chunks of a stream."""

import dataclasses

import numpy as np
import onnx

from audionnx.core.errors import InputError
from audionnx.core.files import PathLike
from audionnx.core.inputs import SAMPLE_RATE
from audionnx.core.signature import input_specs
from audionnx.tools.features.attach import Attached, attach_features
from audionnx.tools.repair.request import GIVE_CHUNK, Request


def with_front_end(
    model: onnx.ModelProto, request: Request, kind: str | None, cmvn: PathLike | None
) -> tuple[Attached, Request]:
    """The joined model, which is then repaired and checked against, and the request for it."""
    if kind is None:
        raise InputError(
            "cmvn= (--cmvn) belongs to a front end. Name one in features= (--features)."
        )
    if not request.is_one_call:
        raise InputError(
            "With features= (--features), the chunks come from the recording.",
            advice="Give one dict of the model's other inputs as feeds, or none.",
        )
    state, (given,) = request.state_of(model), request.calls()
    if state and kind == "whisper":
        raise InputError(
            "This model streams, and Whisper's features cannot be made chunk by chunk: their floor "
            "depends on the loudest moment of the whole recording.",
            advice="Make them first with whisper_features, and pass their chunks as feeds=.",
        )
    specs = input_specs(request.fixed_in(model))
    free = {name: spec for name, spec in specs.items() if name not in state and name not in given}
    rate = request.rate_of(model, {name: np.asarray(value) for name, value in given.items()})
    front = attach_features(model, kind, free, rate or SAMPLE_RATE, cmvn, streams=bool(state))

    chunk, context, hop = request.chunk, request.context, front.recipe.hop
    if state and chunk is None and context is None and front.frames:
        chunk = front.frames * hop
        front.guesses.append(
            f"Each call moves on by all of its {front.frames} frames. A model that looks ahead "
            f"moves on by fewer, at {hop} samples each. {GIVE_CHUNK}"
        )
    if state and chunk is not None:
        if chunk % hop:
            problem = f"A chunk of {chunk} samples is not a whole number of frames."
            raise InputError(problem, advice=f"Choose a multiple of {hop}.")
        if context is None:  # a frame is longer than its hop, so chunks have to overlap
            context = front.recipe.frame - hop + max(0, (front.frames or 0) * hop - chunk)
    return front, dataclasses.replace(
        request,
        shapes={name: s for name, s in request.shapes.items() if name not in front.replaced},
        state=state,
        chunk=chunk,
        context=context,
        sample_rate=SAMPLE_RATE if kind == "whisper" else rate,
    )
