"""Faults that show before a run, and faults of the runtime itself."""

import numpy as np
import onnx
import pytest

import audionnx as ax
from helpers import fetched, parse
from tools.diagnose.checks import assert_indexed
from tools.diagnose.zoo import build, nested, noise


@pytest.mark.parametrize(
    ("runtime", "listed"),
    [
        ("onnxruntime", ["Atan for float64", "Foo", "Bar"]),
        ("tract", ["Foo", "Bar"]),
        ("openvino", ["Foo", "Bar"]),
    ],
)
def test_missing_operators_are_all_listed_at_once(runtime, listed):
    text = "(double[3] x) => (float[] y) { a = Atan(x)  b = Foo(a)  c = Abs(b)  y = Bar(c) }"
    found = ax.diagnose(build(text), runtime=runtime)
    assert found.kind == "missing_operator"
    assert all(name in found.cause for name in listed)
    assert "Abs" not in found.cause


def test_a_missing_operator_inside_a_subgraph():
    found = ax.diagnose(nested(build("(float[3] x) => (float[] y) { a = Foo(x)  y = Abs(a) }")))
    assert (found.kind, found.failing_node, found.origin) == ("missing_operator", "a", "a")


def test_one_wrong_annotation_is_blamed_on_its_node():
    model = build(
        "(float[1, 8] x) => (float[] y) <float[1, 8] a, float[1, 9] b>"
        " { a = Abs(x)  b = Sin(a)  y = Neg(b) }"
    )
    found = ax.diagnose(model, runtime="tract")
    assert (found.kind, found.origin, found.failing_node) == ("stale_shapes", "b", "b")
    tolerated = ax.diagnose(model)
    assert tolerated.ok
    assert "'b' is stale" in tolerated.evidence[0]


def test_an_optimiser_that_changes_the_result_is_named():
    model = build(
        "(int64[3] x, int64[3] z) => (int64[3] y) <int64 one = {1}>"
        " { a = Div(one, x)  b = Mul(a, z)  y = Neg(b) }"
    )
    feeds = {"x": np.array([2, 3, 4]), "z": np.array([20, 30, 40])}
    found = ax.diagnose(model, feeds)
    assert (found.stage, found.kind, found.failing_node) == ("result", "optimiser", "b")
    assert "['DivMulFusion']" in found.fix
    assert ax.diagnose(model, feeds, options={"disabled_optimizers": ["DivMulFusion"]}).ok


def test_a_silently_wrong_runtime_is_narrowed_to_the_node():
    model = build("(float[2, 16, 1] x) => (float[] y) { a = DFT<onesided=1>(x)  y = Abs(a) }")
    found = ax.diagnose(model, {"x": noise(2, 16, 1)}, "openvino")
    assert (found.kind, found.origin) == ("wrong_result", "a")
    assert found.notebook.startswith("14")


def test_a_crash_is_narrowed_to_a_node_inside_a_subgraph():
    model = nested(
        build(
            "(float[3, 4] x) => (float[] y) <int64 one = {1}, float k = {2}>"
            " { s = Shape(x)  n = Gather(s, one)  p = Pow(k, n)  y = ReduceSum<keepdims=0>(p) }"
        )
    )
    found = ax.diagnose(model, {"x": noise(3, 4), "go": np.array(True)}, "tract")
    assert (found.kind, found.failing_node) == ("crash", "p")


def test_a_hang_is_traced_to_the_trip_count():
    model = build(
        """(float[1] x, int64 n) => (float[1] y) <bool go = {1}> {
        y = Loop(n, go, x) <body = turn (int64 i, bool c, float[1] a) => (bool d, float[1] e) {
            d = Identity(c)  e = Sin(a) }> }"""
    )
    found = ax.diagnose(model, {"x": noise(1), "n": np.array(10**12)}, timeout=2)
    assert (found.kind, found.failing_node, found.origin) == ("hang", "y", "n")
    assert_indexed(found)


@pytest.mark.parametrize(
    "text",
    [
        "(float[3] x) => (float[3] y) { a = Add(x, y)  y = Abs(a) }",
        "(float[3] x) => (float[3] y) { y = Abs<foo=1>(x) }",
        "() => (float[] y) <float[2] a = {1, 2}, float[3] b = {1, 2, 3}> { y = Add(a, b) }",
    ],
)
def test_an_invalid_graph_is_not_blamed_on_made_up_feeds(text):
    found = ax.diagnose(build(text))
    assert (found.stage, found.kind) == ("load", "invalid_graph")
    assert "made-up" not in found.cause


def test_a_refusal_is_not_blamed_on_feeds_that_the_runtime_never_saw():
    model = build(
        "(float[1, 1, N] x) => (float[] y) <int64[5] z = {0, 0, 0, 0, 0}>"
        " { c = Conv(x, w)  n = Shape<start=2>(c)  p = Concat<axis=0>(z, n)  y = Pad(c, p) }",
        w=(1, 1, 9),
    )
    found = ax.diagnose(model, {"x": noise(1, 1, 4)}, "tract")
    assert (found.kind, found.failing_node) == ("refused", "y")
    assert "too short" in found.evidence[-1]


def test_silero_needs_facts_in_tract_and_the_fix_is_spelled_out():
    found = ax.diagnose(onnx.load(fetched("silero_vad")), runtime="tract")
    assert (found.kind, found.origin) == ("needs_facts", "input")
    assert "values={'sr': 16000}" in found.fix
    assert_indexed(found)


@pytest.mark.parametrize(
    "arguments", [{"runtime": "burn"}, {"timeout": 0}, {"options": {"no_such": 1}}, {"feeds": [1]}]
)
def test_a_mistake_in_the_call_is_an_error_and_not_a_diagnosis(arguments):
    with pytest.raises(ax.InputError):
        ax.diagnose(build("(float[3] x) => (float[3] y) { y = Abs(x) }"), **arguments)


def test_a_refusal_is_traced_to_the_node_that_the_runtime_got_wrong():
    path = ax.data_path("denoiser") / "frame_denoiser.onnx"
    operators = {node.name: node.op_type for node in ax.load_model(path).graph.node}
    found = ax.diagnose(path, runtime="openvino")
    assert (operators[found.origin], operators[found.failing_node]) == ("DFT", "MatMul")
    assert [hop.op for hop in found.trail] == ["DFT", "Pow", "ReduceSum", "Unsqueeze", "MatMul"]


def test_a_refusal_that_a_rule_cures_names_the_rule():
    model = parse("g (float[1, 3] x) => (float[] y) { [drop] y = Squeeze(x) }", 11)
    found = ax.diagnose(model, runtime="tract")
    assert (found.kind, found.origin, found.certain) == ("refused", "drop", True)
    assert "audionnx.rewrite" in found.fix and "Squeeze of every axis" in found.fix
