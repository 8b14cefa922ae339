"""Other releases of ONNX Runtime, so that "it worked in the old version" can be tested.

A release is installed only when a runtime such as `"onnxruntime==1.18.0"` is asked for. It goes
into the cache, and only child processes see it. See notebook 10.
"""

import csv
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from audionnx.core.assets import pip_command
from audionnx.core.downloads import NETWORK_TIMEOUT_SECONDS
from audionnx.core.errors import DownloadError, InputError
from audionnx.core.files import cache_dir
from audionnx.core.report import progress
from audionnx.core.runtimes import RELEASE

COURSE_RELEASES = ("onnxruntime==1.18.0", "onnxruntime==1.19.2")


def release_folder(release: str) -> Path:
    """Where a release is kept. Wheels suit one Python and one platform, so the name has both."""
    if not isinstance(release, str) or not RELEASE.fullmatch(release):
        raise InputError(f"{release!r} names no release. Write it like 'onnxruntime==1.18.0'.")
    python = f"{sys.implementation.cache_tag}-{sysconfig.get_platform()}"
    return cache_dir() / "runtimes" / f"{release.replace('==', '-')}-{python}"


def install_release(release: str) -> Path:
    """The folder that holds `release`, installed with pip if it is not there yet."""
    folder = release_folder(release)
    if _is_whole(folder, release):
        return folder
    if os.environ.get("AUDIONNX_OFFLINE"):
        raise DownloadError(
            f"{release} is not in the cache, and AUDIONNX_OFFLINE is set. "
            "Unset it and ask again while you are online."
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch,
        progress(f"Installing {release}", 1, "release", at_once=True),
    ):
        partial = Path(scratch) / "packages"
        _pip_install(release, partial)
        if not _is_whole(folder, release):
            shutil.rmtree(folder, ignore_errors=True)
        try:
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():  # else another process finished first
                raise
    return folder


def _is_whole(folder: Path, release: str) -> bool:
    """Cleaners empty old folders, and Python would then import the installed release instead."""
    records = list(folder.glob("*.dist-info/RECORD"))
    lines = [line for record in records for line in record.read_text("utf-8").splitlines()]
    files = [row[0] for row in csv.reader(lines) if row and not row[0].startswith("..")]
    return len(records) >= len(_packages(release)) and all((folder / f).exists() for f in files)


def _packages(release: str) -> list[str]:
    version = tuple(map(int, re.findall(r"\d+", release)))
    return [release, "numpy<2"] if version < (1, 19) else [release]  # built against NumPy 1


def _pip_install(release: str, target: Path) -> None:
    flags = ["--no-deps", "--only-binary=:all:", "--no-compile", "--no-input", "--no-user"]
    flags += ["--retries=1", f"--timeout={NETWORK_TIMEOUT_SECONDS}", "--target", str(target)]
    command = [*pip_command(), "install", *flags, *_packages(release)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if not result.returncode:
        return
    reason = "If you are offline, ask again when you are online"
    if offered := re.search(r"from versions: (\d[^)]*)", result.stderr):
        python = platform.python_version()
        reason = f"It has no wheel for Python {python} on this system. These do: {offered[1]}"
    elif "No space left" in result.stderr:
        reason = "The disk is full"
    raise DownloadError(f"pip could not install {release}. {reason}.")
