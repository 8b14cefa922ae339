"""More than one change cures these failures. The one that explains the mismatch must win."""

import re

import numpy as np
import pytest

import audionnx as ax
from helpers import fetched
from tools.diagnose.zoo import audio, build, clip, noise

# The faulty node is always called `bad`. Each case names the bystander whose change cures too.
UPSTREAM = {
    "a wrong stride, and a constant that could be stretched": (
        build(
            """(float[1, 1, 400] x) => (float[] y) {
            bad = Conv<strides=[4]>(x, w)  r = Relu(bad)  y = Add(r, positions) }""",
            w=(8, 1, 8), positions=(1, 8, 50),
        ),
        clip(400), "positions",
    ),
    "lost padding, and a target shape that could be edited": (
        build(
            """(float[1, 1, 64] x) => (float[] y) <int64[2] target = {1, 512}> {
            bad = Conv(x, w)  r = Relu(bad)  y = Reshape(r, target) }""",
            w=(8, 1, 5),
        ),
        clip(64), "target",
    ),
    "lost padding, and a length that could be lied about": (
        build(
            """(float[1, 1, N] x, int64[1] lengths) => (float[] y) <int64 z = {0}, int64 k = {1}> {
            bad = Conv(x, w)  n = ReduceMax<keepdims=0>(lengths)  r = Range(z, n, k)
            mask = Cast<to=1>(r)  y = Mul(bad, mask) }""",
            w=(8, 1, 5),
        ),
        clip(90) | {"lengths": np.array([90])}, "lengths",
    ),
    "a crop of one frame too many, and a mask that could be cut": (
        build(
            """(float[1, 1, N] x, float[1, 1, M] mask) => (float[] y)
            <int64[1] z = {0}, int64[1] end = {-2}, int64[1] time = {2}> {
            c = Conv<pads=[2, 2]>(x, w)  bad = Slice(c, z, end, time)  y = Mul(bad, mask) }""",
            w=(8, 1, 4),
        ),
        clip(90) | {"mask": noise(1, 1, 90)}, "mask",
    ),
    "a wrong axis, and a feed that could be resized": (
        build(
            """(float[1, 4, T] x, float[1, 4] gain) => (float[] y) <int64[1] axis = {1}> {
            bad = Unsqueeze(gain, axis)  y = Mul(x, bad) }"""
        ),
        {"x": noise(1, 4, 30), "gain": noise(1, 4)}, None,
    ),
    "a wrong Transpose, and weights that could be stretched": (
        audio("bad = Transpose<perm=[1, 0, 2]>(f)  y = MatMul(bad, head)", head=(8, 3)),
        clip(200), None,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", UPSTREAM)
def test_a_node_upstream_is_preferred_and_the_bystander_is_listed(name):
    model, feeds, bystander = UPSTREAM[name]
    found = ax.diagnose(model, feeds)
    assert (found.origin, found.failing_node) == ("bad", "y")
    assert found.tested
    if bystander:
        assert not found.certain
        assert any(repr(bystander) in line for line in found.candidates)


@pytest.mark.parametrize(
    ("samples", "frames"), [("N", "float[1, 8, 79] f"), ("640", "float[1, 8, T] f")]
)
def test_a_model_that_fails_at_its_own_length_is_not_too_long(samples, frames):
    model = build(
        f"""(float[1, 1, {samples}] x) => (float[] y)
        <int64[1] z = {{0}}, int64[1] time = {{2}}, {frames}> {{
        f = Conv<strides=[8]>(x, w)  n = Shape<start=2>(f)
        p = Slice(table, z, n, time)  y = Add(f, p) }}""",
        w=(8, 1, 16),
        table=(1, 8, 60),
    )
    found = ax.diagnose(model, clip(640))
    assert found.kind != "too_long" and "Split" not in found.fix
    assert not found.certain


def test_a_stride_that_would_just_fill_the_table_casts_doubt_on_too_long():
    model = build(
        """(float[1, 1, N] x) => (float[] y) <int64[1] z = {0}, int64[1] time = {2}> {
        bad = Conv<strides=[4]>(x, w)  n = Shape<start=2>(bad)
        p = Slice(table, z, n, time)  y = Add(bad, p) }""",
        w=(8, 1, 8),
        table=(1, 8, 50),
    )
    found = ax.diagnose(model, clip(400))
    assert not found.certain and "strides=[8]" in found.candidates[0]


def test_the_node_that_makes_a_negative_number_is_preferred_to_the_root():
    model = build(
        """(float[1, T] x) => (float[] y) <float floor = {0.1}> {
        power = Mul(x, x)  bad = Sub(power, floor)  y = Sqrt(bad) }"""
    )
    found = ax.diagnose(model, {"x": noise(1, 300)})
    assert (found.origin, found.certain) == ("bad", False)
    assert "'y'" in found.candidates[0]


def test_a_length_that_runs_only_by_broadcasting_is_no_cure():
    model = audio("bad = Conv<pads=[2, 2]>(f, v)  y = Add(f, bad)", v=(8, 8, 4))
    assert ax.run(model, clip(16))["y"].shape == (1, 8, 2)  # one frame meets two
    found = ax.diagnose(model, clip(100))
    assert (found.kind, found.origin, found.nearest_length) == ("branches", "bad", None)


def test_exchanged_feeds_are_not_blamed_on_the_features():
    model = build("(float[1, 33] a, float[1, 16] b) => (float[] y) { y = Concat<axis=1>(a, b) }")
    assert ax.diagnose(model, {"a": noise(1, 16), "b": noise(1, 33)}).fix == "Exchange them."


def test_silero_lacks_its_shapes_and_its_rate_in_tract():
    found = ax.diagnose(fetched("silero_vad"), runtime="tract")
    assert "input shapes" in found.cause and "sample rate ('sr')" in found.cause
    assert not re.search(r"\b(_d\d|n_\w|rewritten_)", str(found.as_dict()))


def test_axes_that_the_rewriter_names_keep_those_names_to_itself():
    model = build("(float[?, 3] a, float[?, 2] b) => (float[] y) { y = Concat<axis=1>(a, b) }")
    found = ax.diagnose(model, {"a": noise(2, 3), "b": noise(2, 2)}, "tract")
    assert found.kind == "needs_facts" and found.tested
    assert not re.search(r"\b(_d\d|n_\w|rewritten_)", str(found.as_dict()))


def test_a_report_holds_no_rust_backtrace(monkeypatch):
    monkeypatch.setenv("RUST_LIB_BACKTRACE", "1")
    found = ax.diagnose(build("(float[3] x) => (float[] y) { y = Foo(x) }"), runtime="tract")
    assert found.message and "backtrace" not in str(found.as_dict()).lower()
