"""The files in fixtures/, which release 0.1 saved, still open."""

import numpy as np
import pytest

import audionnx as ax
from helpers import ROOT, fetched

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture(scope="module")
def fixed_silero():
    shapes = {"input": [1, 576], "state": [2, 1, 128]}
    return ax.fix_inputs(fetched("silero_vad"), shapes, {"sr": 16000})


@pytest.mark.filterwarnings("ignore:.*prepared")
def test_state_of_a_model_that_is_now_prepared_differently(fixed_silero, speech):
    chunks = [{"input": chunk} for chunk in ax.split_chunks(speech[16000:], 512, 64)[:21]]
    whole, resumed = ax.Stream(fixed_silero), ax.Stream(fixed_silero)
    *_, wanted = map(whole.step, chunks)
    resumed.load(FIXTURES / "fixed_silero_state_0_1.npz")
    np.testing.assert_allclose(resumed.step(chunks[20])["output"], wanted["output"], atol=1e-5)


def test_state_of_the_detector(speech):
    whole, resumed = ax.SileroVad(), ax.SileroVad()
    whole.push(speech[16000:26000])
    resumed.load(FIXTURES / "vad_state_0_1.npz")
    wanted, got = (vad.push(speech[26000:40000]) for vad in (whole, resumed))
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_vectors_of_a_model_that_is_now_prepared_differently(fixed_silero):
    path = FIXTURES / "fixed_silero_vectors_0_1.json"
    assert len(ax.load_vectors(path, fixed_silero).cases["speech"].chunks) == 2
    other = ax.fix_inputs(fetched("silero_vad_half"), {"input": [1, 576], "state": [2, 1, 128]})
    with pytest.raises(ax.InputError, match="another model"):
        ax.load_vectors(path, other)
