"""Other ways to compute the PyTorch operations that the tracer refuses, or ties to one length."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from audionnx.tools.export.spectra import TRANSFORMS, constant, is_complex, on_pairs
from audionnx.tools.export.watch import leaves, name_of

LONGEST_RESPONSE = 1 << 15
WORDS = {
    "complex": "The tracer has no complex tensors. Each became a real and an imaginary part, and "
    "each Fourier transform a convolution or a matrix product.",
    "window": "A window function that the tracer cannot export became a constant.",
    "frames": "unfold and as_strided keep the example's number of frames. The frames are now "
    "gathered with indices that follow the length.",
    "pool": "Adaptive pooling is exported only for one length. It became a product with a mask "
    "that follows the length.",
    "attention": "MultiheadAttention reshapes to the example's length. Its packed projection "
    "became three linear layers, which do not.",
    "transpose": "The tracer does not know .mT, so it became transpose(-1, -2).",
    "packed": "pad_packed_sequence is exported to pad to the input's length. Its result is now cut "
    "to the longest sequence, as in PyTorch.",
    "padding": "Without gradients, TransformerEncoder gives zeros for padding. So does the file.",
    "filter": "lfilter loops over the samples, out of the tracer's sight. It became a convolution "
    "with the filter's response to an impulse, cut where that has died away.",
}


def _unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    axis = dimension % input.ndim
    starts = torch.arange((input.shape[axis] - size) // step + 1) * step
    frames = input[(slice(None),) * axis + (starts[:, None] + torch.arange(size),)]
    return frames.permute(*(i for i in range(input.ndim + 1) if i != axis + 1), axis + 1)


def _as_strided(input: Tensor, size: Any, stride: Any) -> Tensor:
    index = torch.zeros((), dtype=torch.long)
    for count, step in zip(size, stride, strict=True):
        index = index[..., None] + torch.arange(count) * step
    return input.reshape(-1)[index]


def _adaptive_pool(input: Tensor, output_size: Any) -> Tensor:
    count = output_size[0] if isinstance(output_size, tuple | list) else output_size
    length, bins = input.shape[-1], torch.arange(count)
    steps = torch.arange(length)[:, None]
    inside = ((steps + 1) * count > bins * length) & (steps * count < (bins + 1) * length)
    return input @ inside.to(input.dtype) / inside.sum(0).to(input.dtype)


def _adaptive_pool_2d(input: Tensor, output_size: Any) -> Tensor:
    for count in output_size if isinstance(output_size, tuple | list) else [output_size] * 2:
        input = input.transpose(-1, -2)
        input = input if count is None else _adaptive_pool(input, count)
    return input


def _pad_packed(data: Tensor, sizes: Tensor, batch_first: bool, value: float, total: Any) -> Any:
    padded, lengths = torch._pad_packed_sequence(data, sizes, batch_first, value, total)
    if int(total) == len(sizes):
        longest = lengths.int().max().long()  # the exporter makes them int32 behind our back
        padded = padded[:, :longest] if batch_first else padded[:longest]
    return padded, lengths


def _projections(q: Tensor, k: Tensor, v: Tensor, w: Tensor, b: Any = None) -> list[Tensor]:
    biases = [None] * 3 if b is None else b.chunk(3)
    return [functional.linear(*parts) for parts in zip((q, k, v), w.chunk(3), biases, strict=True)]


def convolved(waveform: Tensor, a_coeffs: Tensor, b_coeffs: Tensor) -> Tensor:
    a, b = (c.numpy(force=True).astype(float) for c in (a_coeffs, b_coeffs))
    spectrum = np.fft.rfft(b, 4 * LONGEST_RESPONSE) / np.fft.rfft(a, 4 * LONGEST_RESPONSE)
    response = np.fft.irfft(spectrum)
    audible = np.abs(response) > 1e-10 * np.abs(response).max(1, keepdims=True)
    taps = int(np.flatnonzero(audible.any(0)).max(initial=0)) + 1
    if taps > LONGEST_RESPONSE or not audible.any():
        raise NotImplementedError("This filter rings too long to become a convolution")
    filters = constant(response[:, None, :taps][..., ::-1])
    return functional.conv1d(functional.pad(waveform, (taps - 1, 0)), filters, groups=len(a))


_REPLACEMENTS: dict[str, tuple[str, Callable[..., Any]]] = {
    **{name: ("complex", function) for name, function in TRANSFORMS.items()},
    "mT": ("transpose", lambda x: x.transpose(-1, -2)),
    "pad_packed_sequence": ("packed", _pad_packed),
    "as_strided": ("frames", _as_strided),
    "adaptive_avg_pool1d": ("pool", _adaptive_pool),
    "adaptive_avg_pool2d": ("pool", _adaptive_pool_2d),
}


class Patches(TorchFunctionMode):
    """`used` collects the keys in `WORDS` of those that the module needed."""

    def __init__(self) -> None:
        super().__init__()
        self.used: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if func is Tensor.unfold:  # functional.unfold has the same name
            return self._noting("frames", _unfold)(*args, **kwargs)
        if name in _REPLACEMENTS:
            return self._noting(*_REPLACEMENTS[name])(*args, **kwargs)
        if any(map(is_complex, leaves([args, *kwargs.values()]))):
            return self._noting("complex", on_pairs)(func, args, kwargs)
        if name.endswith("_window"):
            return self._noting("window", constant)(func(*args, **kwargs).numpy())
        return func(*args, **kwargs)

    def _noting(self, key: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            self.used.add(key)
            return function(*args, **kwargs)

        return noted

    def _encoder(self) -> Callable[..., Tensor]:
        plain = torch.nn.TransformerEncoder.forward

        def forward(
            encoder: Any,
            src: Tensor,
            mask: Any = None,
            src_key_padding_mask: Any = None,
            **rest: Any,
        ) -> Tensor:
            if src_key_padding_mask is None or mask is not None or not encoder.use_nested_tensor:
                return plain(encoder, src, mask, src_key_padding_mask, **rest)
            self.used.add("padding")
            norm, encoder.norm = encoder.norm, None
            y = plain(encoder, src, mask, src_key_padding_mask, **rest)
            y, encoder.norm = y.masked_fill(src_key_padding_mask.bool()[..., None], 0), norm
            return y if norm is None else norm(y)

        return forward

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        projections = self._noting("attention", _projections)
        attention = patch.object(functional, "_in_projection_packed", projections)
        encoder = patch.object(torch.nn.TransformerEncoder, "forward", self._encoder())
        with attention, encoder, lfilter_as(self._noting("filter", convolved)), self:
            yield


def lfilter_as(function: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    filtering = sys.modules.get("torchaudio.functional.filtering")
    return patch.object(filtering, "_lfilter", function) if filtering else contextlib.nullcontext()


def gru_cell(self: Any, input: Tensor, hx: Tensor | None = None) -> Tensor:
    """`GRUCell.forward` in operations that export from a script."""
    h = input.new_zeros(input.shape[0], self.hidden_size) if hx is None else hx
    x_reset, x_update, x_new = functional.linear(input, self.weight_ih, self.bias_ih).chunk(3, 1)
    h_reset, h_update, h_new = functional.linear(h, self.weight_hh, self.bias_hh).chunk(3, 1)
    new = torch.tanh(x_new + torch.sigmoid(x_reset + h_reset) * h_new)
    return new + torch.sigmoid(x_update + h_update) * (h - new)
