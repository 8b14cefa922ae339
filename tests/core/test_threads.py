"""Each class is safe to share between threads, or refuses the second."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import audionnx as ax
from helpers import fetched


@pytest.fixture
def together():
    """Run jobs on four threads that switch as often as they can."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as threads:
        yield lambda work, jobs: list(threads.map(work, jobs))
    sys.setswitchinterval(usual)


def test_threads_that_share_a_vad_get_their_own_probabilities(speech, together):
    vad, clips = ax.SileroVad(fetched("silero_vad")), [speech[n * 9000 :] for n in range(8)]
    for got, clip in zip(together(vad.probabilities, clips), clips, strict=True):
        np.testing.assert_array_equal(got, vad.probabilities(clip))


def test_threads_that_share_a_pool_get_their_own_outputs(speech, together):
    pool = ax.StreamPool(ax.SileroVad(fetched("silero_vad")).model)

    def call(caller):
        pool.join(caller)
        chunks = ax.split_chunks(speech[caller * 40_000 :][:50_000], 512, 64)
        steps = [pool.step({caller: {"input": chunk}})[caller]["output"] for chunk in chunks]
        pool.leave(caller)
        return steps

    np.testing.assert_array_equal(together(call, range(8)), [*map(call, range(8))])


def test_a_live_stream_refuses_a_second_thread_and_goes_on(speech):
    inside, refused = threading.Event(), threading.Event()

    def slow(spectra):
        inside.set()
        refused.wait(60)
        return spectra

    stft = ax.StreamingStft(slow)
    with ThreadPoolExecutor(1) as other:
        first = other.submit(stft.push, speech[20_000:24_000])
        inside.wait(60)
        with pytest.raises(ax.InputError, match="Two threads"):
            stft.push(speech[:512])
        refused.set()
    whole = np.concatenate([first.result(), stft.flush()])
    np.testing.assert_allclose(whole, speech[20_000:24_000], atol=1e-6)


def test_push_refuses_a_second_thread(together):
    class Slow:
        def __array__(self, **_):
            with pytest.raises(ax.InputError, match="Two threads"):
                together(vad.push, [np.zeros(512, "f")])
            return np.zeros(512, "f")

    vad = ax.SileroVad(fetched("silero_vad"))
    assert len(vad.push(Slow())) == 1
