"""The folder that `audionnx repair` writes works alone, and its script can fail."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
import soxr

import audionnx as ax
from audionnx.cli import main
from audionnx.tools.ports.json_files import encode_tensor
from audionnx.tools.repair.result import SCRIPT
from helpers import fetched, parse

SPEECH = str(ax.data_path("speech.flac"))
ALONE = "import runpy, sys; sys.modules['audionnx'] = None; del sys.argv[0]; "
ALONE += "runpy.run_path(sys.argv[0], run_name='__main__')"
CHUNKS = ["--chunk", "512", "--context", "64"]


def script(folder, *arguments):
    command = [sys.executable, "-c", ALONE, folder / "run_model.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def repair(model, runtime, folder, *flags):
    return main(
        ["repair", str(model), "--runtime", runtime, "--out", str(folder), *map(str, flags)]
    )


@pytest.fixture(scope="module")
def authors(speech):
    import torch
    from silero_vad import load_silero_vad

    model, samples = load_silero_vad(), torch.from_numpy(speech)
    return model.audio_forward(samples[None], 16000).numpy().ravel()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("silero")
    flags = ["--audio", SPEECH, *CHUNKS, "--value", "sr=16000"]
    assert repair(fetched("silero_vad"), "tract", folder, *flags) == 0
    return folder


@pytest.mark.parametrize(
    ("name", "runtime", "flags"),
    [
        ("silero_vad", "openvino", ["--value", "sr=16000"]),
        ("silero_vad_16k_op15", "tract", ["--value", "sr=16000"]),
        ("silero_vad_op18_ifless", "tract", ["--value", "sr=16000"]),
        ("silero_vad_16k_sequence", "openvino", ["--sample-rate", "16000"]),
    ],
)
def test_silero_gives_its_authors_probabilities(authors, tmp_path, name, runtime, flags):
    assert repair(fetched(name), runtime, tmp_path, *CHUNKS, *flags) == 0
    assert script(tmp_path, SPEECH, tmp_path / "results.npz").returncode == 0
    (got,) = np.load(tmp_path / "results.npz").values()
    np.testing.assert_allclose(got.ravel(), authors, atol=1e-4)


def test_a_stereo_recording_at_another_rate(folder, speech, authors, tmp_path):
    wide = soxr.resample(speech, 16000, 44100)
    soundfile.write(tmp_path / "é.wav", np.stack([1.5 * wide, 0.5 * wide], 1), 44100, "FLOAT")
    assert script(folder, tmp_path / "é.wav", tmp_path / "out.npz").returncode == 0
    got = np.load(tmp_path / "out.npz")["output"].ravel()
    assert np.abs(got - authors).mean() < 0.01


def test_the_vectors_come_from_the_original_and_catch_a_damaged_model(folder, tmp_path):
    ax.load_vectors(folder / "vectors.json", fetched("silero_vad"))
    assert "gives the original model's outputs" in script(folder).stdout
    damaged = shutil.copytree(folder, tmp_path / "damaged")
    model = onnx.load(damaged / "model.onnx")
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Abs"
    onnx.save(model, damaged / "model.onnx")
    assert "Not equal to tolerance" in script(damaged).stderr


def test_nothing_is_overwritten(folder, tmp_path, capsys):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert repair(fetched("silero_vad"), "tract", folder) == 2
    assert "Choose another folder" in capsys.readouterr().err
    assert "exists" in script(folder, SPEECH, folder / "inputs.npz").stderr
    assert "Cannot use" in script(folder, folder / "README.md", tmp_path / "out.npz").stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_features_stream_from_json_and_npz(tmp_path):
    model = parse("""g (float[1, 3] x, float[1, 3] state) => (float[1, 3] file, float[1, 3] next) {
        next = Add(x, state)  ["<b>[x](y)"] file = Neg(next) }""")
    ax.save_model(model, tmp_path / "sum.onnx")
    frames = np.arange(12, dtype=np.float32).reshape(4, 1, 3)
    (tmp_path / "x.json").write_text(json.dumps([{"x": encode_tensor(x)} for x in frames]))
    np.savez(tmp_path / "x.npz", x=frames)
    for kind in ("json", "npz"):
        out = tmp_path / kind
        flags = ["--inputs", tmp_path / f"x.{kind}", "--state", "state=next"]
        assert repair(tmp_path / "sum.onnx", "tract", out, *flags) == 0
        assert script(out, tmp_path / "x.npz", out / "results.npz").returncode == 0
        np.testing.assert_array_equal(np.load(out / "results.npz")["file"], -frames.cumsum(0))
    assert "Pass an .npz" in script(out, SPEECH, tmp_path / "never.npz").stderr


def test_a_guess_is_repeated_by_the_script(tmp_path):
    assert repair(fetched("silero_vad_openvino_16k"), "tract", tmp_path, "--audio", SPEECH) == 3
    assert "Assumed: " in script(tmp_path).stderr
    assert "**Assumed:**" in (tmp_path / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "content",
    [
        "{",
        '{"x": [1, 2]}',
        '{"x": {"dtype": "int64", "shape": [1], "data": [0.5]}}',
        '{"x": {"dtype": "float32", "shape": [3], "data": [0.5]}}',
    ],
)
def test_malformed_json_is_refused(tmp_path, capsys, content):
    (tmp_path / "x.json").write_text(content)
    assert repair(fetched("gtcrn"), "tract", tmp_path, "--inputs", tmp_path / "x.json") == 2
    assert "does not hold feeds" in capsys.readouterr().err


NEGATE = "g (float[1, N] x) => (float[1, N] y) { y = Neg(x) }"


@pytest.fixture(scope="module")
def negating(speech):
    return ax.repair(parse(NEGATE), "onnxruntime", audio=speech[20_000:24_000], sample_rate=8000)


@pytest.mark.parametrize("name", ["wide.flac", "cut.wav", "joined.mp3"])
def test_the_script_reads_what_load_audio_reads(negating, speech, tmp_path, name):
    soundfile.write(path := tmp_path / name, np.stack([speech[:48_000]] * 2, 1), 44_100)
    if name == "cut.wav":
        path.write_bytes(path.read_bytes()[:100_001])
    if name == "joined.mp3":
        soundfile.write(tmp_path / "more.mp3", speech[:48_000], 32_000)
        path.write_bytes(path.read_bytes() + (tmp_path / "more.mp3").read_bytes())
    assert script(negating.save(tmp_path / "out"), path, tmp_path / "y.npz").returncode == 0
    got = np.load(tmp_path / "y.npz")["y"].ravel()
    np.testing.assert_array_equal(got, -ax.load_audio(path, 8000))


@pytest.mark.parametrize(
    ("name", "samples", "words"),
    [
        ("a.wav", np.float32([0, 9000]), "32768"),
        ("a.wav", np.float32([0, np.nan]), "NaN"),
        ("a.npz", np.float32([0, 9000]), "32768"),
        ("a.npz", np.int16([0, 9]), "32768"),
        ("a.npz", np.float32([0, np.nan]), "NaN"),
    ],
)
def test_the_script_refuses_samples_that_would_be_misread(negating, tmp_path, name, samples, words):
    np.savez(tmp_path / "a.npz", x=samples[None])
    soundfile.write(tmp_path / "a.wav", samples, 8000, "FLOAT")
    done = script(negating.save(tmp_path / "out"), tmp_path / name, tmp_path / "y.npz")
    assert done.stderr.startswith("Cannot use") and words in done.stderr
    assert not (tmp_path / "y.npz").exists()


def test_feeds_verify_the_model_but_give_its_script_no_rate(speech, tmp_path):
    result = ax.repair(parse(NEGATE), "onnxruntime", {"x": speech[None, 20_000:24_000]})
    assert result.verified
    folder = result.save(tmp_path / "out")
    assert "--sample-rate" in script(folder, SPEECH, tmp_path / "y.npz").stderr
    assert script(folder, folder / "inputs.npz", tmp_path / "y.npz").returncode == 0


@pytest.mark.parametrize("moves", [0, 3])
def test_an_interrupted_save_leaves_nothing(negating, tmp_path, monkeypatch, moves):
    def rename(source, target):
        if len(os.listdir(target.parent)) == moves:
            raise KeyboardInterrupt
        os.rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename)
        negating.save(tmp_path / "out")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert (negating.save(tmp_path / "out") / "model.onnx").exists()


def test_an_unwritable_place_is_found_before_the_work(negating, tmp_path, capsys):
    (tmp_path / "file").touch()
    assert repair(tmp_path / "absent.onnx", "tract", tmp_path / "file" / "out") == 2
    assert "Cannot write in" in capsys.readouterr().err
    done = script(negating.save(tmp_path / "out"), SPEECH, tmp_path / "file" / "y.npz")
    assert done.stderr.startswith("Cannot write")


def test_the_readme_names_the_source(folder):
    digest = ax.load_vectors(folder / "vectors.json").model_sha256
    readme = (folder / "README.md").read_text(encoding="utf-8")
    assert f"from silero_vad.onnx (SHA-256 {digest})" in readme


def test_the_script_turns_telemetry_off(tmp_path):
    shutil.copy(SCRIPT, tmp_path)
    keys = ["format", "state"]
    (tmp_path / "settings.json").write_text(json.dumps(dict.fromkeys(keys)))
    np.savez(tmp_path / "inputs.npz")
    code = f"""import os, runpy, sys; runpy.run_path({SCRIPT.name!r})
assert not {{"onnxruntime", "openvino"}} & sys.modules.keys()
assert os.environ["ORT_DISABLE_TELEMETRY"] == os.environ["OPENVINO_TELEMETRY_OPTOUT"] == "1"
"""
    env = {key: value for key, value in os.environ.items() if "TELEMETRY" not in key}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, check=True)
