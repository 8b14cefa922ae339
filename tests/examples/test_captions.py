"""examples/captions, on files and through a virtual microphone."""

import contextlib
import importlib.util
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import types

import av
import jiwer
import numpy as np
import pytest
import soundfile
import soxr

import audionnx as ax
from helpers import ROOT, fetched, unavailable

PROGRAM = ROOT / "examples" / "captions" / "captions.py"
spec = importlib.util.spec_from_file_location("captions", PROGRAM)
captions = importlib.util.module_from_spec(spec)
spec.loader.exec_module(captions)
SENTENCES = json.loads(ax.data_path("speech.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def recognise():
    for part in ("encoder", "decoder", "tokenizer.json"):
        fetched(f"moonshine_tiny_{part}")
    return captions.Recogniser()


@pytest.fixture(scope="module")
def two_sentences(speech):
    """It stops on the last word, with no pause after it."""
    return np.concatenate([speech[128_000:192_000], speech[400_000:451_000]])


@pytest.fixture
def command(recognise, monkeypatch):
    """The command line, in this process and with the models already loaded."""

    def command(*words):
        monkeypatch.setattr(sys, "argv", ["captions.py", *map(str, words)])
        captions.main()

    monkeypatch.setattr(captions, "Recogniser", lambda: recognise)
    handler = signal.getsignal(signal.SIGINT)
    yield command
    signal.signal(signal.SIGINT, handler)


@pytest.fixture
def alsa(tmp_path):
    """Gives the environment in which this text is all of ALSA's configuration."""
    if sys.platform != "linux":
        pytest.skip("The virtual microphone is ALSA's.")
    if subprocess.run([sys.executable, "-c", "import sounddevice"]).returncode:
        unavailable("PortAudio is not installed.")

    def alsa(text):
        (tmp_path / "alsa.conf").write_text(text)
        return os.environ | {"ALSA_CONFIG_PATH": str(tmp_path / "alsa.conf")}

    return alsa


def caption(audio, recognise, block=1000):
    blocks = np.split(audio, range(block, len(audio), block))
    return list(captions.caption(blocks, captions.Captioner(recognise)))


def fingerprint(audio):
    """In place of a recogniser, where only the cutting is tested."""
    return str(hash(audio.tobytes()))


def fake_microphone(monkeypatch, blocks, *, overflow_at=None, stop=None):
    """A 48 kHz stereo device that delivers everything at once, and then stops."""

    class InputStream(contextlib.nullcontext):
        active = False

        def __init__(self, *_, callback):
            super().__init__()
            for index, block in enumerate(blocks):
                status = types.SimpleNamespace(input_overflow=index == overflow_at)
                callback(block, len(block), None, status)

    about = {"name": "fake", "default_samplerate": 48000.0, "max_input_channels": 2}
    module = types.SimpleNamespace(InputStream=InputStream, query_devices=lambda *_: about)
    monkeypatch.setitem(sys.modules, "sounddevice", module)
    return captions.Microphone(None, None, stop or threading.Event())


def test_the_pipeline_adds_at_most_two_points_of_word_errors(recognise, speech):
    def errors(texts):
        words = re.findall(r"[\w']+", " ".join(texts).lower().replace("mr.", "mister"))
        return jiwer.wer(" ".join(sentence["text"] for sentence in SENTENCES), " ".join(words))

    known = errors(recognise(speech[s["start"] : s["end"]]) for s in SENTENCES)
    assert known < 0.06
    assert errors(said.text for said in caption(speech, recognise)) <= known + 0.02


@pytest.mark.parametrize("block", [161, 512, 100_000])
def test_the_recogniser_gets_the_segments_of_the_whole_recording(speech, block):
    audio = speech[:450_001]
    spans = ax.SileroVad().segments(audio, **captions.SEGMENTING)
    assert len(spans) == 5 and spans[-1][1] == len(audio)
    expected = [
        (round(a / 16000, 3), round(b / 16000, 3), fingerprint(audio[a:b])) for a, b in spans
    ]
    assert caption(audio, fingerprint, block) == expected


def test_a_monologue_is_cut_in_pauses_and_little_audio_is_kept(speech):
    talk = [speech[a:b] for a, b in ax.SileroVad().segments(speech, pad_ms=0)]
    audio = np.concatenate([np.pad(part, (0, 2400)) for part in talk] * 2)
    captioner, found = captions.Captioner(fingerprint), []
    for block in np.array_split(audio, 200):
        found += captioner.push(block)
        assert len(captioner.audio) < 16 * 16000
    found += captioner.finish()
    assert 3 <= len(found) < len(talk) * 2
    assert max(said.end - said.start for said in found) <= 15
    for before, after in itertools.pairwise(found):
        assert before.end == after.start
        assert audio[round(after.start * 16000) :][:160].std() < audio.std() / 5


def test_silence_and_noise_never_reach_the_recogniser():
    noise = np.random.default_rng(0).normal(0, 0.1, 80_000)
    hum = 0.3 * np.sin(np.arange(80_000) * 2 * np.pi * 50 / 16000)
    for audio in (np.zeros(0), np.zeros(80_000), noise, hum):
        assert caption(np.float32(audio), fingerprint) == []


def test_a_decoder_that_repeats_itself_is_stopped_but_a_speaker_may_repeat(recognise, monkeypatch):
    def tokens(text):
        return recognise.tokenizer.encode(text, add_special_tokens=False).ids

    audio = np.zeros(32000, np.float32)
    endless = itertools.chain(tokens("He said"), itertools.cycle(tokens("and so on")))
    monkeypatch.setattr(recognise, "tokens", lambda _: endless)
    assert recognise(audio) == "He said and so on"
    monkeypatch.setattr(recognise, "tokens", lambda _: tokens("no no no no"))
    assert recognise(audio) == "no no no no"


@pytest.mark.parametrize("suffix", [".srt", ".vtt"])
def test_ffmpeg_reads_the_subtitles(command, two_sentences, tmp_path, capsys, suffix):
    soundfile.write(tmp_path / "talk.wav", two_sentences, 16000)
    command(tmp_path / "talk.wav", "--json", "--output", output := tmp_path / f"talk{suffix}")
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    with av.open(str(output)) as container:
        cues = [(p.pts, p.pts + p.duration, bytes(p).decode()) for p in container.demux() if p.size]
    assert cues == [(round(p["start"] * 1000), round(p["end"] * 1000), p["text"]) for p in printed]
    assert len(cues) == 2 and "himself" in cues[-1][2]


def test_cues_round_their_times_and_escape_their_text():
    said = captions.Caption(59.9996, 3723.5, "a <b> & c")
    expected = "7\n00:01:00.000 --> 01:02:03.500\na &lt;b&gt; &amp; c\n\n"
    assert captions.cue(7, said, is_vtt=True) == expected


def test_bad_files_are_named_and_nothing_is_overwritten(command, tmp_path, capsys):
    (old := tmp_path / "old.srt").write_text("mine")
    for file, cause in ((tmp_path / "absent.wav", "no audio file"), (old, "not an audio file")):
        with pytest.raises(SystemExit, match=cause):
            command(file, "--output", tmp_path / "new.srt")
    with pytest.raises(SystemExit):
        command(ax.data_path("speech.flac"), "--output", old)
    assert "exists" in capsys.readouterr().err
    assert old.read_text() == "mine" and list(tmp_path.iterdir()) == [old]


def test_a_virtual_microphone_gives_the_captions_of_the_file(
    alsa, command, two_sentences, tmp_path, capsys
):
    mono = soxr.resample(np.pad(two_sentences, (0, 24000)), 16000, 44100)
    stereo = np.stack([mono * 1.5, mono / 2], axis=1)  # the form that ALSA's null device offers
    soundfile.write(tmp_path / "talk.wav", stereo, 44100, "FLOAT")
    stereo.tofile(played := tmp_path / "played.raw")
    (taken := tmp_path / "taken.raw").touch()
    env = alsa(
        "pcm.!default { type file; slave.pcm { type null }; format raw; "
        f'infile "{played}"; file "{taken}" }}'
    )
    words = [sys.executable, PROGRAM, "--json"]
    with subprocess.Popen(words, env=env, stdout=subprocess.PIPE, text=True) as live:
        try:
            # This device does not wait for the clock, so the program is far behind at Ctrl-C.
            deadline = time.monotonic() + 120
            while taken.stat().st_size < stereo.nbytes and live.poll() is None:
                assert time.monotonic() < deadline
                time.sleep(0.005)
            live.send_signal(signal.SIGINT)
            heard, _ = live.communicate(timeout=120)
        finally:
            live.kill()
    command(tmp_path / "talk.wav", "--json")
    assert live.returncode == 0 and heard.count("\n") == 2
    assert heard == capsys.readouterr().out


def test_no_microphone_says_what_to_do(alsa):
    words = [sys.executable, PROGRAM]
    env = alsa("pcm.!default { type hw; card 31 }")  # a card that is not there
    done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "--device" in done.stderr and "Traceback" not in done.stderr


def test_no_portaudio_says_what_to_do(command, tmp_path, monkeypatch):
    (tmp_path / "sounddevice.py").write_text("raise OSError('PortAudio library not found')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "sounddevice", raising=False)
    with pytest.raises(SystemExit, match="apt install libportaudio2"):
        command()


def test_lost_audio_and_a_mute_device_are_reported(monkeypatch, capsys):
    (stop := threading.Event()).set()
    blocks = np.zeros((50, 4800, 2), np.float32)
    assert sum(map(len, fake_microphone(monkeypatch, blocks, overflow_at=12, stop=stop))) == 80_000
    told = capsys.readouterr().err
    assert "lost some audio at 1.2 s" in told and told.count("privacy settings") == 1


def test_the_last_words_survive_an_unplugged_microphone(monkeypatch, two_sentences):
    stereo = soxr.resample(two_sentences, 16000, 48000)[:, None].repeat(2, axis=1)
    microphone, found = fake_microphone(monkeypatch, np.array_split(stereo, 300)), []
    with pytest.raises(SystemExit, match="plugged in"):
        found.extend(captions.caption(microphone, captions.Captioner(fingerprint)))
    assert len(found) == 2 and found[-1].end == round(len(two_sentences) / 16000, 3)


@pytest.mark.parametrize("is_behind", [False, True])
def test_partial_text_is_shown_only_with_time_to_spare(
    monkeypatch, two_sentences, capsys, is_behind
):
    (stop := threading.Event()).set()
    stereo = soxr.resample(two_sentences, 16000, 48000)[:, None].repeat(2, axis=1)
    microphone = fake_microphone(monkeypatch, [], stop=stop)
    microphone.recorded = lambda: ((block, False) for block in np.array_split(stereo, 300))
    microphone.queue = types.SimpleNamespace(empty=lambda: not is_behind)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    found = list(captions.caption(microphone, captions.Captioner(lambda audio: f"{len(audio)}")))
    partials = set(re.findall(r"\[#+ *\] (\d+)", capsys.readouterr().err))
    assert len(found) == 2
    assert not partials if is_behind else len(partials) >= 8
