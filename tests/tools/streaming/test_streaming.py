"""make_streaming against the offline model, driven by our stream and by a loop of plain calls."""

import copy
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import audionnx as ax
from audionnx.cli import main
from audionnx.core.runtimes import RUNTIMES
from audionnx.core.session import Session
from audionnx.core.signature import input_specs
from audionnx.tools.streaming import framewise, walk
from helpers import parse
from layer_stacks import CHANNELS, LAYERS, random_stack, takes

random = np.random.default_rng(0)
X, Y = "float[1, 2, T] x", "float[1, 2, ?] y"


def noise(*shape):
    return random.normal(size=shape).astype("f")


def graph(body, inputs=X, outputs=Y, opset=18, **constants):
    """A tuple stands for random weights of that shape."""
    model = parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset)
    for name, given in (CONSTANTS | constants).items():
        if any(name in node.input for node in model.graph.node):
            array = noise(*given) / 2 if isinstance(given, tuple) else np.array(given)
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


CONSTANTS = {
    **{"w": (2, 2, 3), "b": (2,), "gru_w": (1, 6, 2), "gru_r": (1, 6, 2)},
    **{"zero": 0, "one": 1, "two": 2, "at0": [0], "at1": [1], "at2": [2], "back": [-1]},
    "end": [2**62],
}
BLOCK = "h = Conv <pads = [1, 1]> (x, w, b) g = Conv <pads = [1, 1]> (h, w, b) y = Add(x, g)"


def offline(model, feeds):
    return Session(model, "onnxruntime", {"threads": 1}, in_process=True).run(feeds)


def streamed(result, feeds, piece=5, stream=None):
    stream, tracks = stream or result.stream(), result.layout.inputs
    longest = max(feeds[name].shape[track.axis] for name, track in tracks.items())
    parts = [
        stream.push(
            feeds
            | {
                name: np.split(feeds[name], [start, start + piece], track.axis)[1]
                for name, track in tracks.items()
            }
        )
        for start in range(0, longest, piece)
    ]
    parts.append(stream.flush())
    return {
        name: np.concatenate([part[name] for part in parts], track.axis)
        for name, track in result.layout.outputs.items()
    }


def assert_same(got, wanted):
    for name, array in wanted.items():
        assert got[name].shape == array.shape
        np.testing.assert_allclose(got[name], array, atol=3e-5 * max(np.abs(array).max(), 1))


def plain_loop(result, runtime, x, total):
    """Zero state, `valid` and the delay, and nothing else of ours."""
    session, chunk = (
        Session(result.model, runtime, {"threads": 1}, in_process=True),
        result.layout.chunk,
    )
    specs = input_specs(result.model)
    state = {name: np.zeros(specs[name].shape, specs[name].dtype) for name in result.state}
    pieces, start = [], 0
    while sum(piece.shape[2] for piece in pieces) < result.delay["y"] + total:
        real = x[..., start : start + chunk]
        feeds = {"x": np.pad(real, [(0, 0), (0, 0), (0, chunk - real.shape[2])]), **state}
        feeds |= {"valid": np.array(real.shape[2], np.int64)} if "valid" in specs else {}
        outputs = session.run(feeds)
        state = {name: outputs[output] for name, output in result.state.items()}
        pieces.append(outputs["y"])
        start += chunk
    return np.concatenate(pieces, 2)[..., result.delay["y"] :][..., :total]


@pytest.mark.parametrize("seed", range(3 * len(LAYERS)))
def test_a_random_stack_matches_at_every_length_and_in_every_runtime(seed):
    model, chunk = random_stack(seed)
    result = ax.make_streaming(model, chunk)
    stream = result.stream()
    for length in (n for n in (1, 2, 5, 8, 13, 6 * chunk, 210, 211) if takes(model, n)):
        feeds = {"x": noise(1, CHANNELS, length)}
        try:
            wanted = offline(model, feeds)
        except ax.RuntimeFailure:
            assert length < 200  # shorter than a window
            continue
        assert_same(streamed(result, feeds, 1 + seed, stream), wanted)
    for runtime in RUNTIMES:
        assert_same({"y": plain_loop(result, runtime, feeds["x"], wanted["y"].shape[2])}, wanted)


COUNT = "s = Shape(x) n = Gather(s, two) "
FRAMES = COUNT + (  # as `unfold` is exported: windows of 4 steps, 2 apart
    "stop = Sub(n, three) starts = Range(zero, stop, two) column = Unsqueeze(starts, at1) "
    "places = Add(column, taps) frames = Gather <axis = 2> (x, places) "
)
OVERLAP_ADD = (  # as `istft` is
    "flat = Reshape(frames, rows) updates = Transpose(flat) index = Reshape(places, tall) "
    "wide = Transpose(x) blank = Sub(wide, wide) canvas = Squeeze(blank, at2) "
    'sum = ScatterND <reduction = "add"> (canvas, index, updates) '
    "deep = Unsqueeze(sum, at2) y = Transpose(deep)"
)
FRAMING = {"three": 3, "taps": [0, 1, 2, 3], "rows": [2, -1], "tall": [-1, 1]}
EXPORTED = {
    "unfold": graph(FRAMES + "y = ReduceMax <keepdims = 0> (frames, back)", **FRAMING),
    "istft": graph(FRAMES + OVERLAP_ADD, **FRAMING),
    "assign to a channel": graph(
        "h = Conv <pads = [1, 1]> (x, w, b) row = Slice(h, at0, at1, at1) "
        "y = ScatterND(x, place, row)",
        place=[[[0, 1]]],
    ),
    "assign along time": graph(
        COUNT + "steps = Range(one, n, one) index = Unsqueeze(steps, at1) t = Transpose(x) "
        "early = Slice(t, at0, back, at0) put = ScatterND(t, index, early) y = Transpose(put)"
    ),
    "pick a channel": graph(
        "i = ArgMax <axis = 1> (x) p = GatherElements <axis = 1> (x, i) y = Sub(x, p)"
    ),
    "repeat both ends": graph(
        "first = Slice(x, at0, at1, at2) last = Slice(x, back, end, at2) "
        "more = Tile(last, thrice) p = Concat <axis = 2> (first, x, more) y = Conv(p, w)",
        thrice=[1, 1, 3],
    ),
    "pad to a multiple": graph(
        "n = Shape <start = 2> (x) less = Neg(n) extra = Mod(less, at2) "
        "pads = Concat <axis = 0> (none, extra) p = Pad(x, pads) "
        "low = Conv <strides = [2], pads = [1, 1]> (p, w, b) "
        "high = ConvTranspose <strides = [2]> (low, w, b) cut = Slice(high, at0, n, at2) "
        "y = Add(cut, x)",
        none=[0] * 5,
    ),
    "STFT and fold": graph(
        "wave = Reshape(x, mono) spectra = STFT(wave, two, window) "
        "power = ReduceL2 <keepdims = 0> (spectra, back) "
        "bins = Transpose <perm = [0, 2, 1]> (power) "
        "n = Shape <start = 2> (x) image = Concat <axis = 0> (at1, n) "
        "folded = Col2Im <strides = [1, 2]> (bins, image, block) y = Squeeze(folded, at2)",
        "float[1, 1, T] x",
        "float[1, 1, ?] y",
        mono=[1, -1, 1],
        window=(2,),
        block=[1, 2],
    ),
}


@pytest.mark.parametrize("name", EXPORTED)
def test_what_exporters_write(name):
    model = EXPORTED[name]
    result = ax.make_streaming(model, 4)
    for length in (4, 16, 23):
        feeds = {"x": noise(*input_specs(model)["x"].shape[:2], length)}
        assert_same(streamed(result, feeds), offline(model, feeds))


def at_one_length(steps):
    """As torch.export writes a dual-path layer: the length is in every constant."""
    envelope = np.tile(np.float32([2, 3]), steps // 2)
    envelope[[0, -1]] = 1
    return graph(
        "h = Conv <pads = [2, 2]> (x, w, b) causal = Slice(h, at0, length, at2) "
        "mean = Div(causal, counts) even = Div(mean, envelope) "
        "t = Transpose <perm = [1, 2, 0]> (even) bands = Concat <axis = 2> (t, ones) "
        'r = GRU <hidden_size = 2> (bands, gru_w, gru_r, "", "", h0) '
        "q = ReduceSum(r, back) y = Reshape(q, shape)",
        f"float[1, 2, {steps}] x",
        **{
            name: np.linspace(-1, 1, np.prod(CONSTANTS[name]), dtype="f").reshape(CONSTANTS[name])
            for name in ("w", "b", "gru_w", "gru_r")
        },
        length=[steps],
        counts=np.arange(1, steps + 1, dtype="f"),
        envelope=envelope,
        ones=np.ones((2, steps, 1), "f"),
        h0=np.zeros((1, steps, 2), "f"),
        shape=[1, 2, steps],
    )


def test_a_model_of_one_length_streams_as_its_export_at_another_would():
    with pytest.raises(ax.InputError, match="time_axis"):
        ax.make_streaming(at_one_length(20), 2)
    result = ax.make_streaming(at_one_length(20), 2, time_axis=2)
    assert "20 steps and no other length" in str(result)
    feeds = {"x": noise(1, 2, 46)}
    assert_same(streamed(result, feeds), offline(at_one_length(46), feeds))


def test_inputs_and_outputs_at_different_rates_with_a_setting():
    model = graph(
        "slow = Conv <strides = [2], pads = [1, 1]> (x, w, b) sum = Add(slow, frames) "
        "z = Mul(sum, gain) y = ConvTranspose <strides = [3]> (z, w)",
        "float[B, 2, samples] x, float[B, 2, frames] frames, float[1] gain",
        f"{Y}, float[1, 2, ?] z",
    )
    result = ax.make_streaming(model, 4, time_axis=2)
    feeds = {"x": noise(1, 2, 21), "frames": noise(1, 2, 11), "gain": noise(1)}
    assert_same(streamed(result, feeds), offline(model, feeds))
    assert "axis 0 of 'x' has size 1" in result.assumed[0]


def test_junk_before_the_start_does_not_leak_as_nan():
    model = graph(
        "h = Conv <pads = [1, 1]> (x, w) a = Abs(h) l = Log(a) y = Conv <pads = [1, 1]> (l, w)"
    )
    feeds = {"x": noise(1, 2, 9)}
    assert_same(streamed(ax.make_streaming(model, 4), feeds), offline(model, feeds))


def test_the_delay_is_the_lookahead_and_no_convolution_is_repeated():
    result = ax.make_streaming(graph(BLOCK), 8)
    assert result.delay == {"y": 2}
    sized = onnx.shape_inference.infer_shapes(result.model).graph
    steps = {
        v.name: v.type.tensor_type.shape.dim[-1].dim_value
        for v in sized.value_info
        if v.type.tensor_type.shape.dim
    }
    assert [steps[node.output[0]] for node in sized.node if node.op_type == "Conv"] == [8, 8]
    mark = {entry.key: entry.value for entry in result.model.metadata_props}["audionnx.streaming"]
    assert json.loads(mark).items() >= {"version": 1, "chunk": 8, "delay": {"y": 2}}.items()


REFUSED = {
    "bidirectional": "t = Transpose <perm = [2, 0, 1]> (x) ww = Concat <axis = 0> (gru_w, gru_w) "
    '[here] r = GRU <hidden_size = 2, direction = "bidirectional"> (t, ww, ww) y = Identity(r)',
    "attention": "t = Transpose <perm = [0, 2, 1]> (x) [here] s = MatMul(t, x) y = MatMul(x, s)",
    "whole recording": "[here] m = ReduceMean(x, at2) y = Sub(x, m)",
    "across the whole": "[here] y = InstanceNormalization(x, b, b)",
    "reverses time": "start = Neg(end) [here] y = Slice(x, back, start, at2, back)",
    "from the end": "[here] last = Slice(x, back, end, at2) y = Sub(x, last)",
    "run along time together": "first = Slice(x, at0, at1, at2) [here] y = Sub(x, first)",
    "total length": COUNT + "f = Cast <to = 1> (n) [here] y = Div(x, f)",
    "no sliding window": COUNT + "r = Range(zero, n, one) i = Div(r, two) "
    "[here] y = Gather <axis = 2> (x, i)",
    "dynamo=False": COUNT + "r = Range(one, n, one) [here] i = Clip(r, zero, n) "
    "y = Gather <axis = 2> (x, i)",
    "does not cover": "[here] y = Transpose <perm = [0, 1]> (x)",
    "random": "[here] r = RandomNormalLike(x) y = Add(x, r)",
    "does not know": "[here] y = Trilu(x)",
    "effect along time": "[here] y = custom.Relu(x)",
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_stream_is_refused_at_its_node(reason):
    with pytest.raises(ax.NotStreamable, match=reason) as refusal:
        ax.make_streaming(graph(REFUSED[reason]), 4)
    assert refusal.value.node == "here"


def test_a_pool_over_all_of_a_fixed_length_is_refused():
    body = "[here] m = AveragePool <kernel_shape = [12]> (x) y = Sub(x, m)"
    with pytest.raises(ax.NotStreamable) as refusal:
        ax.make_streaming(graph(body, "float[1, 2, 12] x"), 4, time_axis=2)
    assert refusal.value.node == "here"


def test_the_check_withholds_what_a_wrong_rule_made(monkeypatch):
    monkeypatch.setitem(walk.RULES, "Softmax", framewise.elementwise)
    with pytest.raises(ax.NotStreamable, match="differs from the offline one"):
        ax.make_streaming(graph("y = Softmax(x)"), 4)


def test_the_time_axis_is_found_only_where_one_makes_sense():
    result = ax.make_streaming(graph(BLOCK, "float[p, 2, q] x"), 4)
    assert result.layout.inputs["x"].axis == 2
    with pytest.raises(ax.InputError, match="could be time"):
        ax.make_streaming(graph("y = Relu(x)", "float[p, 2, q] x"), 4)


@pytest.mark.parametrize(
    ("chunk", "axis", "said"),
    [(7, None, "Use 6 or 9"), (0, None, "whole number"), (3, 5, "no axis 5"), (3, {"z": 1}, "z")],
)
def test_bad_arguments(chunk, axis, said):
    with pytest.raises(ax.InputError, match=said):
        ax.make_streaming(graph("y = Conv <strides = [3]> (x, w)"), chunk, axis)


@pytest.fixture(scope="module")
def block():
    return ax.make_streaming(graph(BLOCK), 64)


def test_memory_does_not_grow(block):
    stream, feeds, used = block.stream(), {"x": noise(1, 2, 100)}, []
    tracemalloc.start()
    for pushes in (50, 1500):
        for _ in range(pushes):
            stream.push(feeds)
        used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert used[1] - used[0] < 50_000  # keeping the input would take 1.2 MB


def test_a_bad_piece_leaves_the_stream_as_it_was(block):
    stream, x = block.stream(), noise(1, 2, 70)
    first = stream.push({"x": x[..., :66]})["y"]
    for bad in (np.full((1, 2, 3), np.nan, "f"), noise(1, 3, 4)):
        with pytest.raises(ax.InputError):
            stream.push({"x": bad})
    rest = [stream.push({"x": x[..., 66:]})["y"], stream.flush()["y"]]
    assert_same({"y": np.concatenate([first, *rest], 2)}, streamed(block, {"x": x}))


def test_it_works_with_the_other_helpers(block):
    chunks = [{"x": noise(1, 2, 64), "valid": np.array(64)} for _ in range(3)]
    wanted = block.stream().push({"x": np.concatenate([c["x"] for c in chunks], 2)})["y"]
    stream = ax.Stream(block.model)
    got = np.concatenate([stream.step(chunk)["y"] for chunk in chunks], 2)
    np.testing.assert_allclose(got[..., 2:], wanted, atol=1e-6)
    assert ax.compare(block.model, chunks).agree
    assert ax.record_vectors(block.model, {"noise": chunks}).state == block.state


def test_the_command(tmp_path, capsys):
    source, out, model = tmp_path / "offline.onnx", tmp_path / "streaming.onnx", graph(BLOCK)
    onnx.save(model, source)
    np.savez(tmp_path / "feeds.npz", **(feeds := {"x": noise(1, 2, 30)}))
    command = ["stream", str(source), "--chunk", "4", "--out", str(out)]
    assert main([*command, "--time-axis", "x=2", "--inputs", str(tmp_path / "feeds.npz")]) == 0
    assert "your feeds" in capsys.readouterr().out
    assert_same(streamed(ax.StreamingModel(out), feeds), offline(model, feeds))

    written = out.read_bytes()
    assert main(command) == 2
    assert out.read_bytes() == written
    out.unlink()
    assert main([*command, "--time-axis", "last"]) == 2
    onnx.save(graph(REFUSED["attention"]), source)
    assert main(command) == 1
    assert "'here'" in capsys.readouterr().out
    assert not out.exists()


LENGTH = "n = Shape <start = 2> (x) "
NEGATED_IF = """y = If (test) <then_branch = a () => (float[1, 2, T] p) { p = Neg(x) },
    else_branch = b () => (float[1, 2, T] q) { q = Identity(x) }>"""


@pytest.mark.parametrize(
    "body",
    [
        "[limit] y = Slice(x, at0, most, at2)",
        f"{LENGTH} [limit] test = Greater(n, most) {NEGATED_IF}",
        f"{LENGTH} [limit] m = Min(n, most) y = Slice(x, at0, m, at2)",
    ],
)
def test_a_limit_far_beyond_any_check_is_refused(body):
    with pytest.raises(ax.NotStreamable, match="over about 480000 steps") as refusal:
        ax.make_streaming(graph(body, most=[480_000]), 8)
    assert refusal.value.node == "limit"


SECONDS = "f = Cast <to = 1> (n) seconds = Div(f, hertz) "
FAR_TESTS = {
    "whole seconds": "q = Div(n, rate) test = Greater(q, ten)",
    "floor": SECONDS + "q = Floor(seconds) test = Greater(q, tenf)",
    "cast": SECONDS + "q = Cast <to = 7> (seconds) test = Less(q, ten)",
    "one length": "far = Mul(rate, ten) test = Equal(n, far)",
    "remainder": "r = Mod(n, rate) test = Greater(r, ten)",
    "root": SECONDS + "q = Sqrt(seconds) test = Greater(q, tenf)",
    "share": "q = Div(rate, n) test = Less(q, ten)",
    "square": "q = Mul(n, n) test = Greater(q, ten)",
    "any whole segments": "segment = Mul(rate, ten) q = Div(n, segment) test = Cast <to = 9> (q)",
}


@pytest.mark.parametrize("name", FAR_TESTS)
def test_a_size_that_only_looks_constant_is_refused(name):
    numbers = {"rate": [16000], "ten": [10], "hertz": np.float32([16000]), "tenf": np.float32([10])}
    with pytest.raises(ax.InputError, match=r"Cannot stream|multiple of 160000"):
        ax.make_streaming(graph(f"{LENGTH} {FAR_TESTS[name]} {NEGATED_IF}", **numbers), 8)


@pytest.mark.parametrize("scale", [1.0001, 0.99999, 2.00001])
def test_a_scale_is_not_rounded(scale):
    model = graph("[clock] y = Resize(x, , by)", by=np.float32([1, 1, scale]))
    with pytest.raises(ax.NotStreamable, match="'clock' scales time"):
        ax.make_streaming(model, 160)


@pytest.mark.parametrize(("test", "shortest"), [("Less", 50), ("Greater", 51), ("Equal", 51)])
def test_a_recording_that_takes_another_path_offline_gets_no_output(test, shortest):
    model = graph(f"{LENGTH} [short] test = {test}(n, least) {NEGATED_IF}", least=[50])
    result, feeds = ax.make_streaming(model, 8, 2), {"x": noise(1, 2, shortest)}
    assert any(f"least {shortest} steps" in note and "'short'" in note for note in result.assumed)
    assert_same(streamed(result, feeds), offline(model, feeds))
    stream = ax.StreamingModel(result.model).stream()
    assert not stream.push({"x": feeds["x"][..., 1:]})["y"].size
    with pytest.raises(ax.InputError, match=f"fewer than {shortest}"):
        stream.flush()


def test_a_recording_that_a_crop_uses_up_is_refused():
    body = "c = Slice(x, nine, end, at2) y = Pad(c, pads)"
    stream = ax.make_streaming(graph(body, nine=[9], pads=[0, 0, 0, 0, 0, 6]), 4).stream()
    stream.push({"x": noise(1, 2, 5)})
    with pytest.raises(ax.InputError, match="fewer than 9"):
        stream.flush()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_refused(block, duplicate):
    with pytest.raises(ax.InputError, match=r"cannot be copied.*stream\(\)"):
        duplicate(block.stream())


def test_a_second_thread_is_refused(block):
    stream = block.stream()
    with stream._one_caller, ThreadPoolExecutor() as pool:
        for call in (stream.flush, stream.reset, lambda: stream.push({"x": noise(1, 2, 3)})):
            with pytest.raises(ax.InputError, match="threads"):
                pool.submit(call).result()


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_reopened_model_streams_in_every_runtime(block, runtime):
    feeds, reopened = {"x": noise(1, 2, 200)}, ax.StreamingModel(block.model)
    assert_same(streamed(reopened, feeds, 50, reopened.stream(runtime)), streamed(block, feeds))


def test_the_check_tries_neighbours_a_short_and_a_far_length_silence_and_full_scale(block):
    assert block.verdict is block.check
    labels = block.check.checked_on
    counts = sorted(int(label.split()[0]) for label in labels)
    assert counts[0] < 64 and counts[-1] > 50_000 and 1 in np.diff(counts)
    assert "silence" in str(labels) and "full scale" in str(labels)


@pytest.mark.parametrize("exclusive", [0, 1])
def test_an_oscillator_keeps_its_offline_phase(exclusive):
    model = graph(f"a = Abs(x) phase = CumSum <exclusive = {exclusive}> (a, two) y = Sin(phase)")
    feeds = {"x": noise(1, 2, 20_001)}
    assert_same(streamed(ax.make_streaming(model, 160), feeds, 5000), offline(model, feeds))


def test_a_resize_that_rounds_offline_streams_with_a_warning():
    model = graph('y = Resize <mode = "linear"> (x, , by)', by=np.float32([1, 1, 3]))
    result, feeds = ax.make_streaming(model, 480), {"x": noise(1, 2, 30)}
    assert any("drift apart" in note for note in result.assumed)
    assert_same(streamed(result, feeds), offline(model, feeds))


def test_a_range_in_fractions_is_refused():
    body = f"""{LENGTH} m = Squeeze(n) f = Cast <to = 1> (m) stop = Mul(f, tenth)
        [clock] t = Range(start, stop, tenth) y = Mul(x, t)"""
    with pytest.raises(ax.NotStreamable, match=r"'clock' counts in steps of 0\.1"):
        ax.make_streaming(graph(body, start=np.float32(0), tenth=np.float32(0.1)), 8)


def test_a_check_that_shows_nothing_is_no_success():
    model = graph("a = Abs(x) n = Neg(a) y = Relu(n)", "float[N, 4] x", "float[N, 4] y")
    with pytest.raises(ax.InputError, match="never changed"):
        ax.make_streaming(model, 8)


def test_a_time_axis_that_may_be_a_batch_is_reported():
    model = graph("y = Relu(x)", "float[N, 4] x", "float[N, 4] y")
    assert "if it is a batch" in ax.make_streaming(model, 8).assumed[0]


def test_a_fixed_length_in_a_reshape_is_no_stride():
    body = "h = Reshape(x, shape) y = Conv(h, w)"
    model = graph(body, "float[B, 2, 76] x", "float[B, 2, 74] y", shape=[-1, 2, 76])
    stream = ax.make_streaming(model, 8, 2)
    feeds = {"x": noise(1, 2, 76)}
    assert_same(streamed(stream, feeds), offline(model, feeds))


@pytest.mark.parametrize("period", [160, 441])
def test_a_repeating_position_stays_small_and_right_in_openvino(period):
    body = COUNT + (
        "r = Range(zero, n, one) later = Add(two, r) half = Div(later, two) "
        "place = Mod(half, period) ramp = Cast <to = 1> (place) y = Mul(x, ramp)"
    )
    chunk = 1 << 16
    result = ax.make_streaming(graph(body, period=period), chunk)
    stream = result.stream("openvino")
    for _ in range(270):  # past 2 ** 24 steps
        last = stream.push({"x": np.ones((1, 2, chunk), "f")})["y"]
    np.testing.assert_array_equal(last[0, 0], (269 * chunk + np.arange(chunk) + 2) // 2 % period)
    assert all(count < period for count in stream._stream.snapshot().values())
