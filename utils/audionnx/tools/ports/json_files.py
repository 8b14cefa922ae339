"""Versioned JSON files that hold tensors exactly. docs/formats.md describes them."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from audionnx.core.errors import InputError
from audionnx.core.files import PathLike, as_path, atomic_write

VERSION = 1
# What reading JSON of the wrong form can raise.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
_WORDS = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}  # JSON has no such numbers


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
