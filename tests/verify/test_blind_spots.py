"""Feeds and models on which a check could pass without having seen anything."""

import numpy as np
import pytest

import audionnx as ax
from helpers import parse

NOISE = np.random.default_rng(0).standard_normal((1, 2, 100)).astype(np.float32)
# tract divides this pool by its size, with no error.
POOL = "g (float[1, 2, 100] x) => (float[1, 2, 1] y) { y = GlobalLpPool(x) }"


@pytest.mark.parametrize("given", [[], ["x"], ["x", "cache"]])
def test_repair_carries_state_whether_or_not_the_feeds_hold_it(given):
    model = parse("""g (float[1, 2, 100] x, float[1, 2, 100] cache)
        => (float[1, 2, 100] y, float[1, 2, 100] new_cache) {
        pooled = GlobalLpPool(cache)  y = Add(x, pooled)  new_cache = Tanh(x) }""")
    feeds = {name: NOISE * (name == "x") for name in given}
    assert ax.repair(model, "tract", feeds or None).check.verdict == "differs"


def test_zeros_do_not_clear_a_fault():
    model, feeds = parse(POOL), {"x": 0 * NOISE}
    assert "a made-up signal" in str(ax.rewrite(model, "tract", feeds).check)
    assert ax.diagnose(model, feeds, "tract").kind == "wrong_result"
    assert ax.compare(model, feeds, ["onnxruntime", "tract"], repeats=0).undecided
    assert ax.rewrite(model, "onnxruntime", feeds).verified


@pytest.mark.parametrize(("threshold", "verdict"), [(1, "differs"), (1e6, "no reference")])
def test_a_detector_that_never_fires_is_not_verified(threshold, verdict):
    model = parse(f"""g (float[1, 2, 100] x) => (bool[1, 2, 1] y) <float k = {{{threshold}}}> {{
        pooled = GlobalLpPool(x)  y = Greater(pooled, k) }}""")
    assert ax.rewrite(model, "tract", {"x": NOISE / 100}).check.verdict == verdict


def test_nan_is_never_passed_over_in_silence():
    model = parse("g (float[N] x) => (float[N] y, int64[1] n) { y = Sqrt(x)  n = Shape(x) }")
    assert ax.rewrite(model, "openvino", {"x": -abs(NOISE.ravel())}).check.undecided
    result = ax.repair(model, "openvino", {"x": NOISE.ravel()})
    assert not result.verified and "of 'y' is NaN" in str(result)


def test_a_dynamic_axis_that_takes_one_size_is_reported():
    model = parse("g (float[N] x) => (float[2, 100] y) <int64[2] s = {2, 100}> {y = Reshape(x, s)}")
    assert "declared dynamic" in str(ax.diagnose(model, {"x": NOISE.ravel()}))


def test_onnx_runtime_does_not_confirm_its_own_operator():
    model = parse("g (float[1, 2, N] x) => (float[1, 2, N] y) { y = com.microsoft.QuickGelu(x) }")
    model.opset_import.add(domain="com.microsoft", version=1)
    assert "onnx.reference" not in str(ax.rewrite(model, "onnxruntime", {"x": NOISE}).check)


def test_a_backward_slice_from_before_the_start_survives_folding():
    model = parse("""g (float[N] x) => (float[M] y) <float[4] a = {1, 2, 3, 4},
        int64[1] s = {-9}, int64[1] e = {-20}, int64[1] axis = {0}, int64[1] step = {-1}> {
        c = Slice(a, s, e, axis, step)  y = Mul(x, c) }""")
    assert ax.run(ax.fix_inputs(model, {"x": [1]}), {"x": [3.0]})["y"].tolist() == [3]
