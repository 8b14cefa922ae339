"""Notebook 25's cells, run out of order as a reader may run them."""

import nbformat
import pytest

import audionnx as ax
from helpers import ROOT, parse

CELLS = nbformat.read(ROOT / "notebooks" / "25_capstone_your_own_model.ipynb", 4).cells
CHOOSE, REPAIR, SAVE = "show.chosen_files", "**cutting", "result.save("


def run(names, *marks):
    for mark in marks:
        (cell,) = (cell for cell in CELLS if cell.cell_type == "code" and mark in cell.source)
        exec(cell.source, names)


@pytest.fixture
def names(tmp_path, monkeypatch):
    """The notebook's variables, after `first.onnx` was uploaded."""
    monkeypatch.chdir(tmp_path)
    model = parse("g (float[1, T, 80] x) => (float[1, T, 80] y) { y = Neg(x) }")
    for path in ("uploads/first.onnx", "second.onnx"):
        ax.save_model(model, path)
    run(names := {}, "def run_script", 'TARGET = "tract"')
    return names | {"TARGET": "onnxruntime"}


def test_a_failed_repair_leaves_nothing_to_save(names, tmp_path):
    run(names, CHOOSE, REPAIR, SAVE)
    assert (tmp_path / "first_onnxruntime" / "model.onnx").exists()
    names |= {"MODEL": "second.onnx", "VALUES": {"absent": 1}}
    with pytest.raises(ax.InputError):
        run(names, CHOOSE, REPAIR)
    with pytest.raises(RuntimeError, match="nothing to save"):
        run(names, SAVE)
    assert not (tmp_path / "second_onnxruntime").exists()


def test_state_whose_sizes_the_file_leaves_open_takes_those_that_are_given():
    model = parse(
        "g (float[1, 4] x, float[?, ?] state) => (float[1, 4] y, float[?, ?] next_state)"
        " { y = Add(x, state)  next_state = Tanh(y) }"
    )
    assert ax.repair(model, "onnxruntime", shapes={"state": [1, 4]}).check.matches
