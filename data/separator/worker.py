"""Call functions of conversions.py in a process of their own.

TensorFlow and PyTorch can break each other in one process, and TensorFlow prints a great deal.
"""

import importlib
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any


class TensorFlow:
    """`TensorFlow().convert(...)` is `conversions.convert(...)`, in the other process."""

    def __init__(self) -> None:
        if not all(map(importlib.util.find_spec, ("tensorflow", "tf2onnx"))):
            raise ImportError(
                "This notebook needs TensorFlow and tf2onnx. Start the course with "
                '`python utils/launch.py lab --tensorflow`, or run `pip install ".[tensorflow]"` '
                "in a clone."
            )
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _silence)

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments: self._pool.submit(_call, name, arguments).result()

    def close(self) -> None:
        self._pool.shutdown()


def _silence() -> None:
    for stream in (1, 2):  # errors still reach the caller, as exceptions
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def _call(name: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(importlib.import_module("conversions"), name)(*arguments)
