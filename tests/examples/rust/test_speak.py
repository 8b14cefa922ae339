"""`speak` on a tiny model with Piper's inputs. Notebook 23 holds a real voice to ONNX Runtime."""

import json

import numpy as np
import pytest
import soundfile

import audionnx as ax
from helpers import parse

VOICE = """g (int64[1, n] input, int64[1] input_lengths, float[3] scales) => (float[1, m] output)
    <float[4] table = {0.0, 0.25, -3.0, 3.0}, int64[1] zero = {0}> {
    sounds = Gather(table, input)
    row = Unsqueeze(scales, zero)
    output = Concat <axis = 1> (sounds, row)
}"""
SCALES = {"noise_scale": 0.5, "length_scale": 0.75, "noise_w": 0.125}


@pytest.fixture
def files(tmp_path):
    ax.save_model(parse(VOICE), tmp_path / "voice.onnx")
    config = {"audio": {"sample_rate": 22_050}, "inference": SCALES, "num_symbols": 4}
    (tmp_path / "voice.json").write_text(json.dumps(config))
    return tmp_path / "voice.onnx", tmp_path / "voice.json", tmp_path / "out.wav"


def test_ids_and_scales_reach_the_voice_and_loud_samples_clip(run, refusal, files):
    assert run("speak", *files, 1, "0, 2 3").returncode == 0
    assert "another name" in refusal("speak", *files, 0)
    audio, rate = soundfile.read(files[2])
    assert rate == 22_050
    np.testing.assert_allclose(audio, [0.25, 0, -1, 1, *SCALES.values()], atol=1e-4)


@pytest.mark.parametrize("word", ["4", "-1", "hello"])
def test_a_bad_id_is_refused(refusal, files, word):
    assert "not a phoneme id" in refusal("speak", *files, 1, word)
    assert not files[2].exists()


def test_bad_arguments_and_settings_are_refused(refusal, files):
    assert "usage" in refusal("speak", *files)
    files[1].write_text(files[1].read_text().replace("0.75", "1e20"))
    assert "length_scale" in refusal("speak", *files, 1)
