"""onnxruntime-web as a runtime, and the folder that `repair` saves for it."""

import json
import os
import signal
import subprocess

import numpy as np
import psutil
import pytest
import soundfile

import audionnx as ax
from decoders import exported, memory_of
from helpers import needs_node, parse

WEB = "onnxruntime-web"
RUNNING_SUM = """g (float[1, 320] audio, float[1, 1] state)
    => (float[1, 1] y, float[1, 1] state_out) <float half = {0.5}, float end = {160}> {
    zero = Sub(half, half)  ramp = Range(zero, end, half)  weights = Sin(ramp)
    weighted = Mul(audio, weights)  total = ReduceSum(weighted)  kept = Mul(state, half)
    state_out = Add(kept, total)  y = Tanh(state_out) }"""


@pytest.fixture(autouse=True, scope="module")
def packages():
    return needs_node() / "node_modules"


def too_new(text):
    model = parse(text)
    model.ir_version, model.opset_import[0].version = 14, 27
    return model


def node(folder, *words):
    command = ["node", "--preserve-symlinks", "run_model.mjs", *map(str, words)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def saved(result, folder, packages):
    assert result.verified, result
    (result.save(folder) / "node_modules").symlink_to(packages)
    return folder


def test_every_type_and_odd_shapes_come_back_exactly():
    arrays = {
        "float": np.float32([[1, np.nan], [-np.inf, 3]]).T,
        "double": np.array(1 / 3),
        "float16": np.float16([0.1, -2]),
        "int64": np.array([2**62 + 1]),
        "bool": np.array([True, False, True]),
        "int8": np.zeros((0, 3), np.int8),
    }
    ends = [", ".join(f"{t}[] {end}_{t}" for t in arrays) for end in "xy"]
    body = " ".join(f"y_{t} = Identity(x_{t})" for t in arrays)
    with ax.Session(parse(f"g ({ends[0]}) => ({ends[1]}) {{ {body} }}"), WEB) as session:
        outputs = session.run({f"x_{t}": array for t, array in arrays.items()})
    for name, array in arrays.items():
        np.testing.assert_array_equal(outputs[f"y_{name}"], array, strict=True)


def test_a_stream_carries_state_and_outlives_its_node_process():
    model, chunks = parse(RUNNING_SUM), np.random.default_rng(0).random((4, 1, 320), np.float32)
    web, python = ax.Stream(model, WEB, trusted=True), ax.Stream(model)
    for index, chunk in enumerate(chunks):
        if index == 2:  # as Ctrl-C does
            for child in (c for c in psutil.Process().children() if c.name().startswith("node")):
                child.send_signal(signal.SIGKILL)
                os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        got, wanted = web.step({"audio": chunk}), python.step({"audio": chunk})
        np.testing.assert_allclose(got["y"], wanted["y"], atol=1e-5)


def test_diagnose_names_the_versions_that_only_the_web_refuses():
    model, feeds = too_new(RUNNING_SUM), {"audio": [[1.0] * 320], "state": [[0.0]]}
    ax.run(model, feeds)
    found = ax.diagnose(model, feeds, WEB)
    assert "IR version 14" in found.cause and "opset 27" in found.cause


def test_neither_build_of_onnx_runtime_confirms_the_other():
    model = parse("g (float[N] x) => (float[N] y) { y = Tanh(x) }")
    found = ax.compare(model, {"x": [0.5, -2.0]}, ["onnxruntime", WEB])
    assert found.agree and all("confirmed by onnx.reference" in r.check.against for r in found.rows)


def test_without_node_the_error_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ax.RuntimeFailure, match=r"nodejs\.org") as caught:
        ax.Session(parse(RUNNING_SUM), WEB, fresh=True).load()
    assert caught.value.kind == "missing"


@pytest.fixture(scope="module")
def folder(speech, packages, tmp_path_factory):
    about = {"audio": speech[24_000:28_000], "chunk": 256, "context": 64, "sample_rate": 16000}
    result = ax.repair(too_new(RUNNING_SUM), WEB, **about)
    assert result.model.ir_version <= 13
    return saved(result, tmp_path_factory.mktemp("web") / "folder", packages)


def test_the_folders_script_streams_a_recording_as_python_does(folder, speech, tmp_path):
    clip = speech[30_000:31_000]  # the last chunk is not full
    soundfile.write(tmp_path / "a.wav", np.stack([clip, clip], 1), 16000, "PCM_24", format="WAVEX")
    assert node(folder, tmp_path / "a.wav", tmp_path / "a.json").returncode == 0
    got = [call["y"]["data"][0] for call in json.loads((tmp_path / "a.json").read_bytes())]
    stream, padded = ax.Stream(parse(RUNNING_SUM)), np.pad(clip, (64, 24))
    calls = [{"audio": padded[None, at : at + 320]} for at in range(0, 1000, 256)]
    wanted = [stream.step(call)["y"].item() for call in calls]
    np.testing.assert_allclose(got, wanted, atol=1e-5)

    assert "exists" in node(folder, tmp_path / "a.wav", tmp_path / "a.json").stderr
    soundfile.write(tmp_path / "b.wav", clip, 8000)
    assert "8000 Hz" in node(folder, tmp_path / "b.wav", tmp_path / "b.json").stderr


def test_the_folders_own_check_passes_and_can_fail(folder):
    assert "gives the original model's outputs" in node(folder).stdout
    right = (settings := folder / "settings.json").read_text()
    settings.write_text(json.dumps(json.loads(right) | {"state": {"state": "y"}}))
    wrong = node(folder)
    settings.write_text(right)
    assert wrong.returncode == 1 and "should be" in wrong.stderr


def test_a_folder_for_float16_and_integers_takes_calls_as_json(packages, tmp_path):
    model = parse("""g (float16[4] x, int64[2] at) => (float16[2] y) { y = Gather(x, at) }""")
    feeds = {"x": np.float16([0.1, -3e-6, 6e4, 1]), "at": np.array([1, 2])}
    folder = saved(ax.repair(model, WEB, feeds), tmp_path / "folder", packages)
    assert node(folder, "inputs.json", "results.json").returncode == 0
    (call,) = json.loads((folder / "results.json").read_bytes())
    assert call["y"]["data"] == feeds["x"][1:3].tolist()


def test_a_merged_decoders_folder_carries_its_caches(packages, tmp_path):
    result = ax.repair(exported().merged, WEB, {"tokens": [[1, 2, 3]], "memory": memory_of(6)})
    folder = saved(result, tmp_path / "folder", packages)
    assert "gives the original model's outputs" in node(folder).stdout
    settings = json.loads((folder / "settings.json").read_text())
    state, (one, other) = settings["state"], settings["kept"][:2]
    state[one], state[other] = state[other], state[one]
    (folder / "settings.json").write_text(json.dumps(settings))
    assert "should be" in node(folder).stderr
