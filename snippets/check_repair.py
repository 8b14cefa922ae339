"""Test that a repaired streaming model equals the original, and responds to speech."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
import numpy as np
import onnxruntime as ort


def stream(path, chunks, state, state_map):
    """The first output for each chunk of feeds. `state_map` is {state input: output}."""
    session, results = ort.InferenceSession(path), []
    names = [output.name for output in session.get_outputs()]
    for chunk in chunks:
        feeds = {value.name: (chunk | state)[value.name] for value in session.get_inputs()}
        outputs = dict(zip(names, session.run(None, feeds), strict=True))
        state = {name: outputs[source] for name, source in state_map.items()}
        results.append(outputs[names[0]])
    return np.array(results)


def check_repair(original, repaired, audio_input, chunks, state, state_map, least_change):
    wanted, got = (stream(path, chunks, state, state_map) for path in (original, repaired))
    if wanted.shape != got.shape or not np.abs(got - wanted).max() <= 1e-3 * np.abs(wanted).max():
        return "differs from the original"
    silence = [chunk | {audio_input: 0 * chunk[audio_input]} for chunk in chunks]
    change = np.abs(got - stream(repaired, silence, state, state_map)).max()
    return "ok" if change > least_change else "equal, but it does not respond to speech"
