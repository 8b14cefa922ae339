"""The breakpoint, replay, the reproducer, the command and the drawing."""

import json

import matplotlib.pyplot as plt
import numpy as np
import onnx
import pytest

import audionnx as ax
from audionnx.cli import main
from audionnx.core.inputs import load_feeds
from audionnx.show.trail import trail
from audionnx.tools.diagnose.capture import break_at, replay
from audionnx.tools.diagnose.reduce import reproducer
from audionnx.tools.diagnose.result import Diagnosis, Hop
from audionnx.verify.tracer import Tracer
from tools.diagnose.zoo import FAULTS, build, floats, named, nested, noise

LOOPS = build(
    """(float[4, 2] x) => (float[] last, float[] rows, float[] total, float[] sums)
    <int64 n = {3}, bool go = {1}, float[2] zero = {0, 0}> {
    last, rows = Loop(n, go, x)
      <body = turn (int64 i, bool c, float[4, 2] a) => (bool d, float[4, 2] b, float[4, 2] r) {
        d = Identity(c)  b = Add(a, x)  r = Neg(b) }>
    total, sums = Scan(zero, x) <num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1],
      body = row (float[2] s, float[2] v) => (float[2] t, float[2] u) { t = Add(s, v)  u = Abs(t) }>
    }"""
)


def test_stepping_through_loops_matches_the_runtime():
    feeds = {"x": noise(4, 2)}
    with Tracer(LOOPS) as tracer:
        stepped = tracer.trace(feeds).outputs
    for name, wanted in ax.run(LOOPS, feeds).items():
        np.testing.assert_array_equal(stepped[name], wanted, strict=True)


def test_a_breakpoint_sees_each_turn_of_a_loop():
    x = noise(4, 2)
    stop = break_at(LOOPS, {"x": x}, "b", visit=1)
    assert (stop.op, stop.visits, stop.error) == ("Add", 3, None)
    np.testing.assert_allclose(stop.inputs["a"], 2 * x)
    np.testing.assert_allclose(stop.outputs["b"], 3 * x)
    whole = break_at(LOOPS, {"x": x}, "last")
    assert (whole.visits, whole.outputs["rows"].shape) == (1, (3, 4, 2))


def test_a_breakpoint_on_a_failing_node_and_on_one_never_reached():
    fault = FAULTS["baked frame count"]
    model, feeds = nested(named(fault.model)), fault.feeds | {"go": np.array(True)}
    stop = break_at(model, feeds, "/y")
    assert stop.inputs["s"].tolist() == [1, 49, 2, 4]
    assert stop.inputs["t"].shape == (1, 79, 8)
    assert not stop.outputs
    assert "cannot be reshaped" in str(stop)
    with pytest.raises(ax.InputError, match="branch that is not taken"):
        break_at(model, feeds | {"go": np.array(False)}, "/y")
    with pytest.raises(ax.InputError, match="no node called '/yy'"):
        break_at(model, feeds, "/yy")


def test_a_node_in_a_local_function_keeps_its_name():
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 17, "own": 1]>
        g (float[2] x) => (float[2] y) { y = own.Root(x) }
        <domain: "own", opset_import: ["": 17]> Root (a) => (b) { [root] b = Sqrt(a) }"""
    )
    assert ax.diagnose(model, {"x": floats(1, -1)}).origin == "root"


def test_replay_repeats_the_noise_in_any_runtime():
    model = build("(float[N] x) => (float[] y) { n = RandomNormalLike(x)  y = Add(x, n) }")
    fixed, feeds = replay(model, {"x": noise(500)})
    assert 0.8 < feeds["noise_0"].std() < 1.2
    for runtime in ("onnxruntime", "tract"):
        np.testing.assert_array_equal(
            ax.run(fixed, feeds, runtime)["y"], feeds["x"] + feeds["noise_0"]
        )


def test_a_reproducer_is_small_fails_alike_and_replaces_nothing(tmp_path):
    fault = FAULTS["skip connection"]
    model, feeds = nested(fault.model), fault.feeds | {"go": np.array(True)}
    small = reproducer(model, feeds, tmp_path / "report")
    assert (small.nodes, small.original_nodes) == (1, 7)
    with pytest.raises(ax.RuntimeFailure, match="mismatched dimensions of 49 and 50"):
        ax.run(small.model, load_feeds(small.inputs))
    with pytest.raises(FileExistsError):
        reproducer(model, feeds, tmp_path / "report")
    with pytest.raises(ax.InputError, match="nothing to reproduce"):
        reproducer(fault.model, {"x": noise(1, 1, 399)}, tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_the_doctor_command(tmp_path, capsys):
    fault, model, inputs = FAULTS["unknown phoneme"], tmp_path / "m.onnx", tmp_path / "x.npz"
    ax.save_model(fault.model, model)
    np.savez(inputs, **fault.feeds)
    folder = tmp_path / "report"
    arguments = ["--inputs", str(inputs), "--json", "--reproducer", str(folder)]
    assert main(["doctor", str(model), *arguments]) == 1
    found = json.loads(capsys.readouterr().out)
    assert (found["format"], found["ok"], found["origin"]) == (1, False, "ids")
    assert found["trail"][0]["shape"] == [1, 4]
    assert sorted(path.name for path in folder.iterdir()) == ["inputs.npz", "model.onnx"]
    assert main(["doctor", str(model)]) == 0
    assert "made up" in capsys.readouterr().out
    assert main(["doctor", str(tmp_path / "absent.onnx")]) == 1
    assert main(["doctor", str(model), "--inputs", str(model)]) == 2
    assert "not an .npz" in capsys.readouterr().err


def test_a_models_text_stays_text():
    name = "<img src=x> $\\bad{$ \x1b[2J"
    hops = [Hop(name, "Abs", "float32", (1,), "nan")] * 60
    found = Diagnosis("unknown", name, name, name, name, hops, "run", message=name)
    assert "<img" not in found._repr_markdown_()
    assert "\x1b" not in str(found)
    trail(found)
    plt.gcf().canvas.draw()
    assert "20 more" in [text.get_text() for text in plt.gca().texts]
    plt.close()
