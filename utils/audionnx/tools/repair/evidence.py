"""What the original's outputs show: vectors for the folder, and doubts that agreement hides."""

import dataclasses
import importlib.metadata
from collections.abc import Sequence

import numpy as np
import onnx

from audionnx.core.model import ModelLike, fingerprint
from audionnx.core.session import Session
from audionnx.core.signature import Arrays
from audionnx.graph.randomness import is_random
from audionnx.tools.ports.vectors import Case, Turn, Vectors, file_hash, tolerances
from audionnx.tools.repair.usage import Usage, guessed_start
from audionnx.verify.agreement import column, distances, nan_share, same_layout
from audionnx.verify.judge import Judge
from audionnx.verify.verdict import Verdict

MOST_CHUNKS, MOST_NUMBERS = 64, 1_000_000  # one chunk is kept even if it has more
LARGEST_CHUNK = 10_000_000  # as JSON, that is about 200 MB
RTOL = 1e-3
LEAST_CHANGE = 0.01  # as a share of the output's peak
USUAL_CAUSES = (
    "The usual causes: context is missing from each chunk (--context), the chunk size (--chunk) or "
    "the sample rate (--sample-rate) is not the one it was trained on, it wants features or "
    "samples on the int16 scale, or the recording holds nothing that it listens for."
)


def vectors_from(source: ModelLike, judge: Judge, usage: Usage, check: Verdict) -> Vectors | None:
    """None if they would prove nothing, as for a random model or one with no reference."""
    reference = judge.reference()
    if reference is None or check.verdict == "no reference" or is_random(judge.original):
        return None
    trial, runs = judge.trial, reference.answer(judge.trial).runs
    tensors = [*trial.calls[0].values(), *runs[0].values()]
    if not all(isinstance(t, np.ndarray) and t.dtype.kind in "biuf" for t in tensors):
        return None
    if sum(t.size for t in tensors) > LARGEST_CHUNK:  # such as an encoder's attention weights
        return None
    count = np.clip(MOST_NUMBERS // max(1, sum(t.size for t in tensors)), 1, MOST_CHUNKS)
    turns = [
        Turn.of(trial.feeds_at(index, runs), outputs, usage.state)
        for index, outputs in enumerate(runs[:count])
    ]
    is_stream = bool(trial.state) or trial is usage.speech
    groups = [turns] if is_stream else [[turn] for turn in turns]
    cases = {
        f"case {number}": _widened(Case(group, tolerances(group)), usage, check)
        for number, group in enumerate(groups, 1)
    }
    context = {}
    if usage.waveform and usage.waveform.context and usage.trial is usage.speech:
        context = {usage.waveform.input: usage.waveform.context}
    hashes = file_hash(source), fingerprint(judge.original)
    version = importlib.metadata.version(reference.family)
    return Vectors(*hashes, reference.name, version, usage.state, context, RTOL, cases)


def _widened(case: Case, usage: Usage, check: Verdict) -> Case:
    """A float16 or quantized model can pass its check further off than the usual tolerance."""
    atol = dict(case.atol)
    for name in atol if check.verdict == "matches" else ():
        found = check.outputs.get(usage.state.get(name, name))
        error = found.max_error if found else 0
        atol[name] = max(atol[name], float(f"{2 * error:.1g}"))
    return dataclasses.replace(case, atol=atol)


def doubts_from(runs: Sequence[Arrays], usage: Usage) -> list[str]:
    """What the original's `runs` show that keeps a result from being verified."""
    doubts = [
        f"{output!r} is right where the original holds NaN on {usage.trial.label}, and nothing "
        "could be compared. Give feeds= (--inputs) on which it is finite, or run `audionnx doctor`."
        for output in (runs[0] if runs else ())
        if nan_share(column(runs, output))
    ]
    for name, zeros in usage.start.items() if runs else ():
        # A dynamic axis that nothing sizes starts at 1. It was wrong if it comes back otherwise.
        is_ours = name not in usage.given_state and not usage.halves
        if is_ours and zeros.size not in (0, runs[0][usage.state[name]].size):
            doubts.append(guessed_start(name, zeros))
    return doubts


def unresponsive_outputs(model: onnx.ModelProto, runtime: str, usage: Usage) -> list[str]:
    """A warning for each. Agreeing with the original cannot show this: both are fed wrongly."""
    if usage.speech is None or usage.waveform is None or is_random(model):
        return []
    name = usage.waveform.input
    silence = [call | {name: np.zeros_like(call[name])} for call in usage.speech.calls]
    with Session(model, runtime) as player:
        loud, quiet = player.play(usage.speech), player.play(usage.speech.but(silence))
    if loud.failure or quiet.failure:
        return []
    warnings = []
    for output, first in loud.runs[0].items():
        is_result = output not in usage.state.values() and isinstance(first, np.ndarray)
        heard, unheard = column(loud.runs, output), column(quiet.runs, output)
        if not is_result or first.dtype.kind != "f" or not same_layout(heard, unheard):
            continue
        values = np.concatenate([value.ravel() for value in heard])
        if not values.size or not np.isfinite(values).all():
            continue
        low, high = values.min(), values.max()
        change = distances(heard, unheard)
        is_probability = low >= 0 and high <= 1 and first.size <= 4
        if change.max() <= LEAST_CHANGE * max(-low, high) or (is_probability and _barely(change)):
            warnings.append(
                f"{output!r} does not respond to {usage.speech.label}: it stays near "
                f"{np.median(values):.2g}, much as in silence. {USUAL_CAUSES}"
            )
    return warnings


def _barely(change: np.ndarray) -> bool:
    """A detector that seldom moves at all, and hardly ever gets half-way to the other answer."""
    return bool(np.percentile(change, 90) < 0.05 and np.percentile(change, 98) < 0.5)
