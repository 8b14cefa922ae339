"""What `diagnose` can explain, `repair` can cure. And the rule table is all that a rule needs."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import audionnx as ax
from audionnx.core.session import DOUBTFUL_IN_ORT
from audionnx.tools.rewrite.rule import faults_of
from helpers import parse

X = np.random.default_rng(0).normal(0, 0.3, (1, 2, 40)).astype(np.float32)


def rules_of(result):
    return [change.rule for change in result.applied]


def test_the_core_knows_which_operators_onnx_runtime_gets_wrong():
    operators = {name for fault in faults_of("onnxruntime") for name in fault.operators}
    assert operators - {"Conv", "ConvTranspose"} <= DOUBTFUL_IN_ORT  # auto_pad's, but not at fault


@pytest.mark.parametrize("runtime", ax.RUNTIMES)
@pytest.mark.parametrize("constant", ["double", "int64"])
def test_a_constant_of_another_type_gets_a_cast(runtime, constant):
    model = parse(f"""g (float[1, 2, T] x) => (float[1, 2, T] y) <{constant} mean = {{2}}> {{
        c = Sub(x, mean)  y = Tanh(c) }}""")
    result = ax.repair(model, runtime, {"x": X})
    assert "mixed_types" in rules_of(result) and (result.undecided or result.verified)
    assert ax.snr(np.tanh(X - 2), ax.run(result.model, {"x": X}, runtime)["y"]) > 100


def test_an_unused_opset_is_dropped_and_named():
    model = parse("g (float[1, 2, T] x) => (float[1, 2, T] y) { y = Neg(x) }")
    model.opset_import.add(domain="ai.onnx.ml", version=99)
    result = ax.repair(model, "onnxruntime", {"x": X})
    assert "unused_opsets" in rules_of(result)
    np.testing.assert_array_equal(ax.run(result.model, {"x": X})["y"], -X)


def test_versions_that_the_runtime_does_not_know_are_lowered():
    model = parse("g (float[1, 2, T] x) => (float[1, 2, T] y) { y = Neg(x) }")
    model.opset_import[0].version, model.ir_version = onnx.defs.onnx_opset_version(), 99
    result = ax.rewrite(model, "onnxruntime", {"x": X})
    np.testing.assert_array_equal(ax.run(result.model, {"x": X})["y"], -X)


def power_spectrum(dtype):
    to = {"float": 1, "float16": 10}[dtype]
    model = parse(f"""g ({dtype}[1, 2, T] x) => ({dtype}[1, 2, T] y) {{
        h = Cast<to = 10>(x)  c = Mul(h, gain)  p = Mul(c, c)  s = Add(p, gain)  l = Log(s)
        y = Cast<to = {to}>(l) }}""")
    model.graph.initializer.append(numpy_helper.from_array(np.array(1000, np.float16), "gain"))
    return model


@pytest.mark.parametrize(("declared", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_float16_is_widened_where_tract_overflows(declared, dtype):
    feeds = {"x": X.astype(dtype)}
    result = ax.repair(power_spectrum(declared), "tract", feeds)
    assert "float16_to_float32" in rules_of(result), result
    got = ax.run(result.model, feeds, "tract")["y"]
    assert got.dtype == dtype and ax.snr(np.log((1000.0 * X) ** 2 + 1000), got) > 50


def test_a_loop_with_an_int32_counter_runs_in_tract():
    """As tf2onnx writes a Keras recurrent layer."""
    model = parse("""g (float[1, 2, 40] x) => (float[40, 1, 2] y)
        <int64 steps = {40}, bool go = {1}, int32 zero = {0}, float[1, 2] first = {0, 0}> {
        rows = Transpose<perm = [2, 0, 1]>(x)
        count, last, y = Loop(steps, go, zero, first) <body = b (int64 i, bool on, int32 at,
            float[1, 2] h) => (bool still, int32 after, float[1, 2] new, float[1, 2] out)
            <int32 one = {1}> {
            still = Identity(on)  after = Add(at, one)  row = Gather(rows, at)
            sum = Add(row, h)  new = Tanh(sum)  out = Identity(new) }> }""")
    assert ax.repair(model, "tract", {"x": X}).verified


@pytest.mark.parametrize("pads", ["0, 0, 1, 0, 0, 1", "0, 0, 3, 0, 0, 0", "0, 1, 0, 0, 1, 2"])
def test_a_wrapping_pad_keeps_its_dynamic_axis_in_tract(pads):
    text = f"""g (float[1, 2, T] x) => (float[1, C, U] y) <int64[6] pads = {{{pads}}}> {{
        y = Pad<mode = "wrap">(x, pads) }}"""
    assert ax.rewrite(parse(text, 19), "tract", {"x": X}).verified
