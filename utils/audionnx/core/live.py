"""What every live stream shares: one thread at a time, no copies, and state that can be saved."""

import json
import threading
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NoReturn

import numpy as np

from audionnx.core.errors import InputError
from audionnx.core.files import PathLike, as_path, atomic_write
from audionnx.core.signature import Arrays


class OneCaller:
    """A `with` block that refuses a second thread. Waiting would only shuffle two recordings."""

    def __init__(self, what: str) -> None:
        self._what, self.lock = what, threading.RLock()

    def __enter__(self) -> None:
        if not self.lock.acquire(False):
            raise self.refusal()

    def refusal(self) -> InputError:
        return InputError(
            f"Two threads called this {self._what} at once, and it holds one stream's state.",
            advice="Give each thread its own, or serve them all from a StreamPool.",
        )

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return OneCaller, (self._what,)  # a lock cannot be pickled


class NoCopies:
    """A copy of a live stream would share its buffers, so that each spoiled the other's state."""

    instead_of_a_copy = "Make another, and give it this one's state with restore(snapshot())."

    def __copy__(self, *_: object) -> NoReturn:
        raise InputError(
            f"A {type(self).__name__} cannot be copied.", advice=self.instead_of_a_copy
        )

    __deepcopy__ = __copy__


FORMAT, VERSION = "audionnx-stream-state", 1


class Resumable(NoCopies):
    """Gives `save` and `load` to a class that has `snapshot`, `restore` and an `identity`."""

    identity: str  # the kind of stream and its model or settings: a state fits no other
    origin: str | None = None  # of a model that audionnx prepared: the same in every release
    pairs: Mapping[str, str] = MappingProxyType({})  # which output refills which input

    def snapshot(self) -> Arrays:
        """A copy of everything that the stream remembers."""
        raise NotImplementedError

    def restore(self, snapshot: Arrays) -> None:
        """Go back to a `snapshot`. One that does not fit is refused and changes nothing."""
        raise NotImplementedError

    def constant_hashes(self) -> dict[str, str]:
        """Of the constants that a saved state belongs with."""
        return {}

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the state as an .npz file. An existing file is replaced only on request."""
        snapshot = self.snapshot()
        header = {"format": FORMAT, "version": VERSION, "for": self.identity, "names": [*snapshot]}
        header |= {"origin": self.origin, "constants": self.constant_hashes()}
        header |= {"state": dict(self.pairs)}
        with atomic_write(path, overwrite=overwrite) as file:
            np.savez(file, *snapshot.values(), header=json.dumps(header), allow_pickle=False)

    def load(self, path: PathLike) -> None:
        """Continue from a file that `save` wrote."""
        name = Path(path).name
        try:
            with as_path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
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
        is_same = header.get("for") == self.identity or (
            self.origin and header.get("origin") == self.origin
        )
        # The first release knew a prepared model only by its hash, which better folding changes.
        is_unknowable = (
            self.origin
            and "origin" not in header
            and str(header.get("for")).startswith(self.identity.rpartition(" ")[0])
        )
        if not is_same and not is_unknowable:
            raise InputError(
                f"{name} was saved from another model or other settings ({header.get('for')}). "
                f"Load it into a stream like that one; this is {self.identity}."
            )
        saved = header.get("constants") or {}
        for constant, digest in self.constant_hashes().items():
            if saved.get(constant, digest) != digest:
                raise InputError(
                    f"{name} was saved with another value of the constant {constant!r}. "
                    "Give this stream the same constants, or reset().",
                    constant,
                )
        if self.pairs and header.get("state") and header["state"] != self.pairs:
            raise InputError(
                f"{name} was saved by a stream that pairs its state otherwise. "
                "Give this stream the same state=, or reset()."
            )
        self.restore(snapshot)
        if not is_same:
            warnings.warn(
                f"{name} fits this model and was loaded. It was saved by audionnx 0.1, which "
                "prepared models differently, so check that it came from the same source file.",
                stacklevel=2,
            )
