"""Compare a stream with the offline model, on recordings that could tell them apart."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx

from audionnx.core.errors import InputError
from audionnx.core.inputs import is_count, plausible_feeds
from audionnx.core.session import Outcome, Session, Setup
from audionnx.core.signature import Arrays, Feeds, model_feeds
from audionnx.core.state import Trial
from audionnx.tools.streaming.stream import (
    LOUD,
    NOISE,
    PAUSED,
    Layout,
    PieceStream,
    made_up_noise,
    streamed_whole,
)
from audionnx.verify.agreement import Tolerance, holds_a_number, is_finite
from audionnx.verify.judge import Judge
from audionnx.verify.verdict import Verdict

ONE_THREAD = {"threads": 1}
FAR, FAR_IF_DRIFTING = 70_001, 8_001  # in steps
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
    def lengths(self) -> list[str]:
        """The inputs that give the length of the whole recording."""
        return self._whole(self._answers[-1][0].calls[0])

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
        # One judge for all, since measuring a model's rounding starts with a costly edit of it.
        first, wanted = self._answers[0]
        expected = {name: [value] for name, value in wanted.items()}
        with Judge(
            self._offline, first, self._tolerance, expected=expected, equal_nan=True
        ) as judge:
            for trial, wanted in self._answers:
                expected.update({name: [value] for name, value in wanted.items()})
                left_out = {*stream.layout.optional}.intersection(self._whole(trial.calls[0]))
                feeds = {n: array for n, array in trial.calls[0].items() if n not in left_out}
                outcome = Outcome([streamed_whole(stream, feeds)])
                found = judge.assess(outcome, Setup(), self._offline, trial)
                if found.matches:
                    matched[trial.label] = found
                elif found.verdict == "differs" or all(map(is_finite, wanted.values())):
                    return replace(found, reason=f"On {trial.label}: {found.reason}")
        if not matched:
            raise InputError(
                f"The offline model gives NaN or Inf, so there is no check. {found.reason}",
                advice="Pass feeds= of real audio.",
            )
        worst = min(matched.values(), key=lambda verdict: verdict.snr or 0)
        return replace(worst, checked_on=tuple(matched), against="onnxruntime, offline")

    def takes_padding(self, stream: PieceStream) -> bool:
        """Whether the stream also matches where `lengths` hides the second half of a recording."""
        feeds = dict(self._answers[-1][0].calls[0])
        feeds |= {name: feeds[name] // 2 for name in self.lengths}
        trial, outcome = Trial("padding", [feeds]), Outcome([streamed_whole(stream, feeds)])
        with Judge(self._offline, trial, self._tolerance) as judge:
            return judge.assess(outcome, Setup(), self._offline).matches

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

    def _whole(self, feeds: Arrays) -> list[str]:
        first, track = next(iter(self._layout.inputs.items()))
        length = feeds[first].shape[track.axis]
        return [n for n, a in feeds.items() if is_count(n, a) and a.size == 1 and a == length]

    def _made_up(self, given: Arrays, count: int, kind: str) -> Trial:
        count = self._layout.next_length(count)
        feeds = given | {n: np.full_like(a, count) for n, a in given.items() if is_count(n, a)}
        feeds |= made_up_noise(self._layout, given, count, kind)
        return Trial(f"{count} steps of {kind}", [feeds])
