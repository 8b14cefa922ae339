"""CMVN files as each toolkit writes them, and sherpa-onnx's settings, held to torchaudio."""

import json
import struct

import numpy as np
import onnx
import pytest
import torch
import torchaudio

import audionnx as ax
from audionnx.core.runtimes import RUNTIMES
from audionnx.tools.features.cmvn import load_cmvn
from helpers import parse

FRAMES = np.random.default_rng(0).normal(np.linspace(8, 14, 40), 3, (500, 40))
MEAN, DEVIATION = FRAMES.mean(0), FRAMES.std(0)
STATS = np.array([[*FRAMES.sum(0), len(FRAMES)], [*(FRAMES**2).sum(0), 0]])


def words(numbers):
    return " ".join(f"{number:.7g}" for number in numbers)


def binary(letter, dtype):
    header = b"\0B" + letter + b"M " + struct.pack("<bibi", 4, 2, 4, 41)
    return header + STATS.astype(dtype).tobytes()


TEXT = f" [\n  {words(STATS[0])} \n  {words(STATS[1])} ]\n"
WENET = json.dumps({"mean_stat": [*STATS[0, :-1]], "var_stat": [*STATS[1, :-1]], "frame_num": 500})
FUNASR = f"""<Nnet>\n<Splice> 40 40\n[ 0 ]\n<AddShift> 40 40\n<LearnRateCoef> 0 [ {words(-MEAN)} ]
<Rescale> 40 40\n<LearnRateCoef> 0 [ {words(1 / DEVIATION)} ]\n</Nnet>\n"""
GOOD = {
    "text": TEXT.encode(),
    "text in an archive": f"global {TEXT}".encode(),
    "text from Windows": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "doubles": binary(b"D", "<f8"),
    "floats in an archive": b"global " + binary(b"F", "<f4"),
    "WeNet": WENET.encode("utf-8-sig"),
    "FunASR": FUNASR.encode(),
}
BAD = {
    "empty": b"",
    "cut text": TEXT[:300].encode(),
    "cut binary": binary(b"D", "<f8")[:-8],
    "speakers": f"a {TEXT}b {TEXT}".encode(),
    "no frames": WENET.replace(": 500", ": 0").encode(),
    "other JSON": b'{"mean": [1]}',
    "no scale": FUNASR.partition("<Rescale>")[0].encode(),
    "means and not sums": f"[ {words(MEAN)}\n{words(DEVIATION)} ]".encode(),
}


@pytest.mark.parametrize("form", GOOD)
def test_every_form_gives_the_same_statistics(form, tmp_path):
    (tmp_path / "cmvn").write_bytes(GOOD[form])
    np.testing.assert_allclose(load_cmvn(tmp_path / "cmvn", 40), [MEAN, 1 / DEVIATION], 1e-4)
    with pytest.raises(ax.InputError, match="40 means, but the model takes 80"):
        load_cmvn(tmp_path / "cmvn", 80)


def test_numbers_that_repeat_for_stacked_frames_count_once(tmp_path):
    stacked = FUNASR
    for numbers in (-MEAN, 1 / DEVIATION):
        stacked = stacked.replace(words(numbers), words(np.tile(numbers, 7)))
    (tmp_path / "am.mvn").write_text(stacked)
    np.testing.assert_allclose(load_cmvn(tmp_path / "am.mvn", 40), [MEAN, 1 / DEVIATION], 1e-4)
    with pytest.raises(ax.InputError, match="280 means"):
        load_cmvn(tmp_path / "am.mvn", 20)


@pytest.mark.parametrize("form", BAD)
def test_a_damaged_file_is_refused(form, tmp_path):
    (tmp_path / "cmvn").write_bytes(BAD[form])
    with pytest.raises(ax.InputError, match="Cannot read cmvn"):
        load_cmvn(tmp_path / "cmvn", 40)


def torch_sherpa(audio, gain=1):
    settings = {"num_mel_bins": 40, "snip_edges": False, "high_freq": -400}
    samples = torch.from_numpy(audio)[None] * gain
    return torchaudio.compliance.kaldi.fbank(samples, **settings).numpy()[None]


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_sherpa_onnx_settings(runtime, speech):
    with ax.Session(ax.kaldi_fbank(40, sherpa_onnx=True), runtime) as session:
        for length in (400, 559, 560, 16079, 16080):
            audio = speech[20000 : 20000 + length]
            assert ax.snr(torch_sherpa(audio), session.run({"audio": audio[None]})["features"]) > 90


@pytest.mark.parametrize(("frames", "gain"), [("t", 1), ("100", 32768)])
def test_repair_applies_the_file_once(frames, gain, speech, tmp_path):
    (path := tmp_path / "global_cmvn").write_text(WENET)
    model = parse(f"g (float[1, {frames}, 40] x) => (float[1, t, 40] y) {{ y = Neg(x) }}")
    model.metadata_props.add(key="normalize_samples", value="1" if gain == 1 else "0")
    audio = speech[20000:36000]
    arguments = {"audio": audio, "features": "sherpa-onnx", "cmvn": path, "sample_rate": 16000}
    result = ax.repair(model, "tract", **arguments)
    got = ax.run(result.model, {"audio": audio[None]}, "tract")["y"]
    assert result.verified and ax.snr((MEAN - torch_sherpa(audio, gain)) / DEVIATION, got) > 80

    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(MEAN), "mean"))
    with pytest.raises(ax.InputError, match="already holds"):
        ax.repair(model, "tract", **arguments)
