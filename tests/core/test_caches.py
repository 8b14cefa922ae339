"""Key/value caches: paired from the graph, kept when they must be, and started rightly."""

import threading

import numpy as np
import onnx
import pytest

import audionnx as ax
from audionnx.core.runtimes import RUNTIMES
from audionnx.core.session import attempt
from audionnx.core.state import as_trial
from decoders import STORE, exported, memory_of
from helpers import parse

TOKENS = [7, 3, 41, 8, 8, 20, 1]


def decoded(stream, prompt=3, flag=True):
    """The logits of all of `TOKENS`: a prompt in one step, and the rest one by one."""
    pieces = [TOKENS[:prompt], *([token] for token in TOKENS[prompt:])]
    steps = [
        stream.step({"tokens": [piece]} | ({"warm": [index > 0]} if flag else {}))
        for index, piece in enumerate(pieces)
    ]
    assert all(list(step) == ["scores"] for step in steps)
    return np.concatenate([step["scores"] for step in steps], axis=1)


@pytest.mark.parametrize("layout", STORE)
def test_caches_are_paired_without_their_names(layout):
    both, alone = exported(layout), exported(layout, listens=False)
    assert ax.find_state(both.merged) == both.state
    assert ax.split_decoder(both.merged).kept == both.kept
    assert ax.find_state(both.with_past) == {
        n: o for n, o in both.state.items() if n not in both.kept
    }
    assert ax.find_state(alone.merged) == ax.find_state(alone.with_past) == alone.state


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("layout", STORE)
def test_a_merged_decoder_gives_what_pytorch_gives_with_no_cache(layout, runtime):
    decoder = exported(layout)
    stream = ax.Stream(decoder.merged, runtime, constants={"memory": memory_of(6)})
    assert ax.snr(decoder.logits(TOKENS, memory_of(6)), decoded(stream)) > 100
    stream.reset({"memory": memory_of(9, seed=1)})
    assert ax.snr(decoder.logits(TOKENS, memory_of(9, seed=1)), decoded(stream, prompt=2)) > 100


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("layout", ["plain", "keys transposed", "stacked"])
@pytest.mark.filterwarnings("error")
def test_a_decoder_with_no_flag_starts_from_empty_caches(layout, runtime):
    decoder = exported(layout, listens=False)
    got = decoded(ax.Stream(decoder.with_past, runtime), flag=False)
    assert ax.snr(decoder.logits(TOKENS, memory_of(1)), got) > 100


def test_a_trial_keeps_the_caches_that_come_back_as_placeholders():
    steps = [
        {"tokens": [[token]], "warm": [index > 0], "memory": memory_of(6)}
        for index, token in enumerate(TOKENS[:4])
    ]
    outcome = attempt(exported().merged, as_trial(exported().merged, steps))
    got = np.concatenate([run["scores"] for run in outcome.runs], axis=1)
    assert ax.snr(exported().logits(TOKENS[:4], memory_of(6)), got) > 100


def test_saved_caches_resume_in_a_stream_that_never_ran_the_first_step(tmp_path):
    decoder, constants = exported(), {"memory": memory_of(6)}
    first, second = (ax.Stream(decoder.merged, constants=constants) for _ in range(2))
    first.step({"tokens": [TOKENS[:-1]], "warm": [False]})
    first.save(tmp_path / "state.npz")
    second.load(tmp_path / "state.npz")
    got = second.step({"tokens": [TOKENS[-1:]], "warm": [True]})["scores"]
    assert ax.snr(decoder.logits(TOKENS, memory_of(6))[:, -1:], got) > 100
    second.reset({"memory": memory_of(6, seed=1)})
    with pytest.raises(ax.InputError, match="another value of the constant 'memory'"):
        second.load(tmp_path / "state.npz")


def test_ordinary_mistakes_with_a_decoder_are_refused():
    stream = ax.Stream(exported().merged, constants={"memory": memory_of(6)})
    with pytest.raises(ax.InputError, match="Pass False on the first step"):
        stream.step({"tokens": [[1]], "warm": [True]})
    with pytest.raises(ax.InputError, match=r"constants: \['memory'\]"):
        stream.reset({"tokens": [[1]]})
    with pytest.raises(ax.InputError, match="not a merged decoder"):
        ax.split_decoder(exported().with_past)


TWINS = """g (float[1] x, float[n] heard, float[n] KEY, float[n] VALUE, bool fresh)
    => (float[1] y, float[n] key_out, float[n] value_out) {
    y, key_out, value_out = If(fresh) <
        then_branch = first () => (float[1] y0, float[n] k0, float[n] v0) {
            k0 = Tanh(heard)  v0 = Exp(heard)  p0 = Mul(k0, v0)  s0 = ReduceSum(p0)
            y0 = Add(x, s0) },
        else_branch = later () => (float[1] y1, float[n] k1, float[n] v1) {
            LATER  p1 = Mul(KEY, VALUE)  s1 = ReduceSum(p1)  y1 = Add(x, s1) }> }"""
PLACEHOLDERS = "k1 = Constant <value = float[1] {0}> ()  v1 = Identity(k1)"


@pytest.mark.parametrize(
    ("later", "names"),
    [(PLACEHOLDERS, ("key_in", "value_in")), ("k1 = Identity(KEY) v1 = Identity(VALUE)", "ab")],
)
def test_a_flag_of_the_other_sense_and_other_placeholders(later, names):
    text = TWINS.replace("LATER", later).replace("KEY", names[0]).replace("VALUE", names[1])
    stream = ax.Stream(parse(text), constants={"heard": [1.0, 2.0]})
    assert stream.wiring.state == dict(zip(names, ["key_out", "value_out"], strict=True))
    got = [stream.step({"x": [0.0], "fresh": index == 0})["y"].item() for index in range(3)]
    assert got == pytest.approx([np.tanh([1, 2]) @ np.exp([1, 2])] * 3)


def test_a_placeholder_that_is_not_empty_is_never_carried():
    text = TWINS.replace("LATER", PLACEHOLDERS)
    model = parse(text.replace("KEY", "key_in").replace("VALUE", "value_in"))
    heard = [[1.0, 2.0]] * 3 + [[0.5, 1.0]] * 3  # two recordings, one after the other
    steps = [{"x": [0.0], "heard": h, "fresh": index % 3 == 0} for index, h in enumerate(heard)]
    wanted = pytest.approx([np.tanh(h) @ np.exp(h) for h in heard])
    assert [run["y"].item() for run in attempt(model, as_trial(model, steps)).runs] == wanted
    turns = ax.record_vectors(model, {"two": steps}).cases["two"].chunks
    assert [turn.outputs["y"].item() for turn in turns] == wanted
    np.testing.assert_array_equal(turns[1].state_after["key_in"], turns[2].state_before["key_in"])
    assert ax.repair(model, "tract", steps[:3]).verified


def test_caches_that_nothing_tells_apart_are_refused_on_one_screen():
    text = TWINS.replace("LATER", PLACEHOLDERS)
    with pytest.raises(ax.InputError, match="Cannot decide") as refusal:
        ax.find_state(parse(text.replace("KEY", "a" * 5000).replace("VALUE", "b" * 5000)))
    assert len(str(refusal.value)) < 1000


@pytest.mark.filterwarnings("error")
def test_a_fused_attention_operator_has_growing_caches():
    model = parse(
        """g (float[1, 2, 1, 4] x, float[1, 2, p, 4] b, float[1, 2, p, 4] a)
        => (float[1, 2, 1, 4] y, float[1, 2, t, 4] c, float[1, 2, t, 4] d) {
        v = Neg(x)  y, c, d = Attention(x, x, v, "", a, b) }""",
        opset=23,
    )
    stream = ax.Stream(model)
    assert stream.wiring.state == {"a": "c", "b": "d"}
    for _ in range(3):
        stream.step({"x": np.ones((1, 2, 1, 4), np.float32)})
    assert stream.snapshot()["b"].tolist() == np.full((1, 2, 3, 4), -1).tolist()


def test_a_predictor_that_hears_only_through_an_embedding_has_state():
    model = parse("""g (int64 token, float[2] a, float[2] b) => (float[2] y, float[2] z)
        <float[2, 2] words = {1, 2, 3, 4}> {
        word = Gather(words, token)  past = MatMul(b, words)  both = Add(word, past)
        z = Tanh(both)  y = Add(z, a) }""")
    assert ax.find_state(model) == {"b": "z"}


def test_a_fixed_cache_of_symbolic_length_does_not_start_empty_without_a_word():
    model = parse("""g (float[1, 1, T] x, float[1, 1, L] cache)
        => (float[1, 1, M] y, float[1, 1, K] cache_next)
        <float[1, 1, 3] w = {1, 2, 3}, int64[1] start = {-2}, int64[1] end = {1000000},
         int64[1] axis = {2}> {
        all = Concat <axis = 2> (cache, x)  y = Conv(all, w)
        cache_next = Slice(all, start, end, axis) }""")
    with pytest.raises(ax.InputError, match=r"how it starts.*initial="):
        ax.Stream(model)
    stream = ax.Stream(model, initial={"cache": [[[0, 0]]]})
    assert stream.step({"x": [[[1, 1, 1, 1]]]})["y"].ravel().tolist() == [3, 5, 6, 6]


def test_a_growing_cache_whose_axis_has_no_name_streams_in_tract():
    model = parse("""g (float[1, 1, 4] x, float[1, ?, 4] past)
        => (float[1, 1, 4] y, float[1, ?, 4] present) {
        present = Concat <axis = 1> (past, x)  keys = Transpose <perm = [0, 2, 1]> (present)
        scores = MatMul(x, keys)  weights = Softmax(scores)  y = MatMul(weights, present) }""")
    chunks = memory_of(1).reshape(4, 1, 1, 4)
    streams = [ax.Stream(model, runtime) for runtime in ("onnxruntime", "tract")]
    assert ax.snr(*([stream.step({"x": x})["y"] for x in chunks] for stream in streams)) > 100


def test_a_second_thread_is_refused_and_changes_nothing():
    model = parse("g (float x, float h) => (float y, float sum) { sum = Add(x, h) y = Neg(sum) }")
    stream = ax.Stream(model, state={"h": "sum"}, trusted=True)
    inside, go_on = threading.Event(), threading.Event()

    class SlowFeeds(dict):
        def values(self):
            inside.set()
            go_on.wait(30)
            return super().values()

    feeds = SlowFeeds(x=np.array(1, np.float32))
    (thread := threading.Thread(target=stream.step_unchecked, args=[feeds])).start()
    assert inside.wait(30)
    for call in (lambda: stream.step({"x": 100}), stream.reset, stream.snapshot):
        with pytest.raises(ax.InputError, match="Two threads called this Stream"):
            call()
    go_on.set()
    thread.join()
    assert stream.step({"x": 2})["y"] == -3


def test_the_halves_are_valid_and_the_original_is_untouched():
    merged = exported().merged
    before = merged.SerializeToString()
    halves = ax.split_decoder(merged)
    for half in (halves.first, halves.later):
        onnx.checker.check_model(half)
    assert merged.SerializeToString() == before


def test_openvino_reads_a_large_cache_in_place_and_never_writes_to_it():
    model = parse("""g (float[n] cache, int64[1, 1] at, float[1] x, float gain, bool[1] on)
        => (float[n] edited, float[n] same, float[n] scaled, bool[1] off) {
        edited = ScatterND(cache, at, x)  same = Identity(cache)
        scaled = Mul(cache, gain)  off = Not(on) }""")
    stream = ax.Stream(model, "openvino", state={}, trusted=True)
    caches = [np.full(size, at, "f") for at, size in enumerate([4, 300_000, 300_000, 4, 300_000])]
    caches[-1].flags.writeable = False
    runs = [
        stream.step({"cache": cache, "at": [[1]], "x": [-1], "gain": 2, "on": [True]})
        for cache in caches
    ]
    for at, (cache, run) in enumerate(zip(caches, runs, strict=True)):
        assert (cache == at).all() and (run["same"] == at).all() and (run["scaled"] == 2 * at).all()
        assert run["edited"][:3].tolist() == [at, -1, at] and run["off"].tolist() == [False]
        assert not np.shares_memory(cache, run["same"])
