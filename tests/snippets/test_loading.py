"""The snippets that inspect, fix, debug and shrink a file."""

import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile

import audionnx as ax
from helpers import fetched, parse, runtime, snippet

RATE = {"sr": np.array(16_000)}


def test_a_snippet_cannot_import_audionnx():
    with pytest.raises(ModuleNotFoundError):
        exec("import audionnx", vars(snippet("greedy_decode")))


@pytest.mark.parametrize(("name", "count"), [("silero_vad", 4), ("silero_vad_16k_op15", 2)])
def test_operators_are_counted_inside_subgraphs(name, count):
    graph = onnx.load(fetched(name)).graph
    assert "LSTM" not in [node.op_type for node in graph.node]
    assert snippet("inspect_model_and_audio").count_operators(graph)["LSTM"] == count


def test_a_stereo_tone_is_mixed_and_resampled(tmp_path):
    tone = np.sin(2 * np.pi * 440 * np.arange(44_100) / 44_100)
    soundfile.write(tmp_path / "tone.wav", np.stack([0.8 * tone, 0.2 * tone], axis=1), 44_100)
    read = snippet("inspect_model_and_audio").read_for_model(tmp_path / "tone.wav")
    assert (len(read), abs(np.fft.rfft(read)).argmax()) == (16_000, 440)
    assert read.max() == pytest.approx(0.5, abs=0.05)


def assert_folds_for_tract(source, feeds, values, folder):
    shapes = {name: array.shape for name, array in feeds.items()}
    snippet("fix_and_fold").fix_and_fold(source, folder / "fixed.onnx", shapes, values)
    runnable = runtime("tract").onnx().load(folder / "fixed.onnx").into_model().into_runnable()
    found = runnable.run(list(feeds.values()))[-1].to_numpy()
    wanted = onnxruntime.InferenceSession(source).run(None, feeds | values)[-1]
    assert np.allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize("name", ["silero_vad", "silero_vad_op18_ifless"])
def test_folded_silero_runs_in_tract(name, speech, tmp_path):
    feeds = {"input": speech[None, 24_000:24_576], "state": np.zeros((2, 1, 128), "f")}
    assert_folds_for_tract(fetched(name), feeds, RATE, tmp_path)


def test_folding_keeps_a_tiny_constant(tmp_path):
    text = "g (float[?] x) => (float[?] y) <float e = {1e-9}> { s = Add(x, e)  y = Log(s) }"
    onnx.save(parse(text), tmp_path / "log.onnx")
    assert_folds_for_tract(tmp_path / "log.onnx", {"x": np.zeros(4, "f")}, {}, tmp_path)


@pytest.mark.parametrize(
    ("shapes", "said"), [({"inptu": [1, 576]}, "no input called"), ({"input": [576]}, "each axis")]
)
def test_wrong_facts_are_refused(shapes, said, tmp_path):
    with pytest.raises(ValueError, match=said):
        snippet("fix_and_fold").fix_and_fold(fetched("silero_vad"), tmp_path / "no", shapes, {})


def test_a_resized_model_loads_once_its_shapes_are_cleared(tmp_path):
    tract, path = runtime("tract"), tmp_path / "model.onnx"
    model = onnx.load(fetched("silero_vad_openvino_16k"))  # made for one stream; we want four
    for value, axis in zip(model.graph.input, (0, 1), strict=True):
        value.type.tensor_type.shape.dim[axis].dim_value = 4
    onnx.save(model, path)
    with pytest.raises(tract.TractError):
        tract.onnx().load(path).into_model()
    snippet("debug_loading").clear_shapes(model.graph)
    onnx.save(model, path)
    tract.onnx().load(path).into_model()


def test_the_optimiser_that_fails_on_half_fixed_silero_is_found(tmp_path):
    model = onnx.load(fetched("silero_vad"))
    for value, shape in zip(model.graph.input, [(1, 576), (2, 1, 128)], strict=False):
        for dim, size in zip(value.type.tensor_type.shape.dim, shape, strict=True):
            dim.dim_value = size
    model.graph.initializer.append(onnx.numpy_helper.from_array(RATE["sr"], "sr"))
    model.graph.input.pop()
    onnx.save(model, path := tmp_path / "model.onnx")
    suspects = ["ReshapeFusion", "ConstantFolding"]
    assert snippet("debug_loading").guilty_optimizers(path, suspects) == ["ConstantFolding"]


def test_a_failing_nodes_inputs_are_seen():
    scales = np.float32([0.667, np.nan, 0.333])
    feeds = {"input": np.array([[1, 14, 2]]), "input_lengths": np.array([3]), "scales": scales}
    voice = onnx.load(fetched("en_US-ljspeech-medium"))
    data, target = snippet("node_inputs").inputs_of(voice, feeds, "/Reshape_1").values()
    assert (data.shape, target.tolist()) == ((3, 0), [1, 3, 0])


def test_inputs_are_seen_after_subgraphs():
    silero, node = onnx.load(fetched("silero_vad_16k_op15")), "/model/decoder/decoder/2/Conv"
    feeds = {"input": np.ones((3, 576), "f"), "state": np.zeros((2, 3, 128), "f")} | RATE
    seen = snippet("node_inputs").inputs_of(silero, feeds, node)
    assert [array.shape for array in seen.values()] == [(3, 128, 1), (1, 128, 1), (1,)]


def test_the_one_layer_that_int8_harms_ranks_first(speech):
    frames = speech[16_000:41_600].reshape(50, 1, 1, 512) * np.hanning(512)
    chunks = [{"power": np.float32(power)} for power in np.abs(np.fft.rfft(frames)) ** 2]
    state = {"state": np.zeros((2, 1, 96), "f")}, {"state": "next_state"}
    path = ax.data_path("denoiser/denoiser.onnx")
    (worst, name), (second, _), *_ = snippet("layers_by_harm").layers_by_harm(path, chunks, *state)
    assert name == "/MatMul" and worst < 20 < second


def test_layers_are_ranked_only_if_named_and_outside_subgraphs(speech, tmp_path):
    rank, path = snippet("layers_by_harm").layers_by_harm, fetched("silero_vad_16k_sequence")
    chunks = [{"input": speech[16_000 + 512 * i :][None, :576]} for i in range(50)]
    stream = chunks, dict.fromkeys("hc", np.zeros((1, 1, 128), "f")), {"h": "hn", "c": "cn"}
    ranking = rank(path, *stream)
    assert len(ranking) == 7 and ranking[0][0] < ranking[-1][0] - 5

    unnamed = onnx.load(path)
    for node in unnamed.graph.node:
        node.name = ""
    onnx.save(unnamed, tmp_path / "unnamed.onnx")
    for refused in (tmp_path / "unnamed.onnx", fetched("silero_vad")):
        with pytest.raises(ValueError, match="names of their own"):
            rank(refused, *stream)
