import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import audionnx as ax
from helpers import ROOT, parse

DENOISER = ax.data_path("denoiser") / "denoiser.onnx"
# Adds a row of a table to a running total, so a bad index fails in the runtime itself.
TOTAL = parse("""g (int64[1] i, float[1] total) => (float[1] y, float[1] next) {
    table = Constant <value = float[3] {1, 10, 100}> ()
    row = Gather(table, i)
    next = Add(total, row)
    y = Abs(next) }""")
POWER = np.random.default_rng(0).random((1, 40, 257), np.float32)


def totals(stream, indices):
    return [stream.step({"i": np.array([index])})["y"] for index in indices]


@pytest.fixture(scope="module")
def denoiser():
    return ax.Stream(DENOISER), ax.run(
        DENOISER, {"power": POWER, "state": np.zeros((2, 1, 96), "f")}
    )


@given(st.lists(st.integers(1, 3), max_size=13))
def test_cutting_anywhere_gives_the_whole_result(denoiser, sizes):
    stream, whole = denoiser
    stream.reset()
    parts = np.split(POWER, np.cumsum(sizes, dtype=int), axis=1)
    masks = [stream.step({"power": part})["mask"] for part in parts]
    np.testing.assert_allclose(np.concatenate(masks, axis=1), whole["mask"], atol=1e-5)


@pytest.mark.parametrize("runtime", ax.RUNTIMES)
def test_stock_silero_streams_in_any_runtime(runtime, speech):
    stream = ax.Stream(ax.model_path("silero_vad"), runtime, constants={"sr": 16000})
    chunks = ax.split_chunks(speech[:32000], 512, 64)
    got = [stream.step({"input": chunk})["output"].item() for chunk in chunks]
    np.testing.assert_allclose(got, ax.SileroVad().probabilities(speech[:32000]), atol=1e-4)


def test_returned_arrays_are_never_overwritten():
    assert np.ravel(totals(ax.Stream(TOTAL), [0] * 6)).tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("steps", [1, 4, 5])
def test_a_failed_step_leaves_the_state(steps):
    stream = ax.Stream(TOTAL)
    totals(stream, [1] * steps)
    with pytest.raises(ax.RuntimeFailure, match="out of data bounds"):
        totals(stream, [7])
    assert totals(stream, [0]) == [10 * steps + 1]


def test_a_crash_on_the_first_step_is_an_error():
    with pytest.raises(ax.RuntimeFailure, match="crashed"):
        totals(ax.Stream(TOTAL, "tract"), [7])


def test_output_sizes_may_depend_on_the_data():
    stream = ax.Stream(parse("g (float[3] x) => (int64[1,n] y) { y = NonZero(x) }"))
    rows = [[1, 1, 0]] * 4 + [[1, 0, 0], [1, 1, 1]]
    assert [stream.step({"x": row})["y"].size for row in rows] == [2, 2, 2, 2, 1, 3]


def test_state_that_is_only_passed_along():
    model = parse(
        "g (float[1] x, float[1] s) => (float[1] y, float[1] t) {y=Identity(s) t=Identity(x)}"
    )
    stream = ax.Stream(model, state={"s": "t"})
    assert [stream.step({"x": [n]})["y"].item() for n in range(1, 7)] == [0, 1, 2, 3, 4, 5]


def test_streams_of_one_model_do_not_disturb_each_other():
    first, second = ax.Stream(TOTAL), ax.Stream(TOTAL)
    for step in range(1, 6):
        assert (totals(first, [0]), totals(second, [2])) == ([step], [100 * step])


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"power": POWER * np.nan}, "'power' holds NaN"),
        ({"power": POWER[0]}, "'power' must have rank 3"),
        ({"power": POWER, "state": 0}, "supplies 'state' itself"),
    ],
)
def test_wrong_feeds(feeds, message, denoiser):
    with pytest.raises(ax.InputError, match=message):
        denoiser[0].step(feeds)


def test_a_wrong_state_map():
    with pytest.raises(ax.InputError, match="'state' cannot come from 'h'"):
        ax.Stream(DENOISER, state={"state": "h"})
    with pytest.raises(ax.InputError, match="cannot come from 'mask'"):
        ax.Stream(DENOISER, state={"state": "mask"})


@pytest.mark.parametrize("cut", [0, 100, 20001])
@pytest.mark.parametrize("make", [ax.SileroVad, ax.StreamingStft])
def test_a_saved_run_continues_identically(make, cut, speech, tmp_path):
    first, second = make(), make()
    first.push(speech[:cut])
    first.save(tmp_path / "state.npz")
    second.push(speech[-9000:])
    second.load(tmp_path / "state.npz")
    assert np.array_equal(first.push(speech[cut:40000]), second.push(speech[cut:40000]))


def test_version_1_state_still_opens(speech):
    vad = ax.SileroVad()
    vad.load(ROOT / "tests" / "fixtures" / "vad_state_v1.npz")  # saved after 20,000 samples
    wanted = vad.probabilities(speech[:40960])[39:]
    np.testing.assert_allclose(vad.push(speech[20000:40960]), wanted, atol=1e-4)


def test_wrong_state_files_are_refused_and_change_nothing(denoiser, tmp_path):
    stream, path = ax.Stream(TOTAL), tmp_path / "state.npz"
    totals(stream, [1, 1, 1])
    stream.save(path)
    with pytest.raises(FileExistsError):
        stream.save(path)
    with pytest.raises(ax.InputError, match="another model"):
        denoiser[0].load(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ax.InputError, match="damaged"):
        stream.load(path)
    np.savez(path, header=json.dumps({"format": "audionnx-stream-state", "version": 2}))
    with pytest.raises(ax.InputError, match="newer format"):
        stream.load(path)
    np.savez(path, header=np.array([{}], object))
    with pytest.raises(ax.InputError, match="damaged"):
        stream.load(path)
    assert totals(stream, [0]) == [31]
