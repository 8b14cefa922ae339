"""From speech probabilities to stretches of speech, live or for a whole recording."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from audionnx.core.errors import InputError

LEAST_PAUSE_MS = 98  # the shortest at which the authors cut a long segment


class SpeechEvent(NamedTuple):
    """Speech starts or ends at this sample, padding included."""

    kind: Literal["start", "end"]
    sample: int


class Segmenter:
    """`find_segments` for live audio, with the same arguments and results. See notebook 18.

    Starts and ends alternate. Each is given as soon as no later audio can change it: a start once
    the speech has lasted `min_speech_ms`, and an end after `min_silence_ms`, or twice `pad_ms` if
    that is longer. So events lie in the past: keep your audio from `keep_from` on.

    Args:
        chunk, sample_rate: The samples in a chunk, and in a second.
        threshold, end_threshold: The probabilities at which speech starts and ends.
        min_silence_ms, min_speech_ms, pad_ms, max_speech_s: As for `find_segments`.

    Example:
        >>> import audionnx as ax
        >>> segmenter = ax.Segmenter()
        >>> segmenter.push([0.0] * 10 + [0.9] * 20)
        [SpeechEvent(kind='start', sample=4640)]
        >>> segmenter.finish(30 * 512)
        [SpeechEvent(kind='end', sample=15360)]
    """

    def __init__(
        self,
        chunk: int = 512,
        sample_rate: int = 16000,
        *,
        threshold: float = 0.5,
        end_threshold: float | None = None,
        min_silence_ms: float = 100,
        min_speech_ms: float = 250,
        pad_ms: float = 30,
        max_speech_s: float = math.inf,
    ) -> None:
        if end_threshold is None:
            end_threshold = max(threshold - 0.15, min(threshold, 0.01))
        durations = (min_silence_ms, min_speech_ms, pad_ms, LEAST_PAUSE_MS)
        if not 0 <= end_threshold <= threshold <= 1 or min(durations) < 0:
            raise InputError(
                "Segmenting needs 0 <= end_threshold <= threshold <= 1, and no negative durations."
            )
        self._chunk, self._threshold, self._end_threshold = chunk, threshold, end_threshold
        in_samples = [ms * (sample_rate / 1000) for ms in durations]
        self._min_silence, self._min_speech, self._pad, self._least_pause = in_samples
        self._longest = max_speech_s * sample_rate - chunk - 2 * self._pad
        if not self._longest >= chunk:
            raise InputError("max_speech_s must leave room for two chunks, and for the padding.")
        self.reset()

    def reset(self) -> None:
        """Make the next `push` the start of a new recording."""
        self._heard = 0  # every position is in samples, and has no padding yet
        self._start: int | None = None  # of the speech in progress, which may prove too short
        self._announced: int | None = None  # its start event's sample, once that has been given
        self._quiet_since: int | None = None
        self._pause: tuple[int, int] | None = None  # its longest so far
        self._last_end: int | None = None  # of the segment before it
        self._owes_end = False  # that segment's event waits until its padding is known

    @property
    def keep_from(self) -> int:
        """No segment whose end is still to come reaches back before this sample."""
        if self._announced is not None:
            return self._announced
        return int(max(0, self._next_start() - self._pad))

    def push(self, probabilities: Iterable[float]) -> list[SpeechEvent]:
        """Take the probabilities of any number of chunks. Gives the events that are now certain."""
        probabilities = list(map(float, probabilities))
        if any(map(math.isnan, probabilities)):
            raise InputError("The probabilities hold NaN.", advice="Ask diagnose where it starts.")
        return [event for probability in probabilities for event in self._step(probability)]

    def finish(self, length: int) -> list[SpeechEvent]:
        """End a recording of `length` samples, and reset. Gives the remaining events."""
        if abs(length - self._heard) > self._chunk:
            raise InputError(
                f"{self._heard // self._chunk} chunks of {self._chunk} samples do not make a "
                f"length of {length}.",
                advice="Give length and chunk in samples, at the model's rate.",
            )
        events = []
        if self._start is not None and length - self._start > self._min_speech:
            events += self._keep(self._start, length)
        events += self._end_event(limit=length)
        self.reset()
        return events

    def _step(self, probability: float) -> list[SpeechEvent]:
        now, events = self._heard, []
        self._heard += self._chunk
        if probability >= self._threshold:
            self._note_speech(now)
        if self._start is not None and now - self._start > self._longest:
            end, resumed = self._pause or (now, None)
            events += self._keep(self._start, end)
            self._begin(resumed)
        if self._start is not None:
            if probability < self._end_threshold and self._quiet_since is None:
                self._quiet_since = now
            end = now if self._quiet_since is None else self._quiet_since  # at the earliest
            is_over = probability < self._end_threshold and now - end >= self._min_silence
            if end - self._start > self._min_speech:
                events += self._keep(self._start, end if is_over else None)
            if is_over:
                self._begin(None)
        if self._owes_end:
            # The recording may stop within this chunk, or speech may start again.
            limit = min(now, self._halfway_to(self._next_start()))
            if self._padded_end(limit) == self._padded_end(math.inf):
                events += self._end_event(limit)
        return events

    def _note_speech(self, now: int) -> None:
        if self._start is None:
            self._begin(now)
        elif self._quiet_since is not None:
            longest = self._pause[1] - self._pause[0] if self._pause else self._least_pause
            if now - self._quiet_since > longest:
                self._pause = (self._quiet_since, now)
            self._quiet_since = None

    def _begin(self, start: int | None) -> None:
        self._start, self._quiet_since, self._pause = start, None, None

    def _keep(self, start: int, end: int | None) -> list[SpeechEvent]:
        """The speech in progress is a segment. `end` is None if it goes on."""
        events = []
        if self._owes_end or self._announced is None:
            limit = self._halfway_to(start)
            events += self._end_event(limit)
            self._announced = int(max(start - self._pad, limit))
            events.append(SpeechEvent("start", self._announced))
        if end is not None:
            self._last_end, self._owes_end = end, True
        return events

    def _end_event(self, limit: int) -> list[SpeechEvent]:
        if not self._owes_end:
            return []
        self._owes_end, self._announced = False, None
        return [SpeechEvent("end", self._padded_end(limit))]

    def _padded_end(self, limit: float) -> int:
        assert self._last_end is not None
        return int(min(self._last_end + self._pad, limit))

    def _next_start(self) -> int:
        """The earliest that it can be."""
        return self._heard if self._start is None else self._start

    def _halfway_to(self, start: int) -> int:
        """Padding stops halfway to a neighbour, so that segments never overlap."""
        return 0 if self._last_end is None else (self._last_end + start) // 2


def find_segments(
    probabilities: Iterable[float],
    length: int,
    chunk: int = 512,
    sample_rate: int = 16000,
    *,
    threshold: float = 0.5,
    end_threshold: float | None = None,
    min_silence_ms: float = 100,
    min_speech_ms: float = 250,
    pad_ms: float = 30,
    max_speech_s: float = math.inf,
) -> list[tuple[int, int]]:
    """Stretches of speech, as `(start, end)` pairs in samples. See notebook 05.

    The defaults are those of Silero's authors.

    Args:
        probabilities: One for each chunk.
        length: The recording's length in samples.
        chunk, sample_rate: The samples in a chunk, and in a second.
        threshold: Speech starts at this probability.
        end_threshold: It ends where the probability falls below this (default: 0.15 lower)...
        min_silence_ms: ...and does not regain `threshold` within this time.
        min_speech_ms: Shorter segments are dropped.
        pad_ms: The rest are widened by this at each end.
        max_speech_s: No segment is longer, padding included. One that would be is cut at its
            longest pause of over 98 ms, or where it reaches the limit if it has none.

    Example:
        >>> import audionnx as ax
        >>> ax.find_segments([0.0] * 10 + [0.9] * 20 + [0.0] * 10, 40 * 512)
        [(4640, 15840)]
    """
    segmenter = Segmenter(
        chunk,
        sample_rate,
        threshold=threshold,
        end_threshold=end_threshold,
        min_silence_ms=min_silence_ms,
        min_speech_ms=min_speech_ms,
        pad_ms=pad_ms,
        max_speech_s=max_speech_s,
    )
    samples = [event.sample for event in segmenter.push(probabilities) + segmenter.finish(length)]
    return list(zip(samples[::2], samples[1::2], strict=True))
