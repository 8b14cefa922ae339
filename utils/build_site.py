"""Build the static site from the committed notebooks and docs, with warnings as errors.

python utils/build_site.py [FOLDER]      the default is build/site
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path
from urllib.parse import unquote

import nbformat
from myst_parser.mdit_to_docutils.base import default_slugify
from sphinx.cmd.build import build_main

ROOT = Path(__file__).resolve().parents[1]

CONTENTS = """
```{toctree}
:hidden:
:caption: Notebooks
:glob:
notebooks/README
notebooks/[0-9]*
```

```{toctree}
:hidden:
:caption: Look-up pages
:glob:
docs/*
reference
snippets/README
data/README
```
"""


def with_site_anchors(markdown: str) -> str:
    """Links into a notebook use JupyterLab's anchors, which keep their case and punctuation."""
    link = r"(\]\((?:[^)\s]*\.ipynb)?#)([^)\s]+)"
    return re.sub(link, lambda m: m[1] + default_slugify(unquote(m[2])), markdown)


def stage(folder: Path) -> None:
    """Copy the sources with their relative links intact, and add what only the site has."""
    skipped = shutil.ignore_patterns(".*", "__pycache__", "node_modules", "target")
    for name in ("notebooks", "snippets", "examples", "docs", "data", "benchmarks"):
        shutil.copytree(ROOT / name, folder / name, ignore=skipped)
    shutil.copytree(ROOT / "utils" / "site", folder, dirs_exist_ok=True, ignore=skipped)
    shutil.copy(ROOT / "LICENSE", folder)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    (folder / "index.md").write_text(readme + CONTENTS, encoding="utf-8")
    for path in (folder / "docs").glob("*.md"):
        path.write_text(with_site_anchors(path.read_text(encoding="utf-8")), encoding="utf-8")
    for path in (folder / "notebooks").glob("*.ipynb"):
        notebook = nbformat.read(path, as_version=4)
        for cell in (cell for cell in notebook.cells if cell.cell_type == "markdown"):
            cell.source = with_site_anchors(cell.source)
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
            # Netron's frame points at a server that ended with its kernel.
            cell.outputs = [o for o in cell.outputs if "<iframe" not in str(o.get("data", ""))]
        nbformat.write(notebook, path)


def main(target: Path) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "source"
        stage(source)
        flags = ["--fail-on-warning", "--quiet", "--doctree-dir", str(Path(scratch) / "doctrees")]
        return build_main([*flags, str(source), str(target)])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "build" / "site"))
