"""Captions of English speech, from the microphone or from a recording. See notebook 18."""

import argparse
import contextlib
import html
import itertools
import json
import queue
import shutil
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soxr
from tokenizers import Tokenizer

import audionnx as ax

RATE = 16000  # of both models
START, END = 1, 2  # Moonshine's first and last token
CACHES = {  # each of the decoder's cache inputs, and the output that refills it
    f"past_key_values.{layer}.{side}.{part}": f"present.{layer}.{side}.{part}"
    for layer, side, part in itertools.product(range(6), ["decoder", "encoder"], ["key", "value"])
}
TOKENS_PER_SECOND = 10  # far more than anyone says
PARTIAL_EVERY = RATE // 2
# The padding keeps the first syllable. Moonshine was trained on at most 30 s.
SEGMENTING = {"min_silence_ms": 400, "min_speech_ms": 150, "pad_ms": 200, "max_speech_s": 15}
PERMISSION = "Check that it is not muted, and that your privacy settings let this terminal use it."


class Caption(NamedTuple):
    start: float  # seconds
    end: float
    text: str


class Recogniser:
    """Moonshine tiny: one utterance in, its text out."""

    def __init__(self) -> None:
        # The files have a checked hash, so they need no child process.
        self.encoder, self.decoder = (
            ax.Session(ax.model_path(name), options={"threads": 1}, in_process=True)
            for name in ("moonshine_tiny_encoder", "moonshine_tiny_decoder")
        )
        self.tokenizer = Tokenizer.from_file(str(ax.model_path("moonshine_tiny_tokenizer.json")))
        self(np.zeros(RATE, np.float32))  # load both now, and not during the first sentence

    def __call__(self, audio: np.ndarray) -> str:
        limit = TOKENS_PER_SECOND * (len(audio) // RATE + 2)
        tokens = list(itertools.islice(self.tokens(audio), limit))
        if len(tokens) == limit:  # the decoder would not have stopped
            tokens = without_loop(tokens)
        return self.tokenizer.decode(tokens).strip()

    def tokens(self, audio: np.ndarray) -> Iterator[int]:
        """Greedy decoding with a key/value cache, as in notebook 17."""
        heard = self.encoder.run({"input_values": audio[None]})["last_hidden_state"]
        feeds = dict.fromkeys(CACHES, np.zeros((1, 8, 0, 36), np.float32))
        feeds["encoder_hidden_states"], token = heard, START
        for step in itertools.count():
            feeds |= {"input_ids": np.int64([[token]]), "use_cache_branch": np.array([step > 0])}
            outputs = self.decoder.run(feeds)
            if (token := int(outputs["logits"][0, -1].argmax())) == END:
                return
            yield token
            for name, output in CACHES.items():
                if step == 0 or ".decoder." in name:  # the encoder's are computed only once
                    feeds[name] = outputs[output]


def without_loop(tokens: list[int]) -> list[int]:
    """If the tokens end by saying one phrase again and again, keep only its first time."""
    shortest = len(tokens)
    for period in range(1, len(tokens) // 2 + 1):
        end = len(tokens)
        while end > period and tokens[end - 1] == tokens[end - 1 - period]:
            end -= 1
        if len(tokens) - end >= period:
            shortest = min(shortest, end)
    return tokens[:shortest]


class Captioner:
    """Takes 16 kHz audio in blocks of any size, and gives a caption for each utterance."""

    def __init__(self, recognise: Recogniser) -> None:
        self.recognise, self.vad = recognise, ax.SileroVad()
        self.segmenter = ax.Segmenter(**SEGMENTING)
        self.audio, self.heard = np.zeros(0, np.float32), 0  # the latest samples, and the count
        self.start: int | None = None  # of the utterance in progress
        self.partial, self.partial_due = "", 0

    def push(self, block: np.ndarray) -> list[Caption]:
        events = self.segmenter.push(self.vad.push(block))
        self.audio, self.heard = np.concatenate([self.audio, block]), self.heard + len(block)
        captions = self.transcribe(events)
        self.audio = self.between(self.segmenter.keep_from, self.heard)
        return captions

    def finish(self) -> list[Caption]:
        """The last words, which no pause follows."""
        last_chunk = self.vad.push(np.zeros(-self.heard % self.vad.chunk, np.float32))
        return self.transcribe(self.segmenter.push(last_chunk) + self.segmenter.finish(self.heard))

    def update_partial(self) -> None:
        if self.start is not None and self.heard >= self.partial_due:
            self.partial = self.recognise(self.between(self.start, self.heard))
            self.partial_due = self.heard + PARTIAL_EVERY

    def transcribe(self, events: list[tuple[str, int]]) -> list[Caption]:
        captions = []
        for kind, sample in events:
            if kind == "start":
                self.start = sample
                continue
            if text := self.recognise(self.between(self.start, sample)):
                captions.append(Caption(round(self.start / RATE, 3), round(sample / RATE, 3), text))
            self.start, self.partial = None, ""
        return captions

    def between(self, start: int, end: int) -> np.ndarray:
        first = self.heard - len(self.audio)
        return self.audio[start - first : end - first]


class Microphone:
    """A device at its own rate. Iterate for mono blocks at 16 kHz, until `stop` is set."""

    def __init__(self, device: str | None, channel: int | None, stop: threading.Event) -> None:
        try:
            import sounddevice  # here, so that a recording needs no PortAudio
        except OSError:
            sys.exit("PortAudio is missing. On Debian or Ubuntu: sudo apt install libportaudio2")
        self.queue, self.channel, self.stop = queue.SimpleQueue(), channel, stop
        try:
            chosen = int(device) if device and device.isdigit() else device
            about = sounddevice.query_devices(chosen, "input")
            self.name, self.rate = about["name"], int(about["default_samplerate"])
            # Sound servers offer dozens of channels, of which only the first two are real.
            channels = min(about["max_input_channels"], 2) if channel is None else channel + 1
            self.stream = sounddevice.InputStream(
                self.rate, self.rate // 50, chosen, channels, "float32", callback=self.callback
            )
        except (sounddevice.PortAudioError, ValueError) as error:
            sys.exit(
                f"Cannot open a microphone: {error}\nPlug one in, or choose one with --device from "
                f"the list that `python -m sounddevice` prints. {PERMISSION}"
            )

    def callback(self, block: np.ndarray, frames: int, time: object, status: object) -> None:
        self.queue.put((block.copy(), status.input_overflow))  # any more work here loses audio

    def __iter__(self) -> Iterator[np.ndarray]:
        resampler = soxr.ResampleStream(self.rate, RATE, 1)  # one for all blocks, so no seams
        frames, is_mute = 0, True
        for block, overflowed in self.recorded():
            if overflowed:
                tell(f"The device lost some audio at {frames / self.rate:.1f} s.")
            is_mute = is_mute and not block.any()  # how macOS refuses permission
            if is_mute and frames < 3 * self.rate <= frames + len(block):
                tell(f"The microphone gives only zeros. {PERMISSION}")
            frames += len(block)
            mono = block.mean(axis=1) if self.channel is None else block[:, self.channel].copy()
            yield resampler.resample_chunk(mono)
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
        if not self.stop.is_set():
            sys.exit("The microphone stopped. Check that it is plugged in, and start again.")

    def recorded(self) -> Iterator[tuple[np.ndarray, bool]]:
        with self.stream:
            tell(f"Listening to {self.name} at {self.rate} Hz. Ctrl-C ends.")
            while self.stream.active and not self.stop.is_set():
                with contextlib.suppress(queue.Empty):
                    yield self.queue.get(timeout=0.1)
        while not self.queue.empty():  # what was said before the end still counts
            yield self.queue.get()


def caption(blocks: Iterable[np.ndarray], captioner: Captioner) -> Iterator[Caption]:
    """Each finished utterance. A terminal also gets a microphone's level and partial text."""
    is_live = isinstance(blocks, Microphone) and sys.stderr.isatty()
    try:
        for block in blocks:
            yield from captioner.push(block)
            if is_live and len(block) and blocks.queue.empty():  # only with time to spare
                captioner.update_partial()
                decibels = 20 * np.log10(np.clip(np.abs(block).max(), 0.001, 1))  # -60 to 0
                show_status(f"[{'#' * round(10 + decibels / 6):10}] ", captioner.partial)
    except (ax.AudioError, SystemExit):  # a damaged file, or a microphone that was unplugged
        yield from captioner.finish()
        raise
    yield from captioner.finish()


def show_status(meter: str = "", text: str = "") -> None:
    """Write over the terminal's last line. With no arguments, clear it."""
    if sys.stderr.isatty():
        room = max(1, shutil.get_terminal_size().columns - len(meter) - 1)
        print(f"\r{meter}{text[-room:]:{room}}\r", end="", file=sys.stderr, flush=True)


def tell(message: str) -> None:
    show_status()
    print(message, file=sys.stderr, flush=True)


def clock(seconds: float, point: str = ".") -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}".replace(".", point)


def cue(number: int, said: Caption, is_vtt: bool) -> str:
    point, text = (".", html.escape(said.text, quote=False)) if is_vtt else (",", said.text)
    return f"{number}\n{clock(said.start, point)} --> {clock(said.end, point)}\n{text}\n\n"


def run(options: argparse.Namespace) -> None:
    stop = threading.Event()
    if options.file:
        rest = ax.load_blocks(options.file, RATE, channel=options.channel)
        first = list(itertools.islice(rest, 1))  # a bad file fails before the models load
        blocks = itertools.takewhile(lambda _: not stop.is_set(), itertools.chain(first, rest))
    else:
        blocks = Microphone(options.device, options.channel, stop)
    captioner = Captioner(Recogniser())

    def finish_first(*_: object) -> None:
        stop.set()  # a KeyboardInterrupt would lose the sentence in progress
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C ends at once

    signal.signal(signal.SIGINT, finish_first)
    output, nothing = options.output, contextlib.nullcontext()
    with output.open("x", encoding="utf-8", buffering=1) if output else nothing as subtitles:
        if is_vtt := output and output.suffix.lower() == ".vtt":
            subtitles.write("WEBVTT\n\n")
        for number, said in enumerate(caption(blocks, captioner), 1):
            if subtitles:
                subtitles.write(cue(number, said, is_vtt))
            show_status()
            line = (
                json.dumps(said._asdict()) if options.json else f"{clock(said.start)}  {said.text}"
            )
            print(line, flush=True)
    show_status()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="a recording (default: the microphone)")
    parser.add_argument("--json", action="store_true", help="print start, end and text as JSON")
    parser.add_argument("--output", type=Path, help="also write a new .srt or .vtt file")
    parser.add_argument("--device", help="a microphone's number, or part of its name")
    parser.add_argument("--channel", type=int, help="use this channel alone, counting from 0")
    options = parser.parse_args()
    if options.output and options.output.suffix.lower() not in (".srt", ".vtt"):
        parser.error("--output must end in .srt or .vtt.")
    if options.output and options.output.exists():
        parser.error(f"{options.output} exists. Choose another name, or delete it.")
    try:
        run(options)
    except (ax.AudionnxError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:  # while the models load
        sys.exit(130)


if __name__ == "__main__":
    main()
