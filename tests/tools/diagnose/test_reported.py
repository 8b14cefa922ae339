"""Public bug reports, rebuilt as small graphs in reported/. Their answers are model-labelled."""

import json
from pathlib import Path

import numpy as np
import pytest

import audionnx as ax
from audionnx.cli import main
from audionnx.core.inputs import load_feeds
from helpers import case_file, parse
from tools.diagnose.checks import assert_indexed, release

CASES = Path(__file__).with_name("reported")
# Padding or cutting the audio, or cropping a branch, cures these as well.
CURED_TWICE = {"avgpool_ceil_lost", "cache_guessed_size"}


@pytest.mark.parametrize("case", sorted(CASES.iterdir()), ids=lambda path: path.name)
def test_the_failing_node_the_origin_and_the_cause_are_right(case):
    label = json.loads((case / "case.json").read_text())
    feeds = load_feeds(case / "inputs.npz")
    found = ax.diagnose(case_file(case / "model.onnx"), feeds, release(label["runtime"]))
    assert not found.ok
    assert label["origin"] in (None, found.origin)
    assert label["failing_node"] in (None, found.failing_node)
    said = f"{found.cause} {found.fix}".lower()
    assert any(word.lower() in said for word in label.get("mentions_one_of") or [""])
    assert found.tested
    assert bool(found.candidates) == (case.name in CURED_TWICE) != found.certain
    assert_indexed(found)


def test_a_series_is_examined_at_the_call_that_fails():
    model = parse("g (float[N] x) => (float[N] y) { [log] y = Log(x) }")
    found = ax.diagnose(model, [{"x": np.float32([1, 2])}, {"x": np.float32([1, -2])}])
    assert found.origin == "log" and "call 1 of 2" in str(found)


def test_doctor_has_an_exit_code_for_undecided(tmp_path, capsys):
    model = parse("""g (float[N] x) => (float[N] y) <int64 axis = {0}, float k = {1e6}> {
        a = Tanh(x)  b = CumSum(a, axis)  c = Mul(b, k)  y = Sin(c) }""")
    ax.save_model(model, tmp_path / "model.onnx")
    data = np.random.default_rng(0).random(4000).tolist()
    tensor = {"dtype": "float32", "shape": [4000], "data": data}
    (tmp_path / "feeds.json").write_text(json.dumps({"x": tensor}), encoding="utf-8-sig")
    arguments = [str(tmp_path / "model.onnx"), "--inputs", str(tmp_path / "feeds.json"), "--json"]
    assert main(["doctor", *arguments, "--runtime", "openvino"]) == 3
    printed = json.loads(capsys.readouterr().out)
    assert (printed["ok"], printed["kind"], printed["certain"]) == (False, "undecided", False)
