import os

import numpy as np
import pytest

import audionnx as ax
from audionnx.verify.agreement import Tolerance, difference
from helpers import ROOT, case_file, fetched, parse

SILENT = sorted((ROOT / "tests" / "fixtures" / "silent").iterdir())
X = {"x": np.linspace(-1, 1, 4, dtype=np.float32)}
RELU = parse("g (float[4] x) => (float[4] y) { y = Relu(x) }")


@pytest.mark.parametrize("case", SILENT, ids=lambda path: path.name)
def test_every_silent_case_is_flagged(case):
    feeds, wanted = (dict(np.load(case / name)) for name in ("inputs.npz", "expected.npz"))
    is_export = case.name.startswith(("tf_", "torch_"))
    runtimes = ["onnxruntime"] if is_export else ["onnxruntime", "openvino"]
    found = ax.compare(case_file(case / "model.onnx"), feeds, runtimes, reference=wanted, repeats=0)
    assert not found.agree and all(row.runs for row in found.rows)
    assert found["onnxruntime"].agree != is_export


@pytest.mark.parametrize("name", ["silero_vad", "silero_vad_v3.1", "gtcrn", "dtln_model_1"])
def test_pretrained_streams_raise_no_false_alarm(name, speech):
    audio, model = speech[:48000], fetched(name)
    if "silero" in name:
        vad = ax.SileroVad(model, fast=False)
        model, chunks = vad.model, ax.split_chunks(audio, vad.chunk, vad.context)
    else:
        spectra = np.fft.rfft(ax.split_chunks(audio, 256, 256))
        chunks = spectra.view(np.float32).reshape(-1, 1, 257, 1, 2)
        chunks = chunks if name == "gtcrn" else np.abs(spectra)[:, None]
    feeds = [{ax.describe(model).inputs[0].name: chunk} for chunk in chunks]
    found = ax.compare(model, feeds, chunk_seconds=0.016)
    assert found.agree, found
    for row in found.rows:
        assert row.real_time_factor > 0
        assert [len(output.drift) for output in row.outputs.values()] == [len(chunks)]


def test_drift_is_placed_at_its_chunk():
    model = parse("g (float[1] x, float[1] s) => (float[1] y, float[1] t) {t=Add(s,x) y=Neg(t)}")
    wanted = [np.float32([-n - (n > 6)]) for n in range(1, 11)]
    found = ax.compare(model, [{"x": [1]}] * 10, "tract", state={"s": "t"}, reference={"y": wanted})
    assert found["tract"].outputs["y"].first_chunk == 6
    assert found["tract"].outputs["y"].drift.tolist() == [0] * 6 + [1] * 4


def test_a_crash_is_a_row():
    model = parse("g (float[4] x, int64[1] n) => (float[1] y) { y = Gather(x, n) }")
    found = ax.compare(model, X | {"n": [7]}, ["tract", "onnxruntime"])
    assert not found.agree and "crashed" in found["tract"].error
    assert found["onnxruntime"].loads and not found["onnxruntime"].runs
    assert "does not run" in str(found) and "| tract |" in found._repr_markdown_()


def test_each_row_has_its_times():
    for row in ax.compare(RELU, X, repeats=20).rows:
        assert row.agree and len(row.seconds) == 20
        assert 0 < row.median_seconds <= row.p99_seconds and row.load_seconds > 0


def test_a_missing_runtime_is_a_row(tmp_path, monkeypatch):
    (tmp_path / "tract.py").write_text("raise ModuleNotFoundError(name='tract')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    found = ax.compare(RELU, X, ["onnxruntime", "tract"], repeats=0)
    assert not found.agree and 'pip install ".[tract]"' in found["tract"].error


@pytest.mark.parametrize("provider", ["CUDAExecutionProvider", "AzureExecutionProvider"])
def test_it_says_which_provider_really_ran(provider):
    import onnxruntime

    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("this build can use CUDA")
    options = {"providers": [provider, "CPUExecutionProvider"]}
    (row,) = ax.compare(RELU, X, [("onnxruntime", options)], repeats=0).rows
    assert row.provider == "CPUExecutionProvider"


def test_random_models_are_compared_on_one_noise():
    model = parse("g (float[4] x) => (float[4] y) { n = RandomNormalLike(x) y = Add(x, n) }")
    assert ax.compare(model, X, repeats=0).agree


@pytest.mark.parametrize(
    ("wanted", "got", "agree"),
    [
        ([np.nan], [np.nan], False),
        ([1.0], [np.nan], False),
        ([np.inf, 1], [np.inf, 1], True),
        ([np.inf, 1], [-np.inf, 1], False),
        ([1e-9, 2e-9], [2e-9, 1e-9], False),
        ([1e7, 2e7], [1e7 + 1, 2e7], True),
        ([-1e9, 0.1, 0.2], [-1e9, 0.1, 0.3], False),
        ([2**60], [2**60 + 1], False),
        ([1.0], [[1.0]], False),
        ([1.0], np.float32([1]), False),
        ([], [], True),
    ],
)
def test_tolerances_suit_the_values(wanted, got, agree):
    assert difference([np.array(wanted)], [np.array(got)]).agree == agree


def test_the_first_node_at_which_runtimes_part():
    model = parse(
        """g (float[1,16,16,1] x) => (float[1,16,16,2] y) {
        size = Shape(x) a = Tanh(x) b = Reshape(a, size) c = Neg(b)
        [culprit] d = DFT(c) e = Abs(d) f = Relu(e) y = Sqrt(f) }""",
        20,
    )
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 16, 16, 1), np.float32)}
    for runtime in ("openvino", "tract"):
        found = ax.first_difference(model, feeds, ["onnxruntime", runtime])
        assert (found.node, found.operator) == ("culprit", "DFT")
    assert ax.first_difference(RELU, X).node is None


@pytest.mark.parametrize(
    ("count", "error", "agree"), [(2, 0.01, True), (2, 0.05, False), (20, 0.01, False)]
)
def test_with_a_given_rtol_a_large_output_may_have_a_few_small_strays(count, error, agree):
    wanted = np.ones(100_000, np.float32)
    got = wanted.copy()
    got[:count] += error
    assert difference([wanted], [got], Tolerance(rtol=1e-3)).agree == agree
    assert not difference([wanted], [got], Tolerance(atol=1e-6)).agree
    assert not difference([wanted], [got]).agree


def test_an_error_that_openvino_swallows_on_one_thread_is_not_agreement():
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) < 2:
        pytest.skip("With one core, OpenVINO always swallows it.")
    model = parse("g (float[N] a, float[M] b) => (float[] y) { y = Add(a, b) }")
    feeds = {"a": np.ones(3, np.float32), "b": np.ones(4, np.float32)}
    assert not ax.compare(model, feeds, ["openvino"], repeats=0).agree


@pytest.mark.parametrize("repeats", [5, 200])
def test_the_table_gives_a_99th_percentile_only_from_enough_calls(repeats):
    model = parse("g (float[N] x) => (float[N] y) { y = Tanh(x) }")
    found = ax.compare(model, [{"x": np.float32([0.5, -2])}] * repeats, ["onnxruntime"])
    assert "median" in str(found)
    assert ("p99" in str(found)) == (repeats > 100)


def test_each_row_carries_its_verdict():
    text = "g (float[2] x) => (float[2] y) { y = %s(x) }"
    others = [ax.Setup(label=op, model=ax.parse_model(text % op)) for op in ("Abs", "NoSuchOp")]
    found = ax.compare(ax.parse_model(text % "Neg"), {"x": [1, 2]}, ["onnxruntime", *others])
    assert [row.check.verdict for row in found.rows] == ["matches", "differs", "fails"]
    assert found["NoSuchOp"].check.failure.stage == "load"
