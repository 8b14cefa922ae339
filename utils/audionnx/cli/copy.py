"""Write the notebooks, and all that they use or link to, to a folder. No file is overwritten."""

import argparse
import json
import logging
from pathlib import Path
from typing import Any

from audionnx.core.files import as_path, atomic_write, course_dir

logger = logging.getLogger(__name__)

PARTS = ("notebooks", "snippets", "examples", "data", "docs")
BUILD_FOLDERS = ("node_modules", "target", "obj")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=as_path, metavar="DIR")
    parser.add_argument("--no-solutions", action="store_true", help="leave out the solutions")


def execute(options: argparse.Namespace) -> int:
    written, kept = copy_course(options.folder, solutions=not options.no_solutions)
    print(f"Wrote {written} files to {options.folder}, and left {kept} that were there already.")
    if options.no_solutions and (solved := _with_solutions(options.folder)):
        print(
            f"The solutions are still there in {len(solved)} notebooks from an earlier copy, such "
            f"as {solved[0].name}, because nothing is overwritten. Copy to a new folder instead."
        )
    return 0


def copy_course(folder: Path, *, solutions: bool = True) -> tuple[int, int]:
    """Copy what `folder` lacks. Returns how many files were written, and how many were kept."""
    root, written, kept = course_dir(), 0, 0
    sources = [p for part in PARTS for p in (root / part).rglob("*")]
    for source in sorted(filter(Path.is_file, sources)):
        relative = source.relative_to(root)
        if any(part.startswith((".", "__")) or part in BUILD_FOLDERS for part in relative.parts):
            continue
        if relative.is_relative_to("examples/csharp/bin"):  # Rust's src/bin holds sources
            continue
        content = source.read_bytes()
        if source.suffix == ".ipynb" and not solutions:
            content = _without_solutions(content)
        target = folder / relative
        if target.exists() or target.is_symlink():
            kept += 1
            continue
        with atomic_write(target) as file:
            file.write(content)
        written += 1
    return written, kept


def _without_solutions(content: bytes) -> bytes:
    """Each exercise keeps its empty answer and its check."""
    notebook = json.loads(content)
    notebook["cells"] = [cell for cell in notebook["cells"] if not _is_solution(cell)]
    return f"{json.dumps(notebook, indent=1, ensure_ascii=False)}\n".encode()


def _with_solutions(folder: Path) -> list[Path]:
    found = []
    for path in sorted(folder.glob("notebooks/*.ipynb")):
        try:  # a learner's file may be anything by now
            if any(map(_is_solution, json.loads(path.read_bytes())["cells"])):
                found.append(path)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            logger.warning("%s could not be checked for solutions: %r", path, error)
    return found


def _is_solution(cell: dict[str, Any]) -> bool:
    return "solution" in cell["metadata"].get("tags", [])
