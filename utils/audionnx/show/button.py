"""An upload button that saves to a folder, and always says what became of a file."""

import filecmp
import tempfile
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from audionnx.core.files import atomic_write


class UploadButton(anywidget.AnyWidget):
    """`saved` lists the files that arrived. None replaces a different file of the same name."""

    _esm = Path(__file__).with_suffix(".js")
    label = traitlets.Unicode().tag(sync=True)
    multiple = traitlets.Bool().tag(sync=True)
    limit = traitlets.Int(2_000_000_000).tag(sync=True)  # bytes

    def __init__(self, folder: Path, **traits: Any) -> None:
        super().__init__(**traits)
        self.folder, self.saved = folder, list[Path]()
        self._scratch = tempfile.TemporaryDirectory(prefix="audionnx-", ignore_cleanup_errors=True)
        self.on_msg(lambda _, piece, buffers: self.send({"outcome": self.take(piece, buffers[0])}))

    def take(self, piece: dict[str, Any], content: bytes) -> str:
        """Store one piece. Gives what became of the file, or nothing while more is to come."""
        arriving = Path(self._scratch.name) / "arriving"
        path = self.folder / (Path(piece["name"]).name.strip(".") or "upload")
        try:
            with arriving.open("ab" if piece["start"] else "wb") as file:
                file.write(content)
            if not piece["last"]:
                return ""
            if not path.exists():
                with atomic_write(path) as file:
                    file.write(arriving.read_bytes())
            elif not filecmp.cmp(path, arriving, shallow=False):
                return f"NOT saved: another {path.name} was uploaded before. Rename one of them."
        except OSError as error:
            return f"NOT saved: {error}"
        self.saved.append(path)
        return f"Saved {path.name}."
