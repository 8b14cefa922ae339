import contextlib
import itertools
import sys
import types

import numpy as np
import pytest
import soxr

import audionnx as ax
from helpers import snippet


def test_microphone_chunks_have_no_seams_and_losses_are_reported(speech, monkeypatch):
    mono = soxr.resample(speech[16000:48000], 16000, 44100)
    blocks = np.stack([mono * 1.5, mono / 2], axis=1).reshape(-1, 441, 2)

    def input_stream(*_, callback, **__):
        reused = np.empty_like(blocks[0])  # as PortAudio does
        for index, block in enumerate(blocks):
            reused[...] = block
            callback(reused, len(reused), None, types.SimpleNamespace(input_overflow=index == 9))
        return contextlib.nullcontext()

    about = {"default_samplerate": 44100.0, "max_input_channels": 2}
    device = types.SimpleNamespace(InputStream=input_stream, query_devices=lambda kind: about)
    monkeypatch.setitem(sys.modules, "sounddevice", device)
    with pytest.warns(UserWarning, match="lost"):
        chunks = list(itertools.islice(snippet("microphone").microphone_chunks(), 50))
    whole = soxr.resample(mono, 44100, 16000)[: 50 * 512]
    each_alone = np.concatenate([soxr.resample(b.mean(axis=1), 44100, 16000) for b in blocks])
    assert ax.snr(whole, np.stack(chunks).ravel()) > 100
    assert ax.snr(whole, each_alone[: len(whole)]) < 50
