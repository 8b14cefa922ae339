"""Hold a float16 model to its original on silence and at full scale, which few people feed."""

import math
from collections.abc import Callable, Collection, Iterator

import numpy as np
import onnx

from audionnx.core.session import Session
from audionnx.core.signature import Arrays
from audionnx.core.state import Trial
from audionnx.tools.precision.measure import Meter

CALLS = 3
# In dB. A tone leaves most of a spectrum to rounding, so it is asked only to show no overflow.
UNNATURAL_SNR = 10.0


class Extremes:
    """An error counts against the louder of this output and that on the user's feeds.

    Otherwise a model that is rightly almost silent would have to be exact.
    """

    def __init__(self, meter: Meter, target: float) -> None:
        self._meter = meter
        self._cases: list[tuple[Trial, list[Arrays], float]] = []
        self.worst_feeds: Arrays = {}
        with Session(meter.noise.held_in(meter.original), options={"threads": 1}) as player:
            for trial, snr in _trials(meter.given, meter.state, target):
                if not (outcome := player.play(meter.noise.drawn_for(trial))).failure:
                    self._cases.append((trial, outcome.runs, snr))
        self._powers = {
            name: np.mean([_power(run[name]) for run in meter.runs])
            for name in meter.outputs
            if isinstance(first := meter.runs[0][name], np.ndarray) and first.dtype.kind == "f"
        }

    def margin(self, model: onnx.ModelProto) -> float:
        """How many dB the worst output has to spare in the worst case."""
        worst, noise = math.inf, self._meter.noise
        with Session(noise.held_in(model), options={"threads": 1}) as player:
            for trial, runs, snr in self._cases:
                outcome = player.play(noise.drawn_for(trial))
                spare = -math.inf if outcome.failure else self._snr(runs, outcome.runs) - snr
                if spare < worst:
                    worst, self.worst_feeds = spare, trial.feeds_at(len(runs) - 1, runs)
        return worst

    def _snr(self, wanted_runs: list[Arrays], runs: list[Arrays]) -> float:
        worst = math.inf
        for name, usual in self._powers.items():
            wanted, got = (
                np.concatenate([run[name].ravel() for run in side]) for side in (wanted_runs, runs)
            )
            if wanted.shape != got.shape or not np.isfinite(got[np.isfinite(wanted)]).all():
                return -math.inf
            wanted, got = wanted[np.isfinite(wanted)], got[np.isfinite(wanted)]
            if error := _power(got - wanted):
                worst = min(worst, 10 * math.log10(max(_power(wanted), usual, 1e-30) / error))
        return worst


def _power(array: np.ndarray) -> float:
    finite = array[np.isfinite(array)].astype(np.float64)
    return float(np.mean(finite**2)) if finite.size else 0.0


def _trials(given: Trial, state: Collection[str], target: float) -> Iterator[tuple[Trial, float]]:
    """The largest inputs are taken for the audio. Features keep their own range."""
    sizes = {
        name: value.size
        for name, value in given.calls[0].items()
        if isinstance(value, np.ndarray) and name not in state
        if value.dtype.kind == "f" or value.dtype == np.int16
    }
    names = [name for name, size in sizes.items() if size == max(sizes.values())]
    if not names:
        return
    peaks = [
        max(np.abs(call[name].astype(float)).max(initial=0) for name in names)
        for call in given.calls
    ]
    loudest, peak = given.calls[int(np.argmax(peaks))], max(peaks)
    full = 32767 if loudest[names[0]].dtype == np.int16 else max(peak, 1)

    def trial(label: str, change: Callable[[np.ndarray], np.ndarray]) -> Trial:
        call = loudest | {n: np.asarray(change(loudest[n]), loudest[n].dtype) for n in names}
        if not given.state:
            return given.but([call], label)
        later = {name: value for name, value in call.items() if name not in given.state}
        return given.but([given.calls[0] | later, *[later] * (CALLS - 1)], label)

    def tone(array: np.ndarray) -> np.ndarray:
        return full * np.cos(0.4 * np.arange(array.size)).reshape(array.shape)

    yield trial("silence", np.zeros_like), target
    if 0 < peak < full:
        yield trial("full scale", lambda array: array * (full / peak)), target
    yield trial("clipping", lambda array: full * np.sign(array)), min(target, UNNATURAL_SNR)
    yield trial("a tone", tone), min(target, UNNATURAL_SNR)
