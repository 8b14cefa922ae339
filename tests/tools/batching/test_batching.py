import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import audionnx as ax
from audionnx.core.nodes import all_tensors
from audionnx.core.session import Session
from audionnx.graph.edit import remove_unused
from audionnx.tools.batching.fusions import convs_to_gemms
from audionnx.tools.batching.transform import streamline
from helpers import fetched, parse
from recurrent_models import SHAPES, exported

NEEDS_SCAN = {"cell_state_is_read", "gated"}


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def carries_state_in_a_scan(model):
    scans = [node for node in model.graph.node if node.op_type == "Scan"]
    count = onnx.helper.get_node_attr_value
    return any(len(node.input) > count(node, "num_scan_inputs") for node in scans)


@pytest.mark.parametrize("opset", [12, 17])
@pytest.mark.parametrize("kind", SHAPES)
def test_batched_equals_pytorch_with_state_carried_between_calls(kind, opset):
    module, model, state = exported(kind, opset)
    chunks, carried, wanted = noise(12, *SHAPES[kind][0]), map(torch.zeros, SHAPES[kind][1:]), []
    for chunk in chunks:
        result, *carried = module(torch.from_numpy(chunk), *carried)
        wanted.append(result.detach().numpy())
    before = model.SerializeToString()
    batched = ax.batch_over_time(model)
    assert model.SerializeToString() == before
    onnx.checker.check_model(batched, full_check=True)
    assert carries_state_in_a_scan(batched) == (kind in NEEDS_SCAN)
    stream = ax.Stream(batched, state=state, trusted=True)
    got = [stream.step({"p": block})["u"] for block in np.split(chunks, [1, 3, 8])]
    np.testing.assert_allclose(np.concatenate(got), wanted, atol=1e-5)
    live = ax.Stream(streamline(model), state=state, trusted=True)
    np.testing.assert_allclose([live.step({"p": c})["u"] for c in chunks], wanted, atol=1e-5)


@pytest.mark.parametrize("name", ["gtcrn", "dtln_model_1", "dtln_model_2"])
def test_real_models_need_no_scan(name):
    model = ax.load_model(fetched(name))
    spec, batched = ax.describe(model).inputs[0], ax.batch_over_time(model)
    assert "Scan" not in ax.describe(batched).operators
    chunks, loop, blocks = np.abs(noise(30, *spec.shape)), ax.Stream(model), ax.Stream(batched)
    wanted = [next(iter(loop.step({spec.name: chunk}).values())) for chunk in chunks]
    got = [next(iter(blocks.step({spec.name: b}).values())) for b in np.split(chunks, [1, 12])]
    np.testing.assert_allclose(np.concatenate(got), wanted, atol=1e-4)


@pytest.mark.parametrize("runtime", ax.RUNTIMES)
def test_batched_silero_runs_everywhere(runtime, speech):
    vad = ax.SileroVad(fast=False)
    feeds = {"input": ax.split_chunks(speech, 512, 64), "state": np.zeros((2, 1, 128), "f")}
    got = ax.run(ax.batch_over_time(vad.model), feeds, runtime)["output"]
    np.testing.assert_allclose(got.ravel(), vad.probabilities(speech), atol=1e-4)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("g (float[4] x) => (int64[1,n] y) { [culprit] y = NonZero(x) }", "'culprit'.*size"),
        ("g (float[4] x) => (float[4] y) { [culprit] y = RandomNormalLike(x) }", "'culprit'"),
        ("g (float[t] x) => (float[t] y) { y = Relu(x) }", "'x'.*fix_inputs"),
    ],
)
def test_what_is_in_the_way_is_named(graph, message):
    with pytest.raises(ax.InputError, match=message):
        ax.batch_over_time(parse(graph))


def convolution(weights, length, bias=True, **attributes):
    model = parse(f"g (float[n,2,{length}] x) => (float[n,c,t] y) {{ y = Relu(x) }}")
    inputs = ["x", "w", "b"][: 2 + bias]
    model.graph.node[0].CopyFrom(onnx.helper.make_node("Conv", inputs, ["y"], **attributes))
    for name, array in (("w", weights), ("b", noise(len(weights)))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def after_rule(model):
    edited = ir.from_proto(model)
    count = convs_to_gemms(edited.graph)
    remove_unused(edited.graph)
    return count, ir.to_proto(edited)


small = st.integers(1, 3)


@given(st.integers(1, 6), small, small, small, st.integers(0, 3), st.booleans())
def test_conv_to_gemm_equals_pytorch(length, taps, stride, dilation, before, bias):
    pads, x, weights = [before, (taps - 1) * dilation], noise(3, 2, length), noise(4, 2, taps)
    model = convolution(weights, length, bias, strides=[stride], dilations=[dilation], pads=pads)
    _, rewritten = after_rule(model)
    tensors = map(torch.from_numpy, (np.pad(x, [(0, 0), (0, 0), pads]), weights, noise(4) * bias))
    wanted = torch.nn.functional.conv1d(*tensors, stride=stride, dilation=dilation)
    got = Session(rewritten, "onnxruntime", in_process=True).run({"x": x})["y"]
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_taps_that_see_only_padding_are_dropped():
    count, rewritten = after_rule(convolution(noise(40, 2, 3), 1, pads=[1, 1]))
    assert count == 1 and "Conv" not in ax.describe(rewritten).operators
    assert [2, 40] in [list(tensor.dims) for tensor in all_tensors(rewritten)]  # one tap of three


@pytest.mark.parametrize(
    "model",
    [
        convolution(noise(4, 2, 3), "t"),
        convolution(noise(4, 2, 3), 500),
        convolution(noise(4, 1, 3), 4, group=2),
        convolution(noise(4, 2, 3), 4, auto_pad="SAME_UPPER"),
    ],
    ids=["open length", "long", "grouped", "auto_pad"],
)
def test_conv_to_gemm_leaves_near_misses(model):
    assert after_rule(model)[0] == 0


@pytest.mark.parametrize("flaw", [0, 1e-3])
def test_only_a_truly_mirrored_basis_is_halved(flaw):
    basis = np.fft.rfft(np.eye(64)) * np.hanning(65)[:-1, None]
    weights = np.hstack([basis.real, basis.imag]).astype(np.float32)
    weights[5, 7] += flaw
    model = parse("g (float[3,64] x) => (float[3,66] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    batched, x = ax.batch_over_time(model), noise(5, 3, 64)
    assert ax.describe(batched).operators["MatMul"] == (1 if flaw else 2)
    np.testing.assert_allclose(ax.run(batched, {"x": x})["y"], x @ weights, atol=1e-5)


def test_a_split_of_packed_weights_is_folded():
    model = parse("""g (float[1, 2] x) => (float[1, 2] y) <float[4] packed = {0, 0, 1, 2}> {
        zeros, gains = Split <axis = 0> (packed)  a = Add(x, zeros)  y = Mul(a, gains) }""")
    x = np.arange(6, dtype=np.float32).reshape(3, 1, 2)
    assert np.array_equal(ax.run(ax.batch_over_time(model), {"x": x})["y"], x * [1, 2])


def test_an_empty_slice_is_batched():
    model = parse("""g (float[2] x, float[2] h) => (float[2] y, float[2] h_out)
        <int64[1] one = {1}> {
        nothing = Slice(x, one, one)  sum = Add(x, h)
        joined = Concat <axis = 0> (sum, nothing)  h_out = Tanh(joined)  y = Neg(h_out) }""")
    x = np.float32([[1, 2], [3, -4]])
    got = ax.run(ax.batch_over_time(model), {"x": x, "h": np.zeros(2, np.float32)})["y"]
    np.testing.assert_allclose(got, -np.tanh([x[0], x[1] + np.tanh(x[0])]), rtol=1e-5)


def test_a_layer_that_reads_only_padding_is_named():
    model = parse("""g (float[2] x) => (float[2] y)
        <int64[2] pads = {2, 0}, int64[1] zero = {0}, int64[1] two = {2}> {
        padded = Pad(x, pads)  head = Slice(padded, zero, two)  [here] c = Cos(head)
        y = Add(c, x) }""")
    with pytest.raises(ax.InputError, match=r"'here'.*only padding"):
        ax.batch_over_time(model, {})
