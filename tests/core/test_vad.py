import tracemalloc

import numpy as np
import pytest
import silero_vad.utils_vad as authors
import soxr
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import audionnx as ax
from helpers import fetched


@pytest.fixture(scope="module")
def vad():
    return ax.SileroVad()


@pytest.fixture(scope="module")
def wrapper():
    return authors.OnnxWrapper(str(ax.model_path("silero_vad")))


@pytest.mark.parametrize("rate", [16000, 8000])
@pytest.mark.parametrize("runtime", ax.RUNTIMES)
def test_it_matches_the_authors(runtime, rate, speech, wrapper):
    audio, vad = soxr.resample(speech, 16000, rate), ax.SileroVad(None, runtime, rate)
    wanted = wrapper.audio_forward(torch.from_numpy(audio), rate)[0].numpy()
    np.testing.assert_allclose(vad.probabilities(audio), wanted, atol=1e-4, rtol=0)
    np.testing.assert_allclose(vad.push(audio), wanted[:-1], atol=1e-4, rtol=0)
    stamps = authors.get_speech_timestamps(torch.from_numpy(audio), wrapper, sampling_rate=rate)
    assert vad.segments(audio) == [(s["start"], s["end"]) for s in stamps] != []


@given(st.lists(st.one_of(st.just(512), st.integers(0, 2000)), max_size=30))
def test_push_does_not_depend_on_the_cuts(vad, wrapper, speech, sizes):
    audio = speech[8000:48000]
    wanted = wrapper.audio_forward(torch.from_numpy(audio), 16000)[0].numpy()[:-1]
    vad.reset()
    got = [vad.push(piece) for piece in np.split(audio, np.cumsum(sizes, dtype=int))]
    np.testing.assert_allclose(np.concatenate(got), wanted, atol=1e-4, rtol=0)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.sampled_from([0.0, 0.34, 0.35, 0.4, 0.5, 1.0]), st.integers(1, 10))),
    st.integers(0, 511),
    st.sampled_from([0, 30, 200]),
)
def test_segments_equal_the_authors_to_the_sample(runs, missing, pad_ms):
    probabilities = [value for value, count in runs for _ in range(count)]
    length = max(0, 512 * len(probabilities) - missing)
    stamps = authors.get_speech_timestamps_from_probs(
        probabilities, audio_length_samples=length, speech_pad_ms=pad_ms
    )
    wanted = [(stamp["start"], stamp["end"]) for stamp in stamps]
    assert ax.find_segments(probabilities, length, pad_ms=pad_ms) == wanted


@pytest.mark.parametrize("length", [0, 1, 511, 512, 513, 128 * 512, 128 * 512 + 1])
def test_one_probability_a_chunk(length, vad, speech):
    assert vad.probabilities(speech[:length]).shape == (-(-length // 512),)


def test_whole_recordings_leave_the_live_stream_alone(vad, speech):
    vad.reset()
    first = vad.push(speech[:20000])
    wanted = vad.probabilities(speech[:40960])
    got = np.concatenate([first, vad.push(speech[20000:40960])])
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_push_keeps_no_memory(vad, speech):
    tracemalloc.start()
    for _ in range(3):
        vad.push(speech.copy())
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 100_000


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.ones(600, np.int16), "int16"),
        (np.full(600, 3000.0), "32768"),
        (np.r_[np.zeros(600), np.nan], "NaN or Inf at sample 600"),
        (np.zeros((600, 2)), "mono"),
    ],
)
def test_audio_that_would_be_misread_is_refused(samples, message, vad, speech):
    vad.push(speech[:20000])
    before = vad.snapshot()
    for method in (vad.push, vad.probabilities, vad.segments):
        with pytest.raises(ax.AudioError, match=message):
            method(samples)
    np.testing.assert_equal(vad.snapshot(), before)


@pytest.mark.parametrize("name", ["op18_ifless", "16k_sequence", "openvino_16k", "v3.1"])
def test_other_files_are_as_right_fast_as_slow(name, speech):
    path = fetched(f"silero_vad_{name}")
    fast, slow = ax.SileroVad(path), ax.SileroVad(path, fast=False)
    wanted = slow.probabilities(speech)
    assert 0.6 < np.mean(wanted > 0.5) < 0.9
    np.testing.assert_allclose(fast.probabilities(speech), wanted, atol=1e-4)
    np.testing.assert_allclose(fast.push(speech), wanted[:-1], atol=1e-4)


@pytest.mark.parametrize("name", ["half", "16k_op15", "openvino_16k"])
def test_a_file_without_8_khz_says_so(name):
    with pytest.raises(ax.InputError, match="only at 16000 Hz"):
        ax.SileroVad(ax.model_path(f"silero_vad_{name}"), sample_rate=8000)


def test_another_kind_of_model_is_refused():
    with pytest.raises(ax.InputError, match="does not look like a Silero"):
        ax.SileroVad(ax.data_path("denoiser") / "denoiser.onnx")
