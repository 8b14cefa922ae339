"""Faults in shapes and numbers, on graphs other than those in cases/."""

import numpy as np
import pytest

import audionnx as ax
from helpers import parse
from tools.diagnose.checks import assert_indexed
from tools.diagnose.zoo import FAULTS, audio, build, clip, floats, named, nested, noise


def answer(found):
    return found.kind, found.failing_node, found.origin, found.nearest_length


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_traced_with_unnamed_nodes(name):
    fault = FAULTS[name]
    before = fault.model.SerializeToString()
    found = ax.diagnose(fault.model, fault.feeds)
    assert answer(found) == (fault.kind, fault.failing, fault.origin, fault.nearest)
    assert found.certain
    assert found.trail[0].name == fault.origin
    assert fault.failing in (None, found.trail[-1].name)
    assert fault.model.SerializeToString() == before
    assert_indexed(found)


@pytest.mark.parametrize(
    ("name", "runtime", "wrap"),
    [
        ("skip connection", "onnxruntime", True),
        ("baked frame count", "tract", False),
        ("unknown phoneme", "tract", False),  # aborts
        ("unknown speaker", "openvino", False),  # raises nothing
        ("three convolutions", "openvino", True),
    ],
)
def test_other_runtimes_and_subgraphs_give_the_same_answer(name, runtime, wrap):
    fault = FAULTS[name]
    model, feeds = named(fault.model), fault.feeds
    if wrap:  # OpenVINO refuses branches of different ranks
        model, feeds = nested(model, rank=3), feeds | {"go": np.array(True)}
    found = ax.diagnose(model, feeds, runtime)
    origin = fault.origin if fault.origin in feeds else f"/{fault.origin}"
    assert answer(found) == (fault.kind, f"/{fault.failing}", origin, fault.nearest)


def test_the_nearest_length_is_the_edge_in_the_real_runtime():
    fault = FAULTS["dilated convolution"]
    assert ax.run(fault.model, clip(fault.nearest))["y"].shape == (1, 8, 1)
    with pytest.raises(ax.RuntimeFailure):
        ax.run(fault.model, clip(fault.nearest - 1))


def test_of_several_failing_nodes_the_runtimes_own_is_reported():
    model = named(
        audio(
            "q = Reshape(f, s)  k = Reshape(f, t)  y = MatMul(q, k)",
            "int64[4] s = {1, 2, 4, 49}, int64[3] t = {2, 49, 4}",
        )
    )
    found = ax.diagnose(model, clip(200))
    assert f"Name:'{found.failing_node}'" in found.message
    assert found.origin == {"/q": "s", "/k": "t"}[found.failing_node]


def test_a_fault_on_a_late_turn_of_a_loop():
    model = build(
        """(int64[N] ids) => (float[] y) <bool go = {1}> {
        n = Size(ids)
        y = Loop(n, go) <body = turn (int64 i, bool c) => (bool d, float[] e) {
            d = Identity(c)  id = Gather(ids, i)  e = Gather(table, id) }> }""",
        table=(10, 4),
    )
    assert answer(ax.diagnose(model, {"ids": np.array([1, 2, 30, 4])})) == (
        "index",
        "e",
        "ids",
        None,
    )


def test_an_empty_result_is_a_fault():
    model = audio("y = Slice(f, a, b, t)", "int64[1] a = {20}, int64[1] b = {-5}, int64[1] t = {2}")
    assert answer(ax.diagnose(model, clip(100))) == ("too_short", None, "x", 216)


def test_a_value_that_no_rule_knows_is_found_by_experiment():
    model = build("(int64[3] x, int64[1] k) => (int64[3] y) { y = Div(x, k) }")
    found = ax.diagnose(model, {"x": np.arange(3), "k": np.array([0])})
    assert answer(found) == ("wrong_value", "y", "k", None)


def test_what_it_does_not_know_it_does_not_claim():
    model = build("(float[2, 3] x) => (float[] y) { y = Det(x) }")
    found = ax.diagnose(model, {"x": noise(2, 3)})
    assert (found.kind, found.failing_node, found.origin) == ("unknown", "y", None)
    assert not found.certain
    assert "not certain" in str(found)
    assert "float32 [2, 3]" in found.evidence[0]


def test_masked_infinities_are_no_fault():
    model = audio(
        "l = Log(f)  positive = Greater(f, z)  safe = Where(positive, l, z)  y = Add(safe, mask)",
        "float z = {0}",
        mask=floats(*[[0]] * 7, [-np.inf]),
    )
    assert ax.diagnose(model, clip(100)).ok


@pytest.mark.parametrize("runtime", ax.RUNTIMES)
def test_a_pool_wider_than_its_input_is_too_short_though_nothing_is_raised(runtime):
    model = build("""(float[1, 1, N] x) => (float[] y) {
        y = AveragePool <kernel_shape = [400], strides = [160]> (x) }""")
    found = ax.diagnose(model, {"x": noise(1, 1, 300)}, runtime)
    assert answer(found) == ("too_short", "y", "x", 400)


@pytest.mark.parametrize("option", ["ceil_mode = 1", "pads = [50, 50]", 'auto_pad = "SAME_UPPER"'])
def test_a_pool_may_ask_to_overhang(option):
    model = build(f"""(float[1, 1, N] x) => (float[] y) {{
        y = MaxPool <kernel_shape = [400], strides = [160], {option}> (x) }}""")
    assert ax.diagnose(model, {"x": noise(1, 1, 300)}).ok


@pytest.mark.parametrize(("length", "certain"), [(3200, False), (1630, True)])
def test_of_two_baked_sizes_the_doubt_is_admitted(length, certain):
    model = build(
        "(float[1, N] x) => (float[] y) <int64[3] s = {1, 10, 160}> { y = Reshape(x, s) }"
    )
    found = ax.diagnose(model, {"x": noise(1, length)})
    assert (found.kind, found.origin, found.certain) == ("baked_size", "s", certain)
    assert f"The size {160 if certain else 10} is baked" in found.cause


def test_a_pool_is_not_blamed_when_rounding_it_up_only_moves_the_bad_lengths():
    model = parse("""g (float[1, 1, n] audio) => (float[] y) <float[3] twice = {1, 1, 2}> {
        [frame] frames = AveragePool <kernel_shape = [160], strides = [160]> (audio)
        [down] half = MaxPool <kernel_shape = [2], strides = [2]> (frames)
        [up] whole = Resize(half, "", twice)
        [skip] y = Concat <axis = 1> (whole, frames)
    }""")
    found = ax.diagnose(model, {"audio": np.ones((1, 1, 500), np.float32)})
    assert (found.kind, found.origin) == ("branches", "down")
