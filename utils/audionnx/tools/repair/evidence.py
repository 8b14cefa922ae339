"""Reference vectors for a repaired model's folder, which the original gave."""

import dataclasses
import importlib.metadata

import numpy as np

from audionnx.core.model import ModelLike, fingerprint
from audionnx.graph.randomness import is_random
from audionnx.tools.ports.vectors import Case, Turn, Vectors, file_hash, tolerances
from audionnx.tools.repair.usage import Usage
from audionnx.verify.judge import Judge
from audionnx.verify.verdict import Verdict

MOST_CHUNKS, MOST_NUMBERS = 64, 1_000_000  # one chunk is kept even if it has more
LARGEST_CHUNK = 10_000_000  # as JSON, that is about 200 MB
RTOL = 1e-3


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
