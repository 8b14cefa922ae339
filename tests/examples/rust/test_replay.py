"""`replay` on real models, and on small ones with every kind of tensor and state."""

import json

import numpy as np
import pytest

import audionnx as ax
from helpers import fetched, parse

TOTAL = "g (float[3] x, float[3] s) => (float[3] y, float[3] t) { y = Add(x, s) t = Identity(y) }"
ONES = np.ones((3, 3), "f")


@pytest.fixture
def files(tmp_path):
    return tmp_path / "model.onnx", tmp_path / "vectors.json", tmp_path / "results.json"


@pytest.fixture
def record(files):
    def record(model, cases, **options):
        ax.save_model(parse(model) if isinstance(model, str) else ax.load_model(model), files[0])
        ax.record_vectors(files[0], cases, **options).save(files[1])

    return record


@pytest.fixture
def verdict(run, files):
    def verdict(*flags, vectors=files[1]):
        done = run("replay", files[0], vectors, files[2], *flags)
        assert done.returncode == 0, done.stderr
        return ax.check_port(files[1], files[2])

    return verdict


def edited(path, change):
    content = json.loads(path.read_text())
    change(content)
    copy = path.with_name("edited.json")
    copy.write_text(json.dumps(content))
    return copy


def test_the_shipped_vectors_on_their_own_model_and_on_a_fixed_one(run, fixed_silero, tmp_path):
    vectors = ax.data_path("silero_vectors.json")
    for index, words in enumerate(
        [[fetched("silero_vad_op18_ifless")], ["--rewritten", fixed_silero]]
    ):
        assert run("replay", *words, vectors, tmp_path / f"{index}.json").returncode == 0
        assert ax.check_port(vectors, tmp_path / f"{index}.json").ok


@pytest.mark.parametrize("name", ["our GRU", "gtcrn", "dtln_model_1"])
def test_denoisers(record, verdict, speech, name):
    spectra = np.fft.rfft(ax.split_chunks(speech[20_000:22_560], 256, 256) * np.hanning(512))
    frames = np.abs(spectra[:, None])
    if name == "gtcrn":
        frames = np.stack([spectra.real, spectra.imag], -1)[..., None, :]
    model = ax.data_path("denoiser") / "denoiser.onnx" if name == "our GRU" else fetched(name)
    record(model, {"speech": frames.astype("f"), "silence": 0 * frames.astype("f")})
    assert verdict().ok


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("bool", np.array([True, False])),
        ("int64", np.array([2**53 + 1, -(2**63)])),
        ("int32", np.int32([-1, 7])),
        ("uint8", np.uint8([0, 255])),
        ("float16", np.float16([0.1, -65504])),
        ("double", np.array([0.1 + 0.2, 1e-300])),
        ("float", np.float32([0.1, 1e-45])),
    ],
)
def test_each_dtype_comes_back_exactly(record, verdict, files, kind, values):
    record(f"g ({kind}[2] x) => ({kind}[2] y) {{ y = Identity(x) }}", {"a": [values]})
    assert verdict().ok
    tensor = json.loads(files[2].read_text())["cases"][0]["chunks"][0]["outputs"]["y"]
    assert np.array(tensor["data"], tensor["dtype"]).tobytes() == values.tobytes()


def test_numbers_that_json_lacks(record, verdict, run, files):
    record("g (float[3] x) => (float[3] y) { y = Log(x) }", {"a": [np.float32([0, 1, 2])]})
    assert verdict().ok  # the first is minus infinity

    def make_wild(content):
        content["cases"][0]["chunks"][0]["inputs"]["x"]["data"] = ["NaN", "Infinity", "-Infinity"]

    files[2].unlink()
    assert run("replay", files[0], edited(files[1], make_wild), files[2]).returncode == 0
    outputs = json.loads(files[2].read_text())["cases"][0]["chunks"][0]["outputs"]
    assert outputs["y"]["data"] == ["NaN", "Infinity", "NaN"]


def test_a_growing_cache_that_starts_empty_and_a_count_from_a_shape(record, verdict):
    model = """g (float[1, n] x, float[1, past] cache, int64[2] seen, bool flip)
        => (float[1, 1] y, float[1, now] next_cache, int64[2] next_seen) {
        next_cache = Concat <axis = 1> (cache, x)
        size = Shape(x)
        next_seen = Add(seen, size)
        mean = ReduceMean(next_cache)
        opposite = Neg(mean)
        y = Where(flip, opposite, mean)
    }"""
    chunks = [{"x": np.full((1, n), n, "f"), "flip": np.array(n == 3)} for n in (2, 3, 1)]
    record(
        model, {"a": chunks, "b": chunks[1:]}, state={"cache": "next_cache", "seen": "next_seen"}
    )
    assert verdict().ok


def test_state_and_context_are_the_ports_own_work(record, verdict, files):
    model = TOTAL.replace("[3]", "[2, 3]")
    rows = [ax.split_chunks(np.linspace(k, 1, 8, dtype="f"), 2, context=1) for k in (0.5, -1)]
    record(model, {"a": np.concatenate(rows, 1)}, state={"s": "t"}, context={"x": 1})

    def hide(content):
        for index, chunk in enumerate(content["cases"][0]["chunks"]):
            chunk["inputs"]["x"]["data"][::3] = [99, 99]
            chunk["outputs"] = chunk["state_after"] = {}
            chunk["state_before"] = {} if index else chunk["state_before"]

    assert verdict(vectors=edited(files[1], hide)).ok


def test_a_wrong_model_is_refused_by_its_hash_or_caught(record, verdict, refusal, files):
    record(TOTAL, {"a": ONES}, state={"s": "t"})
    ax.save_model(parse(TOTAL.replace("Add", "Sub")), files[0], overwrite=True)
    assert "another model" in refusal("replay", *files)
    assert verdict("--rewritten").chunk == 1


def test_unknown_keys(record, verdict, files):
    def newer(content):
        content.update(note={"any": "thing"})
        content["cases"][0]["chunks"][0]["nodes"] = [{"name": "add", "outputs": {}}]

    record(TOTAL, {"a": ONES}, state={"s": "t"})
    assert verdict(vectors=edited(files[1], newer)).ok


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda v: v.update(version=2), "version 2"),
        (lambda v: v.update(format="audionnx-inventory"), "audionnx-inventory"),
        (lambda v: v.pop("cases"), "damaged"),
        (lambda v: v.update(context={"x": 3}), "context"),
        (lambda v: v.update(state={"s": "gone"}), '"gone"'),
        (lambda v: v["cases"][0]["chunks"][1]["inputs"]["x"]["data"].pop(), "chunk 1"),
        (lambda v: v["cases"][0]["chunks"][1]["inputs"].clear(), 'input "x"'),
    ],
)
def test_damaged_vectors_are_refused(record, refusal, files, change, cause):
    record(TOTAL, {"a": ONES}, state={"s": "t"})
    assert cause in refusal("replay", files[0], edited(files[1], change), files[2])
    assert not files[2].exists()


def test_no_file_is_replaced(record, refusal, files):
    record(TOTAL, {"a": ONES}, state={"s": "t"})
    files[2].write_text("mine")
    assert "another name" in refusal("replay", *files)
    assert files[2].read_text() == "mine"


def test_a_model_that_tract_refuses_gets_the_next_step(record, refusal, files):
    model = """g (float[3] x) => (float[3] y) {
        s = SplitToSequence(x) y = ConcatFromSequence <axis = 0> (s) }"""
    record(model, {"a": ONES})
    said = refusal("replay", *files)
    assert "audionnx doctor" in said and "SplitToSequence" in said


def test_a_panic_in_tract_ends_as_an_error(record, run, files):
    model = "g (int64[1] i) => (float[1] y) <float[2] t = {1, 2}> { y = Gather(t, i) }"
    record(model, {"a": [np.array([1])]})
    wild = edited(files[1], lambda v: v["cases"][0]["chunks"][0]["inputs"]["i"].update(data=[9]))
    done = run("replay", files[0], wild, files[2])
    assert done.returncode == 1 and "audionnx doctor" in done.stderr
