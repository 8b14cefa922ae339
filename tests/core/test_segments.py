import copy
import pickle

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


def random_case(seed):
    """Probabilities, and settings whose padding often reaches a neighbour."""
    rng = np.random.default_rng(seed)
    levels = rng.choice([0.1, 0.4, 0.9], 40, p=[0.4, 0.1, 0.5])
    settings = {
        "min_silence_ms": rng.choice([0, 100, 500]),
        "min_speech_ms": rng.choice([0, 250, 600]),
        "pad_ms": rng.choice([0, 30, 300]),
        "max_speech_s": rng.choice([0.8, 2, np.inf]),
    }
    return np.repeat(levels, rng.integers(1, 12, 40)).tolist(), settings, rng


def test_live_events_are_the_authors_segments_for_pieces_of_any_size():
    for seed in range(300):
        probabilities, settings, rng = random_case(seed)
        length = 512 * len(probabilities) - int(rng.integers(512))
        theirs = get_speech_timestamps_from_probs(
            probabilities,
            audio_length_samples=length,
            min_silence_duration_ms=settings["min_silence_ms"],
            min_speech_duration_ms=settings["min_speech_ms"],
            speech_pad_ms=settings["pad_ms"],
            max_speech_duration_s=settings["max_speech_s"],
        )
        segmenter, events, dropped = ax.Segmenter(**settings), [], 0
        for piece in np.split(probabilities, np.sort(rng.integers(len(probabilities), size=60))):
            new = segmenter.push(piece)
            open_start = events[-1:] if len(events) % 2 else []
            assert all(event.sample >= dropped for event in open_start + new)
            events, dropped = events + new, segmenter.keep_from
        events += segmenter.finish(length)
        assert events == [(kind, found[kind]) for found in theirs for kind in ("start", "end")]


def test_an_event_is_held_back_only_while_later_audio_could_change_it():
    for seed in range(12):
        probabilities, settings, _ = random_case(seed)
        segmenter = ax.Segmenter(**settings | {"max_speech_s": np.inf})
        for count, probability in enumerate(probabilities[:120], 1):
            segmenter.push([probability])
            next_events = set()
            for future in ([], [0.0] * 40, [1.0] * 40):
                twin = copy.copy(segmenter)
                events = twin.push(future) + twin.finish(512 * (count + len(future) - 1))
                next_events.add(tuple(events[:1]))
            assert next_events == {()} or len(next_events) > 1


def test_an_endless_monologue_takes_no_more_memory():
    segmenter, sizes = ax.Segmenter(min_silence_ms=500), []
    for _ in range(2):
        segmenter.push(([0.9] * 10 + [0.0] * 5) * 1000)
        sizes.append(len(pickle.dumps(segmenter)))
    assert sizes[0] == sizes[1] < 1000


def test_refused_input_changes_nothing_and_finishing_starts_afresh():
    segmenter = ax.Segmenter()
    for _ in range(2):
        with pytest.raises(ax.InputError, match="NaN"):
            segmenter.push([0.9, np.nan])
        assert segmenter.push([0.9] * 20) == [("start", 0)]
        with pytest.raises(ax.InputError, match="length"):
            segmenter.finish(20)
        assert segmenter.finish(20 * 512) == [("end", 20 * 512)]
