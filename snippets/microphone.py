"""Read the microphone at its own rate, as mono chunks at a model's rate."""

import queue
import warnings

import numpy as np
import soxr


def microphone_chunks(rate=16000, chunk=512):
    """Yields float32 arrays of shape (chunk,) until you close it. Take your time over each."""
    import sounddevice  # on Linux, it needs the system's PortAudio (libportaudio2)

    device = sounddevice.query_devices(kind="input")
    own_rate, channels = device["default_samplerate"], min(device["max_input_channels"], 2)
    resampler = soxr.ResampleStream(own_rate, rate, 1)  # one for the whole recording
    blocks, waiting = queue.SimpleQueue(), np.zeros(0, np.float32)

    def callback(block, frames, time, status):
        blocks.put((block.copy(), status.input_overflow))  # the device reuses its array

    with sounddevice.InputStream(own_rate, channels=channels, dtype="float32", callback=callback):
        while True:
            try:
                block, overflowed = blocks.get(timeout=5)  # [frames, channels]
            except queue.Empty:
                raise OSError("The microphone stopped. Check that it is plugged in.") from None
            if overflowed:
                warnings.warn("The microphone lost some audio.", stacklevel=2)
            waiting = np.concatenate([waiting, resampler.resample_chunk(block.mean(axis=1))])
            while len(waiting) >= chunk:
                yield waiting[:chunk]
                waiting = waiting[chunk:]
