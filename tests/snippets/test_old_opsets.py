"""The snippet that converts a model to an older opset."""

import numpy as np
import onnx
import pytest

import audionnx as ax
from helpers import snippet

SOFTMAX = "g (float[1, 2, n] x) => (float[1, 2, n] y) { y = Softmax <axis = 1> (x) }"


def test_a_recent_file_gets_an_old_opset_and_ir_version(speech, tmp_path):
    convert, gru = snippet("convert_opset").convert_opset, ax.data_path("denoiser/denoiser.onnx")
    recent = onnx.version_converter.convert_version(onnx.load(gru), 23)
    recent.ir_version = 11
    onnx.save(recent, source := tmp_path / "recent.onnx")
    power = np.abs(np.fft.rfft(speech[16_000:21_120].reshape(1, 10, 512))) ** 2
    feeds = {"power": np.float32(power), "state": np.zeros((2, 1, 96), "f")}

    convert(source, target := tmp_path / "old.onnx", 17, [feeds])
    old = onnx.load(target)
    assert (old.opset_import[0].version, old.ir_version) == (17, 8)
    assert ax.snr(ax.run(gru, feeds)["mask"], ax.run(old, feeds)["mask"]) > 100
    with pytest.raises(FileExistsError):
        convert(source, target, 17, [feeds])


def test_a_conversion_that_changes_the_output_is_not_saved(tmp_path, monkeypatch):
    def overwrite_the_opset(model, opset):
        model.opset_import[0].version = opset
        return model

    monkeypatch.setattr(onnx.version_converter, "convert_version", overwrite_the_opset)
    convert, target = snippet("convert_opset").convert_opset, tmp_path / "old.onnx"
    onnx.save(ax.parse_model(SOFTMAX, 13), source := tmp_path / "softmax.onnx")
    with pytest.raises(AssertionError, match="Not equal"):
        convert(source, target, 11, [{"x": np.zeros((1, 2, 3), "f")}])
    with pytest.raises(ValueError, match="at least one call"):
        convert(source, target, 11, [])
    assert not target.exists()
