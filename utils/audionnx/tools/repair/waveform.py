"""Find the input that takes samples, and cut a recording into calls for it."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from audionnx.core.audio import Audio, split_chunks
from audionnx.core.inputs import role_of, time_axes
from audionnx.core.signature import Arrays, TensorSpec, input_specs

SECONDS, CALLS = 6, 200  # the most of a recording that is checked
LEAST_SAMPLES = 64
LEAST_CLIP = 1000  # with no state, a shorter fixed input is more likely a frame or an embedding
_EMBEDDING = re.compile(r"emb|[dxi]_?vec|style", re.I)


@dataclass(frozen=True)
class Waveform:
    """How a recording reaches a model. scripts/run_model.py does the same from these fields.

    `shape` has -1 on the time axis. With no `chunk`, the recording goes in whole. Each input in
    `lengths` gets the number of samples, and each in `masks` a one for every sample.
    """

    input: str
    shape: list[int]
    sample_rate: int
    chunk: int | None
    context: int
    lengths: list[str]
    masks: list[str]

    def calls(self, audio: Audio, example: Arrays) -> list[Arrays]:
        """`example` gives the dtypes, and the inputs that do not depend on the audio."""
        pieces = [audio] if self.chunk is None else split_chunks(audio, self.chunk, self.context)
        dtype, calls = example[self.input].dtype, []
        for piece in pieces:
            samples = np.clip(piece * 32768, -32768, 32767) if dtype == np.int16 else piece
            call = {self.input: samples.reshape(self.shape).astype(dtype)}
            for name in self.lengths:
                call[name] = np.full_like(example[name], piece.size)
            for name in self.masks:
                call[name] = np.ones_like(call[self.input], example[name].dtype)
            calls.append(example | call)
        return calls

    def excerpt(self, audio: Audio) -> Audio:
        """The loudest few seconds."""
        length = SECONDS * self.sample_rate
        if self.chunk:
            length = self.chunk * int(np.clip(length // self.chunk, 1, CALLS))
        starts = range(0, max(1, len(audio) - length + 1), max(1, length // 4))
        return max((audio[at : at + length] for at in starts), key=lambda part: part @ part)

    def __str__(self) -> str:
        pieces = "whole" if self.chunk is None else f"in chunks of {self.chunk} samples"
        context = f", each after {self.context} samples of context" if self.context else ""
        return f"goes to {self.input!r} at {self.sample_rate} Hz, {pieces}{context}"


def waveform_inputs(model: onnx.ModelProto, example: Arrays, may_be_short: bool) -> list[str]:
    """The inputs in `example` that look like one channel of samples between -1 and 1."""
    found, specs = [], input_specs(model, optional=True)
    # A lone `hidden` that no output refills is no state.
    signals = {n: a for n, a in example.items() if role_of(n, a) in ("signal", "state")}
    # Beside frames of features, a fixed row of numbers describes the speaker or the style.
    has_frames = any(a.ndim > 2 and time_axes(model, specs[n]) for n, a in signals.items())
    for name, array in signals.items():
        is_one_row = array.size == max(array.shape, default=0) >= LEAST_SAMPLES
        if not is_one_row or _EMBEDDING.search(name):
            continue
        is_in_range = array.dtype == np.int16 or np.abs(array).max() < 2
        size = fixed_length(specs[name], array)
        # The bins of a spectrum come in odd numbers, such as 257.
        is_a_chunk = size and (size >= LEAST_CLIP or (may_be_short and size % 2 == 0))
        if is_in_range and (size is None or (is_a_chunk and not has_frames)):
            found.append(name)
    return found


def fixed_length(spec: TensorSpec, example: np.ndarray) -> int | None:
    size = spec.shape[int(np.argmax(example.shape))] if spec.shape else None
    return size if isinstance(size, int) else None


def context_in(chunks: Sequence[np.ndarray]) -> int | None:
    """How many samples each chunk repeats from the one before. None if the chunks cannot show."""
    rows = [chunk.ravel() for chunk in chunks]
    pairs = [(a, b) for a, b in itertools.pairwise(rows) if a.any() and b.any()]
    if not pairs or any(np.array_equal(a, b) for a, b in pairs):
        return None
    for size in range(rows[0].size - 1, 0, -1):
        is_heard = any(b[:size].any() for _, b in pairs)
        if is_heard and all(np.array_equal(a[-size:], b[:size]) for a, b in pairs):
            return size
    return 0
