"""Notice what agreement cannot show: outputs that ignore the speech, or that hold NaN."""

import numpy as np
import onnx

from audionnx.core.session import Session
from audionnx.graph.randomness import is_random
from audionnx.tools.repair.usage import Usage
from audionnx.verify.agreement import column, distances, nan_share, same_layout
from audionnx.verify.judge import Judge

LEAST_CHANGE = 0.01  # as a share of the output's peak
USUAL_CAUSES = (
    "The usual causes: context is missing from each chunk (--context), the chunk size (--chunk) or "
    "the sample rate (--sample-rate) is not the one it was trained on, it wants features or "
    "samples on the int16 scale, or the recording holds nothing that it listens for."
)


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


def spoiled_outputs(judge: Judge) -> list[str]:
    """NaN in both models is no agreement, so each of these keeps a result from being verified."""
    reference = judge.reference()
    runs = reference.answer(judge.trial).runs if reference else []
    return [
        f"{output!r} is right where the original holds NaN on {judge.trial.label}, and nothing "
        "could be compared. Give feeds= (--inputs) on which it is finite, or run `audionnx doctor`."
        for output in (runs[0] if runs else ())
        if nan_share(column(runs, output))
    ]


def _barely(change: np.ndarray) -> bool:
    """A detector that seldom moves at all, and hardly ever gets half-way to the other answer."""
    return bool(np.percentile(change, 90) < 0.05 and np.percentile(change, 98) < 0.5)
