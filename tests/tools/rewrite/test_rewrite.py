"""`rewrite` as a whole: what it chooses, what it checks, and what it admits."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import audionnx as ax
from audionnx.core.session import Session
from audionnx.tools.rewrite import plan
from audionnx.tools.rewrite.rule import rule
from helpers import ROOT, case_file, fetched, parse

CASES = Path(__file__).with_name("cases")
X = {"x": np.float32([1, 2, 3])}


def negate():
    return parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")


@pytest.mark.parametrize(
    ("name", "target", "verdict"),
    [
        ("repeat_interleave_dynamo", "tract", "matches"),
        ("repeat_interleave_loop", "tract", "matches"),
        ("script_cat_ragged", "openvino", "matches"),
        ("script_stack", "tract", "matches"),
        ("tf_complex_custom_ops", "onnxruntime", "no reference"),
        ("tf_complex_custom_ops", "tract", "no reference"),
        ("torch_istft_int32_scatternd", "onnxruntime", "matches"),
    ],
)
def test_exported_cases(evaluate, name, target, verdict):
    feeds = dict(np.load(CASES / f"{name}.npz"))
    expected = feeds.pop("expected")
    result = ax.rewrite(case_file(CASES / f"{name}.onnx"), target, feeds)
    assert result.ok and result.applied and result.check.verdict == verdict
    assert ax.snr(expected, evaluate(result.model, target, **feeds)) > 100


def test_without_feeds_the_result_still_runs_in_tract():
    result = ax.rewrite(case_file(CASES / "repeat_interleave_dynamo.onnx"), "tract")
    assert result.ok and not result.verified and "Pass feeds" in str(result)
    session = Session(result.model, "tract", in_process=True)
    for durations in ([0, 0, 3], [2], [1, 4, 0, 0, 2, 6, 0]):
        x = np.arange(4 * len(durations), dtype=np.float32).reshape(-1, 4)
        found = session.run({"x": x, "d": np.int64(durations)})["y"]
        assert np.array_equal(found, x.repeat(durations, 0))


def test_model_that_needs_nothing_comes_back_as_an_equal_copy():
    model = negate()
    result = ax.rewrite(model, "tract", X)
    assert result.verified and not result.applied
    assert result.model == model and result.model is not model


def test_changed_result_is_never_a_success(monkeypatch):
    @rule("Neg")
    def careless(op, node):
        return op.Abs(node.inputs[0])

    monkeypatch.setattr(plan, "rules_for", lambda *_: [careless])
    # tract refuses the stale shape, so there is no falling back on the original.
    stale = parse("g (float[3] x) => (float[3] y) <float[7] a> { a = Relu(x) y = Neg(a) }")
    result = ax.rewrite(stale, "tract", X)
    assert result.check.verdict == "differs" and not result.ok and not result.verified
    assert "'y' has an SNR of only -6 dB" in result.remaining[0].reason


def test_rule_that_breaks_is_a_reason_not_a_crash():
    @rule("Neg")
    def broken(op, node):
        return op.Abs(node.inputs[0]).no_such_thing

    result = ax.apply_rules(negate(), [broken])
    assert "no_such_thing" in result.remaining[0].reason
    assert ax.describe(result.model).operators == {"Neg": 1}


def test_noise_is_held_fixed():
    model = parse("""g (float[N] x) => (float[N] y) <int64[1] axis = {0}> {
        noise = RandomNormalLike(x)
        y = CumSum(noise, axis) }""")
    result = ax.rewrite(model, "tract", X)
    assert result.verified and "same noise" in result.check.detail
    assert "RandomNormalLike" in ax.describe(result.model).operators


def test_stale_shapes_and_odd_axis_names_are_cleared_for_tract():
    model = parse("g (float[N] x) => (float[5] y) <float[5] a> { a = Neg(x) y = Abs(a) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "time (s) + 1"
    result = ax.rewrite(model, "tract", X)
    assert result.verified
    assert [change.rule for change in result.applied] == ["recorded_shapes", "axis_names"]


def squeeze_if_one(frames):
    return parse(f"""g (float[4, {frames}] x) => (float[] y) <int64[1] one = {{1}}> {{
        size = Shape <start = -1> (x)
        is_one = Equal(size, one)
        y = If(is_one) <then_branch = a () => (float[] p) {{ p = Squeeze(x, one) }},
                        else_branch = b () => (float[] q) {{ q = Identity(x) }}> }}""")


def test_if_is_folded_when_decided_and_advised_on_when_not():
    decided = ax.rewrite(squeeze_if_one(1), "tract", {"x": np.ones((4, 1), np.float32)})
    assert decided.verified
    blocked = ax.rewrite(squeeze_if_one("F"), "tract")
    assert blocked.remaining[0].operator == "If" and "fix_inputs" in blocked.remaining[0].reason
    assert blocked.remaining[0].node == "y"
    assert "decided_ifs" not in [change.rule for change in blocked.applied]


def test_silero_gets_advice_in_tract():
    result = ax.rewrite(fetched("silero_vad_16k_op15"), "tract")
    assert not result.ok and "fix_inputs" in str(result)


def test_unknown_operator_is_reported_in_the_runtimes_words():
    model = parse('g (float[N] x) => (float[N] y) { ["<b>|"] y = Mystery(x) }')
    result = ax.rewrite(model, "onnxruntime", X)
    assert (result.remaining[0].node, result.remaining[0].operator) == ("<b>|", "Mystery")
    assert "No Op registered" in str(result) and "<b>" not in result._repr_markdown_()


def test_converter_fault_in_a_file_that_runs_is_noted_not_mended():
    model = parse("""g (float[N] x) => (int64[1] y) <int64[1] hop = {2}> {
        n = Shape(x) a = Neg(n) b = Div(a, hop) y = Neg(b) }""")
    model.producer_name = "tf2onnx"
    result = ax.rewrite(model, "onnxruntime", X)
    assert result.verified and not result.applied and "ceil_division" in result.notes[0]


def test_rules_reach_into_functions_and_subgraphs(evaluate):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17, "own": 1]>
        g (float[1, 8, 1] x, bool flag) => (float[] y) {
            y = If(flag) <then_branch = a () => (float[] p) { p = own.Spectrum(x) },
                          else_branch = b () => (float[] q) { q = DFT <inverse = 1> (x) }> }
        <domain: "own", opset_import: ["": 17]>
        Spectrum (s) => (t) { t = DFT(s) }""")
    feeds = {"x": np.arange(8, dtype=np.float32).reshape(1, 8, 1), "flag": np.array(False)}
    result = ax.rewrite(model, "onnxruntime", feeds)
    assert result.verified and "DFT" not in ax.describe(result.model).operators
    feeds["flag"] = np.array(True)
    assert ax.snr(evaluate(model, **feeds), evaluate(result.model, **feeds)) > 110


def test_bad_arguments_fail_at_once():
    with pytest.raises(ax.InputError, match="no runtime 'tflite'"):
        ax.rewrite(negate(), "tflite")
    with pytest.raises(ax.InputError, match="no input 'z'"):
        ax.rewrite(negate(), "tract", {"z": X["x"]})


def test_feeds_that_give_only_nan_verify_nothing():
    model = parse("g (float[N] x) => (float[N] y) { y = Abs(x) }")
    assert not ax.rewrite(model, "tract", {"x": np.full(3, np.nan, np.float32)}).verified


def test_the_reference_is_more_exact_than_onnx_runtimes_own_transform():
    model = parse("g (float[1, 3000, 1] x) => (float[] y) { y = DFT <onesided = 1> (x) }")
    x = np.random.default_rng(0).standard_normal((1, 3000, 1), np.float32)
    assert ax.rewrite(model, "tract", {"x": x}).check.snr > 120


def test_durations_are_expanded_after_the_lengths_are_fixed_too():
    folder = ROOT / "tests" / "tools" / "rewrite" / "cases"
    model = ax.load_model(case_file(folder / "repeat_interleave_loop.onnx"))
    with np.load(folder / "repeat_interleave_loop.npz") as arrays:
        feeds = {value.name: arrays[value.name] for value in model.graph.input}
    fixed = ax.fix_inputs(model, {name: array.shape for name, array in feeds.items()})
    assert ax.rewrite(fixed, "tract", feeds).verified


def test_a_model_that_worked_is_not_broken(monkeypatch):
    @rule("Neg")
    def breaks(op, node):
        """Wrong on purpose."""
        return op.Abs(node.inputs[0])

    monkeypatch.setattr(plan, "rules_for", lambda *_: [breaks])
    result = ax.rewrite(negate(), "openvino", X)
    assert result.verified and not result.applied and result.model == negate()
