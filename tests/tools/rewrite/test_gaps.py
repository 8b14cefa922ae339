"""Where runtimes depart from the standard: public reports, ONNX's own tests, and known hazards."""

import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import audionnx as ax
from audionnx.tools.rewrite.sweep import faults_in
from helpers import case_file, parse

HERE = Path(__file__).parent


def is_right(model, feeds, expected, runtime):
    got = ax.run(model, feeds, runtime)
    return all(
        got[name].shape == wanted.shape and np.allclose(got[name], wanted, 1e-3, 1e-5)
        for name, wanted in expected.items()
    )


@pytest.mark.parametrize("case", sorted((HERE / "reported").iterdir()), ids=lambda path: path.name)
def test_reported_case(case):
    target = json.loads((case / "case.json").read_text())["target"]
    feeds = dict(np.load(case / "inputs.npz"))
    result = ax.rewrite(case_file(case / "model.onnx"), target, feeds)
    assert result.verified and result.applied
    got = ax.run(result.model, feeds, target).values()
    for wanted, found in zip(np.load(case / "expected.npz").values(), got, strict=False):
        assert ax.snr(wanted, found) > 80


@pytest.fixture(scope="module")
def operator_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in collect_testcases(None)}


@pytest.mark.parametrize("name", (HERE / "operator_tests.txt").read_text().split())
def test_onnx_operator_test(operator_tests, name):
    model, (inputs, outputs) = operator_tests[name].model, operator_tests[name].data_sets[0]
    for value, array in list(zip(model.graph.input, inputs, strict=True))[1:]:
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
    del model.graph.input[1:]  # as exporters write them
    model.ir_version = min(max(model.ir_version, 4), 10)
    feeds = {model.graph.input[0].name: np.asarray(inputs[0])}
    expected = {v.name: np.asarray(a) for v, a in zip(model.graph.output, outputs, strict=True)}
    for runtime in ax.RUNTIMES:
        result = ax.rewrite(model, runtime, feeds)
        assert result.verified, result
        assert is_right(result.model, feeds, expected, runtime)


def recurrent(op, attributes="", extra="", declared=""):
    gates, rng = {"LSTM": 4, "GRU": 3}[op], np.random.default_rng(0)
    model = parse(f"""g (float[T, 2, 3] x {declared}) => (float[T, 1, 2, 4] y) {{
        y = {op}<hidden_size = 4 {attributes}>(x, w, r, b {extra}) }}""")
    shapes = {"w": (1, 4 * gates, 3), "r": (1, 4 * gates, 4), "b": (1, 8 * gates), "p": (1, 12)}
    for name in shapes.keys() & set(model.graph.node[0].input):
        weights = rng.normal(0, 0.5, shapes[name]).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    return model


POOL = """g (float[6, 2, 3] x) => (float[6, 2, M] y) { y = AveragePool
    <kernel_shape = [4], strides = [2], pads = [1, 1], ceil_mode = 1, count_include_pad = 1>(x) }"""


def arithmetic(nodes):
    return parse(f"""g (float[6, 2, 3] x) => (float[6, 2, 3] y)
        <float zero = {{0}}, float ten = {{10}}, int64 up = {{3}}, int64 down = {{-3}}>
        {{ {nodes} }}""")


WHOLE = "t = Mul(x, ten) i = Cast <to = 7> (t) m = Mod(i, {}) y = Cast <to = 1> (m)"
INFINITE = "r = Floor(x) d = Div(ten, r) n = IsInf {} (d) y = Where(n, zero, d)"
SILENTLY_WRONG = {
    "negative dividend": ("tract", arithmetic(WHOLE.format("up"))),
    "negative divisor": ("tract", arithmetic(WHOLE.format("down"))),
    "celu": ("tract", arithmetic("y = Celu <alpha = 2.0> (x)")),
    "nan_to_num": ("openvino", arithmetic("d = Sqrt(x) n = IsNaN(d) y = Where(n, zero, d)")),
    "infinity": ("openvino", arithmetic(INFINITE.format(""))),
    "one infinity": ("openvino", arithmetic(INFINITE.format("<detect_negative = 0>"))),
    "reverse": ("tract", recurrent("GRU", ', direction = "reverse"')),
    "clip": ("tract", recurrent("LSTM", ", clip = 0.5")),
    "activations": ("tract", recurrent("GRU", ', activations = ["Sigmoid", "Relu"]')),
    "peepholes": ("openvino", recurrent("LSTM", extra=", , , , p")),
    "input_forget": ("openvino", recurrent("LSTM", ", input_forget = 1")),
    "lengths": ("openvino", recurrent("LSTM", extra=", n", declared=", int32[2] n")),
    "ceil_mode": ("openvino", parse(POOL, 19)),
}


@pytest.mark.parametrize("name", SILENTLY_WRONG)
def test_a_hazard_is_real_and_is_cured_without_feeds(name):
    runtime, model = SILENTLY_WRONG[name]
    feeds = {"x": np.random.default_rng(1).normal(size=(6, 2, 3)).astype(np.float32)}
    feeds |= {"n": np.int32([6, 3])} if name == "lengths" else {}
    expected = ax.run(model, feeds)
    assert not is_right(model, feeds, expected, runtime)
    assert ax.snr(expected["y"], ax.Stream(model, runtime, state={}).step(feeds)["y"]) > 90
    result = ax.rewrite(model, runtime)
    assert result.ok and not result.verified and not list(faults_in(result.model, runtime))
    assert is_right(result.model, feeds, expected, runtime)


def test_a_hazard_with_no_cure_is_not_called_ok():
    model = parse("g (float[1, 2, 3] x) => (float[1, 2, 1] y) { [pool] y = GlobalLpPool(x) }", 13)
    assert [blocker.node for blocker in ax.rewrite(model, "tract").remaining] == ["pool"]
    onnx.checker.check_model(model)


def test_a_condition_with_two_axes_loads_in_openvino():
    model = parse("""g (float[1, 1] x) => (float[1, 1] y) <float half = {0.5}> {
        high = Greater(x, half)
        y = If(high) <then_branch = a () => (float[1, 1] p) { p = Neg(x) },
                      else_branch = b () => (float[1, 1] q) { q = Exp(x) }> }""")
    result = ax.rewrite(model, "openvino", [{"x": np.float32([[v]])} for v in (0.2, 0.9)])
    assert result.verified and "decided_ifs" not in str(result)
