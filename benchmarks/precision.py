"""Whisper tiny in float32, after plain `quantize_dynamic`, and after `shrink`.

    python benchmarks/precision.py [FOLDER]

`shrink` is tuned on the recording's first two passages. Every score is from other audio: the last
three passages, the same in noise, and another speaker in real noise.
The int8 files are kept in FOLDER, if one is given, and a second run only scores and times them.
"""

import difflib
import functools
import json
import logging
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnxruntime.quantization import quantize_dynamic
from paired import best_seconds

import audionnx as ax

PROMPT, END = [50258, 50259, 50359, 50363], 50257
ORIGINAL = {part: ax.model_path(f"whisper_tiny_{part}") for part in ("encoder", "decoder")}
TUNED_UNTIL = 190_000  # a sample in the pause after the second passage
Feeds = dict[str, np.ndarray]


def session(path: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(path, options)


def encode(encoder: ort.InferenceSession, features: Feeds) -> np.ndarray:
    return encoder.run(["last_hidden_state"], features)[0]


def decode(decoder: ort.InferenceSession, hidden: np.ndarray) -> tuple[list[int], list[Feeds]]:
    """Greedy decoding with the cache. Gives the tokens, and the feeds of each step."""
    caches = [value.name for value in decoder.get_inputs() if value.name.startswith("past")]
    past = dict.fromkeys(caches, np.zeros((1, 6, 0, 64), np.float32))
    tokens: list[int] = []
    steps = []
    while END not in tokens and len(tokens) < 200:
        ids = {"input_ids": np.array([tokens[-1:] or PROMPT]), "encoder_hidden_states": hidden}
        steps.append(ids | past | {"use_cache_branch": np.array([bool(tokens)])})
        grown = [name for name in caches if not tokens or ".decoder." in name]
        wanted = [name.replace("past_key_values", "present") for name in grown]
        logits, *present = decoder.run(["logits", *wanted], steps[-1])
        past = past | dict(zip(grown, present, strict=True))
        tokens.append(int(logits[0, -1].argmax()))
    return tokens, steps


def words(tokens: list[int]) -> list[str]:
    table = json.loads(ax.model_path("whisper_tiny_tokenizer.json").read_text("utf-8"))
    pieces = {number: piece for piece, number in table["model"]["vocab"].items()}
    text = "".join(pieces[token] for token in tokens if token < END).replace("Ġ", " ")
    return [word.strip(".,;?!").lower() for word in text.split()]


def changed_words(wanted: list[str], found: list[str]) -> int:
    """How many words were replaced, lost or added."""
    edits = difflib.SequenceMatcher(None, wanted, found, autojunk=False).get_opcodes()
    return sum(max(i2 - i1, j2 - j1) for kind, i1, i2, j1, j2 in edits if kind != "equal")


def features_of(audio: np.ndarray) -> Feeds:
    padded = np.pad(audio, (0, 480_000 - len(audio))).astype(np.float32)
    return {"input_features": ax.run(ax.whisper_features(), {"audio": padded[None]})["features"]}


def int8_files(folder: Path, tuning_audio: np.ndarray) -> dict[str, dict[str, Path]]:
    """The encoder and the decoder of each version, made unless `folder` has them."""
    features = features_of(tuning_audio)
    hidden = encode(session(ORIGINAL["encoder"]), features)
    _, steps = decode(session(ORIGINAL["decoder"]), hidden)
    # One step from each branch of the merged decoder, or the other would go unmeasured.
    feeds = {"encoder": [features], "decoder": [steps[0], steps[len(steps) // 2]]}
    judged = {"encoder": "last_hidden_state", "decoder": "logits"}

    files = {"float32": ORIGINAL}
    for way in ("quantize_dynamic", "shrink"):
        files[way] = {part: folder / f"{way}_{part}.onnx" for part in ORIGINAL}
    for part, original in ORIGINAL.items():
        if not (path := files["quantize_dynamic"][part]).exists():
            quantize_dynamic(original, path, extra_options={"EnableSubgraph": True})
        if not (path := files["shrink"][part]).exists():
            start = time.perf_counter()
            result = ax.shrink(original, "int8", feeds[part], outputs=[judged[part]])
            print(f"The {part}'s search took {time.perf_counter() - start:.0f} s.\n{result}\n")
            ax.save_model(result.model, path)
    return files


def main(folder: Path) -> None:
    logging.disable(logging.WARNING)  # the quantizer's advice
    tuning_audio, unheard = np.split(ax.load_audio(ax.data_path("speech.flac")), [TUNED_UNTIL])
    files = int8_files(folder, tuning_audio)
    noisy = unheard + np.random.default_rng(0).normal(0, 0.01, len(unheard))
    other_speaker = ax.load_audio(ax.model_path("gtcrn_mix.wav"))
    clips = [features_of(audio) for audio in (unheard, noisy, other_speaker)]

    encoders, decoders = ({way: session(files[way][part]) for way in files} for part in ORIGINAL)
    hidden = {way: [encode(encoders[way], clip) for clip in clips] for way in files}
    said = {way: [words(decode(decoders[way], x)[0]) for x in hidden[way]] for way in files}
    encoding = best_seconds({w: functools.partial(encode, encoders[w], clips[0]) for w in files}, 3)
    decoding = best_seconds(
        {w: functools.partial(decode, decoders[w], hidden["float32"][0]) for w in files}, 3
    )
    print("Words in float32, clean, in noise, other speaker:", *map(len, said["float32"]))
    print("| | MB | encoder, worst dB | words changed | encoder speed | decoder speed | whole |")
    print("| :-- |" + " --: |" * 6)
    for way in files:
        changes = map(changed_words, said["float32"], said[way])
        whole = (encoding["float32"] + decoding["float32"]) / (encoding[way] + decoding[way])
        print(
            f"| {way} | {sum(path.stat().st_size for path in files[way].values()) / 1e6:.0f} "
            f"| {min(map(ax.snr, hidden['float32'], hidden[way])):.1f} "
            f"| {', '.join(map(str, changes))} "
            f"| {encoding['float32'] / encoding[way]:.2f} "
            f"| {decoding['float32'] / decoding[way]:.2f} | {whole:.2f} |"
        )
    for way in files:
        print(f"\n{way}:", *(" ".join(text) for text in said[way]), sep="\n  ")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
