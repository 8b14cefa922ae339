import numpy as np
import pytest
from silero_vad.utils_vad import get_speech_timestamps_from_probs

import audionnx as ax


@pytest.mark.parametrize("longest", [0.4, 1, 2.5, np.inf])
@pytest.mark.parametrize("silence", [100, 500])
def test_the_longest_segment_is_cut_where_the_authors_cut_it(longest, silence):
    rng = np.random.default_rng(0)
    levels = rng.choice([0.1, 0.4, 0.9], 800, p=[0.3, 0.1, 0.6])
    probabilities = np.repeat(levels, rng.integers(1, 12, 800)).tolist()
    length = 512 * len(probabilities) - 100
    theirs = get_speech_timestamps_from_probs(
        probabilities,
        audio_length_samples=length,
        max_speech_duration_s=longest,
        min_silence_duration_ms=silence,
    )
    ours = ax.find_segments(probabilities, length, max_speech_s=longest, min_silence_ms=silence)
    assert ours == [(found["start"], found["end"]) for found in theirs]
    assert max(end - start for start, end in ours) <= longest * 16000


@pytest.mark.parametrize("longest", [0, -1, 0.1, np.nan])
def test_a_limit_with_no_room_is_refused(longest):
    with pytest.raises(ax.InputError, match="max_speech_s"):
        ax.find_segments([1.0], 512, max_speech_s=longest)
