import json
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays

import audionnx as ax
from audionnx.tools.ports.examples import install_node_port
from audionnx.tools.ports.json_files import decode_tensor, encode_tensor
from helpers import ROOT, parse, unavailable

MODEL = ax.model_path("silero_vad_op18_ifless")
VERSION_1 = ROOT / "tests" / "fixtures" / "vectors_v1.json"


@pytest.fixture(scope="module")
def vectors(speech):
    noise = np.random.default_rng(0).normal(0, 0.1, 5120)
    clips = {"speech": speech[16000:21120], "noise": noise, "silence": np.zeros(5120)}
    cases = {name: ax.split_chunks(clip, 512, 64) for name, clip in clips.items()}
    return ax.record_vectors(MODEL, cases, constants={"sr": 16000}, context={"input": 64})


def port(vectors, reset=False, start=0):
    stream, results = ax.Stream(MODEL, constants={"sr": 16000}, trusted=True), {}
    for name, case in vectors.cases.items():
        results[name] = []
        for index, turn in enumerate(case.chunks):
            if reset or not index:
                stream.reset()
            results[name].append(stream.step({"input": turn.inputs["input"][:, start:]}))
    return results


@given(arrays(np.float32, 50))
def test_float32_survives_json_exactly(array):
    back = decode_tensor(json.loads(json.dumps(encode_tensor(array), allow_nan=False)))
    np.testing.assert_array_equal(back, array, strict=True)
    assert np.array_equal(np.signbit(back[array == 0]), np.signbit(array[array == 0]))


def test_the_checker_names_the_first_difference(vectors):
    assert ax.check_port(vectors, port(vectors)).ok
    found = ax.check_port(vectors, port(vectors, reset=True))
    assert (found.case, found.chunk, found.tensor) == ("speech", 1, "output")
    found = ax.check_port(vectors, port(vectors, start=64))
    assert (found.case, found.chunk, found.tensor) == ("speech", 0, "output")


def test_saying_nothing_does_not_pass(vectors):
    results = port(vectors)
    assert not ax.check_port(vectors, {}).ok
    assert ax.check_port(vectors, results | {"noise": results["noise"][:4]}).chunk == 4
    for chunk in ({}, {"output": [[np.nan]]}, results["noise"][0] | {"stateN": [0]}):
        assert ax.check_port(vectors, results | {"noise": [chunk] * 10}).case == "noise"


def test_version_1_still_opens():
    old = ax.load_vectors(VERSION_1, MODEL)
    assert (old.state, old.context) == ({"state": "stateN"}, {"input": 64})
    assert ax.check_port(old, port(old)).ok


def test_files_are_replaced_only_on_request(vectors, tmp_path):
    for save in (
        lambda **k: vectors.save(tmp_path / "v.json", **k),
        lambda **k: vectors.save_npz(tmp_path, **k),
    ):
        save()
        with pytest.raises(FileExistsError):
            save()
        save(overwrite=True)
    assert (
        ax.load_vectors(tmp_path / "v.json", ax.load_model(MODEL)).checksum() == vectors.checksum()
    )
    bundle = np.load(tmp_path / "speech.npz")
    assert len(bundle) == 10 * 5
    assert np.array_equal(bundle["turn_3/stateN"], bundle["turn_4/state"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-100], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace("[0.0, ", "[0.5, ", 1), "checksum"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer format"),
        (lambda text: text.replace("audionnx-vectors", "other"), "holds 'other'"),
    ],
)
def test_wrong_files_are_refused(change, message, tmp_path):
    (tmp_path / "v.json").write_text(change(VERSION_1.read_text()))
    with pytest.raises(ax.InputError, match=message):
        ax.load_vectors(tmp_path / "v.json")


def test_another_model_s_vectors_are_refused():
    with pytest.raises(ax.InputError, match="another model"):
        ax.load_vectors(VERSION_1, ax.model_path("silero_vad"))


def test_a_stated_context_must_be_true(speech):
    cases = {"speech": speech[16000:17152].reshape(2, 1, 576)}
    with pytest.raises(ax.InputError, match="previous 64 samples"):
        ax.record_vectors(MODEL, cases, constants={"sr": 16000}, context={"input": 64})


def test_the_node_port_passes(vectors, tmp_path):
    if not shutil.which("node"):
        unavailable("Node.js is not installed")
    vectors.save(tmp_path / "v.json")
    command = ["node", install_node_port(), MODEL, tmp_path / "v.json", tmp_path / "results.json"]
    subprocess.run(command, check=True)
    found = ax.check_port(tmp_path / "v.json", tmp_path / "results.json")
    assert found.ok and found.detail.startswith("60 tensors")


def test_the_inventory_reaches_into_subgraphs(tmp_path):
    found = ax.inventory(MODEL, supported=["Conv", "Relu"])
    found.save(tmp_path / "inventory.json")
    nodes = json.loads((tmp_path / "inventory.json").read_text())["nodes"]
    top = onnx.load(MODEL).graph.node
    inside = [node for outer in top for a in outer.attribute for node in a.g.node]
    assert len(nodes) == len(top) + len(inside)
    assert any(node["inside"] and node["attributes"].get("strides") == [128] for node in nodes)
    assert found.missing["If"] == 1 and "Conv" not in found.missing


def test_the_inventory_is_strict_json_whatever_the_attributes(tmp_path):
    model = parse("g (float[1] x) => (float[1] y) { y = Elu <alpha = inf> (x) }")
    ax.inventory(model).save(tmp_path / "inventory.json")
    assert '"alpha": "Infinity"' in (tmp_path / "inventory.json").read_text()


def test_state_is_checked_under_either_name_and_slips_are_explained():
    model = parse(
        "g (float[2] x, float[2] h) => (float[2] y, float[2] n) { y = Neg(x) n = Abs(x) }"
    )
    x, state = np.float32([1, 2]), {"h": "n"}
    recorded = ax.record_vectors(model, {"a": [x]}, state=state)
    assert ax.check_port(recorded, {"a": [{"y": -x, "h": x}]}).ok
    assert ax.check_port(recorded, {"a": [{"y": -x, "h": 0 * x}]}).tensor == "h"
    for results in ([{"y": -x}], {"a": [-x]}):
        with pytest.raises(ax.InputError, match="for each chunk"):
            ax.check_port(recorded, results)
    with pytest.raises(ax.InputError, match="list of chunks"):
        ax.record_vectors(model, {"a": {"x": x}}, state=state)
    with pytest.raises(ax.InputError, match="name its input"):
        ax.record_vectors(model, {"a": [x]}, state=state, context=1)


@pytest.mark.parametrize("name", [None, "", 7])
def test_a_case_with_no_name_is_refused(tmp_path, name):
    content = json.loads(ax.data_path("silero_vectors.json").read_text())
    content["cases"][0]["name"] = name
    (tmp_path / "vectors.json").write_text(json.dumps(content))
    with pytest.raises(ax.InputError, match="has no name"):
        ax.check_port(tmp_path / "vectors.json", {"speech": []})
