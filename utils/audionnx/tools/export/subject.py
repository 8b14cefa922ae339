"""The user's module as a file has to see it: named tensors in, and named tensors out."""

import dataclasses
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from audionnx.core.errors import InputError
from audionnx.core.signature import Arrays

Axis = tuple[str, int]


class Subject:
    """`examples` are feeds. `axes` groups the dynamic axes that always have the same size."""

    def __init__(self, module: torch.nn.Module, examples: Sequence[tuple[Any, ...]]) -> None:
        if not isinstance(module, torch.nn.Module):
            raise InputError(f"module must be a torch.nn.Module, not {type(module).__name__}.")
        if any(t.device.type != "cpu" for t in (*module.parameters(), *module.buffers())):
            raise InputError("The module is not on the CPU. Call module.cpu() first.")
        if not isinstance(examples, list) or {type(one) for one in examples} - {tuple, list}:
            raise InputError("examples must be a list of argument tuples: [(short,), (long,)].")
        if not examples:
            raise InputError("examples is empty. Give two, of different lengths.")
        rows, layouts = zip(*(pytree.tree_flatten(tuple(one)) for one in examples), strict=True)
        if any(layout != layouts[0] for layout in layouts):
            raise InputError("Every example must have the same arguments, nested in the same way.")
        self.module, self._first, self._layout = module, rows[0], layouts[0]
        self.slots: dict[str, int] = {}
        self.constants: list[str] = []
        self.examples: list[Arrays] = [{} for _ in rows]
        for slot, name in enumerate(_input_names(module, examples[0])):
            self._add(name, slot, [row[slot] for row in rows])
        if not self.slots:
            raise InputError("The examples hold no tensor. Convert arrays with torch.from_numpy.")
        groups: dict[tuple[int, ...], list[Axis]] = {}
        for name in self.slots:
            for axis, sizes in enumerate(zip(*(e[name].shape for e in self.examples), strict=True)):
                if len(set(sizes)) > 1:
                    groups.setdefault(sizes, []).append((name, axis))
        self.axes = list(groups.values())

    def _add(self, name: str, slot: int, values: list[Any]) -> None:
        if any(isinstance(value, np.ndarray) for value in values):
            raise InputError(f"{name!r} is a NumPy array. Convert it with torch.from_numpy.")
        if not any(map(torch.is_tensor, values)) and all(value == values[0] for value in values):
            self.constants.append(name)
            return
        try:
            arrays = [_real(torch.as_tensor(value)).numpy(force=True).copy() for value in values]
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"{name!r} cannot be an input of the file ({error}). Make it a float32 or integer "
                "tensor, or give it the same value in every example."
            ) from error
        if len({(array.ndim, array.dtype) for array in arrays}) > 1:
            raise InputError(f"{name!r} must have one dtype and number of axes in every example.")
        self.slots[name] = slot
        for example, array in zip(self.examples, arrays, strict=True):
            example[name] = array

    def arguments(self, tensors: Sequence[torch.Tensor], *, eager: bool) -> tuple[Any, ...]:
        """A number that differs between the examples is a tensor, unless the call is `eager`."""
        arguments = list(self._first)
        for slot, tensor in zip(self.slots.values(), tensors, strict=True):
            if not torch.is_tensor(arguments[slot]):
                arguments[slot] = tensor.item() if eager else tensor
            elif arguments[slot].is_complex():
                arguments[slot] = torch.view_as_complex(tensor)
            else:
                arguments[slot] = tensor
        return pytree.tree_unflatten(arguments, self._layout)

    def call(self, tensors: Sequence[torch.Tensor], *, eager: bool) -> dict[str, torch.Tensor]:
        result = self.module(*self.arguments(tensors, eager=eager))
        outputs: dict[str, torch.Tensor] = {}
        for path, value in _tensors(result, ""):
            name = path if path[:1].isalpha() else f"output_{path}".rstrip("_")
            while name in self.slots or name in outputs:
                name += "_out"
            outputs[name] = _real(value)
        return outputs


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _tensors(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if hasattr(type(value), "is_complex"):  # a tensor, or the pair that stands in for one
        yield path, value
        return
    if isinstance(value, Mapping):
        parts = dict(value)
    elif dataclasses.is_dataclass(value):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, list | tuple):
        parts = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    else:
        parts = getattr(value, "__dict__", {})
    for key, part in parts.items():
        yield from _tensors(part, plain_name(f"{path}_{key}"))


def argument_names(module: Any) -> list[str]:
    if isinstance(module, torch.jit.ScriptModule):
        return [one.name for one in module._c._get_method("forward").schema.arguments[1:]]
    parameters = inspect.signature(module.forward).parameters.values()
    return [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]


def _input_names(module: torch.nn.Module, example: tuple[Any, ...]) -> list[str]:
    names = argument_names(module)
    names += [f"input_{index}" for index in range(len(names), len(example))]
    return [
        plain_name(name + pytree.keystr(path))
        for name, argument in zip(names, example, strict=False)
        for path, _ in pytree.tree_leaves_with_path(argument)
    ]


def plain_name(text: str) -> str:
    return re.sub(r"[\W_]+", "_", text).strip("_")
