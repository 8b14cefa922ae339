"""data/errors.toml stays true: a real runtime gives these errors, and `diagnose` agrees."""

import contextlib
import re

import numpy as np
import onnxruntime as ort
import pytest

import audionnx as ax
from audionnx.core.inputs import load_feeds
from audionnx.core.session import Session
from audionnx.tools.diagnose.result import NOTEBOOKS
from audionnx.tools.explain import known_errors
from helpers import ROOT, case_file, fetched, parse
from tools.diagnose.checks import CASES, assert_indexed, release
from tools.diagnose.zoo import FAULTS, build, noise

PLAIN = "(float[3] x) => (float[3] y) { y = Abs(x) }"


def case(name, runtime="onnxruntime"):
    return case_file(CASES / name / "model.onnx"), load_feeds(CASES / name / "inputs.npz"), runtime


def fault(name, runtime="onnxruntime"):
    return FAULTS[name].model, FAULTS[name].feeds, runtime


def small(text, runtime="onnxruntime", ir_version=9, dtype=np.float32):
    model = build(text)
    model.ir_version = ir_version
    return model, {"x": noise(3).astype(dtype)}, runtime


# Other tests diagnose these, and check the row as they do.
DIAGNOSED_ELSEWHERE = {
    "Protobuf parsing failed": case("lfs_pointer"),
    "External data path does not exist": case("external_data"),
    "is under development and support for this is limited": case("opset_too_new"),
    "No Op registered for": case("unknown_op"),
    "are missing from input feed": case("state_renamed"),
    "Unexpected input data type": case("input_dtype"),
    "Invalid rank for input": case("input_rank"),
    "Got invalid dimensions for input": case("fixed_length"),
    "Invalid input shape": case("short_conv"),
    "The input tensor cannot be reshaped to the requested shape": case("traced_reshape"),
    "The dimension with value zero exceeds the dimension size": case("nan_reshape_zero"),
    "Attempting to broadcast an axis by a dimension other than 1": case("position_table"),
    "Non concat axis dimensions must match": case("skip_off_by_one"),
    "indices element out of data bounds": case("gather_range"),
    "Tensor shape.Size() must be >= 0": case("negative_size"),
    "Input channels C is not equal to kernel channels": fault("swapped axes"),
    "Out of range value in index tensor": case("ort118_second_run_crash", "onnxruntime==1.18.0"),
    "then_body.output_fact": case("if_rank", "tract"),
    "Impossible to unify Val": case("stale_value_info", "tract"),
    "pow.rs": case("tract_abort", "tract"),
}
DIAGNOSED_HERE = {
    "Unsupported model IR version": small(PLAIN, ir_version=99),
    "Could not find an implementation for": small(
        "(double[3] x) => (double[3] y) { y = Atan(x) }", dtype=np.float64
    ),
    "bound to different types": small(
        "(float[3] x) => (float[3] y) { s = Shape(x) y = Mul(x, s) }"
    ),
    "is not a graph input, initializer, or output of a previous node": small(
        "(float[3] x) => (float[3] y) { y = Mul(x, gone) }"
    ),
    "Source node without a determined fact": small(
        "(float[?] x) => (float[] y) { y = Abs(x) }", "tract"
    ),
    "Input X must have 3 dimensions only": (
        "silero_vad",
        {"input": noise(1, 16_000), "state": noise(2, 1, 128), "sr": np.array(16_000)},
        "onnxruntime",
    ),
    "invalid expand shape": small(
        "(float[N] x) => (float[] y) <float[2] table = {0, 1}, int64[1] z = {0}>"
        " { n = Shape(x)  used = Slice(table, z, n)  y = Expand(used, n) }"
    ),
    "Attempt to squeeze an axis which dimension is not one": (
        "silero_vad_16k_op15",
        {"input": noise(1, 576), "state": noise(2, 1, 128), "sr": np.array(16_000)},
        "tract",
    ),
    "Undetermined symbol in expression": small(
        "(float[N] x) => (float[] y) <int64[1] z = {0}>"
        " { n = Shape(x)  p = Concat<axis=0>(z, n)  y = Pad(x, p) }",
        "tract",
    ),
    "Impossible to unify closed shapes of different rank": small(
        "(float[3] x) => (float[] y) <float[3, 1] a> { a = Pow(x, x)  y = Abs(a) }", "tract"
    ),
    "Unimplemented(Sequence": small(
        "(float[3] x) => (float[] y) { s = SequenceConstruct(x)  y = SequenceLength(s) }",
        "tract",
    ),
    "expected attribute 'axes'": (
        parse("g (float[1, 3] x) => (float[] y) { y = Squeeze(x) }", 11),
        {"x": noise(1, 3)},
        "tract",
    ),
    "Reshape volume mismatch": case("traced_reshape", "tract"),
    "No conversion rule found for operations": small(PLAIN.replace("Abs", "Foo"), "openvino"),
    "rank has to be known": (
        build(
            """(float[1, 1, N] x, bool go) => (float[] y) <int64[1] z = {0}> {
            a = If(go) <then_branch = t () => (float[] b) { b = Abs(x) },
                        else_branch = e () => (float[] c) { c = Unsqueeze(x, z) }>
            y = Conv(a, w) }""",
            w=(1, 1, 3),
        ),
        {"x": noise(1, 1, 9), "go": np.array(True)},
        "openvino",
    ),
    "Eltwise shape infer input shapes dim index": case("position_table", "openvino"),
}


def own_words(model, feeds, runtime):
    """The runtime's error, with none of audionnx's checks in the way."""
    release(runtime)
    with pytest.raises(Exception) as caught, contextlib.ExitStack() as stack:
        if runtime == "onnxruntime":
            source = model.SerializeToString() if hasattr(model, "graph") else str(model)
            session = ort.InferenceSession(source)
            session.run(None, feeds)
        else:
            child = stack.enter_context(Session(ax.load_model(model), runtime))
            child.timed(feeds, 2)
    return str(caught.value)


@pytest.mark.parametrize("text", DIAGNOSED_ELSEWHERE)
def test_the_runtime_still_says_it(text):
    assert text in ax.explain(own_words(*DIAGNOSED_ELSEWHERE[text])).causes


@pytest.mark.parametrize("text", DIAGNOSED_HERE)
def test_the_runtime_still_says_it_and_diagnose_agrees_with_the_row(text):
    model, feeds, runtime = DIAGNOSED_HERE[text]
    found = ax.diagnose(fetched(model) if isinstance(model, str) else model, feeds, runtime)
    if found.runtime == "openvino" and found.stage == "result":  # on one core it raises nothing
        assert found.kind == "too_long"
    else:
        assert text in found.message
    assert_indexed(found)


def test_tracts_words_for_a_float64_input_are_indexed():
    release("tract")
    with Session(build(PLAIN), "tract") as session, pytest.raises(ax.RuntimeFailure) as caught:
        session.run({"x": np.zeros(3)})
    assert "has incorrect dtype or shape" in ax.explain(str(caught.value)).causes


def test_every_entry_with_kinds_has_an_example():
    errors = [error for error in known_errors() if error.kinds]
    assert sorted(error.says[0] for error in errors) == sorted(DIAGNOSED_ELSEWHERE | DIAGNOSED_HERE)
    assert {kind for error in errors for kind in error.kinds} <= set(NOTEBOOKS)


def test_the_manual_lists_every_kind():
    manual = (ROOT / "docs" / "diagnose.md").read_text(encoding="utf-8")
    assert set(NOTEBOOKS) <= set(re.findall(r"`(\w+)`", manual))
