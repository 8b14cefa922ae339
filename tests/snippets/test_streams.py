"""The snippets that stream a model, or check a stream."""

import numpy as np
import onnx
import onnxruntime
import pytest
import soxr
from onnx.reference import ReferenceEvaluator

import audionnx as ax
from helpers import fetched, rust_programs, snippet

GRU = ax.data_path("denoiser/denoiser.onnx")
GRU_STATE = {"state": np.zeros((2, 1, 96), "f")}, {"state": "next_state"}
SILERO_STATE = {"state": np.zeros((2, 1, 128), "f")}, {"state": "stateN"}
RATE = {"sr": np.array(16_000)}


def windows(audio, name="input", width=576, hop=512):
    return [{name: audio[None, 24_000 + hop * i :][:, :width]} for i in range(20)]


def with_rate(chunks):
    return [chunk | RATE for chunk in chunks]


def powers(audio):
    spectra = np.fft.rfft(audio[24_000:29_120].reshape(10, 1, 1, 512))
    return [{"power": np.float32(np.abs(spectrum) ** 2)} for spectrum in spectra]


@pytest.mark.parametrize(
    ("name", "wrapped", "rate"),
    [
        ("silero_vad", "silero_vad", 16_000),
        ("silero_vad_op18_ifless", "silero_vad_op18_ifless", 8000),
        ("silero_vad_16k_sequence", "silero_vad", 16_000),  # it has h and c, and no sr
    ],
)
def test_live_vad_equals_the_authors_wrapper(name, wrapped, rate, speech):
    import torch
    from silero_vad.utils_vad import OnnxWrapper

    audio = soxr.resample(speech[: 200 * 512 - 100], 16_000, rate)
    detector = snippet("live_vad").LiveVad(fetched(name), rate)
    found = [p for piece in np.array_split(audio, 77) for p in detector.push(piece)]
    wanted = OnnxWrapper(str(fetched(wrapped))).audio_forward(torch.from_numpy(audio), rate)[0]
    assert np.allclose(found + detector.finish(), wanted, atol=1e-4)


def test_live_vad_refuses_what_is_not_mono_floats(speech):
    detector = snippet("live_vad").LiveVad(fetched("silero_vad"))
    for wrong in (np.int16(speech * 32767), speech * 32767, speech[:, None], speech * np.nan):
        with pytest.raises(ValueError, match="mono floats"):
            detector.push(wrong)


def test_three_calls_equal_one_only_from_a_reset(speech):
    frames = np.concatenate([chunk["input"] for chunk in windows(speech)[:18]])
    power = np.float32(np.abs(np.fft.rfft(frames[None, :, :512])) ** 2)
    silero = fetched("silero_vad_16k_sequence")
    for path, wiring, given, whole, axis, result in [
        (silero, {"h": "hn", "c": "cn"}, "input", frames, 0, "speech_probs"),
        (GRU, GRU_STATE[1], "power", power, 1, "mask"),
    ]:
        stream = snippet("stateful_session").StatefulSession(path, wiring)
        at_once = stream.step({given: whole})[result]
        stream.reset()
        for was_reset in (True, False):
            thirds = [stream.step({given: part})[result] for part in np.split(whole, 3, axis)]
            assert np.allclose(np.concatenate(thirds, axis), at_once, atol=1e-4) == was_reset


def test_another_implementation_passes_the_vectors_unless_it_loses_its_state(speech, tmp_path):
    code, file = snippet("reference_vectors"), tmp_path / "gru.json"
    cases = {"speech": powers(speech)[:5], "silence": powers(0 * speech)[:5]}
    code.record_cases(GRU, cases, *GRU_STATE, file)
    evaluator = ReferenceEvaluator(str(GRU))

    def in_numpy(feeds):
        return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))

    code.replay(file, in_numpy)
    with pytest.raises(AssertionError, match="chunk 1,"):
        code.replay(file, lambda feeds: in_numpy(feeds | GRU_STATE[0]))


def test_recorded_context_stops_a_port_that_forgets_it(tmp_path):
    code, path, file = snippet("reference_vectors"), tmp_path / "mean.onnx", tmp_path / "v.json"
    text = "g (float[1, 1, 6] x) => (float[1, 1, 4] y) {y = AveragePool <kernel_shape = [3]> (x)}"
    onnx.save(ax.parse_model(text), path)
    ramp = np.float32([[[0, 0, *range(1, 9)]]])
    cases = {"ramp": [{"x": ramp[..., :6]}, {"x": ramp[..., 4:]}]}
    code.record_cases(path, cases, {}, {}, file, context={"x": 2})

    def forgetful(feeds):
        return {"y": np.convolve(feeds["x"][0, 0], np.ones(3, "f") / 3)[None, None, :4]}

    with pytest.raises(AssertionError, match="chunk 1,"):
        code.replay(file, forgetful)


def test_the_fast_stream_ignores_outdated_shapes(tmp_path):
    model = ax.parse_model("""g (float[n] x) => (float[n] y) <float[2] negated> {
        negated = Neg(x)
        size = Size(negated)
        count = Cast <to = 1> (size)
        y = Div(x, count)
    }""")
    onnx.save(model, path := tmp_path / "traced_at_two.onnx")
    chunk = {"x": np.ones(4, "f")}
    step = snippet("fast_stream").fast_stream(path, chunk, {}, {})
    np.testing.assert_array_equal(step(chunk)["y"], [0.25] * 4)


def test_the_fast_stream_binds_constants_and_carries_state(speech):
    for path, chunks, (start, wiring), constants in [
        (fetched("silero_vad"), windows(speech), SILERO_STATE, RATE),
        (GRU, powers(speech), GRU_STATE, {}),
    ]:
        step = snippet("fast_stream").fast_stream(path, chunks[0], start, wiring, constants)
        plain, state, errors = onnxruntime.InferenceSession(path), start["state"], []
        for chunk in chunks:
            wanted, state = plain.run(None, chunk | {"state": state} | constants)
            forgetful, _ = plain.run(None, chunk | start | constants)
            (found,) = step(chunk).values()
            errors.append([np.abs(result - wanted).max() for result in (found, forgetful)])
        ours, control = np.max(errors, axis=0)
        assert ours < 1e-4 < control


def test_a_repair_must_be_equal_and_respond_to_speech(speech):
    check, stock = snippet("check_repair").check_repair, fetched("silero_vad")

    def against_stock(name, width=576):
        chunks = with_rate(windows(speech, width=width))
        return check(stock, fetched(name), "input", chunks, *SILERO_STATE, 0.1)

    assert against_stock("silero_vad_openvino_16k") == "ok"
    assert against_stock("silero_vad_half") == "differs from the original"
    assert against_stock("silero_vad", 512) == "equal, but it does not respond to speech"
    ours, quiet = ax.data_path("denoiser/frame_denoiser.onnx"), 0.3 * speech
    assert check(ours, ours, "frame", windows(quiet, "frame", 512, 256), *GRU_STATE, 0.01) == "ok"


def test_rust_is_close_unless_a_weight_is_damaged(speech, tmp_path, monkeypatch):
    monkeypatch.setenv("CARGO_TARGET_DIR", str(rust_programs().parent))
    error, project = snippet("error_in_rust").error_in_rust, ax.example_path("rust")
    stock, fixed = fetched("silero_vad"), fetched("silero_vad_openvino_16k")
    assert error(project, stock, fixed, with_rate(windows(speech)[:10]), *SILERO_STATE) < 1e-3
    assert error(project, GRU, GRU, powers(speech), *GRU_STATE) < 1e-3

    damaged = onnx.load(GRU)
    weight = max(damaged.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.raw_data = (onnx.numpy_helper.to_array(weight) * np.float32(1.1)).tobytes()
    onnx.save(damaged, tmp_path / "damaged.onnx")
    assert error(project, GRU, tmp_path / "damaged.onnx", powers(speech), *GRU_STATE) > 1e-3


def test_the_measured_margin_streams_pipers_vocoder_exactly():
    code, piper = snippet("stream_by_overlap"), onnx.load(fetched("en_US-ljspeech-medium"))
    source = next(node.input[0] for node in piper.graph.node if node.name == "/dec/conv_pre/Conv")
    extractor = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(piper))
    vocoder = extractor.extract_model([source], ["/dec/Tanh_output_0"])
    session = onnxruntime.InferenceSession(vocoder.SerializeToString())
    example = np.random.default_rng(0).normal(size=(1, 192, 50)).astype("f")

    def run(steps):
        return session.run(None, {source: steps})[0]

    def streamed(margin):
        pieces = code.stream_by_overlap(run, np.array_split(example, 6, axis=2), margin)
        return np.concatenate(list(pieces), axis=2)

    margin, whole = code.margin_of(run, example), run(example)
    assert margin == 11
    assert np.abs(streamed(margin) - whole).max() < 1e-4 < np.abs(streamed(1) - whole).max()
