"""What is special about a decoder: its steps differ, and a merged one may have to be split."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from audionnx.core.inputs import Role, role_of
from audionnx.core.session import Outcome, Setup, attempt
from audionnx.core.signature import Arrays, input_specs, output_specs
from audionnx.core.state import Trial, Wiring
from audionnx.graph.halves import Halves, untied
from audionnx.tools.rewrite.result import Applied
from audionnx.verify.judge import Judge
from audionnx.verify.verdict import Verdict

LEAST_STEPS = 4  # so that the growing caches are seen at several lengths


def takes_tokens(wiring: Wiring, call: Mapping[str, Any]) -> bool:
    """Whether the model appends tokens to a cache. Its prompt cannot just be played again."""
    has_tokens = bool(_text_inputs(wiring.accept(call), "tokens"))
    return has_tokens and any(not growth.is_trimmed for growth in wiring.growing.values())


def decoding_steps(
    model: onnx.ModelProto,
    wiring: Wiring,
    calls: Sequence[Arrays],
    halves: Halves | None,
    is_made_up: bool,
) -> list[Arrays]:
    """The calls, continued a token at a time if they are few. A merged decoder's flag is set."""

    def flag(is_later: bool) -> Arrays:
        if halves is None:
            return {}
        rank = len(wiring.specs[halves.flag].shape or ())
        return {halves.flag: np.full([1] * rank, halves.later_flag == is_later)}

    steps = [wiring.accept(call | flag(index > 0)) for index, call in enumerate(calls)]
    if is_made_up:
        steps[0] = _as_prompt(model, steps[0])
    while len(steps) < LEAST_STEPS:
        steps.append(_one_more(model, steps[-1]) | flag(True))
    return steps


def _as_prompt(model: onnx.ModelProto, call: Arrays) -> Arrays:
    """Made-up feeds that suit empty caches: a mask and positions as long as the tokens."""
    tokens = next(iter(_text_inputs(call, "tokens").values()), None)
    if tokens is None:
        return call
    changes = {n: np.ones_like(tokens, a.dtype) for n, a in _text_inputs(call, "mask").items()}
    for name, array in _text_inputs(call, "position").items():
        places = np.arange(tokens.shape[1], dtype=array.dtype)
        changes[name] = np.tile(places, (len(tokens), 1)) if array.ndim == 2 else places
    return _changed(model, call, changes)


def _one_more(model: onnx.ModelProto, call: Arrays) -> Arrays:
    """The feeds one token later. Any token will do, since only the runtimes are compared."""
    changes = {name: array[:, -1:] for name, array in _text_inputs(call, "tokens").items()}
    changes |= {name: array[..., -1:] + 1 for name, array in _text_inputs(call, "position").items()}
    for name, array in _text_inputs(call, "mask").items():
        changes[name] = np.pad(array, [(0, 0), (0, 1)], "edge")
    return _changed(model, call, changes)


def _changed(model: onnx.ModelProto, call: Arrays, changes: Arrays) -> Arrays:
    """An input whose length is fixed stays as it is."""
    specs = input_specs(model)
    fixed = {n for n, spec in specs.items() if spec.shape and isinstance(spec.shape[-1], int)}
    return call | {n: a for n, a in changes.items() if n not in fixed or a.shape == call[n].shape}


def _text_inputs(call: Arrays, role: Role) -> Arrays:
    ranks = (1, 2) if role == "position" else (2,)
    return {
        name: array
        for name, array in call.items()
        if role_of(name, array) == role and array.ndim in ranks and "encoder" not in name.lower()
    }


def split(
    halves: Halves, target: str, trial: Trial, runs: Sequence[Arrays]
) -> tuple[list[tuple[onnx.ModelProto, Trial]], list[Applied]]:
    """Each half, with its steps of `trial`. Their caches are the original's, from its `runs`."""
    summary = "Makes one model for the first step, and one for the steps that have caches."
    applied = [Applied("split_decoder", summary, [halves.flag])]
    later = untied(halves.later) if target == "tract" else halves.later
    if later is not halves.later:
        summary = "Stores the embedding transposed too, or tract would repack it on every step."
        applied.append(Applied("untie_weights", summary, []))
    calls, parts = [trial.feeds_at(index, runs) for index in range(len(runs))], []
    for half, steps in ((halves.first, calls[:1]), (later, calls[1:])):
        taken = input_specs(half)
        own = [{name: step[name] for name in step if name in taken} for step in steps]
        parts.append((half, Trial(trial.label, own)))
    return parts, applied


def check_together(
    first: onnx.ModelProto, later: onnx.ModelProto, target: str, merged: Judge
) -> Verdict:
    """The target decodes with both halves, and with caches of its own making."""
    original, trial = merged.original, merged.trial
    outcome = attempt(first, trial.but(trial.calls[:1]), target)
    if not outcome.failure:
        rest = attempt(later, trial.part(slice(1, None), outcome.runs), target)
        outcome = Outcome(outcome.runs + rest.runs, rest.failure)
    results = [name for name in output_specs(original) if name not in trial.state.values()]
    with Judge(original, trial, outputs=results, equal_nan=True) as judge:
        return judge.assess(outcome, Setup(target), original)
