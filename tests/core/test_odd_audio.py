"""Recordings whose channels or tracks would mislead, and long ones."""

import tracemalloc

import av
import numpy as np
import pytest
import soundfile
import soxr

import audionnx as ax


def tone(seconds, rate=16000, hertz=440):
    return np.float32(0.5 * np.sin(2 * np.pi * hertz * np.arange(seconds * rate) / rate))


def saved(folder, *channels, rate=16000):
    soundfile.write(path := folder / "a.wav", np.stack(channels, axis=1), rate, "FLOAT")
    return path


@pytest.mark.parametrize("gains", [(1, -1), (-0.8, 1), (1, -1, 0.9, -0.9)])
def test_channels_that_cancel_are_refused(tmp_path, gains):
    with pytest.raises(ax.AudioError, match=r"opposite phase.*channel="):
        ax.load_audio(saved(tmp_path, *(gain * tone(1) for gain in gains)))


@pytest.mark.filterwarnings("error")
def test_ordinary_channels_are_averaged_without_a_word(tmp_path):
    silent = 0 * tone(1)
    for channels in ([tone(1), silent], [tone(1), *[silent] * 7], [silent, silent]):
        audio = ax.load_audio(saved(tmp_path, *channels))
        np.testing.assert_allclose(audio, np.mean(channels, axis=0), atol=1e-7)
    path = saved(tmp_path, tone(1), -tone(1))
    np.testing.assert_allclose(ax.load_audio(path, channel=1), -tone(1))
    with pytest.raises(ax.AudioError, match="no channel 2"):
        ax.load_audio(path, channel=2)


def test_a_second_track_must_be_chosen(tmp_path):
    with av.open(path := tmp_path / "a.mkv", "w") as container:
        tracks = [container.add_stream("flac", rate=16000, layout="mono") for _ in range(3)]
        for track, gain in zip(tracks, (0, 1, 0.5), strict=True):
            frame = av.AudioFrame.from_ndarray(gain * tone(1)[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts = 16000, 0
            container.mux(track.encode(frame) + track.encode(None))
    with pytest.raises(ax.AudioError, match=r"3 audio tracks.*track="):
        ax.load_audio(path)
    np.testing.assert_allclose(ax.load_audio(path, track=2), tone(1) / 2, atol=1e-4)
    with pytest.raises(ax.AudioError, match="no track 3"):
        ax.load_audio(path, track=3)


def test_a_long_file_needs_little_more_memory_than_its_result(tmp_path):
    path, load = saved(tmp_path, tone(60, 48000), rate=48000), ax.load_audio
    tracemalloc.start()
    try:
        audio = load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * audio.nbytes and audio.flags.writeable
    np.testing.assert_allclose(audio, soxr.resample(tone(60, 48000), 48000, 16000), atol=1e-6)


@pytest.mark.parametrize("fault", ["offset", "hum", "part of the way"])
def test_channels_that_cancel_are_noticed_behind(tmp_path, speech, fault):
    left = speech[16_000:96_000] / 3
    right = np.where(np.arange(len(left)) < 32_000 * (fault == "part of the way"), left, -left)
    common = {"offset": 0.02, "hum": 0.04 * np.sin(np.arange(len(left)) * np.pi / 160)}
    soundfile.write(tmp_path / "a.wav", (np.stack([left, right]) + common.get(fault, 0)).T, 16_000)
    with pytest.raises(ax.AudioError, match="opposite phase"):
        ax.load_audio(tmp_path / "a.wav")


@pytest.mark.parametrize("kind", ["RF64", "W64", "CAF", "AU"])
def test_rarer_containers(tmp_path, speech, kind):
    soundfile.write(path := tmp_path / "a", speech[:32_000], 16_000, format=kind)
    np.testing.assert_allclose(ax.load_audio(path), speech[:32_000], atol=1e-4)
