"""Hold a streaming model to the offline one, first and last steps included."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx

from audionnx.core.errors import InputError
from audionnx.core.inputs import plausible_feeds
from audionnx.core.session import Outcome, Session, Setup
from audionnx.core.signature import Arrays, Feeds, model_feeds
from audionnx.core.state import Trial
from audionnx.tools.streaming.layout import Layout
from audionnx.tools.streaming.pieces import PieceStream
from audionnx.verify.agreement import Tolerance, difference, holds_a_number
from audionnx.verify.judge import Judge
from audionnx.verify.verdict import Verdict

NOISE, LOUD, PAUSED = "noise", "noise at full scale", "noise with a silence"
ONE_THREAD = {"threads": 1}
FAR, FAR_IF_DRIFTING = 70_001, 8_001  # in steps
RUNTIME_SNR = 40  # in dB. A runtime's faults are far larger, and its rounding is far smaller.
DRIFT_SNR = 50  # in dB, where the offline model's own rounding grows with time


class Check:
    """Some recordings, with what the offline model makes of them in ONNX Runtime.

    `reach` is how many calls a recording must last to pass through every cache and delay, and
    `affordable` how many the far recording may last.
    `only` is the offline model's one length, if it takes no other.
    With `drifts`, `DRIFT_SNR` is enough.
    """

    def __init__(
        self,
        offline: onnx.ModelProto,
        layout: Layout,
        reach: int,
        feeds: Feeds | None,
        only: int | None,
        *,
        affordable: int,
        drifts: bool,
    ) -> None:
        self._has_feeds = feeds is not None
        self._far = min(affordable * layout.chunk + 1, FAR_IF_DRIFTING if drifts else FAR)
        self._tolerance = Tolerance(min_snr=DRIFT_SNR if drifts else None)
        self._offline, self._layout, self._only = offline, layout, only
        self._answers: list[tuple[Trial, Arrays]] = []
        with Session(offline, options=ONE_THREAD) as player:
            for trials in self._trials(reach, feeds):
                for trial in trials:  # the first that is long enough, and gives numbers
                    outcome = player.play(trial)
                    if outcome.runs and all(map(holds_a_number, outcome.runs[0].values())):
                        self._answers.append((trial, outcome.runs[0]))
                        break
                if not self._answers:
                    why = outcome.failure or "it gives only NaN, or nothing"
                    raise InputError(
                        f"The offline model fails on {trial.label}, so there is no check: {why}",
                        advice="Pass feeds= that it takes. If it does not load, try "
                        "audionnx.rewrite(model, 'onnxruntime') first, or ask diagnose why.",
                    )

    @property
    def silent_outputs(self) -> list[str]:
        """Those that hold one value throughout, and so would match whatever the stream did."""
        return [
            name
            for name in self._layout.outputs
            if len(np.unique(np.concatenate([a[name].ravel() for _, a in self._answers]))) < 2
        ]

    def verdict(self, stream: PieceStream) -> Verdict:
        """A recording on which the offline model is not finite can only show a difference."""
        matched: dict[str, Verdict] = {}
        for trial, wanted in self._answers:
            outcome = Outcome([_whole(stream, self._layout, trial.calls[0])])
            expected = {name: [value] for name, value in wanted.items()}
            with Judge(
                self._offline, trial, self._tolerance, expected=expected, equal_nan=True
            ) as judge:
                found = judge.assess(outcome, Setup(), self._offline)
            if found.matches:
                matched[trial.label] = found
            elif found.verdict == "differs" or all(np.isfinite(a).all() for a in wanted.values()):
                return replace(found, reason=f"On {trial.label}: {found.reason}")
        if not matched:
            raise InputError(
                f"The offline model gives NaN or Inf, so there is no check. {found.reason}",
                advice="Pass feeds= of real audio.",
            )
        worst = min(matched.values(), key=lambda verdict: verdict.snr or 0)
        return replace(worst, checked_on=tuple(matched), against="onnxruntime, offline")

    def _trials(self, reach: int, feeds: Feeds | None) -> Iterator[Iterator[Trial]]:
        chunk = self._layout.chunk
        given = (
            plausible_feeds(self._offline, chunk)
            if feeds is None
            else model_feeds(self._offline, feeds)
        )
        if feeds is not None:
            yield iter([Trial("your feeds", [given])])
        shortest = self._layout.shortest
        long = max((reach + 2) * chunk, 24, shortest)
        ragged = long + chunk // 2 + 1
        plans = [(ragged, NOISE), (ragged + 1, LOUD), (-(-2 * long // chunk) * chunk, PAUSED)]
        for count, kind in plans:
            counts = [self._only] if self._only else [count, 8 * count]
            yield (self._made_up(given, count, kind) for count in counts)
        if not self._only:
            for count in (max(chunk - 1, 3, shortest), max(self._far, 2 * long + 3)):
                yield iter([self._made_up(given, count, NOISE)])

    def _made_up(self, given: Arrays, count: int, kind: str) -> Trial:
        layout, feeds = self._layout, dict(given)
        count = layout.next_length(count)
        if not self._has_feeds:  # an input that gives the length would mask all but one chunk
            longer = plausible_feeds(self._offline, count)
            feeds |= {name: array for name, array in longer.items() if array.size == 1}
        return Trial(f"{count} steps of {kind}", [feeds | _noise(layout, given, count, kind)])


def require_same_as_onnx_runtime(
    model: onnx.ModelProto, state: Mapping[str, str], layout: Layout, runtime: str
) -> None:
    """A net for the faults that nobody has listed yet. It needs only the streaming model."""
    late = max(layout.delay[name] // track.steps for name, track in layout.outputs.items())
    count = layout.next_length(max((late + 8) * layout.chunk + 1, layout.shortest))
    given = plausible_feeds(model, layout.chunk)
    feeds = {name: given[name] for name in given.keys() - {*state, layout.valid}}
    feeds |= _noise(layout, given, count, NOISE)
    wanted, got = (
        _whole(PieceStream(model, state, layout, name), layout, feeds)
        for name in ("onnxruntime", runtime)
    )
    tolerance = Tolerance(min_snr=RUNTIME_SNR)
    for name in wanted:
        if not difference([wanted[name]], [got[name]], tolerance, equal_nan=True).agree:
            raise InputError(
                f"On noise, {runtime} does not give the {name!r} that ONNX Runtime gives.",
                advice=f"Try audionnx.rewrite(result.model, {runtime!r}).",
            )


def _noise(layout: Layout, given: Arrays, count: int, kind: str) -> Arrays:
    """The inputs that run along time, with values drawn from `given`."""
    random, feeds = np.random.default_rng(count), {}
    for name, track in layout.inputs.items():
        shape = list(given[name].shape)
        shape[track.axis] = length = track.length(count, layout.chunk)
        feeds[name] = noise = random.choice(given[name].ravel(), shape)
        if noise.dtype.kind == "f":
            noise *= random.uniform(0.5, 1.5, shape).astype(noise.dtype)
            if kind == LOUD and 0 < (level := np.abs(noise).mean()) < 1:
                np.clip(noise / level, -1, 1, out=noise)
        if kind == PAUSED:
            np.moveaxis(noise, track.axis, 0)[length // 4 : 3 * length // 4] = 0
    return feeds


def _whole(stream: PieceStream, layout: Layout, feeds: Arrays) -> Arrays:
    most, outputs = stream.push(feeds), stream.flush()
    for name, track in layout.outputs.items():
        outputs[name] = np.concatenate([most[name], outputs[name]], track.axis)
    return outputs
