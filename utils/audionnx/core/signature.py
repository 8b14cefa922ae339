"""What a model declares about its inputs and outputs, and checking feeds against it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from audionnx.core.errors import InputError, ShapeError
from audionnx.core.report import shape_text

Dimension = int | str | None  # fixed, symbolic, unknown
Feeds = Mapping[str, Any]
Arrays = dict[str, np.ndarray]
_CONTAINERS: dict[str, tuple[Any, str]] = {
    "sequence": (list | tuple, "a list of arrays"),
    "map": (dict, "a dict"),
}


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. `dtype` is None for a sequence or a map, `shape` for unknown rank."""

    name: str
    dtype: np.dtype | None
    shape: tuple[Dimension, ...] | None
    kind: str = "tensor"  # or "sequence", "map", "optional" or "sparse_tensor"

    @classmethod
    def of(cls, value: onnx.ValueInfoProto) -> "TensorSpec":
        tensor = value.type.tensor_type
        known = tensor.elem_type in onnx.helper.get_all_tensor_dtypes()
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if known else None
        shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
        kind = (value.type.WhichOneof("value") or "tensor").removesuffix("_type")
        return cls(value.name, dtype, shape, kind)

    def __str__(self) -> str:
        if self.dtype is None:
            return "non-tensor" if self.kind == "tensor" else f"non-tensor: {self.kind}"
        return f"{self.dtype} {shape_text(self.shape)}"

    def check_shape(self, shape: Sequence[Dimension]) -> None:
        """Raise unless `shape` has the declared rank and keeps every fixed size."""
        if self.shape is None:
            return
        problem = None
        if len(shape) != len(self.shape):
            problem = f"rank {len(self.shape)}, not {len(shape)}"
        else:
            for axis, (declared, given) in enumerate(zip(self.shape, shape, strict=True)):
                if isinstance(declared, int) and declared != given:
                    problem = f"size {declared} on axis {axis}, not {given}"
        if problem:
            raise ShapeError(
                f"Input {self.name!r} must have {problem}: "
                f"expected {shape_text(self.shape)}, got {shape_text(shape)}.",
                self.name,
            )

    def accept(self, value: Any) -> Any:
        """`value` as an array that every runtime reads correctly. Arrays are never cast."""
        if self.dtype is None:
            return self._checked_container(value)
        array = np.asarray(value)
        if array.dtype != self.dtype:
            if value is None:
                advice = f"The model needs it: feed {self}."
                raise InputError(f"Input {self.name!r} is None.", self.name, advice=advice)
            array = self._with_declared_dtype(array, has_own_dtype=hasattr(value, "dtype"))
        if array.shape != self.shape:
            self.check_shape(array.shape)
        return array if array.flags.c_contiguous else array.copy()

    def _checked_container(self, value: Any) -> Any:
        container, example = _CONTAINERS.get(self.kind, (object, ""))
        if not isinstance(value, container):
            raise InputError(
                f"Input {self.name!r} is a {self.kind}, not a tensor.",
                self.name,
                advice=f"Pass {example}.",
            )
        return list(value) if isinstance(value, tuple) else value

    def _with_declared_dtype(self, array: np.ndarray, has_own_dtype: bool) -> np.ndarray:
        assert self.dtype is not None
        byte_swapped = array.dtype.newbyteorder() == self.dtype
        text = array.dtype.kind == "U" and self.dtype.kind == "O"
        if byte_swapped or text:
            return array.astype(self.dtype)
        if not has_own_dtype and array.dtype.kind in "iuf":  # Python numbers take the model's type
            with np.errstate(all="ignore"):
                cast = array.astype(self.dtype)
            if self.dtype.kind == "f" or np.array_equal(cast, array):
                return cast
        advice = f"Convert it with .astype('{self.dtype}')"
        if array.dtype == np.int16 and self.dtype.kind == "f":
            advice += ", and divide by 32768 if it is audio"
        raise InputError(
            f"Input {self.name!r} must be {self.dtype}, not {array.dtype}.",
            self.name,
            advice=f"{advice}.",
        )


def input_specs(model: onnx.ModelProto, *, optional: bool = False) -> dict[str, TensorSpec]:
    """The inputs that must be fed, in order; with `optional`, those that have defaults too."""
    defaults = set() if optional else {tensor.name for tensor in model.graph.initializer}
    return {v.name: TensorSpec.of(v) for v in model.graph.input if v.name not in defaults}


def output_specs(model: onnx.ModelProto) -> dict[str, TensorSpec]:
    return {value.name: TensorSpec.of(value) for value in model.graph.output}


def require_tensors(model: onnx.ModelProto, feature: str, *, outputs: bool = True) -> None:
    """Raise if `feature` would meet a sequence, a map or an optional value at the model's ends."""
    ends = [*input_specs(model).values(), *(output_specs(model).values() if outputs else ())]
    if spec := next((spec for spec in ends if spec.kind != "tensor"), None):
        raise InputError(
            f"{feature} can hold only tensors, and {spec.name!r} is of type {spec.kind}.",
            spec.name,
            advice="Export the model with a tensor there. `run` and `compare` take it as it is.",
        )


def check_names(names: Iterable[str], specs: Mapping[str, TensorSpec]) -> None:
    """Raise for a name that is not among the inputs."""
    for name in names:
        if name not in specs:
            expected = ", ".join(f"{spec.name!r} ({spec})" for spec in specs.values())
            raise InputError(f"There is no input {name!r}. Expected: {expected or 'none'}.", name)


def check_feeds(
    feeds: Feeds, required: Mapping[str, TensorSpec], optional: Mapping[str, TensorSpec] = {}
) -> Arrays:
    """Feeds that are safe to hand to any runtime, or an error that names the wrong input."""
    if not isinstance(feeds, Mapping):
        raise InputError(f"Feeds must be a dict of arrays by input name: {list(required)}.")
    specs = required
    if feeds.keys() != required.keys():
        check_names((name for name in feeds if name not in optional), required)
        feeds = {n: None for n, spec in required.items() if spec.kind == "optional"} | {**feeds}
        for name, spec in required.items():
            if name not in feeds:
                raise InputError(f"Input {name!r} is missing: expected {spec}.", name)
        specs = {**optional, **required}
    return {name: specs[name].accept(value) for name, value in feeds.items()}


def model_feeds(model: onnx.ModelProto, feeds: Feeds) -> Arrays:
    """`check_feeds` against a model's own inputs."""
    return check_feeds(feeds, input_specs(model), input_specs(model, optional=True))


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return dim.dim_param or None
