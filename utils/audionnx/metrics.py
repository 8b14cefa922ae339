"""How close one signal is to another, in decibels."""

import numpy as np
from numpy.typing import ArrayLike

from audionnx.errors import InputError


def snr(reference: ArrayLike, estimate: ArrayLike) -> float:
    """The reference's energy over the error's, in dB. Equal is inf; NaN anywhere is -inf."""
    wanted, got = _pair(reference, estimate)
    with np.errstate(all="ignore"):
        error = np.sum(np.abs(got - wanted) ** 2)
        decibels = 10 * np.log10(np.sum(np.abs(wanted) ** 2) / error) if error != 0 else np.inf
    return -np.inf if np.isnan(decibels) else float(decibels)


def si_sdr(reference: ArrayLike, estimate: ArrayLike) -> float:
    """Scale-invariant signal-to-distortion ratio: `snr` that forgives a change of volume."""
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
