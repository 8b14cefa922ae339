"""Complex tensors as pairs of real ones, and Fourier transforms as products with a matrix."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.utils import _pytree as pytree

from audionnx.tools.export.watch import name_of

LARGEST = 8192  # the matrix grows with the square of the transform's size
_SAME_ON_BOTH = set(
    """cat chunk clone concat contiguous cpu cumsum detach expand flatten flip getitem index_select
    mean movedim narrow neg pad permute repeat reshape resolve_conj roll setitem split squeeze stack
    sum swapaxes t to transpose unbind unflatten unsqueeze view where zeros_like""".split()
)


class Pair:
    """Stands in for a complex tensor while tracing."""

    def __init__(self, real: Any, imag: Any) -> None:
        self.real, self.imag = real, imag

    dtype = property(lambda self: self.real.dtype.to_complex())

    def is_complex(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "size", "dim", "ndim", "device", "numel"):
            return getattr(self.real, name)
        if name in ("T", "mT"):
            return Pair(getattr(self.real, name), getattr(self.imag, name))
        if name not in _SAME_ON_BOTH and name not in ARITHMETIC:
            raise AttributeError(f"{name} of a complex tensor cannot be exported")
        method = getattr(torch.Tensor, "reshape" if name == "view" else name)
        return lambda *args, **kwargs: on_pairs(method, (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return on_pairs(func, args, kwargs or {})


def _operator(name: str) -> Callable[..., Any]:
    if name in ("getitem", "setitem", "neg"):
        return lambda *args: on_pairs(getattr(torch.Tensor, f"__{name}__"), args, {})
    return lambda *args: ARITHMETIC[name](*args)


def is_complex(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_complex()
    return isinstance(value, Pair | complex) or value is torch.complex64


def _pair(z: Any) -> Pair:
    if isinstance(z, Pair):
        return z
    if not torch.is_tensor(z):
        return Pair(z.real, z.imag)
    if z.is_complex():  # a weight: any other complex tensor is a Pair already
        return Pair(constant(z.numpy(force=True).real), constant(z.numpy(force=True).imag))
    return Pair(z, torch.zeros_like(z))


def on_pairs(func: Any, args: Any, kwargs: Any) -> Any:
    name = name_of(func)
    if name in ARITHMETIC:
        return ARITHMETIC[name](*args, **kwargs)
    if name in ("shape", "size", "dim", "ndim", "device", "dtype"):
        return func(*args, **kwargs)
    if name not in _SAME_ON_BOTH | {"zeros", "type"}:
        raise NotImplementedError(f"{name} of a complex tensor cannot be exported")

    def part(which: str, value: Any) -> Any:
        if value is torch.complex64:
            return torch.float32
        is_data = is_complex(value) or (torch.is_tensor(value) and value.is_floating_point())
        return getattr(_pair(value), which) if is_data else value

    halves = [pytree.tree_map(lambda x, w=w: part(w, x), (args, kwargs)) for w in ("real", "imag")]
    return pytree.tree_map(Pair, *(func(*some, **named) for some, named in halves))


def _product(multiply: Callable[[Any, Any], Any], a: Any, b: Any) -> Pair:
    if not is_complex(b):
        return Pair(multiply(_pair(a).real, b), multiply(_pair(a).imag, b))
    if not is_complex(a):
        return Pair(multiply(a, _pair(b).real), multiply(a, _pair(b).imag))
    a, b = _pair(a), _pair(b)
    real = multiply(a.real, b.real) - multiply(a.imag, b.imag)
    return Pair(real, multiply(a.real, b.imag) + multiply(a.imag, b.real))


def _times(a: Any, b: Any) -> Pair:
    return _product(lambda x, y: x * y, a, b)


def _divided(a: Any, b: Any) -> Pair:
    if is_complex(b):
        b = _pair(b)
        a, b = _times(a, Pair(b.real, -b.imag)), b.real * b.real + b.imag * b.imag
    return Pair(_pair(a).real / b, _pair(a).imag / b)


def _sum(a: Any, b: Any) -> Pair:
    return Pair(_pair(a).real + _pair(b).real, _pair(a).imag + _pair(b).imag)


def _angle(z: Pair) -> torch.Tensor:
    """The exporter's own atan2 gives NaN for silence, and -pi for a negative real number."""
    slope = torch.atan(z.imag / torch.where((z.real == 0) & (z.imag == 0), 1.0, z.real.abs()))
    return torch.where(z.real < 0, torch.where(z.imag < 0, -math.pi, math.pi) - slope, slope)


def _polar(abs: Any, angle: Any) -> Pair:
    return Pair(abs * angle.cos(), abs * angle.sin())


ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": _sum,
    "radd": _sum,
    "sub": lambda a, b: _sum(a, _times(b, -1.0)),
    "rsub": lambda a, b: _sum(b, _times(a, -1.0)),
    "mul": _times,
    "rmul": _times,
    "div": _divided,
    "truediv": _divided,
    "rtruediv": lambda a, b: _divided(b, a),
    "matmul": lambda a, b: _product(torch.matmul, a, b),
    "einsum": lambda rule, a, b: _product(lambda x, y: torch.einsum(rule, x, y), a, b),
    "pow": lambda z, power: _polar(z.abs() ** power, z.angle() * power),
    "exp": lambda z: _polar(z.real.exp(), z.imag),
    "abs": lambda z: (z.real * z.real + z.imag * z.imag).sqrt(),
    "angle": _angle,
    "conj": lambda z: Pair(_pair(z).real, -_pair(z).imag),
    "real": lambda z: _pair(z).real,
    "imag": lambda z: _pair(z).imag,
    "is_complex": lambda z: True,
    "view_as_real": lambda z: torch.stack([_pair(z).real, _pair(z).imag], -1),
}
_OPERATORS = "add radd sub rsub mul rmul truediv rtruediv matmul pow abs neg getitem setitem"
for _name in _OPERATORS.split():
    setattr(Pair, f"__{_name}__", _operator(_name))


def constant(array: np.ndarray) -> torch.Tensor:
    """Made by NumPy, out of the tracer's sight."""
    return torch.from_numpy(np.array(array, np.float32))


def _matrix(kind: str, size: int, norm: str | None) -> np.ndarray:
    """What NumPy's transform makes of each real part, and then of each imaginary part."""
    if size > LARGEST:
        raise NotImplementedError(f"A transform of {size} points is too large for a matrix")
    unit = np.eye(size // 2 + 1 if kind == "irfft" else size)
    rows = unit if kind == "rfft" else np.concatenate([unit, 1j * unit])
    result = getattr(np.fft, kind)(rows, size, norm=norm)
    return result if kind == "irfft" else np.concatenate([result.real, result.imag], 1)


def _transform(kind: str) -> Callable[..., Any]:
    def transform(input: Any, n: Any = None, dim: int = -1, norm: str | None = None) -> Any:
        x = input.transpose(dim, -1)
        given = int(x.shape[-1])
        size = int(n or (2 * given - 2 if kind == "irfft" else given))
        taken = size // 2 + 1 if kind == "irfft" else size
        parts = [x] if kind == "rfft" else [_pair(x).real, _pair(x).imag]
        if given != taken:
            parts = [functional.pad(part, (0, taken))[..., :taken] for part in parts]
        y = torch.cat(parts, -1) @ constant(_matrix(kind, size, norm))
        bins = size // 2 + 1 if kind == "rfft" else size
        return (y if kind == "irfft" else Pair(y[..., :bins], y[..., bins:])).transpose(dim, -1)

    return transform


def _window(window: Any, length: Any, size: int) -> np.ndarray:
    values = np.ones(int(length or size)) if window is None else window.numpy(force=True)
    spare = size - len(values)
    return np.pad(values, (spare // 2, spare - spare // 2))


def stft(
    input: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: None = None,
) -> Any:
    size, x = int(n_fft), input.unsqueeze(-2) if input.ndim == 2 else input[None, None]
    if center:
        x = functional.pad(x, (size // 2, size // 2), pad_mode)
    matrix = _matrix("fft" if onesided is False else "rfft", size, "ortho" if normalized else None)
    filters = matrix[:size].T * _window(window, win_length, size)
    y = functional.conv1d(x, constant(filters[:, None]), stride=int(hop_length or size // 4))
    y, bins = y if input.ndim == 2 else y[0], len(filters) // 2
    z = Pair(y[..., :bins, :], y[..., bins:, :])
    return z if return_complex else ARITHMETIC["view_as_real"](z)


def istft(
    input: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> torch.Tensor:
    size, z = int(n_fft), input if input.ndim == 3 else input[None]
    hop, bins = int(hop_length or size // 4), size // 2 + 1
    window = _window(window, win_length, size)
    y = torch.cat([z.real[:, :bins], z.imag[:, :bins]], 1)
    filters = _matrix("irfft", size, "ortho" if normalized else None) * window
    x = functional.conv_transpose1d(y, constant(filters[:, None]), stride=hop)
    squares = constant(window[None, None] ** 2)
    overlap = functional.conv_transpose1d(torch.ones_like(y[:1, :1]), squares, stride=hop)
    x, start = (x / overlap.clamp(min=1e-11))[:, 0], size // 2 if center else 0
    if length is None:
        x = x[:, start : -start or None]
    else:
        x = functional.pad(x[:, start:], (0, length))[:, :length]
    return x if input.ndim == 3 else x[0]


TRANSFORMS: dict[str, Callable[..., Any]] = {
    "stft": stft,
    "istft": istft,
    "complex": Pair,
    "polar": _polar,
    "view_as_complex": lambda x: Pair(x[..., 0], x[..., 1]),
    **{f"fft_{kind}": _transform(kind) for kind in ("fft", "ifft", "rfft", "irfft")},
}
