"""Time ONNX Runtime's STFT operator against its rewritten form: python benchmarks/stft.py"""

import time

import numpy as np
import onnx

import audionnx as ax
from audionnx.core.report import Table
from audionnx.core.session import Session

SIZES = [(400, 160), (512, 128), (1024, 256), (2048, 512), (4096, 1024)]
ROUNDS = 15


def stft_model(window: np.ndarray, hop: int) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        stft (float[1, samples, 1] x) => (float[1, frames, ?, 2] y) <int64 hop = {{{hop}}}> {{
            y = STFT(x, hop, window)
        }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(window, "window"))
    return model


def measure(audio: np.ndarray, size: int, hop: int) -> list[object]:
    window = np.hanning(size + 1)[:-1].astype(np.float32)
    feeds = {"x": audio[None, :, None]}
    original = stft_model(window, hop)
    models = [original, ax.rewrite(original, "onnxruntime", feeds).model]
    sessions = [Session(model, "onnxruntime", {"threads": 1}, in_process=True) for model in models]
    best = [np.inf, np.inf]
    for _ in range(ROUNDS):  # in turn, so that a busy machine slows both alike
        for index, session in enumerate(sessions):
            start = time.perf_counter()
            session.run(feeds)
            best[index] = min(best[index], time.perf_counter() - start)
    frames = np.lib.stride_tricks.sliding_window_view(audio.astype(float), size)[::hop]
    exact = np.fft.rfft(frames * window)
    snrs = [ax.snr(exact, session.run(feeds)["y"][0] @ [1, 1j]) for session in sessions]
    added = (models[1].ByteSize() - original.ByteSize()) / 1000
    times = [f"{seconds * 1000:.1f}" for seconds in best]
    return [size, hop, *times, f"{best[0] / best[1]:.1f}", f"{added:.0f}", *map(round, snrs)]


def main() -> None:
    audio = ax.load_audio(ax.data_path("speech.flac"))[:160_000]
    header = ["n_fft", "hop", "operator ms", "rewritten ms", "speed-up", "added kB"]
    rows = [measure(audio, size, hop) for size, hop in SIZES]
    print("10 s of speech, one thread. SNR is against NumPy in float64.")
    print(Table([*header, "operator dB", "rewritten dB"], rows).text())


if __name__ == "__main__":
    main()
