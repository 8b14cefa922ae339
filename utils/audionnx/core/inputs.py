"""Feeds for a model: read from an .npz file, or made up from what the graph says."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator

import numpy as np
import onnx

from audionnx.core.errors import InputError
from audionnx.core.files import PathLike, as_path
from audionnx.core.model import ModelLike, as_model
from audionnx.core.nodes import all_nodes, attribute, operator, stored_tensors
from audionnx.core.signature import Arrays, TensorSpec, input_specs

SAMPLE_RATE = 16000
CHUNK_SAMPLES, FRAMES, TOKENS = 512, 128, 24

_STATE = re.compile(r"state|cache|past|hidden(?!_states)|memory|(^|_)[hc]x?(_?\d+|_in)?$", re.I)
_LENGTH = re.compile(r"(^|_)len(s|gths?)?($|_)", re.I)
_RATE = re.compile(r"^(sr|fs)$|rate", re.I)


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
    for name in (name for name, value in feeds.items() if not isinstance(value, np.ndarray)):
        raise InputError(f"{path.name} holds {name!r}, which is not an array. {advice}")
    return feeds


def plausible_feeds(model: ModelLike, length: int | None = None) -> Arrays:
    """Made-up feeds that a speech model is likely to accept, the same at every call.

    Audio is a noisy tone, state is zero, ids are small, and scales are one. `length` sets the
    free time axes; left alone they hold a second of audio, or one chunk if the model has state.
    """
    model = as_model(model)
    specs = {name: spec for name, spec in input_specs(model).items() if spec.kind != "optional"}
    stateful = {name for name, spec in specs.items() if is_state(spec)}
    if stateful >= {name for name, spec in specs.items() if len(spec.shape or ()) > 1}:
        stateful = set()  # something has to be the signal
    sizes: dict[object, int] = {}  # by axis name, so that axes declared equal are equal
    shapes, longest = {}, 0
    for spec in sorted(specs.values(), key=lambda s: (s.name in stateful, -len(s.shape or ()))):
        shape = []
        for axis, declared in enumerate(_declared_shape(model, spec)):
            size = declared if isinstance(declared, int) else sizes.get(declared)
            if size is None:
                size = 1
                if spec.name not in stateful and _is_time_axis(model, spec, axis):
                    size = length or _usual_length(model, spec, bool(stateful))
                    longest = longest or size
                if isinstance(declared, str) and declared != "?":
                    sizes[declared] = size
            shape.append(size)
        shapes[spec.name] = tuple(shape)
    longest = longest or max((max(shape, default=1) for shape in shapes.values()), default=1)
    return {
        name: _values(model, spec, shapes[name], name in stateful, longest)
        for name, spec in specs.items()
    }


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
            widths = [(0, max(0, length - old) * (other == axis)) for other in range(array.ndim)]
            padded = np.pad(array, widths, "wrap" if array.size else "constant")
            changed[name] = padded.take(np.arange(length), axis)
    for name, array in changed.items():
        if is_count(name, array) and (array == old).all():
            changed[name] = np.full_like(array, length)
    return changed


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


def is_count(name: str, array: object) -> bool:
    """Whether a feed says how long another one is."""
    is_number = isinstance(array, np.ndarray) and array.ndim < 2 and array.dtype.kind == "i"
    return is_number and "len" in name.lower()


def is_rate(name: str, array: object) -> bool:
    """Whether a feed tells the model its sample rate."""
    is_number = isinstance(array, np.ndarray) and array.size == 1 and array.dtype.kind in "iuf"
    return is_number and bool(_RATE.search(name)) and float(np.ravel(np.asarray(array))[0]) >= 4000


def is_state(spec: TensorSpec) -> bool:
    return spec.dtype is not None and spec.dtype.kind == "f" and bool(_STATE.search(spec.name))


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
        for other in [other for other in node.input if other in stored][:1]:
            yield node, onnx.numpy_helper.to_array(stored[other])


def _declared_shape(model: onnx.ModelProto, spec: TensorSpec) -> list[int | str | None]:
    """The declared shape, with any free size that the first layer's weights decide."""
    if spec.shape is None:
        return [] if _RATE.search(spec.name) else [None, None]
    shape = list(spec.shape)
    if len(shape) > 1 and not all(isinstance(size, int) for size in shape[1:]):
        for node, weight in _readers(model, spec.name):
            if operator(node) == "Conv" and weight.ndim == len(shape):
                groups = attribute(node, "group", 1)
                shape[1] = shape[1] if isinstance(shape[1], int) else weight.shape[1] * groups
            elif operator(node) == "MatMul" and weight.ndim == 2 and node.input[0] == spec.name:
                shape[-1] = shape[-1] if isinstance(shape[-1], int) else weight.shape[0]
    return shape


def _is_time_axis(model: onnx.ModelProto, spec: TensorSpec, axis: int) -> bool:
    shape = _declared_shape(model, spec)
    name = str(shape[axis]).lower()
    if re.search("batch|channel|^b$", name) or _LENGTH.search(spec.name):
        return False
    if axis == 0 and len(shape) > 1:
        return bool(re.search("time|frame|seq|sample|len|^t$", name))
    # In [?, ?, ?] the middle axis is more likely to count channels.
    return not (name == "none" and 0 < axis < len(shape) - 1 and shape[-1] is None)


def _usual_length(model: onnx.ModelProto, spec: TensorSpec, has_state: bool) -> int:
    if spec.dtype is None or (spec.dtype.kind != "f" and spec.dtype != np.int16):
        return TOKENS
    shape = _declared_shape(model, spec)
    time_axes = sum(
        not isinstance(size, int) and _is_time_axis(model, spec, axis)
        for axis, size in enumerate(shape)
    )
    if time_axes > 1 or math.prod(size for size in shape if isinstance(size, int)) > 2:
        return FRAMES
    return CHUNK_SAMPLES if has_state else SAMPLE_RATE


def _values(
    model: onnx.ModelProto, spec: TensorSpec, shape: tuple[int, ...], stateful: bool, length: int
) -> np.ndarray:
    count = math.prod(shape)
    if spec.dtype is None or count > 1 << 28:
        raise InputError(
            f"Cannot make up a value for input {spec.name!r} ({spec}). Pass feeds.", spec.name
        )
    values: object
    if spec.dtype.kind == "O":
        values = "a"
    elif "mask" in spec.name.lower():
        values = "pad" not in spec.name.lower()  # a padding mask marks what to ignore
    elif stateful or spec.dtype.kind == "b":
        values = 0
    elif len(shape) < 2 and count <= 4:
        values = _setting(model, spec, length)
    elif spec.dtype.kind in "iu" and spec.dtype != np.int16:
        tables = [len(w) for node, w in _readers(model, spec.name) if w.ndim == 2]
        values = np.arange(1, count + 1) % min([8, *tables]) if count > 1 else np.zeros(1)
    else:
        tone = np.sin(2 * np.pi * 220 / SAMPLE_RATE * np.arange(count))
        values = signal = 0.2 * tone + 0.05 * np.random.default_rng(0).standard_normal(count)
        if spec.dtype == np.int16:
            values = signal * 32767
        elif count > 2 * max(shape) or (len(shape) > 2 and shape[-1] < CHUNK_SAMPLES):
            values = np.abs(signal) + 0.01  # features may be magnitudes, whose logarithm is taken
    return np.broadcast_to(np.asarray(values), (count,)).astype(spec.dtype).reshape(shape)


def _setting(model: onnx.ModelProto, spec: TensorSpec, length: int) -> object:
    """A value for an input of a few numbers: a rate, a length, a speaker's id or a scale."""
    assert spec.dtype is not None
    if spec.dtype.kind == "f":
        return 1
    if _LENGTH.search(spec.name):
        return length
    readers = _readers(model, spec.name)
    compared = [value.item() for n, value in readers if operator(n) == "Equal" and value.size == 1]
    if SAMPLE_RATE in compared or (not compared and _RATE.search(spec.name)):
        return SAMPLE_RATE
    return max(compared, default=0)
