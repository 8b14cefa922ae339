"""Build the static site from the committed notebooks and docs, with warnings as errors.

python utils/build_site.py [FOLDER]         the default is build/site
python utils/build_site.py --check-links    try every link that leads out of the project
"""

import json
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import unquote

import nbformat
from docutils.nodes import make_id
from myst_parser.mdit_to_docutils.base import default_slugify
from sphinx.cmd.build import build_main

from audionnx.tools.explain import Cause, known_errors

ROOT = Path(__file__).resolve().parents[1]

GET_THE_COURSE = """**To run the course,** <a href="audionnx.zip" download>download it</a>,
unzip it, and give the commands below in its folder."""
ERROR_BOX = """<div id="error-box">
<label for="error-message">Paste your whole error message. It stays in your browser.</label>
<textarea id="error-message" rows="3" spellcheck="false"></textarea>
<div id="error-answers" aria-live="polite"></div>
</div>"""
DOWNLOAD = """<a href="{name}" download>Download this notebook</a>. To run it, you need
<a href="../index.html">the rest of the course</a>."""


def contents() -> str:
    """The side bar: the parts of the notebooks' index, and then the look-up pages."""
    index = (ROOT / "notebooks" / "README.md").read_text(encoding="utf-8")
    parts = {"The course": ["notebooks/README"]}
    for title, notebook in re.findall(r"^\| (?:\*\*(.*?)\*\*|\[.*?\]\((\w+)\.ipynb)", index, re.M):
        if title:
            parts[title] = []
        else:
            parts[list(parts)[-1]].append(f"notebooks/{notebook}")
    parts["Look-up pages"] = ["docs/*", "reference", "snippets/README", "examples/*/README"]
    parts["Look-up pages"] += ["data/README", "CHANGELOG"]
    tree = "\n```{{toctree}}\n:hidden:\n:glob:\n:caption: {}\n{}\n```\n"
    return "".join(tree.format(title, "\n".join(pages)) for title, pages in parts.items())


def errors_script() -> str:
    """The table of errors, for explain.js."""

    def with_url(one: Cause) -> dict[str, object]:
        anchor = make_id(one.section.replace("`", ""))
        return vars(one) | {"url": f"notebooks/{one.notebook.stem}.html#{anchor}"}

    errors = [vars(error) | {"causes": [*map(with_url, error.causes)]} for error in known_errors()]
    return f"window.KNOWN_ERRORS = {json.dumps(errors)};\n"


def with_site_anchors(markdown: str) -> str:
    """Links into a notebook use JupyterLab's anchors, which keep their case and punctuation."""
    link = r"(\]\((?:[^)\s]*\.ipynb)?#)((?:[^()\s]|\([^()\s]*\))+)"
    return re.sub(link, lambda m: m[1] + default_slugify(unquote(m[2])), markdown)


def with_live_page(markdown: str) -> str:
    """Sphinx would offer the page's HTML as a download. On the site, the link opens it."""
    link = r"\[([^\]]*)\]\(([./]*examples/browser/index\.html)\)"
    return re.sub(link, r'<a href="\2">\1</a>', markdown)


def stage(folder: Path) -> None:
    """Copy the sources with their relative links intact, and add what only the site has."""
    skipped = shutil.ignore_patterns(".*", "__pycache__", "node_modules", "target")
    for name in ("notebooks", "snippets", "examples", "docs", "data", "benchmarks"):
        shutil.copytree(ROOT / name, folder / name, ignore=skipped)
    shutil.copytree(ROOT / "utils" / "site", folder, dirs_exist_ok=True, ignore=skipped)
    for name in ("LICENSE", "CHANGELOG.md"):
        shutil.copy(ROOT / name, folder)
    (folder / "_static" / "known_errors.js").write_text(errors_script(), encoding="utf-8")
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    (folder / "index.md").write_text(readme + contents(), encoding="utf-8")
    for path in folder.rglob("*.md"):
        text = with_live_page(with_site_anchors(path.read_text(encoding="utf-8")))
        text = text.replace("<!-- on the site: where to get the course -->", GET_THE_COURSE)
        text = text.replace("<!-- on the site: the error box -->", ERROR_BOX)
        path.write_text(text, encoding="utf-8")
    for path in (folder / "notebooks").glob("*.ipynb"):
        notebook = nbformat.read(path, as_version=4)
        for cell in (cell for cell in notebook.cells if cell.cell_type == "markdown"):
            cell.source = with_live_page(with_site_anchors(cell.source))
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
            # Netron's frame points at a server that ended with its kernel.
            cell.outputs = [o for o in cell.outputs if "<iframe" not in str(o.get("data", ""))]
            plots = [o.data["text/plain"] for o in cell.outputs if "image/png" in o.get("data", {})]
            cell.metadata.mystnb = {"image": {"alt": " ".join(plots)}}
        notebook.cells[0].source += "\n\n" + DOWNLOAD.format(name=path.name)
        nbformat.write(notebook, path)


def add_downloads(target: Path) -> None:
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        shutil.copy(path, target / "notebooks")
    archive = ["git", "archive", "--prefix=audionnx/", "-o", target.resolve() / "audionnx.zip"]
    subprocess.run([*map(str, archive), "HEAD"], cwd=ROOT, check=True)


def build(target: Path, builder: str) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "source"
        stage(source)
        flags = ["--fail-on-warning", "--quiet", "--doctree-dir", str(Path(scratch) / "doctrees")]
        return build_main([*flags, "--builder", builder, str(source), str(target)])


def main(target: Path) -> int:
    if code := build(target, "html"):
        return code
    add_downloads(target)
    live_page = runpy.run_path(str(ROOT / "examples" / "browser" / "serve.py"))
    live_page["build"](target / "examples" / "browser")
    return 0


if __name__ == "__main__":
    if sys.argv[1:] == ["--check-links"]:
        sys.exit(build(ROOT / "build" / "links", "linkcheck"))
    sys.exit(main(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "build" / "site"))
