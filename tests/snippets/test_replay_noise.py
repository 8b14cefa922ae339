"""The snippet that records and replays a model's noise."""

import numpy as np
import onnxruntime
import pytest

from helpers import parse, runtime, snippet

NOISY = "g (float[n] x) => (float[n] y) { noise = RandomNormalLike(x)  y = Add(x, noise) }"


def test_noise_recorded_in_one_runtime_replays_in_another(tmp_path):
    recorder, player = snippet("replay_noise").recorder_and_player(parse(NOISY), [["n"]])
    (tmp_path / "player.onnx").write_bytes(player.SerializeToString())
    in_tract = runtime("tract").onnx().load(tmp_path / "player.onnx").into_model().into_runnable()
    session = onnxruntime.InferenceSession(recorder.SerializeToString())
    for length in (3, 50):
        x = np.arange(length, dtype=np.float32)
        (y, noise), (_, other_noise) = session.run(None, {"x": x}), session.run(None, {"x": x})
        assert np.array_equal(in_tract.run([x, noise])[0].to_numpy(), y)
        assert not np.allclose(in_tract.run([x, other_noise])[0].to_numpy(), y)


def test_noise_that_would_stay_random_is_refused():
    split = snippet("replay_noise").recorder_and_player
    nested = parse("""g (float[2] x, bool c) => (float[2] y) { y = If(c) <
        then_branch = a () => (float[2] r) { r = RandomNormalLike(x) },
        else_branch = b () => (float[2] s) { s = Identity(x) }> }""")
    with pytest.raises(ValueError, match="inside an If"):
        split(nested, [])
    with pytest.raises(ValueError, match="one shape for each"):
        split(parse(NOISY), [])
