"""The default gate is as strict as the model's own rounding, and knows when it cannot tell."""

import numpy as np
import pytest
from onnx import numpy_helper

import audionnx as ax
from audionnx.core.state import as_trial
from audionnx.verify.bisect import fewest, shortest_prefix
from audionnx.verify.judge import Judge
from helpers import fetched, parse


@pytest.fixture(scope="module")
def long_run(speech):
    model = parse("""g (float[1, 1, N] x) => (float[1, 1, M] y) {
        a = Conv<strides = [4]>(x, w)  b = Tanh(a)  y = ConvTranspose<strides = [4]>(b, w) }""")
    weights = np.random.default_rng(0).normal(0, 0.3, (8, 1, 16)).astype(np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    feeds = {"x": speech[None, None]}
    return model, feeds, ax.run(model, feeds, "openvino")["y"]


@pytest.mark.parametrize("place", [0, 40_000, -64])
def test_a_fault_in_a_few_samples_of_a_long_clip_fails(long_run, place):
    model, feeds, right = long_run
    wrong = right.copy()
    wrong[..., place:][..., :64] += 1e-3 * right.std()
    assert ax.snr(right, wrong) > 90
    for reference, agrees in ((right, True), (wrong, False)):
        assert (
            ax.compare(model, feeds, "tract", reference={"y": reference}, repeats=0).agree == agrees
        )
    assert ax.compare(model, feeds, "tract", reference={"y": wrong}, atol=0.1, repeats=0).agree


def test_rounding_that_builds_up_in_a_saturated_cell_is_no_fault(speech):
    """Without context, Silero's cells count upwards, and tract's sigmoid stops short of 0 and 1."""
    shapes = {"input": [1, 512], "state": [2, 1, 128]}
    model = ax.fix_inputs(fetched("silero_vad"), shapes, {"sr": 16000})
    chunks = [{"input": chunk} for chunk in ax.split_chunks(speech[240_000:336_000])]
    assert ax.compare(model, chunks, ["onnxruntime", "tract"], repeats=0).agree


def test_a_shut_gate_may_leak_within_one_call_but_only_as_much_as_rounding_does():
    def holder(bias):
        return parse(f"""g (float[400, 1, 1] x, float[1, 1, 1] h) => (float[400, 1, 1, 1] y)
            <float[1, 3, 1] w = {{0, 0, 1}}, float[1, 3, 1] r = {{0, 0, 0}},
             float[1, 6] b = {{{bias}, 0, 0, 0, 0, 0}}> {{
            y = GRU <hidden_size = 1> (x, w, r, b, "", h) }}""")

    feeds = {"x": np.full((400, 1, 1), -1, np.float32), "h": np.ones((1, 1, 1), np.float32)}
    with Judge(holder(30), as_trial(holder(30), feeds)) as judge:
        assert judge.verdict(holder(30), "tract", vary=False).matches
        assert judge.verdict(holder(10), "tract", vary=False).verdict == "differs"


def test_a_fault_that_only_silence_shows_is_found():
    text = (
        "g (float[8] x) => (float[8] y) <float e = {{{}}}> "
        "{{ a = Abs(x) b = Add(a, e) y = Log(b) }}"
    )
    original, damaged = parse(text.format("1e-12")), parse(text.format("0"))
    with Judge(original, as_trial(original, {"x": np.float32(range(1, 9))})) as judge:
        assert judge.verdict(original, "tract").matches
        found = judge.verdict(damaged, "tract")
    assert found.verdict == "differs" and found.trial.label == "silence"


def test_a_model_that_magnifies_rounding_is_undecided():
    model = parse("""g (float[N] x) => (float[N] y) <int64 axis = {0}, float k = {1e6}> {
        a = Tanh(x)  b = CumSum(a, axis)  c = Mul(b, k)  y = Sin(c) }""")
    feeds = {"x": np.random.default_rng(0).random(4000, np.float32)}
    result = ax.rewrite(model, "openvino", feeds)
    assert result.check.undecided and not result.verified
    assert ax.diagnose(model, feeds, "openvino").undecided


def test_bisection():
    assert shortest_prefix(range(100), lambda some: 36 in some) == 37
    assert fewest(list(range(50)), lambda some: {3, 41} <= set(some)) == [3, 41]


def test_a_random_model_is_checked_at_other_lengths():
    text = "g (float[N] x) => (float[N] y) { n = RandomNormalLike(x)  y = Add(x, n) }"
    model = parse(text)
    with Judge(model, as_trial(model, {"x": np.ones(20, np.float32)})) as judge:
        found = judge.verdict(model)
    assert found.matches and "other lengths" in found.checked_on
    assert not found.notes
