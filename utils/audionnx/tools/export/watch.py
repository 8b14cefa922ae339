"""Watch a trace for the two things that it forgets: Python's branches, and Python's numbers.

While tracing, a size is a tensor too. So every `if` on a size or a value calls `Tensor.__bool__`,
and every number that leaves the trace does so through `int()`, `.item()` or one of their kin.
"""

import contextlib
import functools
import linecache
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PLUMBING = (_TORCH + "overrides.py", _TORCH + "_tensor.py", os.path.dirname(__file__) + os.sep)
_LIBRARIES = (_TORCH, *_PLUMBING, "<frozen", "<eval", contextlib.__file__)
COMPARISONS = {"eq", "ne", "gt", "ge", "lt", "le"}
_DIVISIONS = {"remainder", "mod", "fmod", "floordiv", "floor_divide", "div", "truediv"}
_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "div": "div", "truediv": "div"}
_EXITS = {"int", "float", "index", "item", "tolist", "numpy", "array"}
_EXITS |= {"equal", "allclose", "contains"}  # these give a Python bool
# The size of their result depends on values.
_SELECTING = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
# Their results say nothing of a finite input's values.
_BLIND = {"shape", "size", "numel", "isnan", "isinf", "isfinite", "zeros_like", "ones_like"}
_BLIND |= {"new_zeros", "new_ones"}
_namespaces: dict[int, dict[str, Any]] = {}  # the globals of the user's files, as they are met


class Site(NamedTuple):
    """One instruction of the user's code."""

    file: str
    function: str
    line: int
    offset: int

    @classmethod
    def of(cls, frame: FrameType, line: int | None = None) -> "Site | None":
        code = frame.f_code
        # Not f_lasti itself, which moves when Python specialises a call.
        offset = _column(code, frame.f_lasti)
        return cls.named(code.co_filename, code.co_qualname, line or frame.f_lineno, offset)

    @classmethod
    def named(cls, file: str, function: str, line: int, offset: int = 0) -> "Site | None":
        """None if the code is not the user's."""
        return None if file.startswith(_LIBRARIES) else cls(file, function, line, offset)

    def __str__(self) -> str:
        file = Path(self.file)
        where = "" if file.stem.isdigit() else f" of {file.name}"  # a cell has only a number
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.function}, line {self.line}{where}" + (f" (`{source}`)" if source else "")


@dataclass
class Record:
    """What one trace met. `sums` has the operands of each comparison and division of a size."""

    path: list[tuple[Site, bool]] = field(default_factory=list)
    on_values: set[Site] = field(default_factory=set)
    compared_at: dict[Site, Site] = field(default_factory=dict)
    sums: dict[tuple[Site, str, int], tuple[float, float]] = field(default_factory=dict)
    kept: dict[Site, list[int]] = field(default_factory=dict)
    lost: dict[Site, list[int]] = field(default_factory=dict)


class Watch(TorchFunctionMode):
    """Numbers stay tensors at the sites in `keep` (None is all). The branch `flip` is inverted."""

    def __init__(self, keep: Container[Site] | None, flip: Site | None = None) -> None:
        super().__init__()
        self.keep, self.flip, self.record = keep, flip, Record()
        self.conditions: dict[Site, list[torch.Tensor]] = {}
        self.operations: dict[str, Site] = {}  # where each was first called
        self._visits = Counter[Site]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, site = name_of(func), _caller()
        args = [_unshadowed(x) for x in args]
        kwargs = {key: _unshadowed(x) for key, x in (kwargs or {}).items()}
        given = leaves([args, *kwargs.values()])
        of_values = any(hasattr(x, "of_values") for x in given)
        if site:
            self.operations.setdefault(name, site)
        if name == "data":  # the tracer would take it for a constant
            func = torch.Tensor.detach
        if site and name in ("bool", "is_nonzero") and func is not torch.Tensor.bool:
            return self._branch(site, args[0])
        if site and name == "item" and self._keeps(site, args[0]):
            is_narrow = args[0].dtype in (torch.int32, torch.int16)  # sizes are 64-bit
            return mark((args[0].long() if is_narrow else args[0]).reshape(()), of_values)
        if site and name in _EXITS and func not in (torch.Tensor.int, torch.Tensor.float):
            self.record.lost.setdefault(site, []).append(_digest(args[0]))
            if of_values:
                self.record.on_values.add(site)
        if site and name in ("split", "split_with_sizes") and isinstance(args[1], int):
            axis = args[2] if len(args) > 2 else kwargs.get("dim", 0)
            self._note(site, "div", (args[0].shape[axis], args[1]))
        is_size = len(args) == 2 and not of_values and all(map(_is_scalar, args))
        if site and is_size and name in COMPARISONS | _DIVISIONS:
            self._note(site, name, args)
        has_a_fraction = "div" in name or any(isinstance(x, float) or _is_wide(x) for x in args)
        is_rounded = site and self.keep != () and not kwargs and name in _ARITHMETIC
        if is_size and has_a_fraction and is_rounded:
            return _in_64_bits(name, args)
        if any(torch.is_tensor(x) and x.ndim and x.dtype == torch.float32 for x in args):
            args = [x.float() if _is_wide(x) else x for x in args]  # the audio stays in 32 bits
        result = func(*args, **kwargs)
        if site and name == "unbind":  # as in `for frame in x`
            self.record.lost.setdefault(site, []).append(len(result))
        if is_size and name in COMPARISONS and torch.is_tensor(result):
            result.compared_at = site  # type: ignore[attr-defined]
        if name in ("tensor", "as_tensor", "new_tensor") and args and _lists_tensors(args[-1]):
            result = _stacked(leaves(args[-1]), result, kwargs.get("dtype"))
        is_sized = any(hasattr(x, "sized_by_values") for x in given) or _selects(name, args)
        changed = args[0] if name == "setitem" else result
        mark(changed, of_values and (is_sized or name not in _BLIND), is_sized)
        if of_values and torch.is_tensor(changed) and args and changed is args[0]:
            mark(changed._base)  # it was written to through a view
        return result

    def _branch(self, site: Site, condition: Any) -> bool:
        taken = bool(condition) != (site == self.flip)
        self.record.path.append((site, taken))
        self.conditions.setdefault(site, []).append(condition)
        if hasattr(condition, "of_values"):
            self.record.on_values.add(site)
        if hasattr(condition, "compared_at"):
            self.record.compared_at[site] = condition.compared_at
        return taken

    def _note(self, site: Site, name: str, operands: Any) -> None:
        self._visits[site] += 1
        self.record.sums[site, name, self._visits[site]] = float(operands[0]), float(operands[1])

    def _keeps(self, site: Site | None, value: Any, as_length: bool = False) -> bool:
        if not site or not torch.is_tensor(value) or not (self.keep is None or site in self.keep):
            return False
        with torch._C.DisableTorchFunction():
            digest = len(value) if as_length else _digest(value)
        self.record.kept.setdefault(site, []).append(digest)
        if hasattr(value, "of_values") and not as_length:
            self.record.on_values.add(site)
        return True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Python demands a real number of `__int__`, so the name `int` itself has to change."""

        def either(plain: Any, traced: Callable[[Any], Any]) -> Any:
            def convert(*args: Any, **kwargs: Any) -> Any:
                is_kept = (
                    len(args) == 1 and not kwargs and self._keeps(_caller(), args[0], plain is len)
                )
                return traced(args[0]) if is_kept else plain(*args, **kwargs)

            return convert

        def to_float(x: Any) -> Any:
            return (x if x.is_floating_point() else x.double()).reshape(())

        def of_float(name: str, x: Any) -> Any:
            return getattr(to_float(x), name)()

        def whole(name: str, plain: Any) -> Any:
            def traced(x: Any) -> Any:
                return getattr(x, name)().long() if x.is_floating_point() else x

            return either(lambda x, *digits: plain(float(x), *digits), traced)

        shadows = {
            "int": _Builtin(int, either(int, lambda x: x.long().reshape(()))),
            "float": _Builtin(float, either(float, to_float)),
            "len": either(len, lambda x: x.shape[0]),
        }
        rounding = {"ceil": math.ceil, "floor": math.floor, "round": round}
        methods = {f"__{name}__": whole(name, plain) for name, plain in rounding.items()}
        functions = {
            name: either(getattr(math, name), functools.partial(of_float, name))
            for name in ("sqrt", "log", "log2", "log10", "exp")
        }
        with contextlib.ExitStack() as stack:
            stack.enter_context(patch.multiple(torch.Tensor, create=True, **methods))
            stack.enter_context(patch.multiple(math, **functions))
            stack.enter_context(
                patch.object(functional, "scaled_dot_product_attention", _attention)
            )
            for kind in (torch._C.ScriptFunction, torch._C.ScriptMethod):
                stack.enter_context(patch.object(kind, "__call__", _marking(kind.__call__)))
            for namespace in _namespaces.values():
                for name in shadows.keys() - namespace.keys():
                    namespace[name] = shadows[name]
                    stack.callback(namespace.pop, name)
            with self:
                yield


class _Builtin:
    """Stands in for `int` or `float`, also in `isinstance` and as a dtype."""

    def __init__(self, real: type, convert: Callable[..., Any]) -> None:
        self.real, self._convert, self.dtype = real, convert, np.dtype(real)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._convert(*args, **kwargs)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self.real)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.real

    def __hash__(self) -> int:
        return hash(self.real)


def _attention(*args: Any, **kwargs: Any) -> torch.Tensor:
    """`is_causal=length > 1` is a tensor while tracing, and the operation demands a bool."""
    if "is_causal" in kwargs:
        kwargs["is_causal"] = bool(kwargs["is_causal"])
    return torch._C._nn.scaled_dot_product_attention(*args, **kwargs)


def name_of(func: Any) -> str:
    """`mul` for `torch.mul` and `Tensor.__mul__` alike, and `shape` for that property."""
    name = getattr(func, "__name__", "")
    return (func.__self__.__name__ if name == "__get__" else name).strip("_")


def leaves(nest: Any) -> list[Any]:
    """This runs for every operation, and PyTorch's own flattening would double a trace's time."""
    if isinstance(nest, slice):
        return [nest.start, nest.stop, nest.step]
    return [x for part in nest for x in leaves(part)] if isinstance(nest, list | tuple) else [nest]


def _unshadowed(value: Any) -> Any:
    return value.real if isinstance(value, _Builtin) else value


def mark(result: Any, of_values: bool = True, is_sized: bool = False) -> Any:
    """Note that these tensors depend on the inputs' values. If `is_sized`, so do their sizes."""
    for tensor in filter(torch.is_tensor, leaves(result) if of_values else ()):
        tensor.of_values = True
        if is_sized:
            tensor.sized_by_values = True
    return result


def _marking(call: Callable[..., Any]) -> Callable[..., Any]:
    """The operations inside scripted code cannot be watched, so it is marked as a whole."""

    def marked(*args: Any, **kwargs: Any) -> Any:
        given = leaves([args, *kwargs.values()])
        return mark(call(*args, **kwargs), any(hasattr(x, "of_values") for x in given))

    return marked


def _selects(name: str, args: Any) -> bool:
    """Whether values decide the size of the result, as in `x[x > 0]` or `x[:count]`."""
    if name in ("getitem", "narrow"):
        indices = [x for x in leaves(args[1:]) if hasattr(x, "of_values")]
        return any(x.ndim == 0 or x.dtype == torch.bool for x in indices)
    return name in _SELECTING or (name in ("where", "arange") and len(args) == 1)


def _lists_tensors(data: Any) -> bool:
    return isinstance(data, list | tuple) and any(map(torch.is_tensor, leaves(data)))


def _stacked(numbers: list[Any], frozen: torch.Tensor, dtype: Any) -> torch.Tensor:
    """`torch.tensor([length])` is a constant in a trace. A stack of the same numbers is not."""
    dtype = dtype or (torch.float32 if any(map(_is_wide, numbers)) else frozen.dtype)
    parts = [torch.as_tensor(x).to(dtype).reshape(1) for x in numbers]
    return torch.cat(parts).reshape([int(size) for size in frozen.shape])


def _in_64_bits(name: str, operands: Any) -> torch.Tensor:
    """As Python computes with sizes. The exporter narrows scalars to 32 bits, but not vectors."""
    vectors = [torch.as_tensor(x, dtype=torch.float64).reshape(1) for x in operands]
    result: torch.Tensor = getattr(torch, _ARITHMETIC[name])(*vectors)
    return result.reshape(())


def _is_wide(value: Any) -> bool:
    return torch.is_tensor(value) and value.ndim == 0 and value.dtype == torch.float64


def _is_scalar(value: Any) -> bool:
    if torch.is_tensor(value):
        return value.ndim == 0 and not value.is_complex()
    return isinstance(value, int | float)


def _digest(tensor: torch.Tensor) -> int:
    return hash(tensor.numpy(force=True).tobytes())


@functools.cache
def _column(code: CodeType, offset: int) -> int:
    *_, start, end = list(code.co_positions())[offset // 2]
    return 1000 * (start or 0) + (end or 0)


def _caller() -> Site | None:
    """The user's line that made this call. None if PyTorch made it."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    if site := Site.of(frame):
        _namespaces[id(frame.f_globals)] = frame.f_globals
    return site
