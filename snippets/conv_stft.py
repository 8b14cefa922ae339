"""An STFT and its inverse for PyTorch that export as convolutions."""

import torch
import torch.nn.functional as F


class ConvStft(torch.nn.Module):
    """`torch.stft` and `torch.istft` with `center=True`, on [batch, bins, frames, 2] reals."""

    def __init__(self, window, hop):
        super().__init__()
        if hop > len(window) // 2:
            raise ValueError("The hop must be at most half a window, or the last samples are lost.")
        self.size, self.hop, self.bins = len(window), hop, len(window) // 2 + 1
        waves = torch.fft.rfft(torch.diag(window.double()), dim=0)  # [bins, size]
        # Each bin stands for its mirror image too, unless it is its own.
        counts = 2 - (2 * torch.arange(self.bins) % self.size == 0).double()[:, None]
        for name, rows in {"analysis": waves, "synthesis": waves * counts / self.size}.items():
            self.register_buffer(name, torch.cat([rows.real, rows.imag])[:, None].float())
        self.register_buffer("squares", window.float()[None, None] ** 2)

    def forward(self, x):
        padded = F.pad(x[:, None], [self.size // 2] * 2, mode="reflect")
        both = F.conv1d(padded, self.analysis, stride=self.hop)
        return torch.stack([both[:, : self.bins], both[:, self.bins :]], dim=-1)

    def inverse(self, pairs, length):
        """`length` is the signal's, which the frames give only to the nearest hop."""
        both = torch.cat([pairs[..., 0], pairs[..., 1]], dim=1)
        summed = F.conv_transpose1d(both, self.synthesis, stride=self.hop)
        envelope = F.conv_transpose1d(torch.ones_like(both[:1, :1]), self.squares, stride=self.hop)
        inside = slice(self.size // 2, self.size // 2 + length)
        return summed[:, 0, inside] / envelope[:, 0, inside]
