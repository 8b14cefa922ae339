"""Messages between audionnx and its own child process. No user's file passes through here."""

import pickle
from typing import IO, Any

import numpy as np


def _array(dtype: str, shape: tuple[int, ...], content: Any) -> np.ndarray:
    flat = np.array(content, object) if dtype == "|O" else np.frombuffer(content, dtype).copy()
    return flat.reshape(shape)


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # NumPy's own pickles do not cross between its versions 1 and 2.
        if isinstance(value, np.ndarray):
            content = value.ravel().tolist() if value.dtype.hasobject else value.tobytes()
            return _array, (value.dtype.str, value.shape, content)
        return NotImplemented


def send(pipe: IO[bytes], message: object) -> None:
    _Writer(pipe, protocol=4).dump(message)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    return pickle.load(pipe)
