"""Make up a decoder's next steps from its prompt."""

from collections.abc import Mapping

import numpy as np
import onnx

from audionnx.core.caches import growths
from audionnx.core.model import editable, without_weights
from audionnx.core.signature import Arrays
from audionnx.tools.repair.waveform import is_mask


def takes_tokens(model: onnx.ModelProto, state: Mapping[str, str], call: Arrays) -> bool:
    """Whether the model appends tokens to a cache. Its prompt cannot just be played again."""
    if not _tokens(call):
        return False
    found = growths(editable(without_weights(model)), state)
    return any(not growth.is_trimmed for growth in found.values())


def as_prompt(call: Arrays) -> Arrays:
    """Made-up feeds that suit empty caches: a mask and positions as long as the tokens."""
    prompt = dict(call)
    for rows, count in [call[name].shape for name in _tokens(call)][:1]:
        for name, array in call.items():
            if _is_text_mask(name, array):
                prompt[name] = np.ones((rows, count), array.dtype)
            elif _is_position(name, array):
                places = np.arange(count, dtype=array.dtype)
                prompt[name] = np.tile(places, (rows, 1)) if array.ndim == 2 else places
    return prompt


def one_more(call: Arrays) -> Arrays:
    """The feeds one token later. Any token will do, since only the runtimes are compared."""
    following = call | {name: call[name][:, -1:].copy() for name in _tokens(call)}
    for name, array in call.items():
        if _is_text_mask(name, array):
            following[name] = np.pad(array, [(0, 0), (0, 1)], "edge")
        elif _is_position(name, array):
            following[name] = array[..., -1:] + 1
    return following


def _tokens(call: Arrays) -> list[str]:
    return [
        name
        for name, array in call.items()
        if array.ndim == 2 and array.dtype.kind == "i" and "encoder" not in name.lower()
        if not is_mask(name) and not _is_position(name, array)
    ]


def _is_text_mask(name: str, array: np.ndarray) -> bool:
    return array.ndim == 2 and is_mask(name) and "encoder" not in name.lower()


def _is_position(name: str, array: np.ndarray) -> bool:
    return array.ndim in (1, 2) and array.dtype.kind == "i" and "position" in name.lower()
