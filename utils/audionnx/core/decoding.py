"""Decode a recording with FFmpeg, to mono floats at the rate that a model wants.

A repaired folder holds a copy of this file, so it imports nothing from audionnx.
"""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np
import soxr

# Playlist formats are left out, because FFmpeg would open whatever they point to.
CONTAINERS = (
    "wav,w64,aiff,flac,mp3,ogg,mov,matroska,aac,ac3,au,caf,amr,asf,wv,nistsphere,"
    "avi,flv,mpeg,mpegts"
)
# Float audio may pass 1 a little. 30 dB past it, these are integer samples that nobody scaled.
LOUDEST_PLAUSIBLE = 32.0


def read_audio(
    path: Path, sample_rate: int, track: int | None = None, channel: int | None = None
) -> np.ndarray:
    """What FFmpeg reads of the file, as mono float32. Raises `ValueError` with the cause."""
    return joined(read_blocks(path, sample_rate, track, channel))


def joined(blocks: Iterable[np.ndarray]) -> np.ndarray:
    samples = bytearray()  # it grows without a second copy
    for block in blocks:
        samples += block.tobytes()
    return np.frombuffer(samples, np.float32)


def read_blocks(
    path: Path, sample_rate: int, track: int | None, channel: int | None
) -> Iterator[np.ndarray]:
    """`read_audio`, a block at a time."""
    position = 0
    try:
        # A file with no name keeps FFmpeg from reading that as a URL or trusting its extension.
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        with open(descriptor, "rb") as file, _open_container(file) as container:
            frames = _frames(container, _choose_track(container, track, path.name), path.name)
            for block in _resampled(frames, sample_rate, channel, path.name):
                check_level(block, path.name, position)
                position += len(block)
                yield block
    except (av.FFmpegError, OSError) as error:
        raise ValueError(
            f"{path.name} is not an audio file, or cannot be read ({error.strerror}). "
            "Check that it plays, or export it again as WAV or FLAC."
        ) from error


def check_level(audio: np.ndarray, name: str, position: int = 0) -> None:
    """Refuse NaN, Inf, and floats on the scale of int16."""
    peak = max(audio.max(initial=0), -audio.min(initial=0))
    if not np.isfinite(peak):
        first = position + int(np.argmin(np.isfinite(audio)))
        raise ValueError(f"{name} has NaN or Inf at sample {first}. Repair or drop those samples.")
    if peak > LOUDEST_PLAUSIBLE:
        raise ValueError(
            f"{name} peaks at {peak:.0f}, but must lie between -1 and 1. "
            "If it holds int16 values, divide it by 32768."
        )


def _open_container(file: BinaryIO) -> Any:
    options: dict[str, Any] = {"container_options": {"format_whitelist": CONTAINERS}}
    try:
        return av.open(file, "r", **options)
    except UnicodeDecodeError:  # older PyAV releases insist on UTF-8 tags
        file.seek(0)
        options["metadata_errors"] = "ignore"
        return av.open(file, "r", **options)


def _choose_track(container: Any, track: int | None, name: str) -> Any:
    tracks = container.streams.audio
    if not tracks:
        raise ValueError(f"{name} is not an audio file: it has no audio track.")
    if track is None and len(tracks) > 1:
        raise ValueError(
            f"{name} has {len(tracks)} audio tracks. Choose one with load_audio(path, track=...), "
            "counting from 0, or save it as a file of its own."
        )
    if track is not None and track >= len(tracks):
        raise ValueError(f"{name} has no track {track}: the last is {len(tracks) - 1}.")
    return tracks[track or 0]


def _frames(container: Any, track: Any, name: str) -> Iterator[Any]:
    """A cut at either end loses only that end. A hole would move everything after it."""
    # FFmpeg may pass over damage with only a jump in the timestamps. FLAC's are exact.
    jitter = 0.001 if container.format.name == "flac" else 0.1
    seconds, due, fault = 0.0, 0.0, None
    for packet in container.demux(track):
        try:
            frames = packet.decode()
        except av.InvalidDataError as error:
            fault = error
            continue
        for frame in frames:
            start = due if frame.time is None else frame.time
            if seconds and (fault or start > due + jitter):
                raise ValueError(
                    f"{name} is damaged: audio is missing after {seconds:.2f} s. Copy or download "
                    "it again, or repair it in an audio editor and export it as WAV or FLAC."
                )
            duration = frame.samples / frame.sample_rate
            seconds, due, fault = seconds + duration, start + duration, None
            yield frame
    if fault and not seconds:
        raise fault


def _resampled(
    frames: Iterable[Any], sample_rate: int, channel: int | None, name: str
) -> Iterator[np.ndarray]:
    # Joined recordings can change their form part of the way through.
    for (rate, _, _), part in itertools.groupby(frames, _form):
        resampler = soxr.ResampleStream(rate, sample_rate, 1)
        yield from map(resampler.resample_chunk, _mono(part, channel, name))
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _form(frame: Any) -> tuple[int, int, str]:
    return frame.sample_rate, frame.layout.nb_channels, frame.format.name


def _mono(frames: Iterable[Any], channel: int | None, name: str) -> Iterator[np.ndarray]:
    """Each frame's one channel, or the average of them all."""
    to_float = av.AudioResampler(format="flt")
    total, cancelled = np.zeros(2), np.zeros(2)
    for frame in itertools.chain.from_iterable(map(to_float.resample, frames)):
        table = frame.to_ndarray().reshape(-1, frame.layout.nb_channels)  # [samples, channels]
        if channel is not None:
            if channel >= table.shape[1]:
                raise ValueError(f"{name} has no channel {channel}. They count from 0.")
            table = table[:, [channel]]
        if table.shape[1] > 1:
            # Unrelated channels have as much energy added up as apart. A fifth means they cancel.
            apart, added = _energies(table), _energies(table.sum(axis=1))
            total += apart
            cancelled += np.where(added < apart / 5, apart, 0)
        yield table.mean(axis=1)
    if (cancelled > total / 10).any():
        raise ValueError(
            f"{name} has channels in opposite phase, which cancel. Choose one with "
            "load_audio(path, channel=...), counting from 0, or save it as a file of its own."
        )


def _energies(samples: np.ndarray) -> np.ndarray:
    """That of the samples, and that of their changes, which leave out an offset or a hum."""
    changes = np.diff(samples, axis=0)
    return np.array([np.vdot(samples, samples), np.vdot(changes, changes)])
