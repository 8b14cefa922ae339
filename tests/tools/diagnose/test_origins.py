"""Faults that look like another, and whose origin is not where they show."""

import numpy as np
import pytest
from onnx import numpy_helper

import audionnx as ax
from helpers import parse


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


CASES = {
    "a first state for one recording": (
        """(float[T, B, 3] x) => (float[T, 1, B, 4] y) {
            y = GRU<hidden_size = 4>(x, w, r, "", "", h) }""",
        {"w": noise(1, 12, 3), "r": noise(1, 12, 4), "h": 0 * noise(1, 1, 4)},
        {"x": noise(5, 3, 3)},
        ("h", "batch size of 1"),
    ),
    "a class token for one recording": (
        "(float[B, T, 3] x) => (float[B, U, 3] y) { y = Concat<axis = 1>(token, x) }",
        {"token": noise(1, 1, 3)},
        {"x": noise(2, 9, 3)},
        ("token", "batch size of 1"),
    ),
    "swapped axes": (
        "(float[B, C, T] x) => (float[B, 4, U] y) { y = Conv(x, w) }",
        {"w": noise(4, 80, 3)},
        {"x": noise(1, 300, 80)},
        ("x", "Swap its axes 1 and 2"),
    ),
    "a stale shape that an optimiser trusts": (
        """(float[1, T] x) => (float[1, T] y) <float[1, 100] a> {
            a = Relu(x)  s = Shape<start = 1>(a)  n = Cast<to = 1>(s)  y = Div(a, n) }""",
        {},
        {"x": noise(1, 50)},
        ("x", "stale"),
    ),
    "a row that is all masked": (
        """(float[B, T] x, bool[B, T] keep) => (float[B, T] y) {
            s = Where(keep, x, lowest)  y = Softmax(s) }""",
        {"lowest": np.array(-np.inf, np.float32)},
        {"x": noise(2, 6), "keep": np.array([[True] * 6, [False] * 6])},
        ("keep", "masks every position"),
    ),
    "samples on the int16 scale": (
        "(float[1, T] x) => (float[1, T] y) { e = Exp(x)  y = Div(e, e) }",
        {},
        {"x": 3000 * noise(1, 800)},
        ("x", "32768"),
    ),
}


def built(text, weights):
    model = parse(f"g {text}")
    model.graph.initializer.extend(map(numpy_helper.from_array, weights.values(), weights))
    return model


@pytest.mark.parametrize("name", CASES)
def test_the_origin_is_what_must_change(name):
    text, weights, feeds, (origin, words) = CASES[name]
    found = ax.diagnose(built(text, weights), feeds)
    assert (found.origin, found.certain) == (origin, True)
    assert words in f"{found.cause} {found.fix}"


def test_a_feed_that_is_none_is_called_so():
    model = parse("g (int64[1] speaker) => (int64[1] y) { y = Neg(speaker) }")
    assert "is None" in ax.diagnose(model, {"speaker": None}).cause


def test_batch_normalization_in_training_mode_gets_a_note():
    text = """(float[1, 4, T] x) => (float[1, 4, T] y) {
        y, m, v = BatchNormalization<training_mode = 1>(x, a, a, a, a) }"""
    found = ax.diagnose(built(text, {"a": np.ones(4, np.float32)}), {"x": noise(1, 4, 50)})
    assert "training mode" in str(found)
