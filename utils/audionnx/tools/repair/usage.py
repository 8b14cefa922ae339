"""Work out how a model is fed, and keep what the user said apart from what is guessed."""

import logging
import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx
from numpy.typing import ArrayLike

from audionnx.core.assets import data_path
from audionnx.core.audio import Audio, as_audio, load_audio
from audionnx.core.errors import AudioError, InputError
from audionnx.core.files import PathLike
from audionnx.core.find_state import checked_state
from audionnx.core.inputs import SAMPLE_RATE, is_count, is_rate, plausible_feeds
from audionnx.core.signature import Arrays, input_specs
from audionnx.core.state import ManyFeeds, Trial, as_trial
from audionnx.tools.features.attach import takes_features
from audionnx.tools.repair.steps import as_prompt, one_more, takes_tokens
from audionnx.tools.repair.waveform import (
    Waveform,
    context_in,
    fixed_length,
    followers,
    waveform_inputs,
)
from audionnx.verify.variations import CALLS

logger = logging.getLogger(__name__)

_RATE_KEY = re.compile(r"sampl(e|ing)[ _-]?(rate|freq\w*)|sr|fs", re.I)
GIVE_FEEDS = "Save what your own program feeds it, and pass that as feeds= (--inputs)."
GIVE_FEATURES = "If those are Whisper's or Kaldi's features, say which in features= (--features)."
GIVE_CHUNK = "Pass chunk= and context= (--chunk, --context), as in its authors' own code."


@dataclass(frozen=True)
class Request:
    """The arguments of `repair` that say how the model is fed. `values` are checked arrays."""

    feeds: ManyFeeds | None
    values: Arrays
    state: Mapping[str, str] | None
    audio: PathLike | ArrayLike | None
    chunk: int | None
    context: int | None
    sample_rate: int | None

    def __post_init__(self) -> None:
        for name, least in (("chunk", 1), ("context", 0), ("sample_rate", 1)):
            value = getattr(self, name)
            if value is not None and not (
                isinstance(value, numbers.Integral) and int(value) >= least
            ):
                raise InputError(f"{name} must be a whole number from {least} up, not {value!r}.")

    @property
    def is_about_audio(self) -> bool:
        return self.audio is not None or self.chunk is not None or self.context is not None


@dataclass
class Usage:
    """`trial` is what the repair is checked on, and `speech` a recording as calls, if one fits.

    `guesses` are built into the saved script, and `made_up` inputs have no size or value that the
    user vouched for. `unknown` is what a recording would need, where only feeds were given.
    """

    trial: Trial
    state: dict[str, str]
    waveform: Waveform | None = None
    speech: Trial | None = None
    made_up: set[str] = field(default_factory=set)
    guesses: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)


def usage_of(original: onnx.ModelProto, fixed: onnx.ModelProto, request: Request) -> Usage:
    """`fixed` is the original with the user's shapes and values applied."""
    state = state_for(original, request)
    usage = _from_feeds(original, fixed, request, state)
    example = {n: a for n, a in usage.trial.calls[0].items() if n not in state}
    free = {name: array for name, array in example.items() if name not in request.values}
    names = waveform_inputs(fixed, free, may_be_short=bool(state) or request.chunk is not None)
    if len(names) != 1:
        if request.is_about_audio:
            specs = {name: spec for name, spec in input_specs(fixed).items() if name in free}
            advice = f"{GIVE_FEATURES} " * (not names and takes_features(fixed, specs)) + GIVE_FEEDS
            raise InputError(_no_waveform(fixed, names, state), advice=advice)
        # A name cannot show which number is a sample rate, so every made-up one is a guess.
        for name, array in free.items():
            if name in usage.made_up and array.size == 1 and not is_count(name, array):
                usage.guesses.append(f"{name!r} is {array.item()}. {_how_to_give(name, array)}")
        return usage

    rate = sample_rate_of(original, example, request)
    waveform = usage.waveform = _waveform(fixed, names[0], example, rate, request, usage)
    follow = {waveform.input, *waveform.lengths, *waveform.masks}
    for name in sorted(usage.made_up - follow - state.keys()):
        hint = _how_to_give(name, example[name])
        if request.audio is not None:
            problem = f"Besides the recording, the model needs {name!r}, which only you can know."
            raise InputError(problem, name, advice=hint)
        value = example[name].item() if example[name].size == 1 else "made up"
        usage.guesses.append(f"{name!r} is {value}. {hint}")

    calls = waveform.calls(waveform.excerpt(_recording(request, waveform.sample_rate)), example)
    label = "the course's recording" if request.audio is None else "your recording"
    usage.speech = as_trial(original, calls, state)
    usage.speech = usage.speech.but(usage.speech.calls, label)
    if request.audio is not None or request.feeds is None:
        usage.trial = usage.speech
    if request.is_about_audio:
        usage.made_up = set()
    return usage


def _how_to_give(name: str, array: np.ndarray) -> str:
    return f"Pass values= (--value {name}=...)." if array.size == 1 else GIVE_FEEDS


def state_for(model: onnx.ModelProto, request: Request) -> dict[str, str]:
    try:
        state = checked_state(model, request.state)
    except InputError as error:
        if request.state is not None:
            raise
        if isinstance(request.feeds, Mapping) and not request.is_about_audio:
            logger.debug("One call can be checked without knowing the state: %s", error)
            return {}
        advice = "On the command line, that is --state INPUT=OUTPUT."
        raise InputError(str(error), error.name, advice=advice) from None
    for name in state.keys() & request.values.keys():
        raise InputError(f"{name!r} is state, so it cannot be given a fixed value.", name)
    return state


def _from_feeds(
    original: onnx.ModelProto, fixed: onnx.ModelProto, request: Request, state: dict[str, str]
) -> Usage:
    """The user's feeds. Beside a recording they may be partial, and the rest is made up."""
    feeds, values = request.feeds, request.values
    if not isinstance(feeds, Mapping | None):
        calls = [_with_values(call, values) for call in listed(feeds)]
        is_whole = all(state.keys() <= call.keys() for call in calls)
        return Usage(as_trial(original, calls, {} if is_whole else state), state)
    given = _with_values(feeds or {}, values)
    made_up = {}
    if feeds is None or request.is_about_audio:
        made_up = {n: a for n, a in plausible_feeds(fixed).items() if n not in given}
    width = request.chunk and request.chunk + (request.context or 0)
    for name, array in made_up.items():
        if array.ndim == 2 and array.shape[1] == width and name not in state:
            made_up[name] = array[:1]  # a model that takes many chunks at once can take one
    call = {name: array for name, array in made_up.items() if name not in state} | given
    is_stream = state and not state.keys() & call.keys()
    trial = as_trial(original, [call] * CALLS if is_stream else call, state)
    first = {name: array for name, array in trial.calls[0].items() if name not in state}
    if is_stream and not request.is_about_audio and takes_tokens(original, state, first):
        steps = [(as_prompt(first) if feeds is None else first) | values]
        while len(steps) < CALLS:
            steps.append(_next_step(fixed, steps[-1]) | values)
        trial = as_trial(original, steps, state)
    label = "made-up feeds" if feeds is None else trial.label
    return Usage(trial.but(trial.calls, label), state, made_up=set(made_up))


def _next_step(model: onnx.ModelProto, step: Arrays) -> Arrays:
    """An input whose length is fixed stays as it is."""
    specs, following = input_specs(model), one_more(step)
    for name, array in step.items():
        shape = specs[name].shape if name in specs else None
        if shape and isinstance(shape[-1], int) and following[name].shape != array.shape:
            following[name] = array
    return following


def listed(feeds: object) -> list[Mapping[str, object]]:
    is_list = hasattr(feeds, "__iter__") and not isinstance(feeds, str | bytes)
    calls = list(feeds) if is_list else []  # type: ignore[call-overload]
    if not calls or not all(isinstance(call, Mapping) for call in calls):
        raise InputError(
            "feeds must be a dict of arrays by input name, or a list of such dicts.",
            advice="A recording goes in audio=, and numpy.load reads an .npz file.",
        )
    return calls


def _with_values(call: Mapping[str, object], values: Arrays) -> dict[str, object]:
    for name in call.keys() & values.keys():
        if not np.array_equal(np.ravel(np.asarray(call[name])), values[name].ravel()):
            raise InputError(f"The feeds and the values disagree on {name!r}. Give it once.", name)
    return {**call, **values}


def _waveform(
    model: onnx.ModelProto,
    name: str,
    example: Arrays,
    rate: int | None,
    request: Request,
    usage: Usage,
) -> Waveform:
    # Feeds alone vouch for the model. Its script then refuses a recording, and does not guess.
    gaps = usage.guesses if request.is_about_audio or name in usage.made_up else usage.unknown
    samples = example[name]
    size = fixed_length(input_specs(model)[name], samples)
    chunk, context = request.chunk, request.context
    if chunk is None and size is None and (usage.state or context):
        if name in usage.made_up and request.is_about_audio:
            problem = f"The model streams, and {name!r} takes any length: its file gives no chunk."
            raise InputError(problem, name, advice=GIVE_CHUNK)
        size = samples.size
    if chunk is None and context is None and size and usage.state:
        fed = [call[name] for call in usage.trial.calls if call[name].shape == samples.shape]
        context = context_in(fed) if usage.trial.state else None
        if context is None:
            gaps.append(f"Nothing says that a chunk of {size} samples has no context. {GIVE_CHUNK}")
    context = context or 0
    chunk = size - context if chunk is None and size else chunk
    if size and chunk is not None and (chunk < 1 or chunk + context != size):
        problem = f"{name!r} takes {size} samples, which chunk and context must add up to."
        raise InputError(problem, name, advice=GIVE_CHUNK)
    shape = [1 if length == 1 else -1 for length in samples.shape]
    if rate is None:
        gaps.append(
            f"The model's file gives no sample rate, so {SAMPLE_RATE} Hz is a guess. "
            "Pass the one that its authors use as sample_rate= (--sample-rate)."
        )
    return Waveform(name, shape, rate or SAMPLE_RATE, chunk, context, *followers(example, name))


def sample_rate_of(model: onnx.ModelProto, example: Arrays, request: Request) -> int | None:
    """The argument, an input that holds the rate, or the file's metadata."""
    fed = [
        int(array.item())
        for name, array in example.items()
        if is_rate(name, array) and (name == "rate" or _RATE_KEY.search(name))  # no bit rate
    ]
    if request.sample_rate and fed and fed[0] != request.sample_rate:
        raise InputError(
            f"sample_rate is {request.sample_rate}, but the model is told {fed[0]}.",
            advice="Give its rate input the same number, in values= (--value).",
        )
    stated = [p.value for p in model.metadata_props if _RATE_KEY.fullmatch(p.key)]
    rates = [request.sample_rate, *fed, *(int(text) for text in stated if text.isdecimal())]
    return next(filter(None, rates), None)


def _recording(request: Request, sample_rate: int) -> Audio:
    source = data_path("speech.flac") if request.audio is None else request.audio
    is_path = isinstance(source, str | os.PathLike)
    audio = load_audio(source, sample_rate) if is_path else as_audio(source)  # type: ignore[arg-type]
    if not audio.any():
        raise AudioError("The recording is empty or silent. Give one that holds speech.")
    return audio


def _no_waveform(model: onnx.ModelProto, names: list[str], state: Mapping[str, str]) -> str:
    if names:
        return f"One recording cannot feed {names}, which all look like waveforms."
    inputs = [
        f"{name!r} ({spec})" for name, spec in input_specs(model).items() if name not in state
    ]
    return f"No input takes a waveform: the model wants {', '.join(inputs[:6]) or 'nothing'}."
