"""Write a repaired model into a folder that works without audionnx."""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx

from audionnx.core import decoding
from audionnx.core.files import PathLike, as_path, check_writable, save_arrays, scratch_folder
from audionnx.core.model import save_model
from audionnx.core.report import escape_markdown
from audionnx.core.signature import Arrays, input_specs, output_specs
from audionnx.tools.ports.vectors import Vectors
from audionnx.tools.repair.waveform import Waveform

FORMAT, VERSION = "audionnx-repair", 1
FILES = ("model.onnx", "README.md", "run_model.py", "settings.json", "inputs.npz", "vectors.json")
OPTIONAL_FILES = ("decoding.py", "first_step.onnx", "expected.npz")
SCRIPTS = Path(__file__).with_name("scripts")
_README = """\
# A model for {runtime}

`audionnx repair` wrote this folder from {source}.

{report}

## Run it

`run_model.py` needs only `pip install {packages}`.

```bash
python run_model.py  # {self_test}
python run_model.py {example} results.npz
```

{how} The results hold each output under its name, with the chunks along a new first axis.
`settings.json` says which output refills which state input.
"""
_ABOUT_ARRAYS = (
    "An `.npz` holds an array for each input, as `inputs.npz` does. Leave the state out, and put "
    "the chunks of a stream along a new first axis."
)


@dataclass(frozen=True)
class Script:
    """What `run_model.py` needs. `example` is one call from fresh state, for the original.

    While anything is `unknown`, the script takes arrays but no recording.
    """

    runtime: str
    state: dict[str, str]
    example: Arrays
    waveform: Waveform | None
    vectors: Vectors | None
    cautions: list[str]
    unknown: list[str]


def check_destination(folder: PathLike) -> Path:
    """Refuse a folder that cannot be written, or in which a file would be replaced."""
    folder = as_path(folder)
    if os.path.lexists(folder) and not folder.is_dir():
        raise FileExistsError(f"{folder} exists, and is not a folder. Choose another name.")
    _refuse_to_replace(folder, FILES + OPTIONAL_FILES)
    check_writable(folder)
    return folder


def _refuse_to_replace(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if os.path.lexists(folder / name):
            raise FileExistsError(f"{folder / name} exists. Choose another folder.")


@contextlib.contextmanager
def staging(folder: PathLike) -> Iterator[Path]:
    """Somewhere to write first, so that a failure leaves no half of a file or of a folder."""
    folder = check_destination(folder)
    with scratch_folder(folder) as scratch:
        yield Path(scratch)
        names = os.listdir(scratch)
        _refuse_to_replace(folder, names)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            for name in names:
                Path(scratch, name).rename(folder / name)
        except BaseException:  # Ctrl-C too
            for name in set(names) - set(os.listdir(scratch)):
                (folder / name).unlink()
            raise


def write_folder(
    folder: PathLike,
    model: onnx.ModelProto,
    script: Script,
    source: str,
    report: str,
    doubts: list[str],
) -> Path:
    """`report` is Markdown for the README. The script prints the `doubts` at every run."""
    settings = {
        "format": FORMAT,
        "version": VERSION,
        "runtime": script.runtime,
        "inputs": list(input_specs(model)),
        "outputs": list(output_specs(model)),
        "state": script.state,
        "waveform": script.waveform and dataclasses.asdict(script.waveform),
        "doubts": doubts,
        "cautions": script.cautions,
        "unknown": script.unknown,
    }
    with staging(folder) as staged:
        save_model(model, staged / "model.onnx")
        save_arrays(staged / "inputs.npz", script.example)
        if script.vectors:
            script.vectors.save(staged / "vectors.json")
        (staged / "settings.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
        (staged / "README.md").write_text(_readme(script, source, report), encoding="utf-8")
        shutil.copyfile(SCRIPTS / "run_model.py", staged / "run_model.py")
        if script.waveform:
            shutil.copyfile(decoding.__file__, staged / "decoding.py")
    return as_path(folder)


def _readme(script: Script, source: str, report: str) -> str:
    takes_audio = script.waveform and not script.unknown
    self_test = "checks it against vectors.json, which the original model gave"
    return _README.format(
        runtime=script.runtime,
        source=escape_markdown(source),
        report=report,
        packages=f"numpy {script.runtime} av soxr" if takes_audio else f"numpy {script.runtime}",
        self_test=self_test if script.vectors else "only runs it: there is nothing to compare with",
        example="speech.wav" if takes_audio else "features.npz",
        how="It reads any usual audio format." if takes_audio else _ABOUT_ARRAYS,
    )
