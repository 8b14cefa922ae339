"""A sound model at its last position, exchanged inputs, and constants of the wrong rank."""

import numpy as np
import pytest
from onnx import numpy_helper

import audionnx as ax
from helpers import parse

LOOK_UPS = {
    "slice": "end = Add(start, one)  place = Slice(table, start, end, zero)",
    "gather": "place = Gather(table, start)",
}
STARTS = {"past": "start = Shape<end = 1>(past)", "offset": "start = Add(offset, zero)"}


def decoder(look_up, start):
    model = parse(f"""g (float[1, 4] x, float[n, 4] past, int64[1] offset)
        => (float[k, 4] y, float[m, 4] present) <int64[1] zero = {{0}}, int64[1] one = {{1}}> {{
        {STARTS[start]}  {LOOK_UPS[look_up]}  h = Add(x, place)
        present = Concat<axis = 0>(past, h)  mean = ReduceMean<axes = [0]>(present)
        y = Mul(h, mean) }}""")
    model.graph.initializer.append(numpy_helper.from_array(np.ones((10, 4), "f"), "table"))
    return model


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("look_up", LOOK_UPS)
def test_the_last_position_names_the_input_and_its_limit(look_up, start):
    feeds = {"x": np.ones((1, 4), "f"), "past": np.ones((10, 4), "f"), "offset": np.int64([10])}
    found = ax.diagnose(decoder(look_up, start), feeds)
    assert (found.kind, found.origin, found.certain) == ("too_long", start, True)
    assert "sound" in found.cause and " 9" in found.fix and "export" not in found.fix.lower()


def test_a_token_outside_the_vocabulary_is_no_position():
    model = parse("""g (int64[N] ids) => (float[N, 2] y) <float[2, 2] words = {1, 2, 3, 4}> {
        y = Gather(words, ids) }""")
    assert ax.diagnose(model, {"ids": [1, 2]}).kind == "index"


@pytest.mark.parametrize("declared", ["1, 3", "B, F"])
def test_inputs_that_were_given_each_others_arrays(declared):
    model = parse(f"""g (float[{declared}] frame, float[C, H] hidden) => (float[1, 1] y)
        <float[3, 1] w = {{1, 2, 3}}, float[2, 1] u = {{1, 2}}> {{
        a = MatMul(frame, w)  b = MatMul(hidden, u)  y = Add(a, b) }}""")
    found = ax.diagnose(model, {"frame": np.ones((1, 2), "f"), "hidden": np.ones((1, 3), "f")})
    assert "each other" in found.cause and found.tested


def test_a_constant_that_lacks_an_axis():
    model = parse("""g (float[1, 3, T] x) => (float[1, 3, T] y) <float[3] bias = {1, 2, 3}> {
        y = Add(x, bias) }""")
    found = ax.diagnose(model, {"x": np.ones((1, 3, 20), "f")})
    assert found.origin == "bias" and "[3, 1]" in found.fix


def test_an_empty_constant():
    model = parse("""g (float[1, T] x) => (float[1, U] y) <int64[0] amounts = {}> {
        pads = Identity(amounts)  y = Pad(x, pads) }""")
    found = ax.diagnose(model, {"x": np.ones((1, 20), "f")})
    assert found.origin == "amounts" and "empty" in found.cause
