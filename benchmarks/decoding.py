"""Time greedy decoding with Whisper tiny, on one thread: python benchmarks/decoding.py"""

import time
from collections.abc import Callable

import numpy as np
import onnxruntime as ort

import audionnx as ax
from audionnx.core.report import Table

PROMPT, END, ROUNDS = [50258, 50259, 50359, 50363], 50257, 3
Step = Callable[[list[int], bool], np.ndarray]


def hand_loop(heard: np.ndarray) -> Step:
    """The merged file in ONNX Runtime, with no copy of any cache."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = ort.InferenceSession(ax.model_path("whisper_tiny_decoder"), options)
    names = [value.name for value in session.get_inputs() if value.name.startswith("past")]
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in names)]
    past = dict.fromkeys(names, np.zeros((1, 6, 0, 64), np.float32))

    def step(tokens: list[int], cached: bool) -> np.ndarray:
        feeds = {"input_ids": np.int64([tokens]), "use_cache_branch": np.array([cached])}
        logits, *present = session.run(wanted, feeds | past | {"encoder_hidden_states": heard})
        for name, cache in zip(names, present, strict=True):
            if not cached or ".decoder." in name:
                past[name] = cache
        return logits

    return step


def streamed(heard: np.ndarray, runtime: str) -> Step:
    path, constants = ax.model_path("whisper_tiny_decoder"), {"encoder_hidden_states": heard}
    stream = ax.Stream(path, runtime, constants=constants, options={"threads": 1})

    def step(tokens: list[int], cached: bool) -> np.ndarray:
        return stream.step({"input_ids": [tokens], "use_cache_branch": [cached]})["logits"]

    return step


def decode(steps: list[Step]) -> tuple[list[list[int]], np.ndarray]:
    """Each one's tokens and processor seconds. They take turns, so a busy machine slows all."""
    tokens, seconds = [list(PROMPT) for _ in steps], np.zeros(len(steps))
    while tokens[0][-1] != END:
        for index, (step, own) in enumerate(zip(steps, tokens, strict=True)):
            start, cached = time.process_time(), len(own) > len(PROMPT)
            own.append(int(step(own[-1:] if cached else own, cached)[0, -1].argmax()))
            seconds[index] += time.process_time() - start
    return tokens, seconds


def main() -> None:
    audio = ax.load_audio(ax.data_path("speech.flac"))
    features = ax.run(ax.whisper_features(pad_to=480_000), {"audio": audio[None]})["features"]
    encoder = ort.InferenceSession(ax.model_path("whisper_tiny_encoder"))
    (heard,) = encoder.run(["last_hidden_state"], {"input_features": features})
    by_hand, rows = hand_loop(heard), []
    for runtime in ("onnxruntime", "openvino", "tract"):
        start = time.perf_counter()
        step = streamed(heard, runtime)
        step(PROMPT, False), step(PROMPT[-1:], True)  # each half loads when it is first used
        ready = time.perf_counter() - start
        rounds = [decode([by_hand, step]) for _ in range(ROUNDS)]
        (wanted, got), (theirs, ours) = rounds[0][0], np.median([s for _, s in rounds], axis=0)
        times = [f"{seconds:.2f}" for seconds in (theirs, ours, theirs / ours)]
        rows.append([runtime, *times, f"{ready:.0f}", wanted == got])
    print(f"{len(got) - len(PROMPT)} tokens. The hand loop runs the merged file in ONNX Runtime.")
    header = ["Stream in", "hand loop s", "Stream s", "speed-up", "start-up s", "same tokens"]
    print(Table(header, rows).text())


if __name__ == "__main__":
    main()
