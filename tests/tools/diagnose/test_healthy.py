"""Healthy models come out ok, and made-up feeds take the blame for their own failures."""

import numpy as np
import pytest

import audionnx as ax
from audionnx.core.inputs import plausible_feeds
from helpers import fetched
from tools.diagnose.zoo import FAULTS, build, noise


@pytest.mark.parametrize(
    ("name", "runtime"),
    [
        ("silero_vad", "onnxruntime"),
        ("silero_vad_v3.1", "onnxruntime"),
        ("silero_vad_op18_ifless", "openvino"),
        ("gtcrn", "onnxruntime"),
        ("dtln_model_1", "tract"),
    ],
)
def test_real_models_are_ok_on_the_first_made_up_feeds(name, runtime):
    found = ax.diagnose(fetched(name), runtime=runtime)
    assert (found.ok, found.stage, found.origin, found.made_up_feeds) == (True, None, None, True)
    (note,) = found.evidence
    assert "made up" in note


def test_silero_is_ok_on_speech_and_not_at_a_rate_that_it_lacks(speech):
    model = fetched("silero_vad")
    feeds = plausible_feeds(model) | {"input": speech[None, 16000:16576]}
    found = ax.diagnose(model, feeds)
    assert found.ok
    assert not found.made_up_feeds
    assert ax.diagnose(model, feeds | {"sr": 44100}).origin == "sr"


@pytest.mark.parametrize(
    ("body", "runtime"),
    [
        ("n = RandomNormalLike(x)  y = Add(x, n)", "onnxruntime"),
        ("n = RandomUniform<shape=[300]>()  y = Add(x, n)", "tract"),
    ],
)
def test_random_models_are_ok(body, runtime):
    model = build(
        f"(float[300] x) => (float[] y) <float half = {{0.5}}, bool on = {{1}}> {{ {body} }}"
    )
    assert ax.diagnose(model, {"x": noise(300)}, runtime).ok


@pytest.mark.parametrize("runtime", ax.RUNTIMES)
def test_no_runtime_is_blamed_for_being_more_exact_than_onnx_runtime(runtime):
    model = build(
        """(float[1, 4000, 1] x) => (float[] y) <int64 hop = {160}, int64[1] last = {3}> {
        s = STFT(x, hop, window)  q = Mul(s, s)  p = ReduceSum(q, last)  y = Log(p) }""",
        window=np.hanning(400).astype(np.float32),
    )
    x = np.sin(np.arange(4000) * 0.3, dtype=np.float32).reshape(1, -1, 1) + 1e-3 * noise(1, 4000, 1)
    found = ax.diagnose(model, {"x": x}, runtime)
    assert found.ok
    assert ("Fourier transform is inexact" in str(found)) == (runtime == "onnxruntime")


def test_a_length_that_only_made_up_feeds_get_wrong_is_no_fault():
    found = ax.diagnose(FAULTS["skip connection"].model)
    assert found.ok
    assert "The first made-up feeds failed" in found.evidence[-1]


def test_a_baked_size_is_a_fault_whatever_the_feeds():
    found = ax.diagnose(FAULTS["baked frame count"].model)
    assert (found.kind, found.origin, found.made_up_feeds) == ("baked_size", "c", True)


def test_a_failure_on_all_made_up_feeds_says_that_they_may_be_the_cause():
    model = build("(float[1, N] x) => (float[] y) { y = Acosh(x) }")
    found = ax.diagnose(model)
    assert not found.ok
    assert not found.certain
    assert "made-up feeds may be all that is wrong" in found.cause
    assert ax.diagnose(model, {"x": np.full((1, 9), 2, np.float32)}).ok
