"""The reader's own files. tests/delivery/test_browser.py presses the real button."""

import pytest

import audionnx as ax
from audionnx import show
from audionnx.show import uploads


@pytest.fixture
def buttons(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(uploads, "display", (shown := []).append)
    return shown


def upload(button, name, *pieces):
    for index, content in enumerate(pieces):
        said = button.take(
            {"name": name, "start": index, "last": index == len(pieces) - 1}, content
        )
    return said


def test_a_recording_outlives_its_cell_until_it_is_forgotten(buttons, tmp_path):
    first, second = tmp_path / "first.wav", tmp_path / "second.wav"
    assert show.recording(first) == first
    upload(buttons[0], "../memo.m4a", b"so", b"und")
    saved = show.recording(first)
    assert (saved.name, saved.read_bytes()) == ("memo.m4a", b"sound")
    assert saved.parent.name.startswith("audionnx-")
    assert show.recording(second) == second
    upload(buttons[-1], "memo.m4a", b"other")
    assert show.recording(second).name == "memo.m4a"
    buttons[-1].click()  # the one that forgets it
    assert show.recording(second) == second


def test_an_upload_never_replaces_another_file(buttons, tmp_path):
    show.upload_button()
    assert (
        upload(buttons[0], "a.onnx", b"1") == upload(buttons[0], "a.onnx", b"1") == "Saved a.onnx."
    )
    assert upload(buttons[0], "a.onnx", b"2").startswith("NOT saved")
    assert (tmp_path / "uploads" / "a.onnx").read_bytes() == b"1"


def test_a_leftover_upload_can_be_left_out(buttons):
    show.upload_button()
    for name in ("first.onnx", "voice.WAV"):
        upload(buttons[0], name, b"1")
    assert [path and path.name for path in show.chosen_files(None, None, None)] == [
        *("first.onnx", "voice.WAV", None)
    ]
    assert show.chosen_files("second.onnx", None, None)[1] is None
    assert show.chosen_files(None, False, None)[1] is None
    upload(buttons[0], "second.onnx", b"1")
    with pytest.raises(ax.InputError, match="Set MODEL"):
        show.chosen_files(None, None, None)
