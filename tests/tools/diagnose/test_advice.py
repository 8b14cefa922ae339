"""Advice that would do harm, or lead in a circle, if it were followed."""

import numpy as np
import pytest

import audionnx as ax
from helpers import fetched
from tools.diagnose.zoo import build, noise


def test_made_up_facts_are_called_made_up():
    assert "sizes are made up" in ax.diagnose(fetched("silero_vad"), runtime="tract").fix


@pytest.mark.parametrize("feeds", [None, {"x": noise(1, 50)}])
def test_a_traced_ramp_is_a_fault_of_the_model(feeds):
    found = ax.diagnose(
        build("(float[1, T] x) => (float[] y) { y = Add(x, ramp) }", ramp=(30,)), feeds
    )
    assert (found.kind, found.origin, found.nearest_length) == ("baked_size", "ramp", 30)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("(float[1, T, 40] x) => (float[] y) { y = Abs(x) }", (1, 40, 9)),
        ("(float[B, 1, T] x) => (float[] y) { y = Conv(x, w) }", (400, 1, 1)),
    ],
)
def test_transposed_feeds_are_not_to_be_padded(text, shape):
    found = ax.diagnose(build(text, w=(1, 1, 9)), {"x": noise(*shape)})
    assert found.kind == "wrong_feed" and found.fix.startswith("Swap its axes")


def test_of_two_inputs_that_make_a_size_the_bad_one_is_blamed():
    model = build(
        """(int64[N] ids, float[1] speed) => (float[] y) <int64[1] z = {0}> {
        rows = Gather(table, ids)  long = Exp(rows)  scaled = Div(long, speed)
        total = ReduceSum(scaled, z)  size = Cast<to=7>(total)  y = ConstantOfShape(size) }""",
        table=(20,),
    )
    assert ax.diagnose(model, {"ids": np.arange(9), "speed": np.float32([-1])}).origin == "speed"


def test_a_healthy_model_with_a_short_table_is_ok_on_made_up_feeds():
    model = build(
        """(float[1, T, 4] x, int64 offset) => (float[] y) <int64 z = {0}, int64 one = {1}> {
        s = Shape(x)  n = Gather(s, one)  r = Range(z, n, one)  at = Add(r, offset)
        p = Gather(table, at)  y = Add(x, p) }""",
        table=(20, 4),
    )
    assert ax.diagnose(model).ok


def test_audio_on_the_int16_scale_is_noted():
    model = build("(float[1, T] x) => (float[] y) { y = Abs(x) }")
    assert "32768" in ax.diagnose(model, {"x": noise(1, 500) * 32768}).evidence[0]
    assert not ax.diagnose(model, {"x": noise(1, 500)}).evidence


def test_facts_that_contradict_a_reshape_are_refused():
    model = build("(float[T] x) => (float[] y) <int64[2] s = {2, 5}> { y = Reshape(x, s) }")
    with pytest.raises(ax.InputError, match="cannot take the shape"):
        ax.fix_inputs(model, {"x": [12]})
