"""`vad` on WAV files as people save them. The reference is Python, reading the same file."""

import io
import json
import struct

import numpy as np
import pytest
import soundfile

import audionnx as ax
from helpers import fetched


@pytest.fixture(scope="module")
def clip(speech):
    return speech[:30_001]  # ends in mid-word and mid-chunk


@pytest.fixture(scope="module")
def python():
    return ax.SileroVad(fetched("silero_vad"), fast=False)


def wav(audio, subtype="PCM_16", rate=16_000, container="WAV"):
    file = io.BytesIO()
    soundfile.write(file, audio, rate, subtype, format=container)
    return file.getvalue()


def chunk(tag, content):
    return tag + struct.pack("<I", len(content)) + content + bytes(len(content) % 2)


def riff(*chunks):
    return chunk(b"RIFF", b"WAVE" + b"".join(chunks))


def with_lengths(plain, riff_length, data_length):
    whole, data = struct.pack("<I", riff_length), struct.pack("<I", data_length)
    return plain[:4] + whole + plain[8:40] + data + plain[44:]


@pytest.fixture
def check(run, fixed_silero, python, tmp_path):
    def check(content, audio=None):
        path = tmp_path / "my récording.wav"
        path.write_bytes(content)
        audio = ax.load_audio(path) if audio is None else audio
        done = run("vad", fixed_silero, path)
        assert done.returncode == 0, done.stderr
        found = json.loads(done.stdout)
        np.testing.assert_allclose(found["probabilities"], python.probabilities(audio), atol=1e-4)
        assert found["segments"] == list(map(list, python.segments(audio)))
        return done.stderr

    return check


@pytest.mark.parametrize("container", ["WAV", "WAVEX"])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_every_sample_format(check, clip, subtype, container):
    assert check(wav(clip, subtype, container=container)) == ""


@pytest.mark.parametrize("subtype", ["ULAW", "ALAW"])
def test_telephone_formats(check, clip, subtype):
    assert check(wav(clip, subtype)) == ""


def test_24_valid_bits_in_32(check, clip):
    content = bytearray(wav(clip, "PCM_32", container="WAVEX"))
    content[38] = 24
    check(content, clip)


@pytest.mark.parametrize("length", [0, 1, 511, 512, 513, 1024])
def test_short_files(check, speech, length):
    audio = speech[20_000:][:length]
    assert check(wav(audio), audio) == ""


@pytest.mark.parametrize("length", [0, 30_001])
@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"JUNK", bytes(27)),
        chunk(b"bext", bytes(603)),
        chunk(b"LIST", b"INFO" + chunk(b"INAM", b"Caf\xe9\0") + chunk(b"ISFT", b"Lavf\0")),
        chunk(b"LIST", b"INFO" + b"INAM\x03\0\0\0ab\0"),  # a tag without its padding
        chunk(b"LIST", b"INFO"),
        chunk(b"LIST", b"adtl" + chunk(b"labl", b"\1\0\0\0cue\0")),
        chunk(b"id3 ", b"ID3\3" + bytes(7)),
        chunk(b"fact", bytes(8)),
    ],
    ids=lambda extra: f"{extra[:4].decode()}-{len(extra)}",
)
def test_extra_chunks_before_and_after_the_audio(check, clip, extra, length):
    plain = wav(clip[:length])
    assert check(riff(extra, plain[12:36], extra, plain[36:], extra), clip[:length]) == ""


@pytest.mark.parametrize(
    "lengths", [(0, 0), (36, 0), (60_038, 0), (2**32 - 1, 2**32 - 1), (0x7FFFF024, 0x7FFFF000)]
)
def test_a_header_that_was_never_finished(check, clip, lengths):
    check(with_lengths(wav(clip), *lengths), clip)


@pytest.mark.parametrize("kept", [0, 1, 2304, 40_001])
def test_a_truncated_file_gives_what_it_holds_with_a_warning(check, clip, kept):
    assert "truncated" in check(wav(clip)[: 44 + kept], clip[: kept // 2])


BAD_FILES = {
    "2 channels": lambda clip: wav(np.stack([clip, clip], 1)),
    "44100 Hz": lambda clip: wav(clip, rate=44_100),
    "8000 Hz": lambda clip: wav(clip, rate=8000),
    "is NaN": lambda clip: wav(np.append(clip, np.nan), "FLOAT"),
    "32768": lambda clip: wav(clip * 32768, "FLOAT"),
}
UNREADABLE = {
    "no bytes": lambda clip: b"",
    "text": lambda clip: b"<html>404 Not Found</html>",
    "FLAC": lambda clip: wav(clip, container="FLAC"),
    "ADPCM": lambda clip: wav(clip, "IMA_ADPCM"),
    "half a header": lambda clip: wav(clip)[:30],
    "no channels": lambda clip: wav(clip)[:22] + bytes(2) + wav(clip)[24:],
    "no rate": lambda clip: wav(clip)[:24] + bytes(4) + wav(clip)[28:],
}


@pytest.mark.parametrize("fault", BAD_FILES | UNREADABLE)
def test_a_bad_file_is_refused_with_its_cause(refusal, fixed_silero, clip, tmp_path, fault):
    (tmp_path / "a.wav").write_bytes((BAD_FILES | UNREADABLE)[fault](clip))
    said = refusal("vad", fixed_silero, tmp_path / "a.wav")
    assert (fault if fault in BAD_FILES else "Convert it") in said


def test_wrong_arguments(refusal, fixed_silero, tmp_path, clip):
    (tmp_path / "a.wav").write_bytes(wav(clip))
    assert "usage" in refusal("vad", fixed_silero)
    assert "no audio file" in refusal("vad", fixed_silero, tmp_path)
    assert "no model" in refusal("vad", tmp_path / "b.onnx", tmp_path / "a.wav")
    assert "as an ONNX model" in refusal("vad", tmp_path / "a.wav", fixed_silero)
