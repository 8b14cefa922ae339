"""The one reading of a model's inputs: what each is for, where its time is, and data to try it on.

A graph does not record any of this, so it is read from names, types and the first layer's weights.
"""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import onnx

from audionnx.core.errors import InputError
from audionnx.core.files import PathLike, as_path
from audionnx.core.model import ModelLike, as_model
from audionnx.core.nodes import all_nodes, attribute, operator, stored_tensors
from audionnx.core.signature import Arrays, TensorSpec, input_specs

SAMPLE_RATE = 16000
CHUNK_SAMPLES, FRAMES, TOKENS = 512, 128, 24

# A "signal" is audio or features. A "mask" marks what to keep, and "padding" what to ignore.
Role = Literal[
    "state", "padding", "mask", "length", "rate", "position", "signal", "tokens", "other"
]

RATE = re.compile(
    r"sampl(e|ing)[ _-]?(rate|freq\w*)|(^|_)(sr|fs)($|_)|^(input_|audio_)?rate$", re.I
)
_STATE = re.compile(r"state|cache|past|hidden(?!_states)|memory|(^|_)[hc]x?(_?\d+|_in)?$")
_LENGTH = re.compile(r"len(s|gths?)?($|[^a-z])")
_TIME_AXIS = re.compile(r"time|frame|sample|seq|len|step|^t$", re.I)
_BATCH_AXIS = re.compile(r"batch|^bs?$", re.I)


def role_of(name: str, like: Any) -> Role:
    """What an input seems to be for. `like` is its `TensorSpec`, or an array that it is fed."""
    if getattr(like, "dtype", None) is None:
        return "other"
    name, kind, rank = name.lower(), like.dtype.kind, len(like.shape or ())
    if kind == "f" and _STATE.search(name):
        return "state"
    if "mask" in name:
        return "padding" if "pad" in name else "mask"
    if kind not in "fiu":
        return "other"
    if _LENGTH.search(name) and (rank < 2 or kind != "f"):
        return "length"
    if RATE.search(name) and all(size == 1 or rank < 2 for size in like.shape or ()):
        return "rate"
    if kind == "f" or like.dtype == np.int16:
        return "signal"
    return "position" if "position" in name else "tokens"


def is_state(spec: TensorSpec) -> bool:
    """By its name alone. `find_state` follows the data, and knows better."""
    return role_of(spec.name, spec) == "state"


def is_count(name: str, like: Any) -> bool:
    """Whether an input counts the steps of another one."""
    return role_of(name, like) == "length" and like.dtype.kind == "i" and len(like.shape or ()) < 2


def is_rate(name: str, array: Any) -> bool:
    """Whether a feed tells the model its sample rate."""
    return role_of(name, array) == "rate" and array.size == 1 and array.item() >= 4000


def is_time_name(size: object) -> bool:
    """Whether a declared size is a name such as `frames`."""
    return isinstance(size, str) and bool(_TIME_AXIS.search(size)) and not is_batch_name(size)


def is_batch_name(size: object) -> bool:
    return isinstance(size, str) and bool(_BATCH_AXIS.search(size))


def time_axes(model: onnx.ModelProto, spec: TensorSpec) -> list[int]:
    """The dynamic axes of an input that may count time."""
    shape = known_shape(model, spec)

    def may_be_time(axis: int, size: object) -> bool:
        if isinstance(size, int) or is_batch_name(size) or "channel" in str(size).lower():
            return False
        if axis == 0 and len(shape) > 1:
            return is_time_name(size)
        # In [?, ?, ?] the middle axis is more likely to count channels.
        return not (size is None and axis < len(shape) - 1 and shape[-1] is None)

    if role_of(spec.name, spec) in ("length", "rate"):
        return []
    return [axis for axis, size in enumerate(shape) if may_be_time(axis, size)]


def is_feature_axis(model: onnx.ModelProto, spec: TensorSpec, axis: int) -> bool | None:
    """Whether a fixed axis counts features, such as mel bins, and not time. None if unclear."""
    shape = spec.shape or ()
    others = [size for i, size in enumerate(shape) if i not in (0, axis) and size != 1]
    if any(not isinstance(size, int) for size in others):
        return True  # the dynamic one is time
    for node, weight in _readers(model, spec.name):
        if (
            operator(node) == "Conv"
            and weight.ndim == len(shape)
            and (axis == 1 or len(shape) == 3)
        ):
            return axis == 1
        if operator(node) == "MatMul" and len(shape) > 2:
            return axis == len(shape) - 1
    return None if others or (len(shape) > 2 and shape[axis] in (40, 64, 80, 128)) else False


def known_shape(model: onnx.ModelProto, spec: TensorSpec) -> list[int | str | None]:
    """The declared shape, with any free size that the first layer's weights decide."""
    if spec.shape is None:
        return [] if role_of(spec.name, spec) == "rate" else [None, None]
    shape = list(spec.shape)
    if len(shape) > 1 and not all(isinstance(size, int) for size in shape[1:]):
        for node, weight in _readers(model, spec.name):
            if operator(node) == "Conv" and weight.ndim == len(shape):
                groups = attribute(node, "group", 1)
                shape[1] = shape[1] if isinstance(shape[1], int) else weight.shape[1] * groups
            elif operator(node) == "MatMul" and weight.ndim == 2 and node.input[0] == spec.name:
                shape[-1] = shape[-1] if isinstance(shape[-1], int) else weight.shape[0]
    return shape


class Inputs:
    """A model's inputs, with the `roles` that they seem to have.

    What the user has `given` is a fact. Each other input gets an array in `made_up`, which is a
    guess: audio is a noisy tone, state is zero, ids are small, and scales are one. `length` sets
    the free time axes. Left alone they hold a second of audio, or a chunk if the model has state.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        given: Mapping[str, Any] | None = None,
        length: int | None = None,
    ) -> None:
        self.model, self.given = model, dict(given or {})
        self.specs = {n: spec for n, spec in input_specs(model).items() if spec.kind != "optional"}
        self.roles = {name: role_of(name, spec) for name, spec in self.specs.items()}
        wide = [name for name, spec in self.specs.items() if len(spec.shape or ()) > 1]
        if all(self.roles[name] == "state" for name in wide):  # something has to be the signal
            self.roles |= {name: "signal" for name, role in self.roles.items() if role == "state"}
        shapes, steps = self._shapes(length)
        self.made_up = {
            name: self._values(spec, shapes[name], steps)
            for name, spec in self.specs.items()
            if name not in self.given
        }

    def _shapes(self, length: int | None) -> tuple[dict[str, tuple[int, ...]], int]:
        """Each input's shape, and the number of steps in the main one."""
        named: dict[object, int] = {}  # so that axes declared equal are equal
        shapes, steps = {}, 0
        for spec in sorted(self.specs.values(), key=self._precedence):
            times = [] if self.roles[spec.name] == "state" else time_axes(self.model, spec)
            fed = getattr(self.given.get(spec.name), "shape", ())
            shape = []
            for axis, declared in enumerate(known_shape(self.model, spec)):
                if isinstance(declared, int) or declared in named:
                    size = declared if isinstance(declared, int) else named[declared]
                elif axis < len(fed):
                    size = fed[axis]
                else:
                    size = (length or self._usual_length(spec, times)) if axis in times else 1
                if axis in times:
                    steps = steps or size
                if isinstance(declared, str) and declared != "?":
                    named[declared] = size
                shape.append(size)
            shapes[spec.name] = tuple(shape)
        return shapes, steps or max((max(s, default=1) for s in shapes.values()), default=1)

    def _precedence(self, spec: TensorSpec) -> tuple[bool, bool, int]:
        is_carried = self.roles[spec.name] == "state"
        return is_carried, spec.name not in self.given, -len(spec.shape or ())

    def _usual_length(self, spec: TensorSpec, times: list[int]) -> int:
        if spec.dtype is None or (spec.dtype.kind != "f" and spec.dtype != np.int16):
            return TOKENS
        fixed = [size for size in known_shape(self.model, spec) if isinstance(size, int)]
        if len(times) > 1 or math.prod(fixed) > 2:
            return FRAMES
        return CHUNK_SAMPLES if "state" in self.roles.values() else SAMPLE_RATE

    def _values(self, spec: TensorSpec, shape: tuple[int, ...], steps: int) -> np.ndarray:
        count, role = math.prod(shape), self.roles[spec.name]
        if spec.dtype is None or count > 1 << 28:
            problem = f"Cannot make up a value for input {spec.name!r} ({spec}). Pass feeds."
            raise InputError(problem, spec.name)
        values: object
        if spec.dtype.kind == "O":
            values = "a"
        elif role in ("mask", "padding", "state") or spec.dtype.kind == "b":
            values = role == "mask"
        elif role in ("length", "rate") or (len(shape) < 2 and count <= 4):
            values = self._setting(spec, steps)
        elif role in ("tokens", "position"):
            tables = [len(w) for _, w in _readers(self.model, spec.name) if w.ndim == 2]
            values = np.arange(1, count + 1) % min([8, *tables]) if count > 1 else 0
        else:
            tone = np.sin(2 * np.pi * 220 / SAMPLE_RATE * np.arange(count))
            values = signal = 0.2 * tone + 0.05 * np.random.default_rng(0).standard_normal(count)
            if spec.dtype == np.int16:
                values = signal * 32767
            elif count > 2 * max(shape) or (len(shape) > 2 and shape[-1] < CHUNK_SAMPLES):
                values = np.abs(signal) + 0.01  # magnitudes, in case their logarithm is taken
        return np.broadcast_to(np.asarray(values), (count,)).astype(spec.dtype).reshape(shape)

    def _setting(self, spec: TensorSpec, steps: int) -> object:
        """A value for an input of a few numbers: a rate, a length, a speaker's id or a scale."""
        role, readers = self.roles[spec.name], _readers(self.model, spec.name)
        if spec.dtype and spec.dtype.kind == "f":
            return 1
        if role == "length":
            return steps
        compared = [v.item() for node, v in readers if operator(node) == "Equal" and v.size == 1]
        if SAMPLE_RATE in compared or (role == "rate" and not compared):
            return SAMPLE_RATE
        return max(compared, default=0)


def plausible_feeds(model: ModelLike, length: int | None = None) -> Arrays:
    """Made-up feeds that a speech model is likely to accept, the same at every call."""
    return Inputs(as_model(model), length=length).made_up


def load_feeds(path: PathLike) -> Arrays:
    """The arrays in an .npz file, by name. Nothing in the file is ever unpickled."""
    path = as_path(path)
    if not path.is_file():
        raise FileNotFoundError(f"There is no file of feeds at {path}. Check the path.")
    advice = "Save the feeds with numpy.savez(path, **feeds), one plain array for each input."
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path.name} is not an .npz file, or is truncated. {advice}")
    try:
        with np.load(path, allow_pickle=False) as archive:
            feeds = {name: archive[name] for name in archive.files}
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        problem = "holds Python objects" if "pickle" in str(error) else f"is damaged ({error})"
        raise InputError(f"{path.name} {problem}. {advice}") from error
    for name, value in feeds.items():
        if not isinstance(value, np.ndarray):
            raise InputError(f"{path.name} holds {name!r}, which is not an array. {advice}")
    return feeds


def dynamic_axes(model: onnx.ModelProto, feeds: Arrays) -> list[tuple[str, int]]:
    """Each input's name with each of its axes that may take another size."""
    return [
        (name, axis)
        for name, spec in input_specs(model).items()
        for axis in range(getattr(feeds.get(name), "ndim", 0))
        if spec.shape is None or not isinstance(spec.shape[axis], int)
    ]


def resized(model: onnx.ModelProto, feeds: Arrays, along: tuple[str, int], length: int) -> Arrays:
    """The feeds, cut or repeated. Axes and counts that went with the old length follow it."""
    old, changed = feeds[along[0]].shape[along[1]], dict(feeds)
    specs = input_specs(model)

    def symbol(name: str, axis: int) -> object:
        return (specs[name].shape or [None] * (axis + 1))[axis]

    for name, axis in dynamic_axes(model, feeds):
        is_namesake = symbol(name, axis) is not None and symbol(name, axis) == symbol(*along)
        if (name, axis) == along or (feeds[name].shape[axis] == old and (old > 1 or is_namesake)):
            array = changed[name]
            widths = [(0, 0)] * array.ndim
            widths[axis] = (0, max(0, length - old))
            padded = np.pad(array, widths, "wrap" if array.size else "constant")
            changed[name] = padded.take(np.arange(length), axis)
    for name, array in changed.items():
        if is_count(name, array) and (array == old).all():
            changed[name] = np.full_like(array, length)
    return changed


def _readers(model: onnx.ModelProto, name: str) -> Iterator[tuple[onnx.NodeProto, np.ndarray]]:
    """Each node that combines this value with a constant, and that constant."""
    names, nodes = {name}, []
    for node in all_nodes(model):
        if names.intersection(node.input):
            nodes.append(node)
            if operator(node) in ("Cast", "Identity"):
                names.update(node.output)
    stored = stored_tensors(model)
    for node in nodes:
        if constants := [stored[other] for other in node.input if other in stored]:
            yield node, onnx.numpy_helper.to_array(constants[0])
