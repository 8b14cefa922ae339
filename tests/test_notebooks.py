"""Each notebook keeps the course's shape, and its snippet is the file in snippets/."""

import ast
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import nbformat
import pytest

from audionnx.core.assets import manifest
from audionnx.show.optional import SKIPPED
from execute_notebooks import copy_in_snippets
from exercise_checks import solution_code
from helpers import ROOT, fetched

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
OWN_SCOPE = ast.FunctionDef | ast.ClassDef | ast.Lambda | ast.GeneratorExp
OWN_SCOPE |= ast.ListComp | ast.SetComp | ast.DictComp
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def tagged(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]


@each_notebook
def test_the_snippet_is_its_file_and_is_listed_and_tested(path):
    notebook = nbformat.read(path, 4)
    stored = [cell.source for cell in notebook.cells]
    copy_in_snippets(notebook)
    assert [cell.source for cell in notebook.cells] == stored, "run execute_notebooks.py --snippets"
    index = (ROOT / "snippets" / "README.md").read_text(encoding="utf-8")
    tests = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("tests/snippets/*.py"))
    assert tagged(notebook, "snippet")
    for name in {cell.metadata.snippet for cell in tagged(notebook, "snippet")}:
        assert re.search(rf"\({name}\).*\(../notebooks/{path.name}\)", index)
        assert not name.endswith(".py") or f'snippet("{name.removesuffix(".py")}")' in tests


def test_readers_meet_only_the_two_public_paths():
    patterns = ["README.md", "notebooks/*.*", "snippets/*.*", "docs/*.md", "utils/site/*.md"]
    patterns += ["examples/*/*.py", "examples/**/README.md"]
    inner = [
        r"(?:from|import|automodule::) audionnx\.(?!show\b(?!\.))[\w.]+",
        r"from audionnx import [\w, ]*\b(?:core|graph|verify|tools|cli)\b",
        r"\b(?:audionnx|ax)\.(?:core|graph|verify|tools|cli|show\.\w+)\.\w+",
    ]
    paths = {path for pattern in patterns for path in ROOT.glob(pattern) if path.is_file()}
    for path in paths - {ROOT / "docs" / "contributing.md"}:
        assert not re.findall("|".join(inner), path.read_text(encoding="utf-8")), path


@each_notebook
def test_telemetry_is_off_before_a_runtime_is_imported(path):
    notebook = nbformat.read(path, 4)
    assert notebook.cells[1].source.startswith("import audionnx")
    code = "\n".join(cell.source for cell in tagged(notebook, "snippet"))
    for runtime, variable in (("onnxruntime", "ORT_DISABLE"), ("openvino", "OPENVINO_TELEMETRY")):
        if found := re.search(rf"(import|from) (\w+, )*{runtime}\b", code):
            assert variable in code[: found.start()]


@each_notebook
def test_shape(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    first = notebook.cells[0].source
    assert first.startswith(f"# {path.name[:2]} · ")
    assert all(part in first for part in ("You will be able to", "**Time:**", "**Before this:**"))
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    headings = re.findall(r"^## (.*)", prose, re.MULTILINE)
    assert headings[-4:] == ["Exercises", "Key points", "Copy this", "Sources"]
    solutions = tagged(notebook, "solution")
    assert 2 <= len(solutions) <= (7 if "capstone" in path.name else 3)
    assert not tagged(notebook, "raises-exception")  # that passes when nothing is raised
    assert not tagged(notebook, "nbval-skip")


@each_notebook
def test_each_exercise_has_an_empty_answer_a_check_and_a_discreet_solution(path):
    notebook, parts = nbformat.read(path, 4), ["answer", "check", "solution"]
    order = [t for cell in notebook.cells for t in cell.metadata.get("tags", []) if t in parts]
    assert order == parts * len(tagged(notebook, "solution"))
    assert all("= None" in cell.source for cell in tagged(notebook, "answer"))
    assert all("show.check(" in cell.source for cell in tagged(notebook, "check"))
    for cell in tagged(notebook, "solution"):  # Run All never runs Markdown
        assert cell.cell_type == "markdown"
        assert re.fullmatch(
            r"<details>\n<summary>Solution</summary>\n\n.*</details>", cell.source, re.S
        )
        ast.parse(solution_code(cell.source))


@each_notebook
def test_no_cell_changes_a_name_that_it_takes_from_an_earlier_cell(path):
    """Such a cell gives another result when it is run twice."""
    for cell in (cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"):
        assert not rebound(cell.source), cell.source


def rebound(code):
    """The names that a cell's top level reads, and only then sets."""
    read, found, own = set(), set(), set()

    def visit(node):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            read.update({node.id} - own)
        elif isinstance(node, ast.Name):
            (found if node.id in read else own).add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.update({node.target.id} - own)
        elif isinstance(node, ast.Assign | ast.NamedExpr | ast.For):
            first = node.iter if isinstance(node, ast.For) else node.value
            for child in (first, *(c for c in ast.iter_child_nodes(node) if c is not first)):
                visit(child)
        elif not isinstance(node, OWN_SCOPE):
            for child in ast.iter_child_nodes(node):
                visit(child)

    visit(ast.parse(code))
    return found


def test_rebinding_is_noticed():
    assert rebound("audio = audio[:100]\ncalls += 1") == {"audio", "calls"}
    assert not rebound("state = 0\nfor chunk in chunks:\n    state = step(chunk, state)")


@each_notebook
def test_it_has_a_diagram_and_its_pictures_have_words(path):
    notebook = nbformat.read(path, 4)
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    diagrams = re.findall(r"!\[(.*?)\]\((diagrams/\w+\.svg)\)", prose)
    assert diagrams
    for alt, file in diagrams:
        assert len(alt.split()) >= 8
        ElementTree.parse(path.parent / file)
    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])]
    assert all(re.match(r"Plot: \S", data["text/plain"]) for data in shown if "image/png" in data)


@each_notebook
def test_prose_uses_the_fields_words_and_ends_with_sources(path):
    cells = nbformat.read(path, 4).cells
    private = r"\b(?:makers?|mend(?:s|ed)?|(?<!\.)slips?|deaf|open length)\b"
    assert not re.findall(private, "\n".join(cell.source for cell in cells), re.IGNORECASE)
    assert len(set(re.findall(r"\]\((https://\S+?)\)", cells[-1].source))) >= 2


def test_without_github_tract_or_openvino_only_their_cells_are_lost(tmp_path):
    for runtime in ("tract", "openvino"):
        (tmp_path / f"{runtime}.py").write_text(f"raise ModuleNotFoundError(name={runtime!r})")
    for asset in manifest().values():
        if asset.wheel and asset.file.startswith("silero"):
            shutil.copy(fetched(asset.file), tmp_path / asset.file)
    env = {name: value for name, value in os.environ.items() if name != "AUDIONNX_REQUIRE_ALL"}
    env |= dict.fromkeys(["AUDIONNX_MODELS", "AUDIONNX_CACHE"], str(tmp_path))
    env |= {"AUDIONNX_OFFLINE": "1", "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT / 'utils'}"}
    paths = [path for path in NOTEBOOKS if path.name[:2] in ("04", "07", "09")]
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", *paths]
    command += ["--nbval-sanitize-with=tests/nbval.cfg", f"--junit-xml={tmp_path / 'results.xml'}"]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    cells = ElementTree.parse(tmp_path / "results.xml").findall(".//testcase")
    for path in paths:
        skips = [cell.find("skipped") for cell in cells if path.stem in cell.get("classname")]
        reasons = [skip.get("message") for skip in skips if skip is not None]
        assert 0 < len(reasons) < len(skips)
        assert all(reason.startswith(SKIPPED) for reason in reasons)


@each_notebook
def test_committed_outputs_are_complete_and_clean(path):
    notebook, text = nbformat.read(path, 4), path.read_text(encoding="utf-8")
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert max(cell.source.count("\n") for cell in code) < 40
    outputs = [output for cell in code for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    assert set(notebook.metadata) == {"kernelspec", "language_info"}
    assert path.stat().st_size < 1_500_000
    assert not re.findall(r"(?<![\w./+])/(?:home|Users|root|work|tmp|opt)/[\w.]", text)


@each_notebook
def test_index_lists_it_with_its_minutes(path):
    minutes = re.search(r"\*\*Time:\*\* (\d+) minutes", path.read_text(encoding="utf-8"))[1]
    index = (ROOT / "notebooks" / "README.md").read_text(encoding="utf-8")
    assert re.search(rf"\({path.name}\).*\| {minutes} \|", index)
