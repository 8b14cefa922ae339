"""Re-execute notebooks in place and keep only the metadata that readers need.

Arguments are the starts of notebook names, such as `03`. With none, every notebook runs.
`--snippets` only copies the files of snippets/ into their cells, and runs nothing.
"""

import os
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from audionnx.core.files import atomic_write

NOTEBOOKS = Path(__file__).resolve().parents[1] / "notebooks"
SNIPPETS = NOTEBOOKS.parent / "snippets"
WIDGET = "application/vnd.jupyter.widget-view+json"
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python", "pygments_lexer": "ipython3"},
}


def copy_in_snippets(notebook: nbformat.NotebookNode) -> None:
    """Fill the cells that name a file. Its docstring is left out, and `# %%` starts a new cell."""
    named = [cell for cell in notebook.cells if "snippet" in cell.metadata]
    for name in {cell.metadata.snippet for cell in named}:
        _, _, code = (SNIPPETS / name).read_text(encoding="utf-8").split('"""', 2)
        cells = [cell for cell in named if cell.metadata.snippet == name]
        for cell, part in zip(cells, code.split("\n# %%\n"), strict=True):
            cell.source = part.strip()


def clean(notebook: nbformat.NotebookNode) -> None:
    notebook.metadata = nbformat.from_dict(METADATA)
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", [])
        kept = {key: cell.metadata[key] for key in ("snippet", "tags") if cell.metadata.get(key)}
        cell.metadata = nbformat.from_dict(kept)
        if "nbval-ignore-output" in tags:
            # Without its kernel, a saved widget shows only an error or its repr.
            cell.outputs = [out for out in cell.outputs if WIDGET not in out.get("data", {})]


def execute(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    copy_in_snippets(notebook)
    client = NotebookClient(  # the first cell of notebook 23 may have to compile tract
        notebook, kernel_name="python3", timeout=1800, coalesce_streams=True, record_timing=False
    )
    client.execute(cwd=str(path.parent))
    clean(notebook)
    save(notebook, path)


def save(notebook: nbformat.NotebookNode, path: Path) -> None:
    with atomic_write(path, overwrite=True) as file:
        file.write(f"{nbformat.writes(notebook)}\n".encode())


def refresh_snippets() -> None:
    for path in NOTEBOOKS.glob("*.ipynb"):
        notebook = nbformat.read(path, as_version=4)
        copy_in_snippets(notebook)
        save(notebook, path)


def main(starts: list[str]) -> None:
    os.environ["AUDIONNX_NO_PROGRESS"] = "1"
    os.environ["AUDIONNX_REQUIRE_ALL"] = "1"  # so that no skipped cell replaces a stored output
    for start in starts or [""]:
        paths = sorted(NOTEBOOKS.glob(f"{Path(start).stem}*.ipynb"))
        if not paths:
            sys.exit(f"No notebook's name starts with {start!r}.")
        for path in paths:
            began = time.perf_counter()
            try:
                execute(path)
            except CellExecutionError as error:
                if error.ename != "DownloadError":
                    raise
                print(f"{path.name} is skipped: {error.evalue}")
                continue
            print(f"{path.name}: {time.perf_counter() - began:.0f} s", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["--snippets"]:
        refresh_snippets()
    else:
        main(sys.argv[1:])
