"""Lower real models, and run them in releases of ONNX Runtime that today's Python cannot install.

    python3.7 -m venv old && old/bin/pip install onnxruntime==0.3.0 numpy
    python benchmarks/old_runtimes.py old/bin/python 9

Prints each model's worst output against the original in today's ONNX Runtime, with state carried.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import audionnx as ax
from audionnx.core.nodes import default_opset

# Runs under the old Python, and under this one for the reference.
PLAY = """
import json, sys, numpy as np, onnxruntime as ort
model, source, state, results = sys.argv[1:]
session, calls, state = ort.InferenceSession(model), dict(np.load(source)), json.loads(state)
names, runs = [value.name for value in session.get_outputs()], []
carried = {v.name: np.zeros(v.shape, "f") for v in session.get_inputs() if v.name in state}
for arrays in zip(*calls.values()):
    runs.append(dict(zip(names, session.run(names, dict(zip(calls, arrays), **carried)))))
    carried = {name: runs[-1][output] for name, output in state.items()}
np.savez(results, **{name: [run[name] for run in runs] for name in names})
"""


def play(python: str, model: object, calls: dict, state: dict[str, str]) -> dict | str:
    """Each output of each call, or the error."""
    with tempfile.TemporaryDirectory() as folder:
        path, source, results = (Path(folder, n) for n in ("model.onnx", "in.npz", "out.npz"))
        ax.save_model(model, path)
        np.savez(source, **calls)
        command = [python, "-I", "-c", PLAY, path, source, json.dumps(state), results]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "Error" in line]
            return errors[-1] if errors else "It crashed."
        return dict(np.load(results))


def main(python: str, opset: int) -> None:
    speech = ax.load_audio(ax.data_path("speech.flac"))
    frames = np.array(ax.split_chunks(speech[:96_000], 512)).reshape(-1, 1, 1, 512)
    power = (np.abs(np.fft.rfft(frames)) ** 2).astype(np.float32)
    (mel,) = ax.run(ax.whisper_features(), {"audio": np.resize(speech, (1, 480_000))}).values()
    shapes, values = {"input": [1, 576], "state": [2, 1, 128]}, {"sr": 16_000}
    gru = ax.fix_inputs(ax.data_path("denoiser/denoiser.onnx"), {"state": [2, 1, 96]})
    encoder = ax.load_model(ax.model_path("whisper_tiny_encoder"))
    del encoder.graph.output[1:]  # its attention maps are 200 MB
    models = {
        "Silero, after fix_inputs": (
            ax.fix_inputs(ax.model_path("silero_vad"), shapes, values),
            {"input": np.array(ax.split_chunks(speech, 512, context=64))},
        ),
        "our GRU denoiser": (gru, {"power": power}),
        "Whisper's front end": (ax.whisper_features(), {"audio": speech[None, None, :48_123]}),
        "Whisper tiny's encoder": (encoder, {"input_features": mel[None]}),
    }
    for name, (model, calls) in models.items():
        lowered = ax.rewrite(model, "onnxruntime", opset=opset)
        state = dict(ax.find_state(model))
        wanted = play(sys.executable, model, calls, state)
        found = play(python, lowered.model, calls, state) if lowered.ok else str(lowered.remaining)
        if isinstance(found, dict) and isinstance(wanted, dict):
            found = f"{min(ax.snr(wanted[output], found[output]) for output in wanted):.0f} dB"
        print(f"{name}, from opset {default_opset(model)} to {opset}: {found}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
