"""The one comparison: how an output differs from its reference, over one call or a whole stream."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from audionnx.core.errors import InputError
from audionnx.core.metrics import LARGE, absolute_error, allowed_error, snr, thinned, typical_size
from audionnx.core.report import shape_text

# How many times further than the measured rounding one value may lie, and all of them on average.
VALUE_MARGIN, AVERAGE_MARGIN = 12.0, 5.0
# What any two correct kernels may differ by, as a share of the value and of a typical value.
FLOOR, HALF_FLOOR = 2e-6, 1e-3
UNMEASURED = 1e-5  # the spread that is assumed where ONNX Runtime runs no version of the model
# With only `rtol` given: attention magnifies rounding at a few positions of a large output.
STRAY_SHARE, STRAY_FACTOR = 1e-4, 10


@dataclass(frozen=True)
class Tolerance:
    """How close is close enough. With nothing set, as close as the model's own rounding allows.

    `rtol` and `atol` follow `metrics.allowed_error`, or with `stored`, the rule of reference
    vectors: `atol + rtol * abs(expected)`. `min_snr` is one figure for the whole output.
    """

    rtol: float | None = None
    atol: float | None = None
    min_snr: float | None = None
    stored: bool = False

    def __post_init__(self) -> None:
        for name, least in (("rtol", 0), ("atol", 0), ("min_snr", -math.inf)):
            value = getattr(self, name)
            if value is not None and not (
                isinstance(value, numbers.Real) and float(value) >= least
            ):
                wanted = "a number of 0 or more" if least == 0 else "a number"
                raise InputError(f"{name} must be {wanted}, not {value!r}.")

    @property
    def is_measured(self) -> bool:
        return self.rtol is None and self.atol is None and self.min_snr is None

    def __str__(self) -> str:
        if self.is_measured:
            return "as closely as its own rounding allows"
        if self.min_snr is not None:
            return f"at an SNR of {self.min_snr:g} dB or more"
        return "within the tolerance that you gave"


MEASURED = Tolerance()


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
    example: str | None = field(default=None, repr=False, compare=False)

    @property
    def agree(self) -> bool:
        return self.problem is None


def difference(
    wanted: Sequence[Any],
    got: Sequence[Any],
    tolerance: Tolerance = MEASURED,
    spread: np.ndarray | float | None = 0.0,
    *,
    equal_nan: bool = False,
) -> Difference:
    """Compare an output chunk by chunk. Shapes, dtypes and the places of Inf must be equal.

    `spread` is how far rounding was seen to move each value, or None if that cannot be measured.
    NaN agrees with nothing, or with `equal_nan`, only with NaN.
    """
    parts, estimates = list(map(_numbers, wanted)), list(map(_numbers, got))
    same_dtype = all(_dtype(a) == _dtype(b) for a, b in zip(parts, estimates, strict=True))
    for index, (a, b) in enumerate(zip(map(_layout, wanted), map(_layout, got), strict=True)):
        if a != b:
            return Difference(
                False, same_dtype, np.inf, -np.inf, index, f"shape {b}, expected {a}", np.zeros(0)
            )
    reference, estimate = _joined(parts), _joined(estimates)
    ends = np.cumsum([part.size for part in parts])
    error = _error(reference, estimate)
    if equal_nan and reference.dtype.kind == estimate.dtype.kind == "f":
        error[np.isnan(reference) & np.isnan(estimate)] = 0
    worst = float(error.max(initial=0))
    decibels = np.inf if worst == 0 else -np.inf
    if 0 < worst < np.inf:
        finite = np.isfinite(reference)
        kept = slice(None) if finite.all() else finite
        decibels = snr(reference[kept], estimate[kept])

    if tolerance.is_measured:
        wrong, allowed = _beyond_rounding(reference, error, spread)
    else:
        wrong, allowed = _beyond_tolerance(reference, error, decibels, tolerance)
    first = problem = example = None
    if wrong.size:
        at = wrong[0]
        first = int(np.searchsorted(ends, at, side="right"))
        problem = (
            "NaN or Inf" if worst == np.inf and reference.dtype.kind == "f" else "values differ"
        )
        if reference.dtype.kind in "biuf":
            example = (
                f"value {at} is {estimate[at]:.4g}, "
                f"expected {reference[at]:.4g} within {allowed[at]:.1g}"
            )
    elif not same_dtype and not tolerance.stored:  # a port's language may have only one float
        first, problem = 0, f"dtype {estimate.dtype}, expected {reference.dtype}"
    drift = np.array([part.max(initial=0) for part in np.split(error, ends[:-1])])
    return Difference(True, same_dtype, worst, decibels, first, problem, drift, example)


def holds_a_number(value: Any) -> bool:
    """Two results that are empty, or all NaN, are equal without showing anything."""
    array = _numbers(value)
    return bool(np.isfinite(array).any()) if array.dtype.kind == "f" else array.size > 0


def is_finite(value: Any) -> bool:
    array = _numbers(value)
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def varies(values: Sequence[Any]) -> bool:
    """Whether an output held more than one value, over all its places and calls."""
    flat = np.concatenate(list(map(_numbers, values)))
    return bool((flat != flat[:1]).any())


def nan_share(values: Sequence[Any]) -> float:
    flat = np.concatenate(list(map(_numbers, values)))
    return float(np.isnan(flat).mean()) if flat.dtype.kind == "f" and flat.size else 0.0


def distances(one: Sequence[Any], other: Sequence[Any]) -> np.ndarray:
    """How far apart two runs are at each value. They must have the same layout."""
    return _error(*(_joined(list(map(_numbers, run))) for run in (one, other)))


def same_layout(one: Sequence[Any], other: Sequence[Any]) -> bool:
    return list(map(_layout, one)) == list(map(_layout, other))


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _error(reference: np.ndarray, estimate: np.ndarray) -> np.ndarray:
    """Attention maps have millions of values, so those stay in float32 if all are finite."""
    if reference.size > LARGE and reference.dtype == estimate.dtype == np.float32:
        with np.errstate(all="ignore"):
            error = np.abs(estimate - reference)
        if error.max() < np.inf:
            return np.asarray(error)
    return absolute_error(reference, estimate)


def _beyond_rounding(
    reference: np.ndarray, error: np.ndarray, measured: np.ndarray | float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each value is judged alone, so that a fault in a few frames cannot hide in a long clip."""
    if measured is None:
        measured = UNMEASURED * typical_size(reference) if reference.dtype.kind == "f" else 0.0
    spread = np.broadcast_to(measured, reference.shape)
    if reference.dtype.kind != "f":
        # A decision, such as an ArgMax, may differ only where rounding was seen to change it.
        is_quantized = reference.dtype.kind in "iu" and reference.itemsize == 1
        allowed = np.full(spread.shape, spread.max(initial=0)) if is_quantized else spread
        return np.flatnonzero(error > allowed), allowed
    size = np.abs(reference).astype(error.dtype, copy=False)
    size[~np.isfinite(size)] = 0
    floor = (HALF_FLOOR if reference.itemsize < 4 else FLOOR) * (size + typical_size(reference))
    if (error <= floor).all():
        return np.zeros(0, int), floor
    # A few draws say little about one value, so it borrows from its neighbours and from the whole.
    some = thinned(spread)[np.isfinite(thinned(spread))]
    scale = np.maximum(spread, float(np.percentile(some, 75)) if some.size else 0.0)
    for shift in (1, 2):
        np.maximum(scale[shift:], spread[:-shift], out=scale[shift:])
        np.maximum(scale[:-shift], spread[shift:], out=scale[:-shift])
    allowed = floor + VALUE_MARGIN * scale
    wrong = np.flatnonzero((error > allowed) | np.isinf(error))
    judged = np.isfinite(scale) & (allowed > 0)
    if not wrong.size and judged.sum() >= 32:
        on_average = floor + AVERAGE_MARGIN / 2 * scale  # the largest of a few draws is two sigmas
        shares = np.divide(error, on_average, out=np.zeros_like(on_average), where=judged)
        if np.sum(shares**2) > judged.sum():
            return np.flatnonzero(error > on_average), on_average
    return wrong, allowed


def _beyond_tolerance(
    reference: np.ndarray, error: np.ndarray, decibels: float, tolerance: Tolerance
) -> tuple[np.ndarray, np.ndarray]:
    is_float = reference.dtype.kind == "f"
    rtol = 1e-3 if tolerance.rtol is None else tolerance.rtol
    if tolerance.min_snr is not None:
        passes = is_float and decibels >= tolerance.min_snr and error.max(initial=0) < np.inf
        allowed = np.full(error.shape, np.inf if passes else 0)
    elif tolerance.stored:
        size = np.nan_to_num(np.abs(reference.astype(float)), posinf=0) * is_float
        allowed = (tolerance.atol or 0) + rtol * size
    else:
        allowed = allowed_error(reference, rtol, tolerance.atol)
    wrong = np.flatnonzero(error > allowed)
    is_rare = tolerance.atol is None and wrong.size <= STRAY_SHARE * error.size
    if is_rare and np.all(error[wrong] <= STRAY_FACTOR * allowed[wrong]):
        wrong = wrong[:0]
    return wrong, allowed


def _numbers(value: Any) -> np.ndarray:
    """A tensor, a sequence or a map as one flat array."""
    if isinstance(value, dict):
        return np.array(list(value.values()), np.float32)
    if _is_sequence(value):
        return np.concatenate(list(map(_numbers, value)))
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    return array.ravel()


def _dtype(array: np.ndarray) -> object:
    return "text" if array.dtype.kind in "OSU" else array.dtype


def _layout(value: Any) -> str:
    if isinstance(value, dict):
        return str(list(value))
    if _is_sequence(value):
        return " and ".join(map(_layout, value))
    return shape_text(np.shape(value))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], np.ndarray | dict)


def column(runs: Sequence[Mapping[str, Any]], output: str) -> list[Any]:
    """One output, call by call."""
    return [run.get(output, []) for run in runs]
