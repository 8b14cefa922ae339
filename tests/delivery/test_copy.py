import nbformat

from audionnx import cli
from helpers import ROOT

FIRST = "notebooks/02_load_and_inspect.ipynb"


def test_it_writes_every_notebook_with_its_data(tmp_path):
    assert cli.main(["copy", str(tmp_path / "new" / "course")]) == 0
    for source in [*ROOT.glob("notebooks/*.ipynb"), ROOT / "data" / "speech.flac"]:
        copied = tmp_path / "new" / "course" / source.relative_to(ROOT)
        assert copied.read_bytes() == source.read_bytes()


def test_it_keeps_a_learners_work_and_restores_what_is_missing(tmp_path, capsys):
    cli.main(["copy", str(tmp_path)])
    (tmp_path / FIRST).write_text("my answers")
    (tmp_path / "data" / "speech.flac").unlink()
    assert cli.main(["copy", str(tmp_path)]) == 0
    assert (tmp_path / FIRST).read_text() == "my answers"
    assert "Wrote 1 files" in capsys.readouterr().out.splitlines()[-1]


def test_without_solutions_only_the_solutions_go(tmp_path, capsys):
    cli.main(["copy", str(tmp_path), "--no-solutions"])
    assert "still there" not in capsys.readouterr().out
    for path in ROOT.glob("notebooks/*.ipynb"):
        copied = nbformat.read(tmp_path / "notebooks" / path.name, 4)
        nbformat.validate(copied)
        cells = nbformat.read(path, 4).cells
        assert copied.cells == [c for c in cells if "solution" not in c.metadata.get("tags", [])]
        assert len(copied.cells) < len(cells)


def test_it_says_when_an_earlier_copy_still_has_its_solutions(tmp_path, capsys, caplog):
    cli.main(["copy", str(tmp_path)])
    before = (tmp_path / FIRST).read_bytes()
    (tmp_path / "notebooks" / "00_notes.ipynb").write_text("not a notebook")
    assert cli.main(["copy", str(tmp_path), "--no-solutions"]) == 0
    count = len(list(ROOT.glob("notebooks/*.ipynb")))
    assert f"solutions are still there in {count} notebooks" in capsys.readouterr().out
    assert "00_notes.ipynb could not be checked" in caplog.text
    assert (tmp_path / FIRST).read_bytes() == before


def test_a_file_in_the_way_is_reported_and_kept(tmp_path, capsys):
    (tmp_path / "taken").write_text("mine")
    assert cli.main(["copy", str(tmp_path / "taken")]) == 2
    assert "taken" in capsys.readouterr().err
    assert (tmp_path / "taken").read_text() == "mine"


def test_a_tilde_is_the_home_folder_even_where_no_shell_expands_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    assert cli.main(["copy", "~/course"]) == 0
    assert (tmp_path / "home" / "course" / FIRST).is_file()
    assert not (tmp_path / "~").exists()
