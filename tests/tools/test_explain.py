"""A pasted error finds its causes, and each cause leads to a section that exists."""

import io
import re

import nbformat
import pytest

import audionnx as ax
from audionnx.cli import main
from audionnx.tools.explain import known_errors
from write_tables import pages

MESSAGES = {
    'Failed analyse for node #88 "If_25" If': 4,
    "[ErrorCode:Fail] Non-zero status code returned while running Gather node. Name:'g' "
    "Status Message: C:\\a\\op_kernel_context.h:42 Missing Input: my_state": 7,
    "[ErrorCode:InvalidArgument] Input name: 'h0' is not in the metadata": 2,
    "Load model from C:\\Users\\José\\vad.onnx failed:PROTOBUF pars\r\ning failed.": 2,
    "axis == 1 was false. Attempting to broadcast an axis by a\n  dimension other than 1.": 16,
    "The dimension with value zero exceeds the dimension size of the input tensor.": 17,
}


@pytest.mark.parametrize(("message", "chapter"), MESSAGES.items())
def test_a_whole_message_finds_its_chapter(message, chapter):
    (causes,) = ax.explain(message).causes.values()
    assert chapter in [one.chapter for one in causes]


def test_words_that_only_say_where_give_way_to_the_cause():
    message = 'Failed analyse for node #4 "u" Unsqueeze13: Impossible to unify Val(4) with Val(6).'
    assert list(ax.explain(message).causes) == ["Impossible to unify Val"]


def test_the_command_takes_words_or_stdin_and_exits_with_1_if_it_knows_none(capsys, monkeypatch):
    assert main(["explain", "indices", "element", "out", "of", "data", "bounds", "-x", "-1"]) == 0
    assert "10_errors_while_running.ipynb" in capsys.readouterr().out
    monkeypatch.setattr("sys.stdin", io.StringIO("Unimplemented(SequenceEmpty)"))
    assert main(["explain"]) == 0
    assert main(["explain", "the kettle is empty"]) == 1


@pytest.mark.parametrize("error", known_errors(), ids=lambda e: e.symptom or e.says[0])
def test_each_wording_finds_its_entry_and_each_cause_its_section(error):
    for words in error.says:
        assert error.causes in ax.explain(words.replace("…", " x ")).causes.values()
    for one in error.causes:
        assert not set(one.section) & set('"<>='), "JupyterLab cannot follow a link to it"
        cells = nbformat.read(one.notebook, 4).cells
        prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
        assert one.section in re.findall(r"^##+ (.*)", prose, re.MULTILINE)


def test_the_written_tables_are_current():
    for path, text in pages().items():
        assert path.read_text(encoding="utf-8") == text, "run utils/write_tables.py"
