"""From speech probabilities to stretches of speech. See notebook 05."""

import itertools
import math
from collections.abc import Iterable

from audionnx.core.errors import InputError

LEAST_PAUSE_MS = 98  # the shortest at which the authors cut a long segment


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
    if end_threshold is None:
        end_threshold = max(threshold - 0.15, min(threshold, 0.01))
    if not 0 <= end_threshold <= threshold <= 1 or min(min_silence_ms, min_speech_ms, pad_ms) < 0:
        raise InputError(
            "Segmenting needs 0 <= end_threshold <= threshold <= 1, and no negative durations."
        )
    per_ms = sample_rate / 1000
    longest = max_speech_s * sample_rate - chunk - 2 * pad_ms * per_ms
    if not longest >= chunk:
        raise InputError("max_speech_s must leave room for two chunks, and for the padding.")
    probabilities = list(map(float, probabilities))
    if any(map(math.isnan, probabilities)):
        raise InputError("The probabilities hold NaN.", advice="Ask diagnose where it starts.")
    if abs(length - len(probabilities) * chunk) > chunk:
        raise InputError(
            f"{len(probabilities)} chunks of {chunk} samples do not make a length of {length}.",
            advice="Give length and chunk in samples, at the model's rate.",
        )

    found: list[tuple[int, int]] = []
    pauses: list[tuple[int, int]] = []
    start = quiet_since = None
    for now, probability in zip(itertools.count(0, chunk), probabilities):
        if probability >= threshold:
            if quiet_since is not None and now - quiet_since > LEAST_PAUSE_MS * per_ms:
                pauses.append((quiet_since, now))
            start, quiet_since = now if start is None else start, None
        if start is not None and now - start > longest:
            end, resumed = max(pauses, key=lambda p: p[1] - p[0], default=(now, None))
            found.append((start, end))
            start, quiet_since, pauses = resumed, None, []
        if probability < end_threshold and start is not None:
            quiet_since = now if quiet_since is None else quiet_since
            if now - quiet_since >= min_silence_ms * per_ms:
                if quiet_since - start > min_speech_ms * per_ms:
                    found.append((start, quiet_since))
                start, quiet_since, pauses = None, None, []
    if start is not None and length - start > min_speech_ms * per_ms:
        found.append((start, length))
    # Padding stops halfway to a neighbour, so that segments never overlap.
    halfway = [(end + start) // 2 for (_, end), (start, _) in itertools.pairwise(found)]
    limits, pad = [0, *halfway, length], pad_ms * per_ms
    return [
        (int(max(start - pad, limits[index])), int(min(end + pad, limits[index + 1])))
        for index, (start, end) in enumerate(found)
    ]
