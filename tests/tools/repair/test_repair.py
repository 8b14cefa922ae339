"""`repair`: what it fixes, what it admits to guessing, and what it asks for."""

import numpy as np
import pytest
from onnx import numpy_helper

import audionnx as ax
from helpers import fetched, parse

SILERO = {"chunk": 512, "context": 64, "values": {"sr": 16000}}


def normaliser():
    """tract needs the number of channels, and nothing else."""
    return parse("""g (float[b, c, n] x) => (float[b, c, n] y)
        <float[1] s = {1}, float[1] z = {0}> { y = InstanceNormalization(x, s, z) }""")


def test_only_the_needed_fact_is_fixed(speech):
    result = ax.repair(normaliser(), "tract", {"x": speech[None, None, 20_000:21_234]})
    assert result.verified and not result.assumed and not result.remaining
    assert result.facts == ["axis 1 of 'x' has size 1"]
    feeds = {"x": speech[:60_000].reshape(2, 1, -1)}
    wanted, got = ax.run(normaliser(), feeds), ax.run(result.model, feeds, "tract")
    assert ax.snr(wanted["y"], got["y"]) > 80


def test_a_guess_is_listed_and_never_verified():
    with pytest.warns(UserWarning, match="does not respond.*context"):
        result = ax.repair(fetched("silero_vad"), "tract")
    assert result.undecided and not result.verified and result.check.verdict == "matches"
    assert all(word in " ".join(result.assumed) for word in ("512", "'sr' is 16000", "--chunk"))


def test_a_check_on_made_up_data_says_so():
    result = ax.repair(
        parse("g (float[1, T, 80] x) => (float[1, T, 80] y) { y = Neg(x) }"), "tract"
    )
    assert result.verified and "made-up feeds" in str(result)


def test_context_is_read_from_the_chunks(speech):
    chunks = [{"input": c, "sr": 16000} for c in ax.split_chunks(speech[16_000:32_000], 512, 64)]
    result = ax.repair(fetched("silero_vad"), "openvino", chunks)
    assert result.verified and not result.warnings
    assert (result.script.waveform.chunk, result.script.waveform.context) == (512, 64)


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("silero_vad", {}, "--chunk"),
        ("silero_vad", {"chunk": 512, "context": 64}, "--value sr="),
        ("silero_vad", SILERO | {"chunk": 100}, "original fails.*--chunk"),
        ("silero_vad", SILERO | {"chunk": 0.5}, "whole number"),
        ("silero_vad", SILERO | {"sample_rate": 8000}, "told 16000"),
        ("silero_vad", SILERO | {"shapes": {"input": [1, 512]}}, "add up"),
        ("silero_vad", SILERO | {"values": {"rate": 16000}}, "no input 'rate'"),
        ("silero_vad", SILERO | {"feeds": {"sr": 8000}}, "disagree"),
        ("silero_vad", SILERO | {"feeds": "feeds.npz"}, "dict of arrays"),
    ],
)
def test_what_only_the_user_knows_is_asked_for(speech, name, arguments, words):
    with pytest.raises(ax.InputError, match=words):
        ax.repair(fetched(name), "tract", audio=speech, **arguments)


def test_a_length_taken_from_a_recording_is_a_guess(speech):
    model = parse("""g (float[1, N] x) => (float[1, M] y) <int64 limit = {100}, int64 one = {1}> {
        shape = Shape(x)  length = Gather(shape, one)  is_long = Greater(length, limit)
        y = If(is_long) <then_branch = a () => (float[1, N] p) { p = Neg(x) },
                         else_branch = b () => (float[N, 1, 1] q) { q = Reshape(x, column) }> }""")
    model.graph.initializer.append(numpy_helper.from_array(np.int64([-1, 1, 1]), "column"))
    result = ax.repair(model, "tract", audio=speech)
    assert not result.verified and "axis 1 of 'x'" in result.assumed[0]
    assert ax.repair(model, "tract", audio=speech, chunk=4000, sample_rate=16000).verified


def test_what_cannot_be_repaired_is_named():
    model = parse("g (float[N] x) => (float[N] y) { [odd] y = custom.Unknown(x) }")
    model.opset_import.add(domain="custom", version=1)
    result = ax.repair(model, "tract", {"x": np.float32([1, 2])})
    assert not (result.verified or result.undecided or result.facts)
    assert "odd" in [blocker.node for blocker in result.remaining]


def test_a_speaker_vector_is_not_taken_for_the_recording(speech):
    model = parse("""g (float[1, T, 1024] frames, float[1, 1024] voice) => (float[1, T, 1024] y) {
        y = Add(frames, voice) }""")
    result = ax.repair(model, "onnxruntime", audio=speech)
    assert result.script.waveform is None and "'frames' takes features" in result.assumed[0]


@pytest.mark.parametrize("name", ["gtcrn", "dtln_model_1"])
def test_a_spectrum_is_not_taken_for_the_recording(speech, name):
    result = ax.repair(fetched(name), "onnxruntime", audio=speech)
    assert result.undecided and "recording was not used" in result.assumed[0]


def test_a_recording_is_of_no_use_to_a_model_of_text(speech):
    model = parse("g (int64[1, T] ids) => (float[1, T] y) { y = Cast <to = 1> (ids) }")
    with pytest.raises(ax.InputError, match=r"No input takes a waveform.*--inputs"):
        ax.repair(model, "onnxruntime", audio=speech)


def test_the_start_of_a_trimmed_cache_is_a_guess_unless_it_is_fed():
    model = parse("""g (float[1, 4] x, float[1, n] cache) => (float[1, 1] y, float[1, m] next)
        <int64[1] last = {-6}, int64[1] end = {99}, int64[1] axis = {1}> {
        both = Concat <axis = 1> (cache, x)  next = Slice(both, last, end, axis)
        y = ReduceMean <axes = [1]> (both) }""")
    x, zeros = np.float32([[1, 2, 3, 4]]), np.zeros((1, 6), np.float32)
    for feeds in ({"x": x}, [{"x": x}] * 2, {"x": x, "cache": zeros + 1}):
        result = ax.repair(model, "onnxruntime", feeds, state={"cache": "next"})
        assert result.undecided and "State 'cache' starts as" in result.assumed[0]
    for feeds in ({"x": x, "cache": zeros}, [{"x": x, "cache": zeros}, {"x": x}]):
        result = ax.repair(model, "onnxruntime", feeds, state={"cache": "next"})
        assert result.verified and result.script.example["cache"].shape == (1, 6)


def test_the_sample_rate_is_read_from_the_file_or_is_a_guess(speech):
    model = parse("g (float[1, N] x) => (float[1, N] y) { y = Tanh(x) }")
    result = ax.repair(model, "onnxruntime", audio=speech)
    assert result.undecided and "gives no sample rate" in result.assumed[0]
    model.metadata_props.add(key="sampling_rate", value="48000")
    assert ax.repair(model, "onnxruntime", audio=speech).script.waveform.sample_rate == 48000


@pytest.mark.parametrize("fix", [ax.repair, ax.rewrite])
def test_feeds_may_override_a_default(fix):
    model = parse(
        "g (float[3] x, float gain) => (float[3] y) <float gain = {1}> {y = Mul(x, gain)}"
    )
    feeds = {"x": [1.0, 2.0, 3.0], "gain": 2.0}
    result = fix(model, "tract", feeds)
    assert result.verified and ax.run(result.model, feeds, "tract")["y"].tolist() == [2, 4, 6]


@pytest.mark.parametrize("rate", ["int64 sr", "float hertz", "int32[1, 1] input_2"])
def test_a_made_up_rate_is_a_guess_under_any_name(rate):
    name = rate.split()[-1]
    model = parse(f"""g (float[1, 80, T] mel, {rate}) => (float[1, 80, T] y) {{
        scale = Cast<to = 1>({name})  y = Mul(mel, scale) }}""")
    result = ax.repair(model, "onnxruntime")
    assert result.undecided and f"--value {name}=" in result.assumed[0]
    value = [[8000]] if "[" in rate else 8000
    assert ax.repair(model, "onnxruntime", values={name: value}).verified


def test_a_bit_rate_is_not_taken_for_the_sample_rate(speech):
    model = parse("g (float[1, N] x, float bitrate) => (float[1, N] y) { y = Div(x, bitrate) }")
    result = ax.repair(model, "onnxruntime", audio=speech, values={"bitrate": 6000})
    assert result.undecided and "gives no sample rate" in result.assumed[0]


def test_a_size_that_was_only_seen_is_named_as_a_limit(speech):
    feeds = {"x": speech[None, None, 20_000:21_234]}
    assert "takes only size 1 on axis 1 of 'x'" in str(ax.repair(normaliser(), "tract", feeds))
    stated = ax.repair(normaliser(), "tract", feeds, shapes={"x": ["b", 1, "n"]})
    assert stated.verified and "takes only size" not in str(stated)
