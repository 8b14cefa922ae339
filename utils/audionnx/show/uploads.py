"""Let the reader bring their own recording or model, by a path or with an upload button."""

import functools
import os
import tempfile
from pathlib import Path
from typing import Any, Literal

from IPython.display import display

from audionnx.core.errors import InputError, require
from audionnx.core.files import as_path

UPLOADS = Path("uploads")
SOUNDS = ".wav .flac .mp3 .ogg .opus .m4a .mp4 .webm .aac .aif .aiff .wma .amr .mkv .mov".split()
SUFFIXES = {"MODEL": [".onnx"], "AUDIO": SOUNDS, "FEEDS": [".npz", ".json"]}
Setting = str | os.PathLike[str] | Literal[False] | None


def recording(path: str | os.PathLike[str]) -> Path:
    """Show an upload button. Gives the file that was last uploaded with it, or else `path`.

    The upload outlives a second run of the cell, so Run All works on it. To forget it,
    press the button that then appears and run the cell again, or change `path`.

    Args:
        path: The recording to use until one is uploaded.

    Example:
        >>> from audionnx import show
        >>> chosen = show.recording("interview.m4a")  # doctest: +ELLIPSIS
        <...UploadButton...>
        >>> chosen.name
        'interview.m4a'
    """
    button, forget, _ = _recording_buttons(Path(path))
    display(button)
    if not button.saved:
        return as_path(path)
    display(forget)
    return Path(button.saved[-1])


@functools.lru_cache(maxsize=1)
def _recording_buttons(path: Path) -> tuple[Any, Any, tempfile.TemporaryDirectory[str]]:
    folder = tempfile.TemporaryDirectory(prefix="audionnx-", ignore_cleanup_errors=True)
    button = _button(Path(folder.name), label="Your audio:")
    forget = require("ipywidgets", "show").Button(description="Forget the upload")
    forget.on_click(lambda _: button.saved.clear())
    return button, forget, folder


def upload_button() -> None:
    """Show a button that saves files in `uploads/`, beside the notebook, for `chosen_files`."""
    display(_button(UPLOADS.resolve(), label="Your files:", multiple=True))


def chosen_files(model: Setting, audio: Setting, feeds: Setting) -> list[Path | None]:
    """The model, recording and feeds to use, each printed: the path given, or else the upload.

    Uploads belong together, so none is used once `model` is a path. `False` leaves one out.
    """
    uploads, chosen = sorted(UPLOADS.glob("*")), []
    for (name, suffixes), setting in zip(SUFFIXES.items(), (model, audio, feeds), strict=True):
        of_this_kind = [path for path in uploads if path.suffix.lower() in suffixes]
        offered = of_this_kind if model is None and setting is None else []
        if len(offered) > 1:
            raise InputError(f"Set {name} to one of these: {[*map(str, offered)]}")
        path = as_path(setting) if setting else next(iter(offered), None)
        unused = [p.name for p in of_this_kind if not path or path.resolve() != p.resolve()]
        print(f"{name}: {path.name if path else 'none'}" + (f" (not {unused})" if unused else ""))
        chosen.append(path)
    others = [path.name for path in uploads if path.suffix.lower() not in SOUNDS]
    if others and model is None and chosen[0] is None:
        raise InputError(f"No .onnx file is among the uploads {others}. Upload it, or set MODEL.")
    return chosen


def _button(folder: Path, **traits: Any) -> Any:
    require("anywidget", "show")
    from audionnx.show.button import UploadButton

    return UploadButton(folder, **traits)
