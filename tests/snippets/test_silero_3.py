"""The recipe for Silero 3.1 in tract, against the original file in ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

from helpers import fetched, runtime, snippet


def in_onnxruntime(audio, carries_state=True):
    session = onnxruntime.InferenceSession(fetched("silero_vad_v3.1"))
    state, found = dict.fromkeys(["h0", "c0"], np.zeros((2, 1, 64), np.float32)), []
    for start in range(0, len(audio), 1536):
        chunk = audio[start : start + 1536]
        feeds = {"input": np.pad(chunk, (0, 1536 - len(chunk)))[None]} | state
        classes, h, c = session.run(["output", "hn", "cn"], feeds)
        state = {"h0": h, "c0": c} if carries_state else state
        found.append(classes.ravel()[1])
    return found


def test_tract_gives_the_originals_probabilities(speech, tmp_path):
    runtime("tract")
    code, prepared = snippet("silero_3_in_tract"), tmp_path / "prepared.onnx"
    code.prepare_silero_3(fetched("silero_vad_v3.1"), prepared)
    audio = np.concatenate([np.zeros(8000, np.float32), speech[:50_001]])
    found = code.speech_probabilities(prepared, audio)
    assert found[:5].max() < 0.5 < np.median(found[10:])
    assert np.allclose(found, in_onnxruntime(audio), atol=1e-4)
    assert not np.allclose(found, in_onnxruntime(audio, carries_state=False), atol=1e-2)
    for wrong in (audio * 32768, np.int16(audio), audio[:, None]):
        with pytest.raises(ValueError, match="mono floats"):
            code.speech_probabilities(prepared, wrong)


def test_another_release_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not Silero 3"):
        snippet("silero_3_in_tract").prepare_silero_3(fetched("silero_vad"), tmp_path / "m.onnx")
