"""The separator's snippet. TensorFlow gets a process of its own, away from PyTorch's libraries."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import audionnx as ax
from helpers import ROOT, snippet


def test_a_separator_is_written_only_if_it_matches_tensorflow(tmp_path):
    folders = os.pathsep.join(str(ROOT / name) for name in ("tests", "utils"))
    command, env = [sys.executable, __file__, tmp_path], os.environ | {"PYTHONPATH": folders}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["mono.onnx"]


def convert_one_right_and_one_wrong(folder):
    code = snippet("convert_separator")
    tf, sound = code.tf, ax.load_audio(ax.data_path("speech.flac"))[None, 16_000:25_001]
    clips = [sound[:, :4000], sound[:, :7777]]
    kernel = tf.Variable(np.random.default_rng(0).normal(0, 0.3, (3, 201, 201)), dtype=tf.float32)

    def two_masks(magnitude):  # they add up to 1, so the stems must add up to the input
        mask = tf.sigmoid(tf.nn.conv1d(magnitude, kernel, 1, "SAME"))
        return {"a": mask, "b": 1 - mask}

    def per_patch(magnitude):  # tf2onnx rounds this division the wrong way
        frames = tf.shape(magnitude)[1]
        return {"a": tf.ones_like(magnitude) / tf.cast(-(-frames // 8), tf.float32)}

    code.convert_separator(two_masks, 400, 160, clips, folder / "mono.onnx")
    a, b = onnxruntime.InferenceSession(folder / "mono.onnx").run(None, {"waveform": sound})
    assert np.allclose(a + b, sound, atol=1e-5) and not np.allclose(a, b, atol=1e-3)
    with pytest.raises(AssertionError):
        code.convert_separator(per_patch, 400, 160, clips, folder / "control.onnx")


if __name__ == "__main__":
    convert_one_right_and_one_wrong(Path(sys.argv[1]))
