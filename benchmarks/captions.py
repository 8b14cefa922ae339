"""Accuracy, cost, delay and memory of examples/captions: python benchmarks/captions.py [PART ...]

The parts are accuracy, cost, delay and memory. All compute on one thread.
"""

import json
import re
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import jiwer
import numpy as np
import onnxruntime as ort
import psutil
import soundfile

import audionnx as ax
from audionnx.core.report import Table

ROOT, RATE, ROUNDS = Path(__file__).parents[1], 16000, 5
program = runpy.run_path(str(ROOT / "examples" / "captions" / "captions.py"))
greedy_decode = runpy.run_path(str(ROOT / "snippets" / "greedy_decode.py"))["greedy_decode"]
FILE = ax.data_path("speech.flac")
SPEECH = ax.load_audio(FILE)
SENTENCES = json.loads(ax.data_path("speech.json").read_text(encoding="utf-8"))
CLIPS = [SPEECH[sentence["start"] : sentence["end"]] for sentence in SENTENCES]
recognise = program["Recogniser"]()


def captions_of(blocks: Iterable[np.ndarray], recogniser: Callable = recognise) -> list:
    return list(program["caption"](blocks, program["Captioner"](recogniser)))


def word_errors(texts: Iterable[str]) -> float:
    words = re.findall(r"[\w']+", " ".join(texts).lower().replace("mr.", "mister"))
    return jiwer.wer(" ".join(sentence["text"] for sentence in SENTENCES), " ".join(words))


def session(name: str) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(ax.model_path(name), options)


def processor_seconds(*contenders: Callable[[], object]) -> np.ndarray:
    """Each one's median. They take turns, so a busy machine slows all."""
    seconds = np.zeros((ROUNDS, len(contenders)))
    for turn, index in np.ndindex(seconds.shape):
        start = time.process_time()
        contenders[index]()
        seconds[turn, index] = time.process_time() - start
    return np.median(seconds, axis=0)


def accuracy() -> None:
    bounds = [(sentence["start"], sentence["end"]) for sentence in SENTENCES]
    joins = np.cumsum([0, *map(len, CLIPS)])
    level = np.concatenate(CLIPS).std() / 10 ** (15 / 20)
    noises = np.random.default_rng(0).normal(0, level, (10, len(SPEECH)))
    recordings = {
        "as it is": ([SPEECH], bounds),
        "20 dB quieter": ([SPEECH / 10], bounds),
        "no silence between sentences": ([np.concatenate(CLIPS)], np.c_[joins[:-1], joins[1:]]),
        "white noise at 15 dB SNR, mean of ten": (np.float32(SPEECH + noises), bounds),
    }
    rows = []
    for name, (takes, cuts) in recordings.items():
        known = [word_errors(recognise(take[start:end]) for start, end in cuts) for take in takes]
        ours = [word_errors(said.text for said in captions_of([take])) for take in takes]
        rows.append([name, f"{np.mean(known):.1%}", f"{np.mean(ours):.1%}"])
    print(Table(["word error rate", "cut at the known boundaries", "captions.py"], rows).text())

    # How much of a difference is chance: the known cuts lie in silence, so this loses no speech.
    moves = np.random.default_rng(1).integers(
        -RATE // 20, RATE // 20, (len(noises), len(bounds), 2)
    )
    moved = [
        word_errors(recognise(take[start:end]) for start, end in bounds + move)
        for take, move in zip((SPEECH + noises).astype(np.float32), moves, strict=True)
    ]
    print(f"In noise, with the known cuts moved by up to 50 ms: {np.mean(moved):.1%}")


def cost() -> None:
    """The bare models get their chunks and utterances ready made."""
    vad, encoder = session("silero_vad"), session("moonshine_tiny_encoder")
    decoder, chunks = session("moonshine_tiny_decoder"), ax.split_chunks(SPEECH, 512, 64)
    spans = ax.SileroVad().segments(SPEECH, **program["SEGMENTING"])

    def bare() -> None:
        state = np.zeros((2, 1, 128), np.float32)
        for chunk in chunks:
            _, state = vad.run(None, {"input": chunk, "state": state, "sr": np.array(RATE)})
        for start, end in spans:
            (heard,) = encoder.run(None, {"input_values": SPEECH[None, start:end]})
            greedy_decode(decoder, heard, [1], 2)

    theirs, ours = processor_seconds(bare, lambda: captions_of(ax.load_blocks(FILE)))
    print(f"A file: bare models {theirs:.2f} s, captions.py {ours:.2f} s, {ours / theirs:.2f}x")


def delay() -> None:
    features = ax.Session(ax.whisper_features(pad_to=30 * RATE), in_process=True)
    encoder, decoder = session("whisper_tiny_encoder"), session("whisper_tiny_decoder")
    inputs = [features.run({"audio": clip[None]})["features"] for clip in CLIPS]

    def whisper() -> None:
        for mel in inputs:
            (heard,) = encoder.run(["last_hidden_state"], {"input_features": mel})
            greedy_decode(decoder, heard, [50258, 50259, 50359, 50363], 50257)

    theirs, ours = processor_seconds(whisper, lambda: list(map(recognise, CLIPS))) / len(CLIPS)
    print(f"A sentence: Whisper tiny {theirs:.2f} s, Moonshine {ours:.2f} s, {theirs / ours:.1f}x")
    pause = program["SEGMENTING"]["min_silence_ms"] / 1000
    print(f"With the wait of {pause} s for a pause: {(theirs + pause) / (ours + pause):.1f}x")


def memory() -> None:
    """An hour's file. To save time, the recogniser gets only every tenth utterance."""
    process, megabytes = psutil.Process(), []

    def sometimes(audio: np.ndarray) -> str:
        megabytes.append(process.memory_info().rss / 1e6)
        return recognise(audio) if len(megabytes) % 10 == 1 else ""

    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        with soundfile.SoundFile(path := Path(folder, "hour.wav"), "w", RATE, 1) as file:
            while file.frames < 3600 * RATE:  # no two utterances are quite alike
                clip = CLIPS[rng.integers(len(CLIPS))]
                file.write(np.pad(clip[: -rng.integers(1, RATE)], (0, RATE)))
        captions_of(ax.load_blocks(path), sometimes)
    peaks = ", ".join(f"{part.max():.0f}" for part in np.array_split(megabytes, 6))
    print(f"{len(megabytes)} utterances. Most memory in each ten minutes, in MB: {peaks}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, memory, cost, delay)}
    for name in sys.argv[1:] or parts:
        parts[name]()
