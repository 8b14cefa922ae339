import numpy as np
import onnx
import onnxruntime as ort
import openvino
import pytest
import tract
from hypothesis import given
from hypothesis import strategies as st

import audionnx as ax
from helpers import fetched, parse

SHAPES = {"input": [1, 576], "state": [2, 1, 128]}
STREAMING_FILES = ["", "_16k_op15", "_op18_ifless", "_half", "_openvino_16k"]


def opened_directly(path, runtime):
    """A function from a list of inputs to a list of outputs, with none of our adapters."""
    if runtime == "tract":
        runnable = tract.onnx().load(path).into_model().into_runnable()
        return lambda inputs: [value.to_numpy() for value in runnable.run(inputs)]
    if runtime == "openvino":
        compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return lambda inputs: compiled(inputs).to_tuple()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(path, options)
    names = sorted((value.name for value in session.get_inputs()), key=[*SHAPES, "sr"].index)
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def probabilities(call, chunks, *extra):
    state, found = np.zeros((2, 1, 128), np.float32), []
    for chunk in chunks:
        probability, state = call([chunk, state, *extra])
        found.append(probability.item())
    return np.array(found)


@pytest.mark.parametrize("suffix", STREAMING_FILES)
def test_each_silero_file_runs_everywhere_once_fixed(suffix, speech, tmp_path):
    stock, chunks = ax.model_path(f"silero_vad{suffix}"), ax.split_chunks(speech, 512, 64)
    values = {"sr": np.array(16000)} if len(ax.describe(stock).inputs) == 3 else {}
    wanted = probabilities(opened_directly(stock, "onnxruntime"), chunks, *values.values())
    assert wanted.min() < 0.1 and wanted.max() > 0.9
    ax.save_model(ax.fix_inputs(stock, SHAPES, values), tmp_path / "fixed.onnx")
    onnx.checker.check_model(tmp_path / "fixed.onnx", full_check=True)
    for runtime in ax.RUNTIMES:
        got = probabilities(opened_directly(str(tmp_path / "fixed.onnx"), runtime), chunks)
        np.testing.assert_allclose(got, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["silero_vad_v3.1", "gtcrn", "dtln_model_2"])
def test_other_models(name):
    stock, rng = fetched(name), np.random.default_rng(0)
    fixed = ax.fix_inputs(stock, {"input": [1, 1536]} if "silero" in name else None)
    feeds = {s.name: rng.random(s.shape, np.float32) / 9 for s in ax.describe(fixed).inputs}
    assert ax.compare(fixed, feeds, reference=ax.run(stock, feeds), repeats=0).agree


@pytest.mark.parametrize("runtime", ax.RUNTIMES)
def test_a_batch_axis_stays_symbolic(runtime, speech):
    stock = ax.load_model(ax.model_path("silero_vad"))
    before = stock.SerializeToString()
    fixed = ax.fix_inputs(stock, {"input": ["n", 576], "state": [2, "n", 128]}, {"sr": 16000})
    assert stock.SerializeToString() == before
    used = {name for node in fixed.graph.node for name in node.input}
    assert all(tensor.name in used for tensor in fixed.graph.initializer)
    feeds = {"input": speech[20000:21728].reshape(3, 576), "state": np.zeros((2, 3, 128), "f")}
    wanted = ax.run(stock, feeds | {"sr": 16000})["output"]
    np.testing.assert_allclose(ax.run(fixed, feeds, runtime)["output"], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("shapes", "values", "message"),
    [
        ({"audio": [1, 576]}, {}, "no input 'audio'. Expected: 'input'"),
        ({"input": [576]}, {}, "'input' must have rank 2"),
        ({"state": [2, 1, 64]}, {}, "'state' must have size 128 on axis 2"),
        ({"input": [1, -1]}, {}, "'input' cannot have the shape"),
        ({"input": "1x576"}, {}, "'input' cannot have the shape"),
        ({}, {"sr": 0.5}, "'sr' must be int64"),
        ({}, {"sr": [16000]}, "'sr' must have rank 0"),
        (SHAPES | {"input": [1, 1]}, {"sr": 16000}, r"'input' of shape \[1, 1\].*too short"),
        (SHAPES | {"input": [1, 100]}, {"sr": 16000}, "'input'.*too short"),
        (SHAPES | {"input": [1, 2000]}, {"sr": 16000}, r"'input' of shape \[1, 2000\]"),
        (SHAPES | {"input": [2, 576]}, {"sr": 16000}, "different batch sizes"),
    ],
)
def test_a_wrong_fact_names_its_input(shapes, values, message):
    with pytest.raises(ax.InputError, match=message):
        ax.fix_inputs(ax.model_path("silero_vad"), shapes, values)


@given(st.integers(1, 5), st.integers(1, 5))
def test_fixing_a_named_axis_fixes_it_everywhere(batch, length):
    model = parse("g (float[b,t] x, float[b,1] gain) => (float[b,t] y) { y = Mul(x, gain) }")
    found = ax.describe(ax.fix_inputs(model, {"x": [batch, length]}))
    assert [s.shape for s in found.inputs + found.outputs] == [
        (batch, length),
        (batch, 1),
        (batch, length),
    ]


def test_facts_that_are_not_by_name_are_refused():
    with pytest.raises(ax.InputError, match=r"dicts by input name: \['x'\]"):
        ax.fix_inputs(parse("g (float[N] x) => (float[N] y) { y = Neg(x) }"), [300])
