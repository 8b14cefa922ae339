"""`shrink` finds the node that a smaller type ruins, and its figures are those of its model."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import audionnx as ax
from audionnx.tools.precision import measure
from helpers import fetched, parse

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(20, 64)).astype(np.float32)
W, V = (RANDOM.normal(size=(64, 64)) / 8 for _ in range(2))
ENDS = "g (float[T, 64] x) => (float[T, 64] y)"


def model_of(body, ends=ENDS, **weights):
    model = parse(f"{ends} {{ {body} }}")
    for name, array in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.array(array, np.float32), name))
    return model


def first_output(model, feeds):
    return ort.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


def outlier():
    bias, ignoring = np.zeros(64), V.copy()
    bias[3], ignoring[3] = 900, 0
    body = "[up] a = MatMul(x, w) b = Add(a, bias) [down] y = MatMul(b, v)"
    return model_of(body, w=W, v=ignoring, bias=bias)


def large_variance():
    body = "[norm] a = BatchNormalization(x, one, zero, zero, var) b = MatMul(a, w) y = Tanh(b)"
    return model_of(body, w=W, one=np.ones(64), zero=np.zeros(64), var=np.full(64, 9e6))


def small_epsilon():
    body = "a = Relu(x) [guard] b = Add(a, tiny) [log] c = Log(b) y = MatMul(c, w)"
    return model_of(body, w=W, tiny=1e-10)


def in_a_branch():
    body = """
        peak = ReduceMax <keepdims = 0> (x)  loud = Greater(peak, least)
        y = If(loud) <
            then_branch = a () => (float[T, 64] r) { p = MatMul(x, w) [level] r = Div(p, count) },
            else_branch = b () => (float[T, 64] s) { s = Neg(x) }>"""
    return model_of(body, w=W, least=-5000, count=160_000)


@pytest.mark.parametrize(
    ("make", "to", "scale", "kept", "why"),
    [
        (outlier, "int8", 1, ["down"], "outlier"),
        (large_variance, "float16", 3000, ["norm"], "overflow"),
        (small_epsilon, "float16", 1, ["guard", "log"], "vanished epsilon"),
        (in_a_branch, "float16", 3000, ["level"], "overflow"),
    ],
)
def test_keeps_the_origin_and_says_why(make, to, scale, kept, why):
    model, feeds = make(), {"x": scale * X}
    before = model.SerializeToString()
    result = ax.shrink(model, to, feeds)
    assert result.reached and result.plain_snr < 25 and sorted(result.kept) == kept
    assert result.reasons[kept[0]].startswith(why) and kept[0] in str(result)
    found = first_output(result.model, feeds)
    assert ax.snr(first_output(model, feeds), found) == pytest.approx(result.snr, abs=0.1)
    assert result.snr >= result.min_snr and found.dtype == np.float32
    assert result.sizes[1] < 0.8 * result.sizes[0] and model.SerializeToString() == before
    onnx.checker.check_model(result.model, full_check=True)


def test_overflow_that_onnx_runtime_hides_is_cured_for_tract():
    model = model_of("p = Mul(x, x) m = Sqrt(p) y = MatMul(m, w)", w=W)
    feeds = {"x": 300 * X}
    result = ax.shrink(model, "float16", feeds)
    assert result.kept == ["p", "m"]
    assert ax.snr(first_output(model, feeds), ax.run(result.model, feeds, "tract")["y"]) > 45


def test_casts_and_random_nodes_stay_loadable():
    body = """noise = RandomNormalLike <dtype = 1> (x)  above = Greater(x, zero)
        gate = Cast <to = 1> (above)  a = Mul(noise, gate)  y = MatMul(a, w)"""
    result = ax.shrink(model_of(body, w=W, zero=0), "float16", {"x": X})
    assert result.reached and not result.kept and list(result.unconverted) == ["noise"]
    assert first_output(result.model, {"x": X}).std() > 0.3


def in_true_float16(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)[0]


QUIET = {"x": 0.01 * np.abs(X) + 0.01}
EXTREMES = {
    "silence": ("p = Add(x, tiny) r = Reciprocal(p) b = Log(r)", 0 * X),
    "full scale": ("a = Mul(x, gain) p = Mul(a, a) b = Sqrt(p)", np.sign(X)),
    "hidden by a division": ("a = Mul(x, gain) p = Mul(a, a) n = Sqrt(p) b = Div(a, n)", X / 4),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_float16_holds_on_audio_that_was_not_fed(name):
    body, x = EXTREMES[name]
    model = model_of(f"{body} y = MatMul(b, w)", w=W, tiny=1e-10, gain=1000)
    result = ax.shrink(model, "float16", QUIET)
    assert result.reached and "y" not in result.kept and result.reasons
    assert ax.snr(first_output(model, {"x": x}), in_true_float16(result.model, {"x": x})) > 40


def test_a_branch_stays_in_float32_until_it_is_fed():
    model = model_of(
        """early = Mul(x, gain)  h = MatMul(x, w)
        z = If(wide) <then_branch = a () => (float[T, 64] p) { p = Tanh(h) },
                      else_branch = b () => (float[T, 64] q) { q = Mul(early, early) }>
        late = Abs(z)  level = Log(late)  y = MatMul(level, w)""",
        "g (float[T, 64] x, bool wide) => (float[T, 64] y)",
        w=W,
        gain=1e5,
    )
    fed, other = ({"x": X, "wide": np.array(wide)} for wide in (True, False))
    result = ax.shrink(model, "float16", fed, min_snr=30)
    assert result.reached and {"early", "q", "late", "level"} <= result.unconverted.keys()
    assert ax.snr(first_output(model, other), in_true_float16(result.model, other)) > 40
    assert not ax.shrink(model, "float16", [fed, other], min_snr=30).unconverted


@pytest.mark.parametrize("unsigned", [True, False])
def test_int8_weights_cannot_saturate_on_any_cpu(unsigned):
    ends = "g (float[T, 1, 64] x) => (float[T, 1, 1, 16] y)"
    body = "a = MatMul(x, w) y = LSTM <hidden_size = 16> (a, v, r)"
    model = model_of(body, ends, w=W, v=V[None], r=W[None, :, :16])
    result = ax.shrink(model, "int8", {"x": X[:, None]}, min_snr=20, unsigned=unsigned)
    assert result.reached and not result.kept
    assert {"MatMulInteger", "DynamicQuantizeLSTM"} <= {n.op_type for n in result.model.graph.node}
    stored = map(numpy_helper.to_array, result.model.graph.initializer)
    peaks = [np.abs(array.astype(int)).max() for array in stored if array.dtype == np.int8]
    assert not peaks if unsigned else max(peaks) <= 64


def test_signed_weights_that_are_there_already_are_refused():
    body = """q, scale, zero = DynamicQuantizeLinear(x)  [old] p = MatMulInteger(q, signed, zero)
        a = Cast <to = 1> (p)  y = MatMul(a, w)"""
    model = model_of(body, w=W)
    model.graph.initializer.append(numpy_helper.from_array(np.full((64, 64), 99, "i1"), "signed"))
    with pytest.raises(ax.InputError, match="'old' already has signed"):
        ax.shrink(model, "int8", {"x": X})


def test_a_target_out_of_reach_is_not_claimed():
    result = ax.shrink(outlier(), "int8", {"x": X}, min_snr=120)
    assert not result.reached and "out of reach" in str(result)


def test_convolutions_with_uneven_channels_get_a_scale_each():
    weight = RANDOM.normal(size=(16, 20, 5)) * np.logspace(0, -3, 16)[:, None, None]
    ends = "g (float[1, 20, T] x) => (float[1, 16, U] y)"
    gains = np.logspace(0, 3, 16)[:, None]
    model = model_of("a = Conv(x, w, b) y = Mul(a, g)", ends, w=weight, b=weight[:, 0, 0], g=gains)
    result = ax.shrink(model, "int8", {"x": X[None]})
    assert result.reached and not result.kept
    assert "ConvInteger" in {node.op_type for node in result.model.graph.node}


def test_silero_keeps_its_segments_on_speech_that_it_was_not_given(speech):
    shapes = {"input": [1, 576], "state": [2, 1, 128]}
    silero = ax.fix_inputs(fetched("silero_vad"), shapes, {"sr": 16_000})
    chunks = [{"input": chunk} for chunk in ax.split_chunks(speech, 512, context=64)]
    result = ax.shrink(silero, "int8", chunks[:156])
    assert result.reached and result.sizes[1] < result.sizes[0] / 2  # the LSTM is converted too

    def segments(model):
        session, found = ort.InferenceSession(model.SerializeToString()), []
        state = np.zeros((2, 1, 128), np.float32)
        for chunk in chunks:
            probability, state = session.run(None, chunk | {"state": state})
            found.append(probability.item())
        return ax.find_segments(found, len(speech))

    assert np.abs(np.subtract(segments(silero), segments(result.model))).max() <= 2 * 512


@pytest.mark.parametrize(
    ("model", "to", "feeds", "message"),
    [
        (outlier(), "int4", {"x": X}, "'float16' or 'int8'"),
        (model_of("y = Neg(x)"), "int8", {"x": X}, "nothing to convert"),
        (model_of("y = MatMul(x, w)", w=W), "int8", {"x": 0 * X}, "real audio"),
    ],
)
def test_bad_input(model, to, feeds, message):
    with pytest.raises(ax.InputError, match=message):
        ax.shrink(model, to, feeds)


@pytest.mark.parametrize(
    ("total", "ends"),
    [
        ("t = Constant <value_int = 0> () total = CumSum(a, t)", ENDS),
        ("t = Constant <value_ints = [0]> () total = ReduceSum(a, t)", ENDS),
        (
            "total = Add(h, a) h_out = Identity(total)",
            "g (float[20, 64] x, float[20, 64] h) => (float[20, 64] y, float[20, 64] h_out)",
        ),
    ],
)
def test_a_running_sum_stays_in_float32_until_it_has_a_bound(total, ends):
    body = f"a = Abs(x) {total} safe = Add(total, one) level = Log(safe) y = MatMul(level, w)"
    result = ax.shrink(model_of(body, ends, w=W, one=1), "float16", [{"x": X}] * 2)
    assert result.reached and not result.kept
    assert result.unconverted.keys() - {"h_out"} == {"total", "safe", "level"}


def test_a_node_that_the_runtime_refuses_in_float16_is_not_blamed_on_rounding(monkeypatch):
    real = measure.attempt

    def without_a_kernel(model, *rest):
        if any(node.name == "picky" and "float16" in node.input[0] for node in model.graph.node):
            model = model_of("y = NoSuchKernel(x)")
        return real(model, *rest)

    monkeypatch.setattr(measure, "attempt", without_a_kernel)
    result = ax.shrink(model_of("a = MatMul(x, w) [picky] y = Tanh(a)", w=W), "float16", {"x": X})
    assert result.kept == ["picky"]
    assert result.reasons["picky"].startswith("runtime: onnxruntime fails")


def test_the_result_carries_its_verdict():
    model = ax.parse_model("g (float[N] x) => (float[N] y) { y = Tanh(x) }")
    feeds = {"x": np.linspace(-1, 1, 99, dtype=np.float32)}
    check = ax.shrink(model, "float16", feeds).check
    assert check.matches and check.snr > 45 and check.against == "onnxruntime"
    assert not ax.shrink(model, "float16", feeds, min_snr=200).check.matches
