"""`vad` on each kind of Silero file. The reference is the original file in ONNX Runtime."""

import json

import numpy as np
import onnx
import pytest
import soundfile

import audionnx as ax
from helpers import fetched


@pytest.fixture
def check(run, tmp_path):
    def check(model, python, audio):
        ax.save_model(model, tmp_path / "model.onnx", overwrite=True)
        soundfile.write(tmp_path / "a.wav", audio, python.sample_rate, "FLOAT")
        done = run("vad", tmp_path / "model.onnx", tmp_path / "a.wav")
        assert done.returncode == 0, done.stderr
        found, segments = json.loads(done.stdout), python.segments(audio)
        np.testing.assert_allclose(found["probabilities"], python.probabilities(audio), atol=1e-4)
        assert segments and found["segments"] == list(map(list, segments))

    return check


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("silero_vad", 16_000),
        ("silero_vad", 8000),
        ("silero_vad_op18_ifless", 16_000),
        ("silero_vad_half", 16_000),
        ("silero_vad_16k_sequence", 16_000),
        ("silero_vad_v3.1", 16_000),
    ],
)
def test_each_file_with_its_inputs_and_outputs_in_any_order(check, name, rate):
    audio = ax.load_audio(ax.data_path("speech.flac"), rate)[: 13 * rate]
    # Noise makes the probability waver, which exercises both thresholds.
    audio += np.random.default_rng(0).normal(0, 2 * audio.std(), len(audio)).astype("f")
    python = ax.SileroVad(fetched(name), sample_rate=rate, fast=False)
    model = onnx.ModelProto.FromString(python.model.SerializeToString())
    check(model, python, audio)
    model.graph.input.reverse()
    check(model, python, audio)
    model.graph.output.reverse()
    check(model, python, audio)


def test_a_symbolic_batch(check, speech):
    shapes = {"input": ["batch", 576], "state": [2, "batch", 128]}
    model = ax.fix_inputs(fetched("silero_vad"), shapes, {"sr": 16_000})
    check(model, ax.SileroVad(fast=False), speech)


@pytest.mark.parametrize(
    "name", ["silero_vad", "silero_vad_op18_ifless", "silero_vad_half", "silero_vad_v3.1"]
)
def test_an_unfixed_file_is_told_how_to_be_fixed(refusal, name):
    assert "fix_inputs" in refusal("vad", fetched(name), "unread.wav")


@pytest.mark.parametrize("shape", [[1, 512], [2, 576]])
def test_a_shape_that_would_give_wrong_answers_is_refused(refusal, tmp_path, shape):
    model = ax.fix_inputs(fetched("silero_vad_op18_ifless"), {"input": shape}, {"sr": 16_000})
    ax.save_model(model, tmp_path / "model.onnx")
    assert "must be [1, 576]" in refusal("vad", tmp_path / "model.onnx", "unread.wav")


def test_another_kind_of_model_is_refused(refusal):
    for path in (fetched("dtln_model_1"), ax.data_path("denoiser") / "denoiser.onnx"):
        assert "Silero" in refusal("vad", path, "unread.wav")


def test_the_rate_that_was_bound_beats_the_guess_from_the_width(check, speech):
    model = ax.SileroVad(fetched("silero_vad_v3.1"), fast=False).model
    model.metadata_props.add(key="sample_rate", value="8000")
    with pytest.raises(ax.InputError, match="only at 8000"):
        ax.SileroVad(model)
    check(model, ax.SileroVad(model, sample_rate=8000, fast=False), speech[:100_000])
