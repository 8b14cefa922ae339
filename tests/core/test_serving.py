import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import audionnx as ax
from audionnx.core import vad as vad_module


@pytest.fixture(scope="module")
def vad():
    return ax.SileroVad(fast=False)


@pytest.fixture(scope="module")
def pool(vad):
    return ax.StreamPool(vad.model)


@given(st.lists(st.tuples(st.sets(st.integers(0, 3)), st.integers(0, 9)), max_size=20))
def test_callers_come_and_go_without_touching_each_other(vad, pool, speech, rounds):
    audio = [speech[16000 * (caller + 1) :][: 20 * 512] for caller in range(4)]
    chunks = [ax.split_chunks(clip, 512, 64) for clip in audio]
    wanted, done = list(map(vad.probabilities, audio)), {}
    for caller in pool.callers:
        pool.leave(caller)
    for ready, leaver in rounds:
        for caller in ready - done.keys():
            pool.join(caller)
            done[caller] = 0
        for caller, got in pool.step({c: {"input": chunks[c][done[c]]} for c in ready}).items():
            assert got["output"].item() == pytest.approx(wanted[caller][done[caller]], abs=1e-5)
            done[caller] += 1
        if done.pop(leaver, None) is not None:
            pool.leave(leaver)


def test_one_bad_caller_advances_nobody(pool, vad, speech):
    chunk = ax.split_chunks(speech[16000:16512], 512, 64)[0]
    pool.join("good")
    pool.join("bad")
    with pytest.raises(ax.InputError, match=r"Caller 'bad'.*NaN"):
        pool.step({"good": {"input": chunk}, "bad": {"input": chunk * np.nan}})
    with pytest.raises(ax.InputError, match="has not joined"):
        pool.step({"stranger": {"input": chunk}})
    got = pool.step({"good": {"input": chunk}})["good"]["output"]
    assert got.item() == pytest.approx(vad.probabilities(chunk[0, 64:])[0], abs=1e-5)


def test_a_second_start_prepares_nothing_and_damage_is_mended(speech, tmp_path, monkeypatch):
    path = ax.model_path("silero_vad")
    monkeypatch.setenv("AUDIONNX_CACHE", str(tmp_path))
    wanted = ax.SileroVad(path).probabilities(speech)
    with monkeypatch.context() as patch:
        patch.setattr(vad_module, "Session", None)  # preparing would need it
        assert np.array_equal(ax.SileroVad(path).probabilities(speech), wanted)
    entries = list((tmp_path / "prepared").iterdir())
    assert len(entries) == 3
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:500_000] + bytes(100) + entry.read_bytes()[500_100:])
    assert np.array_equal(ax.SileroVad(path).probabilities(speech), wanted)
