"""Tensors in files: versioned JSON, and the feeds that other programs save. See docs/formats.md."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from audionnx.core.errors import InputError
from audionnx.core.files import PathLike, as_path, atomic_write
from audionnx.core.inputs import load_feeds
from audionnx.core.signature import Arrays, input_specs

VERSION = 1
# What reading JSON of the wrong form can raise.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
_WORDS = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}  # JSON has no such numbers
_FORM = '{"NAME": {"dtype": "float32", "shape": [1, 2], "data": [0.5, 0.25]}}'


def encode_number(number: Any, digits: int = 9) -> Any:
    """Nine digits bring back every float32, even through a parser that reads float64."""
    if not isinstance(number, float):
        return number
    return float(f"{number:.{digits}g}") if math.isfinite(number) else _WORDS[str(number)]


def encode_tensor(array: np.ndarray) -> dict[str, Any]:
    if array.dtype.kind not in "biuf":
        raise InputError(f"Only numbers and booleans can be written as JSON, not {array.dtype}.")
    digits = 17 if array.dtype == np.float64 else 9
    data = [encode_number(number, digits) for number in array.ravel().tolist()]
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": data}


def decode_tensor(entry: Any) -> np.ndarray:
    dtype = np.dtype(entry["dtype"])
    if dtype.kind not in "biuf":
        raise ValueError(f"dtype {dtype}")
    if dtype.kind != "f" and any(number != int(number) for number in np.ravel(entry["data"])):
        raise ValueError(f"fractions in {dtype} data")
    return np.array(entry["data"], dtype).reshape(entry["shape"])


def encode_tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return {name: encode_tensor(array) for name, array in arrays.items()}


def decode_tensors(entries: Any) -> dict[str, np.ndarray]:
    return {name: decode_tensor(entry) for name, entry in entries.items()}


def each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. Left alone, `json` keeps the last of two values, and hides the other."""
    if len(found := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"it holds the key {max(keys, key=keys.count)!r} twice")
    return found


def is_same_hash(one: str, other: str) -> bool:
    """.NET writes hexadecimal in capitals, and its BitConverter with dashes."""
    return one.lower().replace("-", "") == other.lower().replace("-", "")


def write_json(path: PathLike, kind: str, content: dict[str, Any], overwrite: bool) -> None:
    text = json.dumps({"format": kind, "version": VERSION, **content}, allow_nan=False)
    with atomic_write(path, overwrite=overwrite) as file:
        file.write(f"{text}\n".encode())


@contextmanager
def reading_json(path: PathLike, kind: str) -> Iterator[dict[str, Any]]:
    """Yield a file's content. Whatever the block finds missing or malformed is called damage."""
    name = Path(path).name
    try:
        content = json.loads(as_path(path).read_bytes(), object_pairs_hook=each_key_once)
        if content["format"] != kind:
            raise InputError(f"{name} holds {content['format']!r}, not {kind!r}. Check the path.")
        if content["version"] > VERSION:
            raise InputError(
                f"{name} has the newer format version {content['version']}, and this audionnx "
                f"reads up to {VERSION}. Upgrade audionnx."
            )
        yield content
    except InputError:
        raise
    except MALFORMED as error:
        raise InputError(
            f"{name} is damaged, or is not an {kind} file ({type(error).__name__}: {error}). "
            "Write it again, or use another copy."
        ) from error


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
                where = (
                    f"{name!r} in call {len(calls) - 1}"
                    if isinstance(content, list)
                    else repr(name)
                )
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
