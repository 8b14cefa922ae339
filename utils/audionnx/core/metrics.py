"""How close one signal is to another, in decibels."""

import numpy as np
from numpy.typing import ArrayLike

from audionnx.core.errors import InputError

LARGE = 1 << 21  # values


def snr(reference: ArrayLike, estimate: ArrayLike) -> float:
    """The reference's energy over the error's, in dB. Equal is inf; NaN anywhere is -inf.

    Args:
        reference, estimate: Arrays of one shape.

    Example:
        >>> import audionnx as ax
        >>> round(ax.snr([1.0, -1.0], [1.01, -1.01]))
        40
    """
    wanted, got = _pair(reference, estimate)
    with np.errstate(all="ignore"):
        error = np.sum(np.abs(got - wanted) ** 2)
        decibels = 10 * np.log10(np.sum(np.abs(wanted) ** 2) / error) if error != 0 else np.inf
    return -np.inf if np.isnan(decibels) else float(decibels)


def si_sdr(reference: ArrayLike, estimate: ArrayLike) -> float:
    """Scale-invariant signal-to-distortion ratio: `snr` that forgives a change of volume.

    Args:
        reference, estimate: Arrays of one shape.

    Example:
        >>> import audionnx as ax
        >>> ax.si_sdr([1.0, -1.0], [0.5, -0.5])
        inf
    """
    wanted, got = _pair(reference, estimate)
    wanted, got = wanted - wanted.mean(), got - got.mean()
    if not wanted.any() or not got.any():
        return -np.inf
    return snr(wanted * np.vdot(wanted, got) / np.vdot(wanted, wanted), got)


def _pair(reference: ArrayLike, estimate: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    wanted, got = np.asarray(reference), np.asarray(estimate)
    if wanted.shape != got.shape:  # broadcasting would hide the difference
        raise InputError(f"The shapes differ: {list(wanted.shape)} and {list(got.shape)}.")
    precise = np.result_type(wanted, got, np.float64)
    return wanted.astype(precise), got.astype(precise)


def allowed_error(
    reference: ArrayLike, rtol: float = 1e-3, atol: float | None = None
) -> np.ndarray:
    """How far each value may stray: `atol` plus `rtol` of its own size and of a typical size.

    The typical size is the 90th percentile, so one huge value excuses nothing. `atol` defaults to
    1e-6, or 5% of the typical size if that is less. Integers must be exact.
    """
    array = np.asarray(reference)
    if array.dtype.kind in "biuOSU":
        return np.zeros(array.shape)
    size = np.abs(array.astype(np.result_type(array, np.float64)))
    size = np.where(np.isfinite(size), size, 0)
    typical = typical_size(array)
    if atol is None:
        atol = min(1e-6, 0.05 * typical) if typical else 1e-6
    return np.asarray(atol + rtol * (size + typical))


def thinned(values: np.ndarray) -> np.ndarray:
    """Enough of a large array to take a percentile of, the same places every time."""
    if values.size <= LARGE:
        return values
    return values.reshape(-1)[np.random.default_rng(0).integers(0, values.size, LARGE // 8)]


def typical_size(values: np.ndarray) -> float:
    """The 90th percentile of the sizes that are not zero."""
    if values.dtype.kind != "f":
        return 0.0
    size = np.abs(thinned(values).astype(np.float64))
    ordinary = size[(size > 0) & (size < 1e8)]  # attention masks hold huge stand-ins for -inf
    return float(np.percentile(ordinary, 90)) if ordinary.size else 0.0


def absolute_error(reference: ArrayLike, estimate: ArrayLike) -> np.ndarray:
    """The distance at each value. NaN on either side is infinitely far, even from NaN."""
    if np.asarray(reference).dtype.kind in "OSU":
        return np.where(np.asarray(reference) == np.asarray(estimate), 0.0, np.inf)
    wanted, got = _pair(reference, estimate)
    with np.errstate(invalid="ignore"):
        error = np.where(wanted == got, 0.0, np.abs(got - wanted))
    if np.asarray(reference).dtype.kind in "iu":  # float64 cannot tell large neighbours apart
        error = np.maximum(error, np.asarray(reference) != np.asarray(estimate))
    return np.where(np.isnan(error), np.inf, error)
