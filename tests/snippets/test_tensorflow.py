"""The recipe for a frozen graph. TensorFlow gets a process of its own, away from PyTorch."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import audionnx as ax
from helpers import ROOT, snippet


def test_a_frozen_graph_is_written_only_if_it_matches_tensorflow(tmp_path):
    folders = os.pathsep.join(str(ROOT / name) for name in ("tests", "utils"))
    command, env = [sys.executable, __file__, tmp_path], os.environ | {"PYTHONPATH": folders}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.pb"]


def write_frozen_graph(tf, path):
    """A TensorFlow 1 graph with two masks that add up to 1, so the stems add up to the input."""
    with tf.Graph().as_default() as graph:
        waveform = tf.compat.v1.placeholder(tf.float32, [1, None], name="waveform")
        padded = tf.pad(waveform, [[0, 0], [512, 0]])
        spectrum = tf.signal.stft(padded, 512, 128, pad_end=True)
        kernel = np.float32(np.random.default_rng(0).normal(0, 0.02, (3, 257, 257)))
        mask = tf.sigmoid(tf.nn.conv1d(tf.abs(spectrum), kernel, 1, "SAME"))
        for name, share in {"a": mask, "b": 1 - mask}.items():
            signal = tf.signal.inverse_stft(spectrum * tf.cast(share, tf.complex64), 512, 128)
            tf.identity(signal[:, 512 : 512 + tf.shape(waveform)[1]] * (2 / 3), name=name)
    path.write_bytes(graph.as_graph_def().SerializeToString())


def convert_one_right_and_one_wrong(folder):
    code, pb, target = snippet("convert_frozen_graph"), folder / "model.pb", folder / "model.onnx"
    sound = ax.load_audio(ax.data_path("speech.flac"))[None, 16_000:25_001]
    cases = [{"waveform:0": clip} for clip in (sound[:, :4096], sound[:, :7777], 0 * sound)]
    write_frozen_graph(code.tf, pb)
    copied = code.convert_frozen_graph(pb, ["waveform:0"], ["a:0", "b:0"])
    model = ax.rewrite(copied, "onnxruntime").model

    code.save_if_it_matches(model, pb, cases, target)
    a, b = ax.run(target, {"waveform:0": sound}).values()
    assert np.allclose(a + b, sound, atol=1e-5) and not np.allclose(a, b, atol=1e-3)
    lost_frame = ax.apply_rules(copied, "complex_pairs").model
    with pytest.raises(ValueError, match="differs from TensorFlow"):
        code.save_if_it_matches(lost_frame, pb, cases, folder / "wrong.onnx")
    with pytest.raises(ValueError, match="at least one case"):
        code.save_if_it_matches(model, pb, [], folder / "unchecked.onnx")
    with pytest.raises(FileExistsError):
        code.save_if_it_matches(model, pb, cases[:1], target)


if __name__ == "__main__":
    convert_one_right_and_one_wrong(Path(sys.argv[1]))
