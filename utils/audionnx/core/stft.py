"""A short-time Fourier transform and its inverse, fed in pieces of any size. See notebook 06."""

import hashlib
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from audionnx.core.audio import Audio, as_audio
from audionnx.core.errors import InputError
from audionnx.core.live import OneCaller, Resumable
from audionnx.core.report import progress
from audionnx.core.signature import Arrays, TensorSpec, check_feeds

FRAMES_PER_CALL = 256


class StreamingStft(Resumable):
    """Audio in, `process` on its spectra, audio out by overlap-add. See notebook 07.

    All `push` calls and one `flush` together return exactly the samples given, in step with them.
    It holds one recording, so it refuses two threads at once.

    Args:
        process: Takes complex spectra of shape `[frames, n_fft // 2 + 1]`, and returns the same.
        n_fft, hop: The length of a frame, and the step from one to the next, in samples.
        window: Applied on the way in and out. The default is a periodic square-root Hann.
        centre: Centre the first frame on the first sample, as `torch.stft` does, over a reflection
            of the audio. Without it, that frame ends `hop` samples in, over zeros.
        constant_delay: Each `push` returns as many samples as it takes, `latency` samples late, as
            a sound card needs. `flush` then returns the last `latency`.

    Example:
        >>> import numpy as np
        >>> import audionnx as ax
        >>> halve = ax.StreamingStft(lambda spectra: spectra / 2)
        >>> audio = np.concatenate([halve.push(np.ones(1000)), halve.flush()])
        >>> len(audio), np.allclose(audio, 0.5)
        (1000, True)
    """

    def __init__(
        self,
        process: Callable[[np.ndarray], np.ndarray] = lambda spectra: spectra,
        n_fft: int = 512,
        hop: int = 256,
        window: ArrayLike | None = None,
        *,
        centre: bool = False,
        constant_delay: bool = False,
    ) -> None:
        self._one_caller = OneCaller("StreamingStft")
        if not 0 < hop <= n_fft // (2 if centre else 1):
            raise InputError(f"hop must be from 1 to n_fft (half of it if centred), not {hop}.")
        if window is None:
            window = np.sin(np.pi * np.arange(n_fft) / n_fft)
        if isinstance(window, str) or callable(window):
            raise InputError(
                "window must be an array of n_fft values, such as np.hanning(513)[:-1]."
            )
        self.window = np.asarray(window, np.float32)
        if self.window.shape != (n_fft,):
            raise InputError(f"window must have n_fft = {n_fft} values, not {self.window.shape}.")
        if not np.bincount(np.arange(n_fft) % hop, self.window**2).min() > 1e-8:
            raise InputError("These windows leave gaps that cannot be rebuilt. Use a smaller hop.")
        self.process, self.n_fft, self.hop = process, n_fft, hop
        self.centre, self.constant_delay = centre, constant_delay
        self._lead = n_fft // 2 if centre else n_fft - hop
        digest = hashlib.sha256(self.window.round(4).tobytes()).hexdigest()[:16]
        self.identity = f"StreamingStft {n_fft=} {hop=} {centre=} {constant_delay=} window={digest}"
        self.reset()

    @property
    def latency(self) -> int:
        """The longest that a sample waits, in samples: until the last frame over it is full."""
        return self.n_fft - 1

    def push(self, samples: ArrayLike) -> Audio:
        """The samples that are now finished. If this raises, nothing was consumed."""
        with self._one_caller:
            return self._advance(as_audio(samples), last=False)

    def flush(self) -> Audio:
        """Finish the recording and return its tail. The next `push` starts a new one."""
        with self._one_caller:
            tail = self._advance(np.zeros(0, np.float32), last=True)
            self.reset()
        return tail

    def reset(self) -> None:
        """Forget the audio so far. Whatever `process` remembers needs its own reset."""
        fresh: Arrays = {
            "waiting": np.zeros(0, np.float32),  # input that later frames still need
            "overlap": np.zeros((2, self.n_fft - self.hop)),  # partial sums, and their weights
            "finished": np.zeros(self.latency * self.constant_delay, np.float32),
            "counts": np.zeros(2, np.int64),  # samples given, frames done
        }
        with self._one_caller:
            self._state = fresh

    def snapshot(self) -> Arrays:
        return {name: array.copy() for name, array in self._state.items()}

    def restore(self, snapshot: Arrays) -> None:
        specs = {
            name: TensorSpec(name, a.dtype, (None,) if a.dtype == np.float32 else a.shape)
            for name, a in self._state.items()
        }
        with self._one_caller:
            self._state = {name: a.copy() for name, a in check_feeds(snapshot, specs).items()}

    def _advance(self, samples: Audio, last: bool) -> Audio:
        given, done = (int(count) for count in self._state["counts"])
        given += len(samples)
        waiting = unpadded = np.concatenate([self._state["waiting"], samples])
        mode: dict = {"mode": "reflect"} if self.centre and given else {}
        if done == 0:
            waiting = np.pad(waiting, (self._lead, 0), **mode)
        if last and given:
            waiting = np.pad(waiting, (0, self._lead if self.centre else self.n_fft - 1), **mode)
        count = max(0, (len(waiting) - self.n_fft) // self.hop + 1)
        if self.centre and given <= self._lead and not last:
            count = 0
        pieces, overlap = [], self._state["overlap"]
        with progress("Processing", count, " frames", wanted=count > FRAMES_PER_CALL) as bar:
            for first in range(0, count, FRAMES_PER_CALL):
                frames = np.lib.stride_tricks.sliding_window_view(waiting, self.n_fft)[:: self.hop]
                block = frames[first : min(count, first + FRAMES_PER_CALL)]
                sums = self._overlap_add(block, overlap)
                ready, overlap = np.split(sums, [len(block) * self.hop], axis=1)
                pieces.append(_normalised(ready))
                bar.update(len(block))
        pieces.append(_normalised(overlap if last else overlap[:, :0]))
        start = done * self.hop - self._lead  # where these samples lie in the recording
        new = np.concatenate(pieces)[max(0, -start) : given - start]
        finished = np.concatenate([self._state["finished"], new])
        size = len(samples) if self.constant_delay and not last else len(finished)
        self._state = {
            "waiting": waiting[count * self.hop :].copy() if count else unpadded,
            "overlap": overlap.copy(),
            "finished": finished[size:].copy(),
            "counts": np.array([given, done + count], np.int64),
        }
        return finished[:size]

    def _overlap_add(self, frames: np.ndarray, overlap: np.ndarray) -> np.ndarray:
        spectra = np.fft.rfft(frames * self.window)
        processed = np.asarray(self.process(spectra))
        if processed.shape != spectra.shape:
            raise InputError(
                f"process must return shape {list(spectra.shape)}, not {list(processed.shape)}."
            )
        if not np.iscomplexobj(processed) and processed.any():
            raise InputError(
                "process returned real numbers, which have no phase. Return spectra * mask."
            )
        sums = np.pad(overlap, [(0, 0), (0, len(frames) * self.hop)])
        weight = self.window**2
        for index, frame in enumerate(np.fft.irfft(processed, self.n_fft) * self.window):
            span = slice(index * self.hop, index * self.hop + self.n_fft)
            sums[0, span] += frame
            sums[1, span] += weight
        return sums


def _normalised(sums: np.ndarray) -> np.ndarray:
    return (sums[0] / np.maximum(sums[1], 1e-12)).astype(np.float32)
