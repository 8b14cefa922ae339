"""More modules for export.py: the zoo's difficulties, written in other ways."""

import math

import torch
import torch.nn.functional as F
import torchaudio
from export_zoo import FRAMES, SAMPLES, case, channels, frames, padded_batch, wave
from torch import nn


@case("magnitude_phase", wave, *SAMPLES)
class MagnitudePhase(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(65, 65, batch_first=True)

    def forward(self, x):
        window = torch.hamming_window(100)
        spec = torch.stft(x, 128, 50, 100, window, normalized=True, return_complex=True)
        gain = self.rnn(spec.abs().pow(0.3).mT)[0].sigmoid().mT
        spec = gain * spec.abs() * torch.exp(1j * torch.angle(spec))
        return torch.istft(spec, 128, 50, 100, window, normalized=True, length=x.size(-1))


@case("polar_vocoder", channels, *FRAMES)
class PolarVocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Conv1d(16, 34, 3, padding=1)
        self.inverse = torchaudio.transforms.InverseSpectrogram(32, hop_length=8)

    def forward(self, x):
        magnitude, phase = self.head(x).chunk(2, 1)
        return self.inverse(torch.polar(magnitude.exp(), phase))


@case("framed_wiener", wave, *SAMPLES)
class FramedWiener(nn.Module):
    def __init__(self):
        super().__init__()
        self.response = nn.Parameter(torch.randn(33, dtype=torch.complex64))

    def forward(self, x):
        spec = torch.fft.rfft(x.unfold(-1, 48, 24) * torch.blackman_window(48), n=64)
        spec = spec * self.response.conj() / (self.response * self.response.conj() + 0.1)
        return torch.fft.irfft(spec - spec.mean(1, keepdim=True) / 2).flatten(1)


@case("transformer_encoder", padded_batch, *FRAMES)
class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2
        )

    def forward(self, x, lengths):
        padding = torch.arange(int(lengths.max().item()))[None] >= lengths[:, None]
        return self.layers(x, src_key_padding_mask=padding)


@case("python_numbers", channels, *FRAMES)
class PythonNumbers(nn.Module):
    def forward(self, x):
        n = len(x[0, 0])
        x = F.pad(x, (0, int(math.ceil(n / 6)) * 6 - n)) / math.sqrt(n)  # noqa: RUF046
        return x[..., : round(n * 0.7) + 1] / max(float(x.abs().max()), 1e-3)


@case("large_hop", wave, *SAMPLES)
class LargeHop(nn.Module):
    def forward(self, x):
        if x.shape[-1] % 441 != 0:
            x = F.pad(x, (0, 441 - x.shape[-1] % 441))
        return x.view(1, -1, 441).square().mean(-1)


@case("limiter_with_a_cap", wave, *SAMPLES)
class Limiter(nn.Module):
    def forward(self, x):
        if x.abs().max() > 2:
            x = x / x.abs().max()
        if x.shape[-1] / 16000 > 10:
            x = x[:, :160_000]
        return x.tanh()


@case("state_tuple", frames, *FRAMES)
class StateTuple(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.state, self.calls = nn.LSTM(16, 8, 2, batch_first=True), None, 0

    def forward(self, x):
        self.calls += 1
        y, self.state = self.rnn(x, self.state)
        return y


@case("state_growing", frames, *FRAMES)
class GrowingCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.cache, self.offset = nn.Linear(16, 16), {"keys": None}, 0

    def forward(self, x):
        x = x + torch.sin((torch.arange(x.shape[1]) + self.offset) / 100)[:, None]
        self.offset += x.shape[1]
        keys = self.key(x)
        if self.cache["keys"] is not None:
            keys = torch.cat([self.cache["keys"], keys], 1)
        self.cache["keys"] = keys
        return F.scaled_dot_product_attention(x[:, None], keys[:, None], keys[:, None])


@case("state_from_one", wave, *SAMPLES)
class GainControl(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(1))

    def forward(self, x):
        self.level.mul_(0.9).add_(0.1 * x.abs().mean())
        return x / self.level


@case("cached_table", frames, *FRAMES)
class CachedTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.size = None, 0

    def forward(self, x):
        if x.shape[1] > self.size:
            self.size = x.shape[1]
            self.table = torch.cos(torch.arange(self.size)[:, None] / torch.arange(10, 26))
        return x * self.table[: x.shape[1]]


@case("squeeze_excite", channels, *FRAMES)
class SqueezeExcite(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3, padding=1)

    def forward(self, x):
        x = F.max_pool2d(self.conv(x[:, None]), 2, ceil_mode=True)
        return F.adaptive_avg_pool2d(x * F.adaptive_avg_pool2d(x, 1).sigmoid(), (3, 5))
