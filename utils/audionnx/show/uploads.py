"""Let the reader choose a recording, by path or by upload."""

import functools
import os
import tempfile
from pathlib import Path
from typing import Any

from IPython.display import display

from audionnx.core.errors import require
from audionnx.core.files import as_path


def recording(path: str | os.PathLike[str]) -> Path:
    """Show an upload button. Gives the file that was last uploaded with it, or else `path`.

    The upload outlives a second run of the cell, so Run All works on it. To forget it,
    press the button that then appears and run the cell again, or change `path`.

    Args:
        path: The recording to use until one is uploaded.

    Example:
        >>> from audionnx import show
        >>> chosen = show.recording("interview.m4a")  # doctest: +ELLIPSIS
        FileUpload(...)
        >>> chosen.name
        'interview.m4a'
    """
    button, forget, folder = _upload_button(Path(path))
    display(button)
    if not button.value:
        return as_path(path)
    display(forget)
    upload = button.value[-1]
    saved = Path(folder.name) / (Path(upload["name"]).name.strip(".") or "upload")
    saved.write_bytes(upload["content"])
    return saved


@functools.lru_cache(maxsize=1)
def _upload_button(path: Path) -> tuple[Any, Any, tempfile.TemporaryDirectory[str]]:
    widgets = require("ipywidgets", "show")
    button = widgets.FileUpload(description="Your audio")
    forget = widgets.Button(description="Forget the upload")
    forget.on_click(lambda _: setattr(button, "value", ()))
    folder = tempfile.TemporaryDirectory(prefix="audionnx-", ignore_cleanup_errors=True)
    return button, forget, folder
