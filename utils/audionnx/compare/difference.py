"""How one output differs from its reference, over one run or over the chunks of a stream."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from audionnx.metrics import absolute_error, allowed_error, snr
from audionnx.report import shape_text

# Attention magnifies rounding at a few positions, so a large output always has some strays.
STRAY_SHARE, STRAY_FACTOR = 1e-4, 10


@dataclass(frozen=True)
class Difference:
    """`drift` holds each chunk's largest error. `first_chunk` is the first out of tolerance."""

    same_shape: bool
    same_dtype: bool
    max_error: float
    snr: float
    first_chunk: int | None
    problem: str | None
    drift: np.ndarray = field(repr=False, compare=False)

    @property
    def agree(self) -> bool:
        return self.problem is None


def difference(
    wanted: Sequence[Any], got: Sequence[Any], rtol: float = 1e-3, atol: float | None = None
) -> Difference:
    """Compare an output chunk by chunk, with a tolerance that suits the whole reference."""
    pairs = [(_tensor(a), _tensor(b)) for a, b in zip(wanted, got, strict=True)]
    same_dtype = all(a.dtype == b.dtype for a, b in pairs)
    for index, (a, b) in enumerate(pairs):
        if a.shape != b.shape:
            shapes = f"shape {shape_text(b.shape)}, expected {shape_text(a.shape)}"
            return Difference(False, same_dtype, np.inf, -np.inf, index, shapes, np.zeros(0))
    reference, estimate = (
        np.concatenate([pair[side].ravel() for pair in pairs]) for side in (0, 1)
    )
    ends = np.cumsum([a.size for a, _ in pairs])
    error = absolute_error(reference, estimate)
    allowed = allowed_error(reference, rtol, atol)
    wrong = np.flatnonzero(error > allowed)
    is_rare = atol is None and wrong.size <= STRAY_SHARE * error.size
    if is_rare and np.all(error[wrong] <= STRAY_FACTOR * allowed[wrong]):
        wrong = wrong[:0]
    first = int(np.searchsorted(ends, wrong[0], side="right")) if wrong.size else None
    worst = float(error.max(initial=0))
    problem = None
    if wrong.size:
        problem = "NaN or Inf" if worst == np.inf else "values differ"
    elif not same_dtype:
        first, problem = 0, f"dtype {estimate.dtype}, expected {reference.dtype}"
    decibels = np.inf if worst == 0 else -np.inf
    if 0 < worst < np.inf:
        finite = np.isfinite(reference)
        decibels = snr(reference[finite], estimate[finite])
    drift = np.array([part.max(initial=0) for part in np.split(error, ends[:-1])])
    return Difference(True, same_dtype, worst, decibels, first, problem, drift)


def _tensor(value: Any) -> np.ndarray:
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):  # an ONNX sequence
        return np.concatenate([item.ravel() for item in value])
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
