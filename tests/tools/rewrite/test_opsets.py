"""A lowered model is valid at its opset and computes the same, or says what is in the way."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx.reference import ReferenceEvaluator

import audionnx as ax
from audionnx.cli import main
from audionnx.core.nodes import default_opset
from audionnx.core.releases import COURSE_RELEASES, install_release
from audionnx.tools.rewrite.opsets.lowering import lower
from helpers import fetched, parse, unavailable

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 three = {3}, int64 minus = {-3},
    int64[1] last = {-1}, int64[1] time = {1}, int64[1] two = {2}, int64[1] back = {-2},
    int64[1] least = {-9223372036854775808}, int64[1] most = {9223372036854775807},
    int64[2] amounts = {2, 1}, int64[2] none_and_all = {0, 4}, int64[4] heads = {1, 2, -1, 2},
    float half = {0.5}, float large = {1000}, float[4] scale = {1, 2, 3, 4},
    float[3] twice = {1, 2, 1}>"""
LENGTH = "n = Shape <start = 1, end = 2> (x) t = Squeeze(n)"
GRAPHS = {
    "softmax": "y = Softmax <axis = 1> (x)",
    "default axis": "y = LogSoftmax(x)",
    "layer norm": "a = Add(x, large) y = LayerNormalization(a, scale, scale)",
    "function bodies": "a = Gelu(x) b = HardSwish(a) y = RMSNormalization(b, scale)",
    "attention": "q = Reshape <allowzero = 1> (x, heads) y = Attention <is_causal = 1> (q, q, q)",
    "reduction": "a = ReduceMean <keepdims = 0> (x, last) y = Unsqueeze(a, back)",
    "reversal": "y = Slice(x, last, least, time, last)",
    "steps": "y = Slice(x, time, most, time, two)",
    "computed slice": f"{LENGTH} a = Div(n, two) b = Neg(a) y = Slice(x, b, most, time)",
    "odd pad": f'{LENGTH} a = Mod(n, two) p = Concat <axis = 0> (a, a) y = Pad(x, p, "", time)',
    "wrap": 'y = Pad <mode = "wrap"> (x, amounts, "", time)',
    "range": f"{LENGTH} y = Range(t, minus, minus)",
    "integers": f"""{LENGTH} a = Range(minus, t, one) b = Mod(a, minus) c = Clip(a, zero, three)
        d = GreaterOrEqual(a, one) y = Where(d, c, b)""",
    "last frame": "y = Gather <axis = 1> (x, last)",
    "triangle": "y = Trilu <upper = 0> (x, one)",
    "split": "a, y = Split <axis = -1, num_outputs = 2> (x)",
    "empty split": "a, y = Split <axis = 2> (x, none_and_all)",
    "computed clip": "a = ReduceMean <keepdims = 0> (x) y = Clip(x, a, half)",
    "equal": "a = Relu(x) y = Equal(a, x)",
    "upsampling": """y = Resize <coordinate_transformation_mode = "asymmetric",
        nearest_mode = "floor"> (x, "", twice)""",
    "branch": """s = ReduceSum <keepdims = 0> (x) c = Less(s, half) y = If(c) <
        then_branch = a () => (p) { p = Softmax <axis = 1> (x) },
        else_branch = b () => (q) { m = ReduceMax(x, last) q = Sub(x, m) }>""",
    "no bias": "a = Flatten <axis = 2> (x) y = Gemm <transB = 1> (a, a)",
    "matrix by batch": """a = Flatten <axis = 2> (x) b = Transpose <perm = [0, 2, 1]> (x)
        y = MatMul(a, b)""",
    "integer power": "y = Pow(x, three)",
    "ceiling": "y = MaxPool <kernel_shape = [3], strides = [2], ceil_mode = 1> (x)",
    "dft": "a = Unsqueeze(x, last) y = DFT(a)",
    "stft": "a = Flatten(x) b = Unsqueeze(a, last) y = STFT(b, three, scale)",
    "overlap-add": f"""{LENGTH} a = Transpose <perm = [0, 2, 1]> (x) four = Add(two, two)
        size = Add(n, three) y = Col2Im(a, size, four)""",
}
SILERO = {"input": [1, 576], "state": [2, 1, 128]}, {"sr": 16_000}


def model_of(body):
    model = parse(f"g (float[1, T, 4] x) => (y) {CONSTANTS} {{ {body} }}", 23)
    model.ir_version = 11
    return onnx.shape_inference.infer_shapes(model)


def outputs(model, feeds):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)


@pytest.mark.parametrize(("opset", "ir_version"), [(13, 7), (11, 6), (9, 4)])
@pytest.mark.parametrize("name", GRAPHS)
def test_same_results_at_every_length(name, opset, ir_version):
    model = model_of(GRAPHS[name])
    result = lower(model, opset)
    assert not result.remaining
    assert (default_opset(result.model), result.model.ir_version) == (opset, ir_version)
    onnx.shape_inference.infer_shapes(result.model, check_type=True, strict_mode=True)
    for length in (2, 7, 12):
        feeds = {"x": np.random.default_rng(length).normal(size=(1, length, 4)).astype("f")}
        (wanted,), (found,) = outputs(model, feeds), outputs(result.model, feeds)
        atol = 2e-3 if name == "layer norm" else 1e-5  # its input has lost digits to the offset
        np.testing.assert_allclose(found, wanted, atol=atol, strict=True)


@pytest.mark.parametrize("opset", [13, 11, 9])
def test_a_batch_first_layer_which_onnx_runtime_refuses(opset):
    model = model_of("""w = Constant <value = float[1, 1, 4] {0.1, -0.2, 0.3, 0.4}> ()
        r = Constant <value = float[1, 1, 1] {0.5}> ()
        y = RNN <hidden_size = 1, layout = 1> (x, w, r)""")
    feeds = {"x": np.random.default_rng(0).normal(size=(1, 7, 4)).astype("f")}
    lowered = lower(model, opset).model
    assert default_opset(lowered) == opset
    (wanted,), (found,) = ReferenceEvaluator(model).run(None, feeds), outputs(lowered, feeds)
    np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("[it] y = CumSum(x, one)", "first appears in opset 11"),
        ("[it] y = ArgMax <select_last_index = 1> (x)", "select_last_index"),
        ('[it] y = Resize(x, "", twice)', "coordinate_transformation_mode|nearest_mode"),
        (f"{LENGTH} a = Sub(n, n) [it] y = ReduceSum(x, a)", "computed"),
    ],
)
def test_what_cannot_be_expressed_is_listed_by_node(body, reason):
    result = ax.rewrite(model_of(body), "onnxruntime", opset=9)
    assert not result.ok and result.check.verdict == "fails" and default_opset(result.model) == 23
    assert result.remaining[0].node == "it"
    assert any(word in result.remaining[0].reason for word in reason.split("|"))


@pytest.mark.parametrize(("label", "name"), [("", "y"), ("[it]", "it")])
@pytest.mark.parametrize("call", ["CumSum(a, one)", 'ScatterND <reduction = "add"> (a, i, a)'])
def test_a_blocker_has_a_name_from_the_users_model(call, label, name):
    body = f"i = Constant <value = int64[1, 1] {{0}}> () a = Relu(x) {label} y = {call}"
    result = ax.rewrite(model_of(body), "onnxruntime", opset=9)
    assert not result.ok and result.remaining[0].node == name


def test_an_older_model_keeps_its_opset_and_loses_a_new_ir_version():
    model = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }", 11)
    result = ax.rewrite(model, "onnxruntime", opset=15)
    assert (default_opset(result.model), result.model.ir_version, model.ir_version) == (11, 6, 9)
    assert "stays in opset 11" in str(result)


@pytest.mark.parametrize("opset", [8, 900, "11", 11.0, True])
def test_bad_opset(opset):
    with pytest.raises(ax.InputError, match="whole number from 9"):
        ax.rewrite(model_of("y = Neg(x)"), "onnxruntime", opset=opset)


def test_a_release_that_refused_the_model_runs_it():
    release, model = COURSE_RELEASES[0], model_of(GRAPHS["attention"])
    try:
        install_release(release)
    except ax.DownloadError as error:
        unavailable(str(error))
    feeds = {"x": np.random.default_rng(0).normal(size=(1, 6, 4)).astype("f")}
    with pytest.raises(ax.RuntimeFailure, match="IR version"):
        ax.run(model, feeds, release)
    assert ax.rewrite(model, release, feeds, opset=17).verified


@pytest.mark.parametrize("opset", [11, 9])
def test_silero_with_its_state(speech, opset):
    chunks = [{"input": chunk} for chunk in ax.split_chunks(speech[:32_000], 512, context=64)]
    result = ax.rewrite(
        ax.fix_inputs(fetched("silero_vad"), *SILERO), "onnxruntime", chunks, opset=opset
    )
    assert result.verified and result.check.snr > 90 and default_opset(result.model) == opset
    onnx.checker.check_model(result.model, full_check=True)


def test_whisper_encoder_at_opset_9(speech):
    encoder = ax.load_model(fetched("whisper_tiny_encoder"))
    del encoder.graph.output[1:]
    (mel,) = outputs(ax.whisper_features(), {"audio": np.resize(speech, (1, 480_000))})
    lowered, feeds = lower(encoder, 9).model, {"input_features": mel}
    onnx.checker.check_model(lowered, full_check=True)
    assert default_opset(lowered) == 9
    assert ax.snr(outputs(encoder, feeds)[0], outputs(lowered, feeds)[0]) > 90


def test_repair_fixes_the_size_that_the_opset_needs(tmp_path):
    model = model_of("a, y = Split <axis = 1, num_outputs = 2> (x)")
    ax.save_model(model, tmp_path / "new.onnx")
    np.savez(tmp_path / "in.npz", x=np.arange(20, dtype="f").reshape(1, 5, 4))
    files = [tmp_path / "new.onnx", "--inputs", tmp_path / "in.npz", "--out", tmp_path / "old"]
    assert main(["repair", *map(str, files), "--runtime", "onnxruntime", "--opset", "9"]) == 0
    saved = onnx.load(tmp_path / "old" / "model.onnx")
    assert (default_opset(saved), saved.ir_version) == (9, 4)
    assert outputs(saved, dict(np.load(tmp_path / "in.npz")))[0].ravel().tolist() == [
        *range(12, 20)
    ]
