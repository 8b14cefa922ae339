"""Timing that is fair on a busy machine."""

import time
from collections.abc import Iterator, Mapping

import numpy as np


def race(contenders: Mapping[str, Iterator[np.ndarray]]) -> dict[str, tuple[float, np.ndarray]]:
    """Let generators take turns, one piece of equal work each, until the first runs out.

    Gives each one's median seconds a piece, and its pieces joined.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    results: dict[str, list[np.ndarray]] = {name: [] for name in contenders}
    while True:
        for name, contender in contenders.items():
            start = time.perf_counter()
            piece = next(contender, None)
            if piece is None:
                return {n: (float(np.median(seconds[n])), np.concatenate(results[n])) for n in seconds}
            seconds[name].append(time.perf_counter() - start)
            results[name].append(np.ravel(piece))
