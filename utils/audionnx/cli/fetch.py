"""Download and verify everything that the notebooks use, so that they run offline."""

import argparse
import filecmp
import functools
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import audionnx as ax
from audionnx.core.assets import manifest, model_path
from audionnx.core.errors import DownloadError
from audionnx.core.files import as_path, atomic_write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", help="only these files of the manifest")
    parser.add_argument("--to", type=as_path, metavar="DIR", help="also copy the models here")
    parser.add_argument(
        "--allow-missing", action="store_true", help="exit with 0 even if some cannot be had"
    )


def execute(options: argparse.Namespace) -> int:
    from audionnx.core.releases import COURSE_RELEASES, install_release

    names = options.names or [name for name, asset in manifest().items() if asset.in_course]
    steps: list[Callable[[], Path]] = [functools.partial(_get, n, options.to) for n in names]
    if not options.names:
        steps += [functools.partial(install_release, release) for release in COURSE_RELEASES]
        if shutil.which("node"):
            steps.append(ax.install_node_port)
        else:
            print("Node.js is not installed, so chapter 24 will not run.")
        if shutil.which("cargo"):
            steps.append(ax.build_rust_port)
        else:
            print("Rust is not installed, so chapter 23 will not run.")
    missing = 0
    for step in steps:
        try:
            print(step(), flush=True)
        except DownloadError as error:
            print(error, file=sys.stderr)
            missing += 1
    return int(missing > 0 and not options.allow_missing)


def _get(name: str, folder: Path | None) -> Path:
    cached = model_path(name)
    if folder is None:
        return cached
    copy = folder / cached.name
    if not copy.exists() or not filecmp.cmp(cached, copy, shallow=False):
        with atomic_write(copy) as file:  # it refuses to replace another file
            file.write(cached.read_bytes())
    return copy
