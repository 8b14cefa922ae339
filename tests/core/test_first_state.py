"""What a stream starts from, and what it says when that may be wrong."""

import numpy as np
import pytest

import audionnx as ax
from helpers import parse
from tools.diagnose.zoo import build

MEAN_SO_FAR = """g (float[1, N] x, float[1, P] past) => (float[1, 1] y, float[1, T] present) {
    present = Concat <axis = -1> (PAST, x)
    y = ReduceMean <axes = [1]> (present) }"""
CHUNKS = np.arange(1, 7, dtype=np.float32).reshape(3, 1, 2)


def test_a_growing_cache_starts_empty():
    model = parse(MEAN_SO_FAR.replace("PAST", "past"))
    stream = ax.Stream(model, state={"past": "present"})
    assert [stream.step({"x": chunk})["y"].item() for chunk in CHUNKS] == [1.5, 2.5, 3.5]
    assert ax.check_loop(model, CHUNKS, [1.5, 2.5, 3.5], state={"past": "present"}).ok


def test_a_guessed_size_that_changes_is_refused_and_initial_cures_it():
    model = parse(
        MEAN_SO_FAR.replace("present = ", "a = Abs(past) present = ").replace("PAST", "a")
    )
    settings = {"state": {"past": "present"}}
    with pytest.raises(ax.InputError, match="initial="):
        ax.Stream(model, **settings).step({"x": CHUNKS[0]})
    empty = {"past": np.zeros((1, 0), np.float32)}
    assert ax.check_loop(model, CHUNKS, [1.5, 2.5, 3.5], initial=empty, **settings).ok


def test_a_recurrent_layer_with_no_state_input_is_refused():
    text = "(float[T, 1, 2] x) => (float[] y) { y = GRU <hidden_size = 3> (x, w, r) }"
    with pytest.raises(ax.InputError, match=r"forget everything.*make_streaming"):
        ax.Stream(build(text, w=(1, 9, 2), r=(1, 9, 3)))


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: ax.StreamingStft().push("speech.wav"), "load_audio"),
        (lambda: ax.StreamingStft().push(bytes(1024)), "frombuffer"),
        (lambda: ax.StreamingStft(window="hann"), "np.hanning"),
        (lambda: ax.StreamingStft(abs).push(np.ones(600)), "no phase"),
        (
            lambda: ax.Stream(parse("g (float x, int64 sr) => (float y) { y = Abs(x) }")).step(
                {"x": 1}
            ),
            "constants=",
        ),
    ],
)
def test_an_ordinary_slip_gets_the_next_step(mistake, advice):
    with pytest.raises(ax.AudionnxError, match=advice):
        mistake()
