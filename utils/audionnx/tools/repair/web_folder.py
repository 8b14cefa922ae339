"""What a folder for onnxruntime-web holds in place of Python: a script for Node, and JSON."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from audionnx.core.signature import Arrays
from audionnx.tools.ports.examples import example_path
from audionnx.tools.ports.json_files import encode_tensor, encode_tensors

SCRIPT = Path(__file__).with_name("run_model.mjs")
MODULES = ("model-stream.js", "tensors.js")  # the live page's own
INSTRUCTIONS = """\
`run_model.mjs` needs Node.js 20 or later.

```bash
npm install
node run_model.mjs  # {self_test}
node run_model.mjs {example} results.json
```

A WAV file must be at the model's rate. A JSON file holds a list of calls without their state, as
`inputs.json` does, and a later call may leave out what is the same as in the first. The results are
a list of each call's outputs.

{how}"""
ABOUT_A_PAGE = """\
For a page, copy `model.onnx`, `settings.json`, `model-stream.js` and `tensors.js`. The class
`ModelStream` carries the state, and runs one call at a time."""
ABOUT_A_DECODER = "For a page, copy the script's `decode` into your own loop."


def initial_tensors(arrays: Arrays) -> dict[str, Any]:
    """For settings.json, which a page downloads. So a tensor of zeros goes without its data."""
    return {
        name: encode_tensor(a) if a.any() else {"dtype": a.dtype.name, "shape": a.shape}
        for name, a in arrays.items()
    }


def write_for_node(folder: Path, calls: Sequence[Arrays], expected: Sequence[Arrays]) -> None:
    """`calls` are without their state. Only a merged decoder has `expected` outputs."""
    first, *later = calls
    changes = [{n: a for n, a in c.items() if not np.array_equal(a, first[n])} for c in later]
    _write(folder / "inputs.json", [encode_tensors(call) for call in (first, *changes)])
    if expected:
        _write(folder / "expected.json", [encode_tensors(outputs) for outputs in expected])
    pinned = json.loads((example_path("node") / "package.json").read_bytes())["dependencies"]
    _write(folder / "package.json", {"private": True, "type": "module", "dependencies": pinned})
    for source in (SCRIPT, *(example_path("browser") / name for name in MODULES)):
        shutil.copyfile(source, folder / source.name)


def _write(path: Path, content: object) -> None:
    path.write_text(json.dumps(content) + "\n", encoding="utf-8")
