"""Write a repaired decoder into a folder that works without audionnx."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from audionnx.core.files import PathLike, save_arrays
from audionnx.core.model import save_model
from audionnx.core.report import escape_markdown
from audionnx.core.signature import Arrays, input_specs, output_specs
from audionnx.tools.repair.folder import SCRIPTS, staging

FORMAT, VERSION = "audionnx-repair-decoder", 1
_README = """\
# A decoder for {runtime}

`audionnx repair` wrote this folder from {source}.

{report}

## Run it

{files} `settings.json` says which output refills which cache.
Keep those in `kept` from the first step: later steps do not compute them.

`run_model.py` needs only `pip install numpy {runtime}`. Copy its `Decoder` into your own loop.

```bash
python run_model.py  # checks it against expected.npz, which the original model gave
python run_model.py inputs.npz results.npz
```

In those files, `2/NAME` belongs to step 2, counted from 0, and a plain `NAME` to every step.
"""
_HALVES = "`first_step.onnx` runs the first step, and `model.onnx` all the others."


@dataclass(frozen=True)
class Loop:
    """How to decode. `start` holds the first caches, and `expected` the original's outputs."""

    runtime: str
    state: dict[str, str]
    kept: list[str]
    flag: str
    start: Arrays
    steps: list[Arrays]
    expected: list[Arrays]
    tolerance: float  # as a share of an output's peak


def write_decoder(
    folder: PathLike,
    models: tuple[onnx.ModelProto, onnx.ModelProto],
    loop: Loop,
    source: str,
    report: str,
    doubts: list[str],
) -> Path:
    is_split = models[0] is not models[1]
    files = "first_step.onnx" if is_split else "model.onnx", "model.onnx"
    settings = {"format": FORMAT, "version": VERSION, "runtime": loop.runtime}
    for half, file, model in zip(("first", "later"), files, models, strict=True):
        names = {"inputs": [*input_specs(model)], "outputs": [*output_specs(model)]}
        settings[half] = {"file": file, **names}
    settings["flag"] = {"input": loop.flag, "first": loop.steps[0][loop.flag].tolist()}
    settings |= {"state": loop.state, "kept": loop.kept}
    settings |= {"tolerance": loop.tolerance, "doubts": doubts}
    settings["start"] = {n: [a.shape, a.dtype.name] for n, a in loop.start.items()}
    steps = [{n: a for n, a in step.items() if n != loop.flag} for step in loop.steps]
    steady = {n: a for n, a in steps[0].items() if all(np.array_equal(a, s[n]) for s in steps)}
    if len(steady) == len(steps[0]):  # something has to count the steps
        del steady[min(steady, key=lambda name: steady[name].size)]
    about = _HALVES if is_split else "`model.onnx` runs every step."
    with staging(folder) as staged:
        for file, model in dict(zip(files, models, strict=True)).items():
            save_model(model, staged / file)
        save_arrays(staged / "inputs.npz", steady | _by_step(steps, steady))
        save_arrays(staged / "expected.npz", _by_step(loop.expected, {}))
        (staged / "settings.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
        readme = _README.format(
            runtime=loop.runtime, source=escape_markdown(source), report=report, files=about
        )
        (staged / "README.md").write_text(readme, encoding="utf-8")
        shutil.copyfile(SCRIPTS / "run_decoder.py", staged / "run_model.py")
    return Path(folder).expanduser()


def _by_step(steps: list[Arrays], left_out: Arrays) -> Arrays:
    return {
        f"{at}/{n}": a
        for at, step in enumerate(steps)
        for n, a in step.items()
        if n not in left_out
    }
