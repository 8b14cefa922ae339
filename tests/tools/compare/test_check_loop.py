import numpy as np
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import audionnx as ax
from helpers import parse

SILERO = ax.model_path("silero_vad")


@pytest.fixture(scope="module")
def chunks(speech):
    return ax.split_chunks(speech[16000:160000], 512, 64)


def loop(chunks, on_chunk=lambda x: x, on_state=lambda s: s):
    session, state, found = ort.InferenceSession(SILERO), np.zeros((2, 1, 128), np.float32), []
    for chunk in chunks:
        feeds = {"input": on_chunk(chunk), "state": state, "sr": np.array(16000)}
        probability, state = session.run(None, feeds)
        state = on_state(state).copy()
        found.append(probability.item())
    return found


SLIPS = [
    (None, None, loop),
    ("state dropped", 1, lambda c: loop(c, on_state=np.zeros_like)),
    ("state dropped", 1, lambda c: loop(c, on_state=lambda s: np.stack([s[0], 0 * s[1]]))),
    ("state swapped", 1, lambda c: loop(c, on_state=lambda s: s[::-1])),
    ("context missing", 0, lambda c: loop(c, lambda x: x[:, 64:])),
    ("context missing", 1, lambda c: loop(c, lambda x: np.pad(x[:, 64:], [(0, 0), (64, 0)]))),
    ("scale", 0, lambda c: loop(c, lambda x: x * 32768)),
    ("scale", 0, lambda c: [100 * p for p in loop(c)]),
    ("shift in time", 0, lambda c: [0, *loop(c)[:-1]]),
    ("shift in time", 0, lambda c: loop(c)[3:]),
    ("shift in time", 0, lambda c: loop(c[1:])),
    ("shift in time", 0, lambda c: loop(np.dstack([c[:-1, :, 64:], c[1:, :, 64:128]]))),
    ("wrong length", 281, lambda c: loop(c)[:-1]),
    ("unknown", 200, lambda c: [*loop(c)[:200], *[np.nan] * 82]),
]


@pytest.mark.parametrize(("slip", "first", "make"), SLIPS)
def test_it_names_the_slip_and_the_chunk(slip, first, make, chunks):
    found = ax.check_loop(SILERO, chunks, make(chunks), constants={"sr": 16000})
    assert (found.slip, found.first_chunk, found.ok) == (slip, first, slip is None)


def recurrent_cell():
    rng = np.random.default_rng(0)
    w, u = rng.standard_normal((2, 8, 8), np.float32) / 3
    model = parse("""g (float[1, 8] x, float[1, 8] h) => (float[1, 8] y, float[1, 8] h_next) {
        a = MatMul(x, w)  b = MatMul(h, u)  c = Add(a, b)  h_next = Tanh(c)  y = Neg(h_next) }""")
    model.graph.initializer.extend(map(numpy_helper.from_array, (w, u), "wu"))
    return model, rng.standard_normal((40, 1, 8), np.float32), lambda x, h: np.tanh(x @ w + h @ u)


def test_two_mistakes_at_once_are_both_named():
    model, chunks, cell = recurrent_cell()
    found = ax.check_loop(model, chunks, [-cell(x / 2, 0 * x) for x in chunks])
    assert found.slip == "state dropped" and "multiplied by 0.5" in found.detail


def test_state_that_is_kept_on_a_blank_is_recognised():
    model, chunks, cell = recurrent_cell()
    state, results = 0 * chunks[0], []
    for x in chunks:
        results.append(-cell(x, state))
        state = state if results[-1].argmax() == 3 else -results[-1]
    found = ax.check_loop(model, chunks, results)
    assert found.slip == "state kept" and "best token is 3" in found.detail
