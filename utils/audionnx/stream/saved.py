"""Save a stream's state to a file and pick it up later. docs/formats.md has the format."""

import json
import zipfile
import zlib
from pathlib import Path

import numpy as np

from audionnx.errors import InputError
from audionnx.files import PathLike, atomic_write
from audionnx.graph.signature import Arrays

FORMAT, VERSION = "audionnx-stream-state", 1


class Resumable:
    """Gives `save` and `load` to a class that has `snapshot`, `restore` and an `identity`."""

    identity: str  # the kind of stream and its model or settings: a state fits no other

    def snapshot(self) -> Arrays:
        """A copy of everything that the stream remembers."""
        raise NotImplementedError

    def restore(self, snapshot: Arrays) -> None:
        """Go back to a `snapshot`. One that does not fit is refused and changes nothing."""
        raise NotImplementedError

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the state as an .npz file. An existing file is replaced only on request."""
        snapshot = self.snapshot()
        header = {"format": FORMAT, "version": VERSION, "for": self.identity, "names": [*snapshot]}
        with atomic_write(path, overwrite=overwrite) as file:
            np.savez(file, *snapshot.values(), header=json.dumps(header), allow_pickle=False)

    def load(self, path: PathLike) -> None:
        """Continue from a file that `save` wrote."""
        name = Path(path).name
        try:
            with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
                header = json.loads(str(archive["header"]))
                if header["format"] != FORMAT:
                    raise KeyError("format")
                is_newer = header["version"] > VERSION
                names = [] if is_newer else header["names"]
                snapshot = {key: archive[f"arr_{index}"] for index, key in enumerate(names)}
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"{name} is damaged, or is not a saved stream state. Use another copy, or reset()."
            ) from error
        if is_newer:
            raise InputError(f"{name} has the newer format {header['version']}. Upgrade audionnx.")
        if header.get("for") != self.identity:
            raise InputError(
                f"{name} was saved from another model or other settings ({header.get('for')}). "
                f"Load it into a stream like that one; this is {self.identity}."
            )
        self.restore(snapshot)
