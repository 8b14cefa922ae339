"""The small rules: exporters' slips, and what tract needs in order to follow shapes."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import audionnx as ax
from helpers import parse

LENGTHS = st.integers(4, 12)


def ramp(*shape, dtype=np.float32):
    return np.arange(1, 1 + np.prod(shape), dtype=dtype).reshape(shape)


def graph(nodes, signature="float[2, N] x", result="float[]", opset=17):
    return parse(
        f"""g ({signature}) => ({result} y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64 start = {{0}}, int64 step = {{1}}> {{
        n = Shape <start = -1> (x)
        {nodes} }}""",
        opset,
    )


def ints(*numbers, kind="int64"):
    return f"Constant <value = {kind}[{len(numbers)}] {{{', '.join(map(str, numbers))}}}> ()"


# Each of these runs in ONNX Runtime before the rule, and must give the same in tract after it.
FOR_TRACT = {
    "ranks": "y = CumSum(x, one)",
    "defaults": "zeros = ConstantOfShape(n) y = Add(x, zeros)",
    "mixed_power": f"two = {ints(2)} y = Pow(x, two)",
    "integer_data": """whole = Cast <to = 7> (x) sums = CumSum(whole, step) less = Sub(n, sums)
        y = Cast <to = 1> (less)""",
    "shape_arithmetic": f"""narrow = Cast <to = 6> (n) rest = {ints(2, 1, kind="int32")}
        all = Concat <axis = 0> (rest, narrow) wide = Cast <to = 7> (all) y = Reshape(x, wide)""",
    "dynamic_reshape": """more = Add(n, one) less = Sub(n, one) area = Mul(n, n)
        count = Sub(area, one) ones = ConstantOfShape <value = float[1] {1}> (count)
        ramp = CumSum(ones, start) shape = Concat <axis = 0> (more, less)
        y = Reshape(ramp, shape)""",
    "dynamic_expand": """top = ReduceMax(x) count = Cast <to = 7> (top) flat = Reshape(count, one)
        shape = Concat <axis = 0> (flat, one, one) y = Expand(x, shape)""",
    "shared_range": """top = ReduceMax <keepdims = 0> (x) count = Cast <to = 7> (top)
        first = Range(start, count, step) length = Size(first) second = Range(start, length, step)
        sum = Add(first, second) y = Cast <to = 1> (sum)""",
}


@pytest.mark.parametrize("name", FOR_TRACT)
def test_rule_keeps_the_result_and_suits_tract(evaluate, applied, name):
    model = graph(FOR_TRACT[name])
    rewritten = applied(name, model)

    @given(LENGTHS)
    def check(length):
        x = ramp(2, length)
        assert np.array_equal(evaluate(rewritten, x=x), evaluate(model, x=x))
        assert np.array_equal(evaluate(rewritten, "tract", x=x), evaluate(model, x=x))

    check()


NEAR_MISSES = {
    "ranks": "y = CumSum(x, step)",
    "defaults": "y = ConstantOfShape <value = float[1] {3}> (n)",
    "mixed_power": "y = Pow(x, x)",
    "integer_data": "y = CumSum(x, step)",
    "shape_arithmetic": "y = ConstantOfShape(n)",
    "dynamic_reshape": "shape = Shape(x) y = Reshape(x, shape)",
    "dynamic_expand": "y = Expand(x, n)",
    "dynamic_slice": "y = Slice(x, one, n, one)",
    "slice_from_end": f"back = {ints(-2)} y = Slice(x, back, n, zero)",
    "dynamic_pad": f"pads = {ints(0, 1, 0, 1)} y = Pad(x, pads)",
    "index_types": f"i = {ints(0, kind='int32')} y = Gather(x, i)",
    "squeeze_axes": "row = Unsqueeze(x, zero) y = Squeeze(row, zero)",
    "scatter_reduction": "row = Gather(x, start) y = ScatterND(x, one, row)",
    "repeated_axes": "y = Slice(x, zero, one, one)",
    "float64": "wide = Cast <to = 11> (x) sum = Add(wide, wide) y = Cast <to = 1> (sum)",
    "integer_outputs": "y = Neg(x)",
    "ceil_division": "a = Div(n, one) b = Neg(a) y = Cast <to = 1> (b)",
    "shared_range": """size = Size(x) a = Range(start, size, step) b = Range(step, size, step)
        both = Concat <axis = 0> (a, b) y = Cast <to = 1> (both)""",
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss_is_left_alone(name):
    result = ax.apply_rules(graph(NEAR_MISSES[name]), name)
    assert not result.applied and not result.remaining


@given(LENGTHS, st.sampled_from(["constant", "edge", "reflect"]), st.integers(1, 4), st.data())
def test_dynamic_pad(evaluate, applied, length, mode, less, data):
    after = data.draw(st.integers(-2 * (mode == "constant"), 3))
    model = graph(f"""less = {ints(less)} after = {ints(after)} before = Sub(n, less)
        pads = Concat <axis = 0> (zero, before, zero, after) fill = Constant <value_float = 7.0> ()
        y = Pad <mode = "{mode}"> (x, pads, fill)""")
    x = ramp(2, length)
    found = evaluate(applied("dynamic_pad", model), "tract", x=x)
    assert np.array_equal(found, evaluate(model, x=x))


@given(LENGTHS, st.integers(-15, 15), st.integers(-15, 15))
def test_dynamic_slice(evaluate, applied, length, first, last):
    model = graph("y = Slice(x, a, b, one)", "float[2, N] x, int64[1] a, int64[1] b")
    x = ramp(2, length)
    found = evaluate(applied("dynamic_slice", model), x=x, a=[first], b=[last])
    assert np.array_equal(found, x[:, first:last])


@given(LENGTHS)
def test_integer_outputs(evaluate, applied, length):
    model = applied("integer_outputs", graph("y = Cast <to = 7> (x)", result="int64[]"))
    found = evaluate(model, "tract", x=ramp(2, length))
    assert found.dtype == np.int64 and np.array_equal(found, ramp(2, length))


@given(LENGTHS, st.integers(-2, 1))
def test_index_types(evaluate, applied, length, row):
    model = graph(f"i = {ints(row, kind='int32')} y = GatherND(x, i)")
    x = ramp(2, length)
    assert np.array_equal(evaluate(applied("index_types", model), x=x), x[row])


@given(LENGTHS, st.integers(-3, 20))
def test_repeated_axes(evaluate, applied, length, end):
    nodes = f"zeros = {ints(0, 0)} ends = {ints(10**9, end)} y = Slice(x, zeros, ends, zeros)"
    found = evaluate(applied("repeated_axes", graph(nodes, "float[N] x")), x=ramp(length))
    assert np.array_equal(found, ramp(length)[:end])


@given(st.integers(0, 40), st.integers(1, 9))
def test_ceil_division(evaluate, applied, length, hop):
    model = graph(f"hop = {ints(hop)} a = Neg(n) b = Div(a, hop) y = Neg(b)", result="int64[]")
    assert evaluate(applied("ceil_division", model), x=ramp(2, length)) == -(-length // hop)


def test_ceil_division_of_data_is_declined():
    model = graph("a = Neg(x) b = Div(a, one) y = Neg(b)", "int64[3] x", "int64[]")
    assert "divide a length" in ax.apply_rules(model, "ceil_division").remaining[0].reason


@given(LENGTHS)
def test_float64(evaluate, applied, length):
    model = graph("y = Tan(x)", "double[2, N] x", "double[]")
    x = ramp(2, length, dtype=np.float64)
    found = evaluate(applied("float64", model), x=x)
    assert found.dtype == np.float64 and ax.snr(np.tan(x), found) > 100


@given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.sampled_from([9, 17]))
def test_squeeze_axes(evaluate, applied, shape, opset):
    model = parse(f"g (float{shape} x) => (float[] y) {{ y = Squeeze(x) }}", opset)
    found = evaluate(applied("squeeze_axes", model), "tract", x=ramp(*shape))
    assert np.array_equal(found, ramp(*shape).squeeze())


def test_a_bare_squeeze_of_a_dynamic_size_is_declined():
    assert (
        "fix_inputs" in ax.apply_rules(graph("y = Squeeze(x)"), "squeeze_axes").remaining[0].reason
    )


@given(st.integers(1, 9), st.integers(-7, -2))
def test_slice_from_end(evaluate, applied, length, back):
    model = graph(f"back = {ints(back)} end = {ints(2**63 - 1)} y = Slice(x, back, end, one)")
    x = ramp(2, length)
    for runtime in ("onnxruntime", "tract"):
        found = evaluate(applied("slice_from_end", model), runtime, x=x)
        assert np.array_equal(found, x[:, back:])


def test_a_scatter_that_tract_takes_only_as_it_is_stays():
    model = scatter_add("float[3, 2] x, int64[K, 1] i, float[L, 2] u")
    feeds = {"x": ramp(3, 2), "i": np.array([[1], [1]]), "u": ramp(2, 2)}
    assert ax.rewrite(model, "tract", feeds).verified


def scatter_add(signature):
    return parse(
        f'g ({signature}) => (float[] y) {{ y = ScatterND <reduction = "add"> (x, i, u) }}'
    )


@given(
    st.sampled_from([(3,), (3, 2), (2, 1, 3)]),
    st.sampled_from([(), (1,), (3,), (2, 3)]),
    st.sampled_from([(), (4,), (2, 2)]),
    st.booleans(),
    st.integers(0, 99),
)
def test_scatter_reduction(evaluate, applied, indexed, row, layout, is_dynamic, seed):
    x, u = ramp(*indexed, *row), ramp(np.prod(layout + row, dtype=int)).reshape(layout + row)
    i = np.random.default_rng(seed).integers(np.negative(indexed), indexed, (*layout, len(indexed)))
    sizes = ", ".join(map(str, ["N" if is_dynamic else len(x), *x.shape[1:]]))
    updates = f"float{list(u.shape)}" if u.ndim else "float"
    model = scatter_add(f"float[{sizes}] x, int64{list(i.shape)} i, {updates} u")
    expected = x.copy()
    np.add.at(expected, tuple(np.moveaxis(i, -1, 0)), u)
    for runtime in ("onnxruntime", "tract", "openvino"):
        found = evaluate(applied("scatter_reduction", model), runtime, x=x, i=i, u=u)
        assert np.array_equal(found, expected), runtime


def test_a_scatter_out_of_range_does_not_spill_into_the_next_row(applied):
    model = applied("scatter_reduction", scatter_add("float[3, 2] x, int64[1, 2] i, float[1] u"))
    with pytest.raises(ax.RuntimeFailure, match="out of data bounds"):
        ax.run(model, {"x": ramp(3, 2), "i": np.array([[0, 2]]), "u": ramp(1)})


def test_a_scatter_that_may_still_race_is_not_verified_though_the_check_passes():
    model = scatter_add("float[3, 2] x, int64[1, K] i, float[1] u")
    feeds = {"x": ramp(3, 2), "i": np.array([[0, 1]]), "u": ramp(1)}
    result = ax.rewrite(model, "onnxruntime", feeds)
    assert result.check.undecided and "several threads" in result.check.detail


def convolution(operator, kernel, attributes, length="N"):
    model = graph(f"y = {operator} <{attributes}> (x, w)", f"float[1, 1, {length}] x")
    model.graph.initializer.append(onnx.numpy_helper.from_array(ramp(1, 1, kernel), "w"))
    return model


@given(
    st.sampled_from(["Conv", "ConvTranspose"]),
    st.sampled_from(["SAME_UPPER", "SAME_LOWER"]),
    st.integers(3, 6),
    st.integers(1, 3),
    LENGTHS,
)
def test_auto_pad(evaluate, applied, operator, mode, kernel, stride, length):
    model = convolution(operator, kernel, f'auto_pad = "{mode}", strides = [{stride}]', length)
    x = ramp(1, 1, length)
    found = evaluate(applied("auto_pad", model), "tract", x=x)
    assert np.array_equal(found, evaluate(model, x=x))


def test_auto_pad_with_a_stride_needs_a_fixed_length():
    model = convolution("Conv", 3, 'auto_pad = "SAME_UPPER", strides = [2]')
    assert "fix_inputs" in ax.apply_rules(model, "auto_pad").remaining[0].reason


@given(st.integers(2, 6), LENGTHS)
def test_transposed_padding_crops_as_tensorflow_does(evaluate, applied, kernel, length):
    model = convolution("ConvTranspose", kernel, f"strides = [2], output_shape = [{2 * length}]")
    spaced = np.zeros(2 * length - 1)
    spaced[::2] = ramp(length)
    expected = np.convolve(spaced, ramp(kernel))[(kernel - 2) // 2 :][: 2 * length]
    found = evaluate(applied("transposed_padding", model), x=ramp(1, 1, length))
    assert np.array_equal(found[0, 0], expected)
    assert not ax.apply_rules(
        convolution("ConvTranspose", 3, "pads = [1, 1]"), "transposed_padding"
    ).applied
