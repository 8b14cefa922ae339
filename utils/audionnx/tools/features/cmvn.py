"""Read a model's means and variances (CMVN), as Kaldi, WeNet or FunASR saves them."""

import json
import re
import struct

import numpy as np

from audionnx.core.errors import InputError
from audionnx.core.files import PathLike, as_path

_FORMATS = "Give Kaldi's global CMVN statistics, WeNet's global_cmvn or FunASR's am.mvn."


def load_cmvn(path: PathLike, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """`mean` and `scale`, each `[bins]`. The model takes `(features - mean) * scale`."""
    path = as_path(path)
    if not path.is_file():
        raise FileNotFoundError(f"There is no CMVN file at {path}. Check the path.")
    try:
        with np.errstate(all="ignore"):
            mean, scale = _parsed(path.read_bytes())
        if (
            mean.ndim != 1
            or not mean.size
            or mean.shape != scale.shape
            or not np.isfinite([mean, scale]).all()
        ):
            raise ValueError("it has no finite mean and variance for each bin")
    except (ValueError, KeyError, TypeError, RecursionError, struct.error) as error:
        problem = f"Cannot read {path.name} as CMVN: {type(error).__name__}: {error!s:.100}."
        raise InputError(problem, advice=_FORMATS) from error
    # FunASR repeats each number for every frame that it stacks.
    if len(mean) % bins or any((np.resize(a[:bins], len(a)) != a).any() for a in (mean, scale)):
        raise InputError(
            f"{path.name} has {len(mean)} means, but the model takes {bins} bins.",
            advice="Give the file that came with this model.",
        )
    return mean[:bins].astype(np.float32), scale[:bins].astype(np.float32)


def _parsed(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    # Kaldi's binary matrix, after its key if it is in an archive: type, rows, columns, numbers.
    if header := re.match(rb"(?:\S+ )?\0B([DF])M ", content):
        rows, columns = struct.unpack_from("<xixi", content, header.end())
        numbers = np.frombuffer(content[header.end() + 10 :], "<f8" if header[1] == b"D" else "<f4")
        return _from_kaldi(numbers.reshape(rows, columns))
    text = content.decode(json.detect_encoding(content))  # with a byte order mark, or UTF-16
    if text.lstrip().startswith("{"):
        stats = json.loads(text)
        sums, squares = (np.array(stats[key], float) for key in ("mean_stat", "var_stat"))
        return _from_sums(sums, squares, stats["frame_num"])
    if "<AddShift>" in text:
        (shift,), (scale,) = (
            _rows(text.partition(tag)[2], 1) for tag in ("<AddShift>", "<Rescale>")
        )
        return -shift, scale
    if text.count("[") > 1:
        raise ValueError("it holds several matrices, as for each speaker")
    return _from_kaldi(_rows(text, 2))


def _rows(text: str, count: int) -> np.ndarray:
    """The numbers in the first square brackets."""
    inside, closed, _ = text.partition("[")[2].partition("]")
    if not closed:
        raise ValueError("its numbers in square brackets are missing or cut short")
    return np.array(inside.split(), float).reshape(count, -1)


def _from_kaldi(stats: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two rows: the sums and then the count, and the sums of squares and then 0."""
    if len(stats) != 2 or stats.shape[1] < 2 or stats[1, -1] != 0:
        raise ValueError("it is not two rows of sums that end in a count and 0")
    return _from_sums(stats[0, :-1], stats[1, :-1], stats[0, -1])


def _from_sums(
    sums: np.ndarray, squares: np.ndarray, count: float
) -> tuple[np.ndarray, np.ndarray]:
    mean = sums.astype(float) / count
    return mean, np.maximum(squares.astype(float) / count - mean**2, 1e-20) ** -0.5
