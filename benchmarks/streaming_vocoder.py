"""Piper's vocoder whole, with overlap and with caches: python benchmarks/streaming_vocoder.py

With --profile, it also says which operators the time goes to.
"""

import argparse
import collections
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import audionnx as ax
from audionnx.core.inputs import plausible_feeds
from audionnx.core.report import Table
from audionnx.core.session import Session

PHONEMES = "ðə fˈɜːst wˈɜːdz ɑːɹ hˈɜːd wˌaɪl ðə ɹˈɛst ʌvðə sˈɛntəns ɪz stˈɪl bˌiːɪŋ kəmpjˈuːɾᵻd."  # noqa: RUF001
FRAMES, HOP, MARGIN = 431, 256, 11  # 5 s, and the context that overlapping needs on each side
ONE_THREAD = {"threads": 1}
Speaker = Callable[[], Iterator[np.ndarray]]


def vocoder_and_frames() -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    voice = onnx.shape_inference.infer_shapes(onnx.load(ax.model_path("en_US-ljspeech-medium")))
    config = json.loads(ax.model_path("en_US-ljspeech-medium.onnx.json").read_text("utf-8"))
    table = config["phoneme_id_map"]
    ids = [i for symbol in f"^{PHONEMES}" for i in table[symbol] + table["_"]] + table["$"]
    cut = next(node.input[0] for node in voice.graph.node if node.name == "/dec/conv_pre/Conv")
    parts = onnx.utils.Extractor(voice)
    feeds = {"input": [ids], "input_lengths": [len(ids)], "scales": [0, 1, 0]}
    frames = ax.run(parts.extract_model(list(feeds), [cut]), feeds)[cut]
    vocoder = parts.extract_model([cut], ["/dec/Tanh_output_0"])
    return vocoder, {cut: frames.take(range(FRAMES), axis=2, mode="wrap")}


def speakers(vocoder: onnx.ModelProto, feeds: dict, chunks: list[int]) -> dict[str, Speaker]:
    ((name, frames),) = feeds.items()
    session, output = (
        Session(vocoder, "onnxruntime", ONE_THREAD, in_process=True),
        "/dec/Tanh_output_0",
    )

    def overlapping(chunk: int) -> Speaker:
        def speak() -> Iterator[np.ndarray]:
            for start in range(0, FRAMES, chunk):
                first = max(start - MARGIN, 0)
                audio = session.run({name: frames[..., first : start + chunk + MARGIN]})[output]
                yield audio[..., (start - first) * HOP :][..., : chunk * HOP]

        return speak

    def cached(chunk: int) -> Speaker:
        stream = ax.make_streaming(vocoder, chunk, time_axis=2).stream()

        def speak() -> Iterator[np.ndarray]:
            for start in range(0, FRAMES, chunk):
                yield stream.push({name: frames[..., start : start + chunk]})[output]
            yield stream.flush()[output]

        return speak

    found = {"whole": overlapping(FRAMES)}
    for chunk in chunks:
        found |= {f"overlap, {chunk}": overlapping(chunk), f"caches, {chunk}": cached(chunk)}
    return found


def timed(speak: Speaker) -> tuple[float, float, np.ndarray]:
    """CPU seconds until the first audio and until the last, and the audio."""
    start, first, pieces = time.process_time(), np.inf, []
    for piece in speak():
        pieces.append(piece)
        if piece.size:
            first = min(first, time.process_time() - start)
    return first, time.process_time() - start, np.concatenate(pieces, axis=-1)


def profile(model: onnx.ModelProto, feeds: dict, calls: int) -> collections.Counter:
    """Milliseconds by the clock in each operator, for `calls` calls after as many to warm up."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling = 1, True
    with tempfile.TemporaryDirectory() as folder:
        options.profile_file_prefix = str(Path(folder, "profile"))
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        for _ in range(2 * calls):
            session.run(None, feeds)
        events = [
            e for e in json.loads(Path(session.end_profiling()).read_text()) if e["cat"] == "Node"
        ]
    spent: collections.Counter = collections.Counter()
    for event in events[len(events) // 2 :]:
        spent[event["args"]["op_name"]] += event["dur"] / 1000
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, nargs="+", default=[16], help="frames a call")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    vocoder, feeds = vocoder_and_frames()
    contenders = speakers(vocoder, feeds, options.chunks)
    rounds = [{n: timed(speak) for n, speak in contenders.items()} for _ in range(options.rounds)]
    rows = []
    for name in contenders:
        first, total = np.median([turn[name][:2] for turn in rounds], axis=0) * 1000
        sooner = np.median([turn["whole"][0] / turn[name][0] for turn in rounds])
        work = np.median([turn[name][1] / turn["whole"][1] for turn in rounds])
        snr = ax.snr(rounds[0]["whole"][2], rounds[0][name][2])
        rows.append(
            [name, f"{first:.0f}", f"{sooner:.1f}", f"{total:.0f}", f"{work:.2f}", f"{snr:.0f}"]
        )
    print(f"5 s of speech, ONNX Runtime, one thread, CPU time, median of {options.rounds} rounds.")
    print(
        Table(
            ["frames a call", "first audio ms", "sooner", "total ms", "work", "SNR dB"], rows
        ).text()
    )
    if options.profile:
        chunk = options.chunks[0]
        model = ax.make_streaming(vocoder, chunk, time_axis=2).model
        whole = profile(vocoder, feeds, 1)
        cached = profile(
            model, plausible_feeds(model) | {"valid": np.array(chunk)}, -(-FRAMES // chunk)
        )
        rows = [
            [op, f"{whole[op]:.1f}", f"{cached[op]:.1f}"]
            for op, _ in (whole + cached).most_common(12)
        ]
        print(Table(["operator", "whole ms", f"caches, {chunk} ms"], rows).text())


if __name__ == "__main__":
    main()
