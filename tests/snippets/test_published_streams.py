"""The snippets that compare, record and speed up streams, on published models."""

import numpy as np
import onnxruntime
import pytest

import audionnx as ax
from helpers import fetched, parse, runtime, snippet


@pytest.fixture(params=["dtln_model_1", "gtcrn", "silero_vad_v3.1"], scope="module")
def stream(request):
    """A model's path, five chunks of speech for it, its first state and its wiring."""
    path = fetched(request.param)
    speech = ax.load_audio(ax.data_path("speech.flac"))[24_000:]
    spectra = np.fft.rfft(speech[:2560].reshape(5, 1, 512))
    pieces = {
        "dtln_model_1": np.abs(spectra)[:, None],
        "gtcrn": np.stack([spectra.real, spectra.imag], -1)[..., None, :],
        "silero_vad_v3.1": speech[:7680].reshape(5, 1, 1536),
    }[request.param]
    wiring, (audio, *others) = ax.find_state(path), ax.describe(path).inputs
    state = {
        spec.name: np.zeros([n if isinstance(n, int) else 1 for n in spec.shape], np.float32)
        for spec in others
    }
    return path, [{audio.name: np.float32(piece)} for piece in pieces], state, wiring


def plain_runner(path):
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def test_runtimes_are_compared(stream, tmp_path):
    runtime("openvino")
    (path, chunks, state, wiring), code = stream, snippet("compare_stream")
    shapes = {name: array.shape for name, array in (chunks[0] | state).items()}
    ax.save_model(ax.fix_inputs(path, shapes), tmp_path / "fixed.onnx")
    runners = code.open_runners(tmp_path / "fixed.onnx")
    times = code.compare_stream(runners, chunks, state, wiring)
    assert [list(found) for found in times.values()] == [[50], [50]]
    many = [chunks[0] | state] * 101
    assert list(code.compare_stream(runners, many, {}, {})["openvino"]) == [50, 99]
    runners["forgetful"] = lambda feeds: runners["openvino"](feeds | state)
    with pytest.raises(AssertionError, match="forgetful, chunk 1,"):
        code.compare_stream(runners, chunks, state, wiring)


def test_vectors_are_recorded_and_replayed(stream, tmp_path):
    (path, chunks, state, wiring), code, file = (
        stream,
        snippet("reference_vectors"),
        tmp_path / "vectors.json",
    )
    code.record_cases(path, {"speech": chunks}, state, wiring, file)
    run = plain_runner(path)
    code.replay(file, run)
    assert ax.load_vectors(file, path).state == wiring
    with pytest.raises(AssertionError, match="chunk 1,"):
        code.replay(file, lambda feeds: run(feeds | state))
    with pytest.raises(FileExistsError):
        code.record_cases(path, {"speech": chunks}, state, wiring, file)


def test_a_replayed_port_keeps_its_own_context():
    code, run, kept = snippet("reference_vectors"), plain_runner(fetched("silero_vad")), {}

    def port(feeds):
        samples = np.concatenate([kept["context"], feeds["input"]], axis=1)
        kept["context"] = samples[:, -64:]
        return run(feeds | {"input": samples})

    def reset():
        kept["context"] = np.zeros((1, 64), np.float32)

    def forgetful(feeds):
        reset()
        return port(feeds)

    code.replay(ax.data_path("silero_vectors.json"), port, reset)
    with pytest.raises(AssertionError, match="chunk 1,"):
        code.replay(ax.data_path("silero_vectors.json"), forgetful, reset)


def test_vectors_take_a_cache_that_starts_empty_but_no_empty_case(tmp_path):
    text = "g (float[1] x, float[n] past) => (float[m] now) { now = Concat<axis = 0>(past, x) }"
    ax.save_model(parse(text), path := tmp_path / "cache.onnx")
    code, state = snippet("reference_vectors"), ({"past": np.zeros(0, "f")}, {"past": "now"})
    with pytest.raises(ValueError, match="at least one chunk"):
        code.record_cases(path, {"none": []}, *state, tmp_path / "v.json")
    code.record_cases(path, {"ones": [{"x": np.ones(1, "f")}] * 2}, *state, tmp_path / "v.json")
    code.replay(tmp_path / "v.json", plain_runner(path))


def test_the_fast_stream_gives_the_plain_loops_results(stream):
    path, chunks, state, wiring = stream
    step, run = (
        snippet("fast_stream").fast_stream(path, chunks[0], state, wiring),
        plain_runner(path),
    )
    for chunk, found in zip(chunks, [step(chunk) for chunk in chunks], strict=True):
        wanted = run(chunk | state)
        state = {name: wanted.pop(output) for name, output in wiring.items()}
        for name, array in wanted.items():
            np.testing.assert_allclose(found[name], array, 1e-3, 1e-4)
    with pytest.raises(ValueError, match="must have the shape"):
        step({name: array[..., :1] for name, array in chunks[0].items()})
