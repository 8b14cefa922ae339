"""Make the calls that a repair is checked on, and keep what the user said apart from guesses."""

import os
from dataclasses import dataclass, field

import numpy as np
import onnx

from audionnx.core.assets import data_path
from audionnx.core.audio import Audio, as_audio, load_audio
from audionnx.core.errors import AudioError, InputError
from audionnx.core.inputs import SAMPLE_RATE, Inputs, is_count, role_of
from audionnx.core.signature import Arrays, input_specs
from audionnx.core.state import Kept, Trial, Wiring, as_trial
from audionnx.graph.halves import Halves, halves_if_merged
from audionnx.tools.repair.decoder import decoding_steps, takes_tokens
from audionnx.tools.repair.request import GIVE_CHUNK, GIVE_FEEDS, Request
from audionnx.tools.repair.waveform import Waveform, context_in, fixed_length, waveform_inputs
from audionnx.verify.variations import CALLS


@dataclass
class Usage:
    """`trial` is what the repair is checked on, and `speech` a recording as calls, if one fits.

    `guesses` are built into the saved script, and `made_up` inputs have no size or value that the
    user vouched for. `unknown` is what a recording would need, where only feeds were given.
    `start` is the state that the script begins with, and `given_state` that which the feeds held.
    A merged decoder has `halves`.
    """

    trial: Trial
    state: dict[str, str]
    start: Arrays
    given_state: set[str]
    halves: Halves | None
    made_up: set[str]
    guesses: list[str]
    waveform: Waveform | None = None
    speech: Trial | None = None
    unknown: list[str] = field(default_factory=list)


def usage_of(original: onnx.ModelProto, fixed: onnx.ModelProto, request: Request) -> Usage:
    """`fixed` is the original with the user's shapes and values applied."""
    usage = _from_feeds(original, fixed, request)
    example = {name: a for name, a in usage.trial.calls[0].items() if name not in usage.state}
    free = {name: array for name, array in example.items() if name not in request.values}
    may_be_short = bool(usage.state) or request.chunk is not None
    names = [] if usage.halves else waveform_inputs(fixed, free, may_be_short)
    if len(names) > 1 and request.is_about_audio:
        problem = f"One recording cannot feed {names}, which all look like waveforms."
        raise InputError(problem, advice=GIVE_FEEDS)
    if len(names) != 1:
        if request.is_about_audio:
            usage.guesses.insert(0, _without_the_recording(fixed, free, request, usage))
        # A name cannot show which number is a sample rate, so every made-up one is a guess.
        for name, array in free.items():
            if name in usage.made_up and array.size == 1 and not is_count(name, array):
                usage.guesses.append(f"{name!r} is {array.item()}. {_how_to_give(name, array)}")
        return usage

    rate = request.rate_of(original, example)
    waveform = usage.waveform = _waveform(fixed, names[0], example, rate, request, usage)
    for name in sorted(usage.made_up - {waveform.input, *waveform.lengths, *waveform.masks}):
        hint = _how_to_give(name, example[name])
        if request.audio is not None:
            problem = f"Besides the recording, the model needs {name!r}, which only you can know."
            raise InputError(problem, name, advice=hint)
        value = example[name].item() if example[name].size == 1 else "made up"
        usage.guesses.append(f"{name!r} is {value}. {hint}")

    calls = waveform.calls(waveform.excerpt(_recording(request, waveform.sample_rate)), example)
    label = "the course's recording" if request.audio is None else "your recording"
    usage.speech = Trial(label, [calls[0] | usage.start, *calls[1:]], usage.state)
    if request.audio is not None or request.feeds is None:
        usage.trial = usage.speech
    if request.is_about_audio:
        usage.made_up = set()
    return usage


def _from_feeds(original: onnx.ModelProto, fixed: onnx.ModelProto, request: Request) -> Usage:
    """The user's feeds. Beside a recording they may be partial, and the rest is made up."""
    halves = None
    if request.state != {} and not request.is_about_audio:
        halves = halves_if_merged(original, request.state)
    if halves and halves.flag in request.values:
        halves = None
    state = halves.state if halves else request.state_of(original)
    calls, made_up = request.calls(), {}
    if request.feeds is None or (request.is_one_call and request.is_about_audio):
        made_up = _made_up(fixed, calls[0], request)
        for name in (*state, *([halves.flag] if halves else [])):
            made_up.pop(name, None)
        calls[0] |= made_up

    given = {name: calls[0][name] for name in state if name in calls[0]}
    given = {} if halves else _zeros_of_stated_shape(fixed, state, request) | given
    wiring = Wiring(original, state, request.values, given)
    if halves:  # finding them again would be slow
        wiring.kept = Kept(halves.kept, halves.flag, halves.later_flag)
    if not halves and all(state.keys() <= call.keys() for call in calls):
        trial = as_trial(original, calls[0] if request.is_one_call else calls, {})
    else:
        supplied = {*request.values, *(state if halves else ())}
        steps = [{name: call[name] for name in call if name not in supplied} for call in calls]
        steps[0] = {name: value for name, value in steps[0].items() if name not in given}
        is_prompt = request.is_one_call and not request.is_about_audio
        if halves or (is_prompt and takes_tokens(wiring, steps[0])):
            steps = decoding_steps(fixed, wiring, steps, halves, is_made_up=bool(made_up))
        elif request.is_one_call:
            steps *= CALLS
        trial = wiring.trial([wiring.accept(step) for step in steps], "your feeds")
    if made_up or request.feeds is None:
        trial = trial.but(trial.calls, "made-up feeds")
    start, guesses = _start(wiring, trial.calls[0], halves)
    return Usage(trial, state, start, set(given), halves, set(made_up), guesses)


def _zeros_of_stated_shape(
    fixed: onnx.ModelProto, state: dict[str, str], request: Request
) -> Arrays:
    """The original may leave the sizes of its state open."""
    specs = input_specs(fixed)
    return {
        name: np.zeros(shape, specs[name].dtype)  # type: ignore[arg-type]
        for name, shape in request.shapes.items()
        if name in state and all(isinstance(size, int) for size in shape)
    }


def _made_up(model: onnx.ModelProto, given: Arrays, request: Request) -> Arrays:
    made_up = Inputs(model, given).made_up
    width = request.chunk and request.chunk + (request.context or 0)
    # A model that takes many chunks at once can take one.
    return {name: a[:1] if a.shape[1:] == (width,) else a for name, a in made_up.items()}


def _start(wiring: Wiring, call: Arrays, halves: Halves | None) -> tuple[Arrays, list[str]]:
    """Fresh state, and what is guessed about it. The feeds may come from the middle of a stream."""
    start, guesses = {}, []
    read_first = input_specs(halves.first) if halves else wiring.state
    for name in wiring.state:
        growth, start[name] = wiring.growing.get(name), np.zeros_like(call[name])
        if growth and not growth.is_trimmed:
            start[name] = start[name].take([], growth.axis)
        elif growth and name in read_first and (name not in wiring.initial or call[name].any()):
            guesses.append(guessed_start(name, start[name]))
    return start, guesses


def guessed_start(name: str, zeros: np.ndarray) -> str:
    return (
        f"State {name!r} starts as zeros of shape {list(zeros.shape)}, which the model's file does "
        "not say. Put it in feeds= (--inputs) as its authors' code starts it."
    )


def _without_the_recording(
    model: onnx.ModelProto, example: Arrays, request: Request, usage: Usage
) -> str:
    """What a check shows if no input takes samples. It is of use if some input takes features."""
    specs = input_specs(model)
    features = [n for n, a in example.items() if role_of(n, a) == "signal" and a.ndim > 1]
    if not features or request.audio is None:
        wanted = ", ".join(f"{name!r} ({specs.get(name)})" for name in [*example][:6])
        problem = f"No input takes a waveform: the model wants {wanted or 'nothing'}."
        raise InputError(problem, advice=GIVE_FEEDS)
    _recording(request, SAMPLE_RATE)  # a wrong path is still an error
    return (
        f"The recording was not used, because {features[0]!r} takes features and not samples. The "
        f"check shows only whether the file loads and matches on {usage.trial.label}. Name the "
        "front end in features= (--features): whisper, kaldi or sherpa-onnx. For any other, give "
        "real features as feeds= (--inputs), and no recording."
    )


def _how_to_give(name: str, array: np.ndarray) -> str:
    return f"Pass values= (--value {name}=...)." if array.size == 1 else GIVE_FEEDS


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
    lengths = [n for n, a in example.items() if is_count(n, a) and (a == samples.size).all()]
    masks = [n for n, a in example.items() if role_of(n, a) == "mask" and a.shape == samples.shape]
    return Waveform(name, shape, rate or SAMPLE_RATE, chunk, context, lengths, masks)


def _recording(request: Request, sample_rate: int) -> Audio:
    source = data_path("speech.flac") if request.audio is None else request.audio
    is_path = isinstance(source, str | os.PathLike)
    audio = load_audio(source, sample_rate) if is_path else as_audio(source)  # type: ignore[arg-type]
    if not audio.any():
        raise AudioError("The recording is empty or silent. Give one that holds speech.")
    return audio
