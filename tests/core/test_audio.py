import os
import struct
import warnings

import av
import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st

import audionnx as ax

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BY_SOUNDFILE = {
    "u8.wav": ("PCM_U8", 15),
    "16.wav": ("PCM_16", 60),
    "24.wav": ("PCM_24", 90),
    "float.wav": ("FLOAT", 90),
    "double.wav": ("DOUBLE", 90),
    "mulaw.wav": ("ULAW", 30),
    "clip.flac": ("PCM_24", 90),
    "clip.aiff": ("PCM_16", 60),
    "clip.mp3": ("MPEG_LAYER_III", 15),
    "clip.ogg": ("VORBIS", 15),
}
BY_FFMPEG = {"clip.m4a": "aac", "clip.webm": "libopus", "opus.ogg": "libopus"}
FORMATS = [*BY_SOUNDFILE, *BY_FFMPEG]


@pytest.fixture(scope="module")
def clip(speech):
    return speech[16000:96000]


def write(path, clip, **options):
    if path.name in BY_SOUNDFILE:
        soundfile.write(path, clip, 16000, BY_SOUNDFILE[path.name][0])
        return path
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(BY_FFMPEG[path.name], 48000, layout="mono")
        samples = soxr.resample(clip, 16000, 48000)[None]
        frame = av.AudioFrame.from_ndarray(samples, format="flt", layout="mono")
        frame.sample_rate, frame.pts = 48000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_signal(name, clip, tmp_path):
    audio = ax.load_audio(write(tmp_path / name, clip))
    assert audio.dtype == np.float32
    assert ax.snr(clip, audio) > BY_SOUNDFILE.get(name, (None, 15))[1]


@pytest.mark.parametrize("name", FORMATS)
def test_a_truncated_file_gives_its_beginning(name, clip, tmp_path):
    path = write(tmp_path / name, clip, **({"movflags": "faststart"} if "m4a" in name else {}))
    whole = ax.load_audio(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 7 // 10])
    audio = ax.load_audio(path)
    assert len(clip) / 3 < len(audio) < len(clip)
    np.testing.assert_allclose(audio[:-2000], whole[: len(audio) - 2000], atol=1e-4)


@pytest.mark.parametrize("place", [0.3, 0.6])
@pytest.mark.parametrize("name", ["clip.flac", "clip.mp3", "clip.ogg", *BY_FFMPEG])
def test_damage_in_the_middle_is_refused_or_moves_nothing(name, place, speech, tmp_path):
    path = write(tmp_path / name, speech[:240_000])
    whole, data = ax.load_audio(path), bytearray(path.read_bytes())
    start = int(place * len(data))
    data[start : start + 4096] = bytes(4096)
    path.write_bytes(data)
    try:
        audio = ax.load_audio(path)
    except ax.AudioError as error:
        assert f"{name} is damaged" in str(error)
    else:
        assert len(audio) == len(whole)


@pytest.mark.parametrize(("rate", "channels"), [(22050, 1), (44100, 2), (48000, 6), (96000, 9)])
def test_any_rate_and_channels(rate, channels, clip, tmp_path):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else 1
    samples = soxr.resample(clip, 16000, rate)[:, None] * gains
    soundfile.write(tmp_path / "a.wav", samples, rate, "FLOAT")
    assert ax.snr(clip, ax.load_audio(tmp_path / "a.wav")) > 45


def test_resampling_does_not_alias(tmp_path):
    tone = np.sin(2 * np.pi * 15000 * np.arange(48000) / 48000) * np.hanning(48000)
    soundfile.write(tmp_path / "a.wav", tone, 48000, "FLOAT")
    assert np.abs(ax.load_audio(tmp_path / "a.wav")).max() < 1e-4


@pytest.mark.parametrize("length", [0, 0xFFFFFFFF, 0x7FFFF000])
def test_a_header_that_was_never_finished(length, clip, tmp_path):
    path = write(tmp_path / "16.wav", clip)
    data = bytearray(path.read_bytes())
    data[4:8] = data[40:44] = struct.pack("<I", length)
    path.write_bytes(data)
    assert ax.snr(clip, ax.load_audio(path)) > 60


def test_tags_that_are_not_utf8(clip, tmp_path):
    with soundfile.SoundFile(tmp_path / "a.wav", "w", 16000, 1) as file:
        file.title = "cafe society"
        file.write(clip)
    (tmp_path / "b.wav").write_bytes((tmp_path / "a.wav").read_bytes().replace(b"cafe", b"caf\xe9"))
    assert len(ax.load_audio(tmp_path / "b.wav")) == len(clip)


@pytest.mark.parametrize("name", ["no extension", "wrong.mp3", "-é 録音 %d.raw", "concat;a.wav"])
def test_any_file_name(name, clip, tmp_path):
    os.replace(write(tmp_path / "clip.flac", clip), tmp_path / name)
    assert ax.snr(clip, ax.load_audio(tmp_path / name)) > 90


@pytest.mark.parametrize(
    "content",
    [b"", b"hello\n" * 999, b"<html></html>", b"ffconcat version 1.0\nfile 16.wav\n", bytes(9999)],
    ids=["empty", "text", "html", "playlist", "zeros"],
)
def test_other_files_are_refused_by_name(content, clip, tmp_path):
    write(tmp_path / "16.wav", clip)
    (tmp_path / "notes.mp3").write_bytes(content)
    with pytest.raises(ax.AudioError, match=r"notes\.mp3 is not an audio file"):
        ax.load_audio(tmp_path / "notes.mp3")


def test_a_model_is_not_audio():
    with warnings.catch_warnings(action="ignore"), pytest.raises(ax.AudioError, match="denoiser"):
        ax.load_audio(ax.data_path("denoiser") / "denoiser.onnx")


def test_nan_in_a_file_is_refused(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.array([0, np.nan, 0]), 16000, "FLOAT")
    with pytest.raises(ax.AudioError, match="NaN"):
        ax.load_audio(tmp_path / "a.wav")


@given(st.integers(0, 300), st.integers(1, 40), st.integers(0, 60))
def test_split_chunks_keeps_every_sample_and_its_context(length, chunk, context):
    audio = np.linspace(0.1, 1, length, dtype=np.float32)
    chunks = ax.split_chunks(audio, chunk, context)
    assert chunks.shape == (-(-length // chunk), 1, context + chunk)
    padded = np.concatenate([np.zeros(context), audio, np.zeros(chunk)])
    for index, row in enumerate(chunks):
        assert np.array_equal(row[0], padded[index * chunk :][: context + chunk])
