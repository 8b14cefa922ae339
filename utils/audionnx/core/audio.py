"""Read audio as speech models want it: mono float32 between -1 and 1. See notebook 02."""

import numbers
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from audionnx.core.decoding import LOUDEST_PLAUSIBLE, check_level, joined, read_blocks
from audionnx.core.errors import AudioError
from audionnx.core.files import PathLike, as_path

Audio = NDArray[np.float32]


def load_audio(
    path: PathLike,
    sample_rate: int = 16000,
    *,
    track: int | None = None,
    channel: int | None = None,
) -> Audio:
    """Decode a file by its content, average its channels and resample it with soxr.

    A file holds what FFmpeg reads of it, so one that is cut short gives what is left. Damage in
    the middle is an `AudioError`, and so is a choice that only you can make.

    Args:
        path: A recording in any usual format.
        sample_rate: The rate to give it, in hertz.
        track: Which audio track to read, from 0. Needed if there are several.
        channel: Read this channel alone, from 0. Needed if the channels cancel.

    Example:
        >>> import audionnx as ax
        >>> audio = ax.load_audio(ax.data_path("speech.flac"), 8000)
        >>> audio.dtype, len(audio) // 8000
        (dtype('float32'), 29)
    """
    return joined(load_blocks(path, sample_rate, track=track, channel=channel))


def load_blocks(
    path: PathLike,
    sample_rate: int = 16000,
    *,
    track: int | None = None,
    channel: int | None = None,
) -> Iterator[Audio]:
    """`load_audio` in short blocks, so that a long recording need not fit in memory.

    Blocks vary in length, and may be empty. An error is raised when the reading gets to it.

    Args:
        path, sample_rate, track, channel: As for `load_audio`.

    Example:
        >>> import audionnx as ax
        >>> sum(map(len, ax.load_blocks(ax.data_path("speech.flac")))) // 16000
        29
    """
    if not isinstance(sample_rate, numbers.Real) or not 0 < sample_rate < np.inf:
        raise AudioError(f"sample_rate must be a positive number of hertz, not {sample_rate!r}.")
    path = as_path(path)
    if not path.is_file():
        raise FileNotFoundError(f"There is no audio file at {path}. Check the path.")
    for name, index in (("track", track), ("channel", channel)):
        if index is not None and not (isinstance(index, numbers.Integral) and index >= 0):
            raise AudioError(f"{name} must be a whole number from 0 up, not {index!r}.")
    try:
        yield from read_blocks(path, sample_rate, track, channel)
    except ValueError as error:
        raise AudioError(str(error)) from error.__cause__


def as_audio(samples: ArrayLike, name: str = "The audio") -> Audio:
    """`samples` as a flat float32 array. Refuses what a model would silently misread."""
    if not isinstance(samples, np.ndarray):
        if isinstance(samples, str) or hasattr(samples, "__fspath__"):
            raise AudioError(f"{name} is a path. Read the file with load_audio first.")
        if isinstance(samples, bytes | bytearray):
            raise AudioError(
                f"{name} is raw bytes. For 16-bit PCM, pass np.frombuffer(data, '<i2') / 32768."
            )
    array = np.asarray(samples)
    if array.dtype.kind != "f":
        raise AudioError(
            f"{name} is {array.dtype}, but must be floats between -1 and 1. "
            "For int16 samples, pass samples.astype('float32') / 32768."
        )
    if array.ndim != 1:
        raise AudioError(
            f"{name} has shape {list(array.shape)}, but must be mono with one axis. "
            "Average over the channel axis first."
        )
    if array.size <= 4096 and np.vdot(array, array) <= LOUDEST_PLAUSIBLE**2:
        return array.astype(np.float32, copy=False)  # one quick look clears a live chunk
    try:
        check_level(array, name)
    except ValueError as error:
        raise AudioError(str(error)) from None
    return array.astype(np.float32, copy=False)


def split_chunks(audio: ArrayLike, chunk: int = 512, context: int = 0) -> Audio:
    """Model inputs of shape `[chunks, 1, context + chunk]`. See notebook 05.

    Zeros go before the first chunk, and fill out the last.

    Args:
        audio: Mono samples.
        chunk: The new samples in each.
        context: How many of the samples before them each repeats.

    Example:
        >>> import audionnx as ax
        >>> ax.split_chunks([1.0, 2.0, 3.0], chunk=2, context=1)[:, 0].tolist()
        [[0.0, 1.0, 2.0], [2.0, 3.0, 0.0]]
    """
    if chunk < 1 or context < 0:
        raise AudioError(f"chunk must be positive and context not negative: {chunk}, {context}.")
    samples = as_audio(audio)
    padded = np.pad(samples, (context, -len(samples) % chunk + chunk))
    windows = np.lib.stride_tricks.sliding_window_view(padded, context + chunk)
    return windows[:-1:chunk, None].copy()
