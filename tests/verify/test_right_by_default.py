"""A verified result is right on inputs that its feeds did not show. Each kind has siblings."""

import copy
import threading

import numpy as np
import onnx.reference
import pytest
from onnx import numpy_helper

import audionnx as ax
from audionnx.core.state import as_trial
from audionnx.tools.rewrite.rule import rule
from audionnx.verify.judge import Judge
from helpers import parse


def noise(*shape, level=0.05):
    return np.clip(np.random.default_rng(0).normal(0, level, shape), -1, 1).astype(np.float32)


def assert_right(result, original, runtime, inputs):
    assert result.verified, result
    for x in inputs:
        wanted, got = ax.run(original, {"x": x})["y"], ax.run(result.model, {"x": x}, runtime)["y"]
        assert ax.snr(wanted, got) > 90


PADDINGS = {
    "(k - n % k) % k": "a = Mod(n, k)  b = Sub(k, a)  extra = Mod(b, k)",
    "-n % k": "a = Neg(n)  extra = Mod(a, k)",
    "ceil": """a = Cast<to = 1>(n)  b = Cast<to = 1>(k)  c = Div(a, b)  d = Ceil(c)
        e = Cast<to = 7>(d)  f = Mul(e, k)  extra = Sub(f, n)""",
}


def padded_to_a_hop(how):
    return parse(f"""g (float[1, 1, T] x) => (float[1, 1, U] y)
        <int64 axis = {{2}}, int64 k = {{4}}, int64[1] first = {{0}},
         int64[5] zeros = {{0, 0, 0, 0, 0}}, float[1, 1, 2] w = {{1, 2}}> {{
        shape = Shape(x)  n = Gather(shape, axis)  {PADDINGS[how]}  end = Unsqueeze(extra, first)
        pads = Concat<axis = 0>(zeros, end)  padded = Pad(x, pads)  y = Conv(padded, w) }}""")


@pytest.mark.parametrize("how", PADDINGS)
def test_padding_to_a_hop_is_right_at_every_length_in_tract(how):
    model = padded_to_a_hop(how)
    result = ax.rewrite(model, "tract", {"x": noise(1, 1, 96)})
    assert_right(result, model, "tract", [noise(1, 1, n) for n in (7, 401, 402)])


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ("LogSoftmax<axis = 1>(loud)", 17),
        ("LogSoftmax<axis = 1>(loud)", 11),
        ("Softplus(loud)", 17),
        ("ReduceLogSumExp<axes = [1], keepdims = 0>(loud)", 17),
        ("ReduceLogSumExp(loud)", 18),
    ],
)
def test_a_logarithm_of_exponentials_is_finite_on_loud_audio_in_tract(node, opset):
    text = "g (float[1, 3, T] x) => (float[] y) <float k = {200}> { loud = Mul(x, k)  y = %s }"
    model = parse(text % node, opset)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    loud = noise(1, 3, 50, level=1)
    assert_right(ax.rewrite(model, "tract", {"x": loud / 100}), model, "tract", [loud])
    got = ax.Stream(model, "tract").step({"x": loud})["y"]
    assert ax.snr(ax.run(model, {"x": loud})["y"], got) > 90


MISTAKES = {
    "full scale": lambda op, x: op.Neg(op.Min(x, op.value(0.9, x.dtype))),
    "size 70001": lambda op, x: op.Slice(op.Neg(x), [0], [20_000], [1]),
    "a batch of two": lambda op, x: op.Slice(op.Neg(x), [0], [1], [0]),
    "on axis 1": lambda op, x: op.Slice(
        op.Neg(x), [0], op.Mul(op.Div(op.Shape(x, start=1), 2), 2), [1]
    ),
}


@pytest.mark.parametrize("shown_by", MISTAKES)
def test_a_mistake_that_the_feeds_hide_is_found(shown_by):
    careless = rule("Neg")(lambda op, node: MISTAKES[shown_by](op, node.inputs[0]))
    model = parse("g (float[B, T] x) => (float[B, T] y) { y = Neg(x) }")
    with Judge(model, as_trial(model, {"x": noise(1, 1600)})) as judge:
        assert judge.verdict(model, "openvino").matches
        found = judge.verdict(ax.apply_rules(model, [careless]).model, "openvino")
    assert not found.matches and shown_by in found.reason


def with_rare_branch(nodes):
    return parse(f"""g (float[1, 1, 64] x) => (float[1, 1, 64] y) <float limit = {{5}}> {{
        peak = ReduceMax<keepdims = 0>(x)  rare = Greater(peak, limit)
        y = If(rare) <then_branch = a () => (float[1, 1, 64] p) {{ {nodes} }},
                      else_branch = b () => (float[1, 1, 64] q) {{ q = Tanh(x) }}> }}""")


def test_a_branch_that_no_feed_takes_is_checked_too():
    feeds = {"x": noise(1, 1, 64)}
    assert ax.rewrite(with_rare_branch("p = Neg(x)"), "tract", feeds).verified
    wrong = ax.rewrite(with_rare_branch("n = GlobalLpPool(x)  p = Div(x, n)"), "tract", feeds)
    assert wrong.check.verdict == "differs" and "then branch" in wrong.check.detail


def test_an_empty_output_proves_nothing():
    model = parse("""g (float[N] x) => (float[N] y, float[M] z) <int64[1] zero = {0}> {
        y = Neg(x)  z = Slice(x, zero, zero) }""")
    check = ax.rewrite(model, "openvino", {"x": noise(8)}).check
    assert check.undecided and "'z' is empty" in check.detail


def test_two_runtimes_that_overflow_alike_do_not_outvote_a_finite_one():
    model = parse("""g (float[N] x) => (float[N] y) <float k = {1000}> {
        loud = Mul(x, k)  h = Cast<to = 10>(loud)  p = Mul(h, h)  r = Sqrt(p)
         y = Cast<to = 1>(r) }""")
    feeds = {"x": noise(64, level=0.3)}
    result = ax.rewrite(model, "tract", feeds)
    assert not result.verified or np.isfinite(ax.run(result.model, feeds, "tract")["y"]).all()


def signed_product():
    model = parse("""g (float[4, 64] x) => (float[4, 8] y) {
        q, scale, zero = DynamicQuantizeLinear(x)  total = MatMulInteger(q, w, zero)
        real = Cast<to = 1>(total)  y = Mul(real, scale) }""")
    weights = np.random.default_rng(0).integers(100, 128, (64, 8)).astype(np.int8)
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    feeds = {"x": 1 - np.abs(noise(4, 64))}
    return model, feeds, onnx.reference.ReferenceEvaluator(model).run(None, feeds)[0]


@pytest.mark.parametrize("runtime", ax.RUNTIMES)
def test_signed_int8_weights_are_right_on_any_processor(runtime):
    model, feeds, wanted = signed_product()
    result = ax.rewrite(model, runtime, feeds)
    assert result.verified, result
    assert ax.snr(wanted, ax.run(result.model, feeds, runtime)["y"]) > 40
    assert ax.snr(wanted, ax.Stream(model, runtime).step(feeds)["y"]) > 40


def test_first_difference_names_the_runtime_that_is_wrong():
    model = parse("""g (float[1, 1, 12] x) => (float[1, 1, n] y) { [pool] y = MaxPool
        <kernel_shape = [3], dilations = [2], auto_pad = "SAME_UPPER">(x) }""")
    found = ax.first_difference(model, {"x": noise(1, 1, 12)})
    assert found.node == "pool" and "in onnxruntime" in found.problem


def test_a_stream_refuses_a_known_fault_that_has_no_cure():
    model = parse("g (float[1, 2, 3] x) => (float[1, 2, 1] y) { [pool] y = GlobalLpPool(x) }")
    for kind in (ax.Stream, ax.StreamPool):
        with pytest.raises(ax.InputError, match="wrong results"):
            kind(model, "tract")


def counting(nodes, dtype="int64"):
    return parse(f"""g (float[1] x, {dtype}[1] count) => (float[1] y, {dtype}[1] count_out)
        <{dtype}[1] step = {{8000001}}, {dtype}[1] period = {{160}}> {{
        count_out = Add(count, step)  {nodes}  real = Cast<to = 1>(place)  y = Mul(x, real) }}""")


@pytest.mark.parametrize(
    ("nodes", "right_steps"),
    [
        ("place = Mod(count_out, period)", 2),
        ("place = Div(count_out, period)", 2),
        ("place = Mul(count_out, period)", 1),
    ],
)
def test_openvino_counts_rightly_or_refuses(nodes, right_steps):
    model, state = counting(nodes), {"count": "count_out"}
    wanted, got = (ax.Stream(model, runtime, state) for runtime in ("onnxruntime", "openvino"))
    for _ in range(right_steps):
        assert got.step({"x": [1]})["y"] == pytest.approx(wanted.step({"x": [1]})["y"])
    with pytest.raises(ax.InputError, match="too large"):
        got.step({"x": [1]})


def test_a_count_that_openvino_gets_wrong_later_is_not_verified():
    model = counting("place = Mod(count_out, period)")
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.int64([1024]), "step"))
    result = ax.rewrite(model, "openvino", [{"x": [1.0]}] * 2, state={"count": "count_out"})
    assert not result.verified and "2^24" in result.check.detail


def test_a_float64_clock_is_refused_in_openvino():
    with pytest.raises(ax.InputError, match="float64 in float32"):
        ax.Stream(counting("place = Sin(count_out)", "double"), "openvino", {"count": "count_out"})


def test_a_layer_without_state_is_refused_beside_other_state():
    model = parse("""g (float[2, 1, 1] x, float[2, 1, 1] h) => (float[2, 1, 1, 1] y,
        float[2, 1, 1] h_out) <float[1, 1, 1] w = {1}> {
        h_out = Add(x, h)  y = RNN<hidden_size = 1>(h_out, w, w) }""")
    for kind in (ax.Stream, ax.StreamPool):
        with pytest.raises(ax.InputError, match="make_streaming"):
            kind(model)
    ax.Stream(model, state={"h": "h_out"}).step({"x": noise(2, 1, 1)})


SUM = """g (float[1] x, float[1] h) => (float[1] y, float[1] h_out) {
    h_out = Add(x, h)  y = Neg(h_out) }"""


@pytest.mark.parametrize("make_copy", [copy.copy, copy.deepcopy])
def test_no_live_object_is_copied(make_copy):
    for live in (ax.Stream(parse(SUM)), ax.StreamPool(parse(SUM)), ax.StreamingStft()):
        with pytest.raises(ax.InputError, match="cannot be copied"):
            make_copy(live)


def test_a_pool_refuses_two_threads_on_one_caller():
    pool, inside, go_on = ax.StreamPool(parse(SUM)), threading.Event(), threading.Event()
    pool.join("a")

    class SlowFeeds(dict):
        def items(self):
            inside.set()
            go_on.wait(30)
            return super().items()

    (thread := threading.Thread(target=pool.step, args=[{"a": SlowFeeds(x=[1])}])).start()
    assert inside.wait(30)
    with pytest.raises(ax.InputError, match="Two threads"):
        pool.step({"a": {"x": [100]}})
    go_on.set()
    thread.join()
    assert pool.step({"a": {"x": [2]}})["a"]["y"] == -3


@pytest.mark.parametrize(("probabilities", "length"), [([0.1, np.nan], 1024), ([0.9] * 100, 25600)])
def test_find_segments_refuses_what_it_would_misplace(probabilities, length):
    with pytest.raises(ax.InputError):
        ax.find_segments(probabilities, length)


def test_fix_inputs_keeps_unnamed_axes_and_refuses_a_sequence():
    model = parse("""g (float[?, ?] x, seq(float[2]) parts) => (float[?, ?] y, float[?] z) {
        y = Neg(x)  z = ConcatFromSequence<axis = 0>(parts) }""")
    fixed = ax.describe(ax.fix_inputs(model, {"x": [1, None]}))
    assert fixed.inputs[0].shape == fixed.outputs[0].shape == (1, None)
    with pytest.raises(ax.InputError, match="sequence"):
        ax.fix_inputs(model, {"parts": [2]})
