"""Read feeds that another program saved: an .npz file, or JSON that any language can write."""

import json
from pathlib import Path

import numpy as np
import onnx

from audionnx.core.errors import InputError
from audionnx.core.files import PathLike, as_path
from audionnx.core.inputs import load_feeds
from audionnx.core.signature import Arrays, input_specs
from audionnx.tools.ports.json_files import MALFORMED, decode_tensor, each_key_once

_FORM = '{"NAME": {"dtype": "float32", "shape": [1, 2], "data": [0.5, 0.25]}}'


def load_calls(path: PathLike, model: onnx.ModelProto | None = None) -> Arrays | list[Arrays]:
    """One call's feeds, or a list of them.

    Given the `model`, arrays in an .npz with one more axis than their inputs are a stream's chunks.

    Args:
        path: An .npz file, or JSON in the form that docs/formats.md gives.
        model: The `onnx.ModelProto` that the feeds are for.

    Example:
        >>> import numpy as np
        >>> import audionnx as ax
        >>> np.savez("feeds.npz", x=np.zeros((3, 8), np.float32))
        >>> model = ax.parse_model("g (float[8] x) => (float[8] y) { y = Neg(x) }")
        >>> len(ax.load_calls("feeds.npz", model))
        3
    """
    path = as_path(path)
    if path.suffix.lower() in (".json", ".txt"):
        return _from_json(path)
    feeds = load_feeds(path)
    specs = input_specs(model) if model else {}
    ranks = {name: len(spec.shape) for name, spec in specs.items() if spec.shape is not None}
    stacked = {name: array for name, array in feeds.items() if array.ndim - 1 == ranks.get(name)}
    counts = {len(array) for array in stacked.values()}
    if len(counts) != 1:
        return feeds
    return [feeds | {n: np.asarray(a[i]) for n, a in stacked.items()} for i in range(*counts)]


def _from_json(path: Path) -> Arrays | list[Arrays]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file of feeds at {path}. Check the path.")
    where = "it"
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=each_key_once)
        calls: list[Arrays] = []
        for call in content if isinstance(content, list) else [content]:
            calls.append({})
            for name, tensor in call.items():
                where = repr(name) + f" in call {len(calls) - 1}" * isinstance(content, list)
                if tensor["dtype"] in ("float", "int", "long"):
                    raise ValueError("its dtype needs a size, as in float32 or int64")
                if None in np.ravel(tensor["data"]).tolist():
                    raise ValueError('it holds null: write "NaN", "Infinity" or "-Infinity"')
                calls[-1][name] = decode_tensor(tensor)
    except MALFORMED as error:
        raise InputError(
            f"{path.name} does not hold feeds: {where} is malformed ({error!r}).",
            advice=f"Write {_FORM}, or a list of such objects.",
        ) from error
    return calls if isinstance(content, list) else calls[0]
