"""Timing that is fair on a busy machine."""

import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np


def best_seconds(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Let functions take turns, and give each one's quickest round."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, contender in contenders.items():
            start = time.perf_counter()
            contender()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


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
                return {
                    n: (float(np.median(seconds[n])), np.concatenate(results[n])) for n in seconds
                }
            seconds[name].append(time.perf_counter() - start)
            results[name].append(np.ravel(piece))
