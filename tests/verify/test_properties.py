"""Random small graphs, with tiny constants and silent input, keep their meaning."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

import audionnx as ax
from audionnx.core.nodes import ELEMENTWISE
from audionnx.core.session import Session
from audionnx.graph.fold import FOLDABLE
from helpers import parse

PLAIN = {"graph_optimization_level": "ORT_DISABLE_ALL", "threads": 1}
TINY = st.sampled_from([1e-12, 1e-10, 1e-9, 1e-7])
NEAR_ONE = st.sampled_from([1 - 1e-6, 1 - 5e-6, 1.0])
BOUND = st.sampled_from([-2.0, -0.5, 0.0, 0.5, 2.0])
# Each layer takes {x} to {y}, both [1, 4], and is finite on silence only thanks to its constants.
LAYERS = [
    ("{t} = Mul({x}, {x}) {u} = Add({t}, {a}) {y} = Log({u})", TINY, TINY),
    ("{t} = Abs({x}) {u} = Sub({a}, {t}) {y} = Mul({u}, {b})", TINY, st.just(1e3)),
    ("{t} = Abs({x}) {u} = Add({a}, {t}) {y} = Div({b}, {u})", TINY, TINY),
    ("{t} = Sign({x}) {u} = Mul({t}, {a}) {y} = Sub({t}, {u})", NEAR_ONE, TINY),
    ("{t} = Clip({x}, {a}) {u} = Clip({t}, , {b}) {y} = Relu({u})", BOUND, BOUND),
    ("{t} = Max({x}, {a}) {u} = Min({t}, {b}) {y} = Add({u}, {x})", BOUND, BOUND),
    ("{t} = Mul({a}, {b}) {u} = Identity({t}) {y} = Add({x}, {u})", TINY, NEAR_ONE),
    ("{t} = Shape({x}) {u} = Transpose({x}) {y} = Reshape({u}, {t})", TINY, TINY),
    ("{t} = Cast<to = 10>({x}) {u} = Cast<to = 1>({t}) {y} = Tanh({u})", TINY, TINY),
    ("{t} = MatMul({x}, w) {u} = Add({t}, {a}) {y} = Tanh({u})", TINY, TINY),
    ("{t} = Greater({x}, {a}) {u} = Neg({x}) {y} = Where({t}, {u}, {b})", TINY, BOUND),
    ("{t} = ReduceL2({x}) {u} = Max({t}, {a}) {y} = Div({x}, {u})", TINY, TINY),
]
NOISE = np.random.default_rng(0).normal(size=(2, 1, 4)).astype(np.float32)
INPUTS = [np.zeros((1, 4), np.float32), NOISE[0], 1e-6 * NOISE[1]]


@st.composite
def graphs(draw):
    lines, constants = [], {"w": np.float32(np.arange(16).reshape(4, 4) / 10 - 0.7)}
    layers = draw(st.lists(st.sampled_from(LAYERS), min_size=1, max_size=4))
    for index, (text, a, b) in enumerate(layers):
        names = {letter: f"{letter}{index}" for letter in "xtuab"} | {"y": f"x{index + 1}"}
        lines.append(text.format(**names))
        constants |= {names["a"]: np.float32(draw(a)), names["b"]: np.float32(draw(b))}
    model = parse(f"g (float[1, 4] x0) => (float[1, 4] x{len(layers)}) {{ {' '.join(lines)} }}")
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(constants[name]), name)
        for name in sorted(used & constants.keys())
    )
    return model


def outputs(model, inputs, runtime="onnxruntime"):
    session = Session(model, runtime, PLAIN if runtime == "onnxruntime" else {}, in_process=True)
    return np.array([next(iter(session.run({"x0": x}).values())) for x in inputs])


@settings(max_examples=80)
@given(graphs())
def test_fix_inputs_and_batch_over_time_change_no_value(model):
    wanted = outputs(model, INPUTS)
    np.testing.assert_array_equal(outputs(ax.fix_inputs(model, {"x0": [1, 4]}), INPUTS), wanted)
    (batched,) = outputs(ax.batch_over_time(model, {}), [np.stack(INPUTS)])
    np.testing.assert_allclose(batched, wanted, 1e-4, 1e-6 * np.abs(wanted).max())


@settings(max_examples=15)
@given(graphs(), st.sampled_from(ax.RUNTIMES))
def test_what_rewrite_verifies_is_right(model, runtime):
    result = ax.rewrite(model, runtime, [{"x0": x} for x in INPUTS])
    wanted = outputs(model, INPUTS)
    np.testing.assert_array_equal(outputs(result.model, INPUTS), wanted)
    if result.verified:
        got = outputs(result.model, INPUTS, runtime)
        np.testing.assert_allclose(got, wanted, 2e-3, 2e-3 * np.abs(wanted).max())


def arity(name):
    return onnx.defs.get_schema(name, 20).min_input + (name in ("Max", "Mean", "Min", "Sum"))


ON_FLOATS = [
    name
    for name in sorted(FOLDABLE & ELEMENTWISE)
    if onnx.defs.has(name)
    and name != "Mod"
    and "tensor(float)" in onnx.defs.get_schema(name).inputs[0].types
    and not any(a.required for a in onnx.defs.get_schema(name).attributes.values())
]
OTHERS = [
    *("Div(i, j)", "Mod(i, j)", "Mod<fmod = 1>(i, j)", "Pow(i, two)", "Cast<to = 7>(a)"),
    *("ArgMax(a)", "ArgMin<select_last_index = 1>(i)", "CumSum<exclusive = 1>(a, zero)"),
    *("HannWindow(six)", "HammingWindow<periodic = 0>(six)", "BlackmanWindow(six)"),
    *("Range(six, zero, back)", "MatMul(a, b)", 'Einsum<equation = "i,j->ij">(a, b)'),
    *(f"Reduce{name}(a)" for name in ("L1", "L2", "Max", "Mean", "Min", "Prod", "SumSquare")),
    *("ReduceMean(i)", "ReduceSum(i)", "NonZero(i)", "Size(a)", "Shape<start = -1>(a)"),
]


@pytest.mark.parametrize(
    "call", [f"{name}({', '.join('abb'[: arity(name)])})" for name in ON_FLOATS] + OTHERS
)
def test_folding_gives_what_onnx_runtime_computes(call):
    model = parse(
        f"""g () => (float[] y) <float[6] a = {{-2.5, -0.5, 0, 1e-10, 0.5, 1.5}},
        float[6] b = {{2, -3, 1, 0.5, 2, -1}}, int64[4] i = {{-7, 7, -7, 0}},
        int64[4] j = {{2, -2, -2, 3}}, int64 two = {{2}}, int64 six = {{6}}, int64 zero = {{0}},
        int64 back = {{-4}}> {{ made = {call}  y = Cast<to = 1>(made) }}""",
        20,
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    wanted, got = (
        Session(one, "onnxruntime", PLAIN, in_process=True).run({})["y"]
        for one in (model, ax.fix_inputs(model))
    )
    np.testing.assert_allclose(got, wanted, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(
    ("opset", "call"),
    [
        (9, "Clip<min = -1.0, max = 1.0>(a)"),
        (9, "Slice<starts = [1], ends = [2], axes = [1]>(a)"),
        (10, "Pad<pads = [0, 1, 0, 0], value = 2.0>(a)"),
        (11, "ReduceSum<axes = [1]>(a)"),
        (11, "Unsqueeze<axes = [0]>(a)"),
        (13, "ReduceMean<axes = [0]>(a)"),
    ],
)
def test_folding_heeds_the_opset(opset, call):
    model = parse(f"g () => (float[] y) <float[2, 2] a = {{-3, 0, 1, 5}}> {{ y = {call} }}", opset)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    fixed = ax.fix_inputs(model)
    assert [node.op_type for node in fixed.graph.node] == ["Constant"]
    wanted, got = (
        Session(m, "onnxruntime", PLAIN, in_process=True).run({})["y"] for m in (model, fixed)
    )
    np.testing.assert_array_equal(got, wanted, strict=True)
