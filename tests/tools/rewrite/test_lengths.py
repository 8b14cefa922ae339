"""The rules for lengths that tract cannot follow, each beside its near misses."""

import numpy as np
import pytest

import audionnx as ax
from helpers import parse


def noise(length):
    return np.random.default_rng(length).normal(size=(1, 2, length)).astype("f")


def assert_same(evaluate, original, rewritten, lengths):
    for x in map(noise, lengths):
        wanted, got = evaluate(original, x=x), evaluate(rewritten, "tract", x=x)
        np.testing.assert_allclose(got, wanted, atol=1e-3, strict=True)


def resize(scale, mode="linear", places="half_pixel", nearest="floor", declared="float[1, 2, T]"):
    return parse(f"""g ({declared} x) => ({declared.split("[")[0]}[1, 2, N] y)
        <float[3] scales = {{1, 1, {scale}}}> {{
        y = Resize <mode = "{mode}", coordinate_transformation_mode = "{places}",
                    nearest_mode = "{nearest}"> (x, "", scales) }}""")


@pytest.mark.parametrize(
    ("scale", "mode"), [*((s, "linear") for s in (1 / 300, 0.7, 1.5, 160 / 441)), (0.25, "nearest")]
)
@pytest.mark.parametrize("places", ["half_pixel", "asymmetric"])
def test_a_resize_by_a_fraction(evaluate, applied, scale, mode, places):
    model = resize(scale, mode, places)
    assert_same(evaluate, model, applied("fractional_resize", model), [300, 599, 882])


def test_a_resize_of_an_axis_that_is_not_the_last(evaluate, applied):
    model = parse("""g (float[1, 2, T] x) => (float[1, N, 2] y) <float[3] scales = {1, 0.5, 1}> {
        t = Transpose <perm = [0, 2, 1]> (x)  y = Resize <mode = "linear"> (t, "", scales) }""")
    assert_same(evaluate, model, applied("fractional_resize", model), [2, 7])


RESIZES_TO_LEAVE = {
    "a whole scale": resize(2),
    "a fixed length": resize(0.5, declared="float[1, 2, 8]"),
    "no simple fraction": resize(1.0001),
    "41 steps become none in float32": resize(1 / 41),
    "cubic, as PyTorch writes it": resize(0.5, "cubic"),
    "the nearest, not the one before": resize(0.5, "nearest", nearest="round_prefer_floor"),
    "the nearest, where rounding decides": resize(0.3, "nearest", "asymmetric"),
    "aligned corners": resize(0.5, places="align_corners"),
    "integers": resize(0.5, declared="int32[1, 2, T]"),
}


@pytest.mark.parametrize("name", RESIZES_TO_LEAVE)
def test_any_other_resize_is_left(name):
    assert not ax.apply_rules(RESIZES_TO_LEAVE[name], "fractional_resize").applied


def joined(axis, declared="T"):
    """`half` has (2T + 1) / 2 steps."""
    return parse(f"""g (float[1, 2, {declared}] x) => (float[1, C, N] y)
        <float[2, 2, 3] w = {{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}}> {{
        twice = Concat <axis = 2> (x, x)
        half = Conv <strides = [2], pads = [1, 1]> (twice, w)
        y = Concat <axis = {axis}> (x, half) }}""")


@pytest.mark.parametrize("axis", [1, -2])
def test_lengths_that_are_equal_though_written_differently(evaluate, applied, axis):
    assert_same(evaluate, joined(axis), applied("equal_lengths", joined(axis)), [2, 7, 40])


@pytest.mark.parametrize("model", [joined(2), joined(-1), joined(1, "8")], ids=["2", "-1", "fixed"])
def test_a_concat_along_time_or_of_fixed_lengths_is_left(model):
    assert not ax.apply_rules(model, "equal_lengths").applied


def test_inputs_of_two_lengths_are_still_refused():
    model = parse("""g (float[1, 2, T] x, float[1, 2, U] other) => (float[1, 4, T] y) {
        y = Concat <axis = 1> (x, other) }""")
    with pytest.raises(ax.RuntimeFailure):
        ax.run(ax.apply_rules(model, "equal_lengths").model, {"x": noise(4), "other": noise(5)})


def sliced(source="table", end="length", step=1):
    return parse(f"""g (float[1, 2, T] x) => (float[N] y)
        <float[5] table = {{1, 2, 3, 4, 5}}, int64[1] zero = {{0}}, int64[1] flat = {{-1}},
         int64[1] step = {{{step}}}> {{
        length = Shape <start = 2> (x)  row = Reshape(x, flat)
        y = Slice({source}, zero, {end}, zero, step) }}""")


def test_a_slice_stops_at_the_end_of_a_fixed_axis(evaluate, applied):
    assert_same(evaluate, sliced(), applied("slice_past_end", sliced()), [1, 4, 5, 6, 40])


@pytest.mark.parametrize("change", [{"source": "row"}, {"end": "flat"}, {"step": -1}], ids=str)
def test_any_other_slice_is_left(change):
    assert not ax.apply_rules(sliced(**change), "slice_past_end").applied


def test_a_slice_from_a_fed_offset_needs_no_axes_input():
    model = parse("""g (float[T] x, int64[1] offset) => (float[N] y)
        <int64[1] end = {9223372036854775807}> { y = Slice(x, offset, end) }""")
    x = noise(30)[0, 0]
    result = ax.rewrite(model, "tract", {"x": x, "offset": [2]})
    assert result.verified, result
    for offset in (-5, 0, 29):
        got = ax.run(result.model, {"x": x, "offset": [offset]}, "tract")["y"]
        np.testing.assert_array_equal(got, x[offset:])
