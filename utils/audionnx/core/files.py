"""Where audionnx keeps things, and writing that never leaves half a file."""

import os
import tempfile
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import platformdirs

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """A path from the user. Python leaves `~` to the shell, and a notebook has none."""
    return Path(os.path.expanduser(path))


def cache_dir() -> Path:
    """The folder in `AUDIONNX_CACHE`, or the user's cache folder."""
    chosen = os.environ.get("AUDIONNX_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("audionnx")


def course_dir() -> Path:
    """The folder that holds notebooks/ and data/: inside an installed wheel, or the checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "course" if (package / "course").is_dir() else package.parents[1]


def scratch_folder(folder: Path) -> tempfile.TemporaryDirectory[str]:
    """A temporary folder on the disk of `folder`, so that a file moves there in one step."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        return tempfile.TemporaryDirectory(prefix=".audionnx-", dir=nearest)
    except OSError as error:
        problem = f"Cannot write in {nearest} ({error.strerror}). Choose another folder."
        raise type(error)(problem) from None


def check_writable(folder: Path) -> None:
    """Call this before long work whose result goes into `folder`."""
    scratch_folder(folder).cleanup()


@contextmanager
def atomic_write(path: PathLike, *, overwrite: bool = False) -> Iterator[BinaryIO]:
    """Yield a binary file that appears at `path` only if the block finishes."""
    path = as_path(path)

    def refuse_to_replace() -> None:
        if not overwrite and os.path.lexists(path):
            raise FileExistsError(f"{path} exists. Choose another name, or pass overwrite=True.")

    refuse_to_replace()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with partial.open("xb") as file:
            yield file
        refuse_to_replace()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save_arrays(path: PathLike, arrays: Mapping[str, np.ndarray], overwrite: bool = False) -> None:
    """An .npz file. `np.savez` takes names as keywords, so it cannot store one called `file`."""
    with atomic_write(path, overwrite=overwrite) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array, False)
