"""Small stateful models whose names tell nothing, exported from PyTorch."""

import functools
import io
import warnings

import onnx
import torch
from torch import nn

SIZE = 8


class Step(nn.Module):
    """Every tensor has the same size, so only data flow can tell state from audio."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.a, self.b, self.c = (nn.Linear(SIZE, SIZE) for _ in range(3))
        self.lstm, self.gru = nn.LSTM(SIZE, SIZE), nn.GRU(SIZE, SIZE)
        self.deep, self.both = nn.GRU(SIZE, SIZE, 3), nn.GRU(SIZE, SIZE // 2, bidirectional=True)
        self.cell, self.gru_cell = nn.LSTMCell(SIZE, SIZE), nn.GRUCell(SIZE, SIZE)
        self.conv, self.norm = nn.Conv1d(2, 2, 3, dilation=2), nn.LayerNorm(SIZE)

    def forward(self, x, *state):
        return getattr(self, f"_{self.kind}")(x, *state)

    def _lstm(self, x, h, c):
        y, (h, c) = self.lstm(self.a(x), (h, c))
        return x * self.b(y).sigmoid(), h, c

    def _two_grus(self, x, first, second):
        y, first = self.gru(self.norm(x), first)
        z, second = self.gru(y.softmax(-1), second)
        return self.b(z) - z.mean(-1, keepdim=True), first, second

    def _deep(self, x, h):
        y, h = self.deep(self.both(x)[0], h)
        return y.cumsum(-1), h

    def _lstm_cell(self, x, h, c):
        h, c = self.cell(self.a(x), (h, c))
        return self.b(h), h, c

    def _cell_state_is_read(self, x, h, c):
        y, (h, c) = self.lstm(x, (h, c))
        return y + self.a(c), h, c

    def _gated(self, x, h):
        keep = (self.a(x) + self.b(h)).sigmoid()
        h = keep * h + (1 - keep) * self.c(x).tanh()
        return self.a(h) * x, h

    def _cache(self, x, cache):
        joined = torch.cat([cache, x], -1)
        return self.conv(joined), joined[..., -cache.shape[-1] :]

    _long_cache = _cache

    def _tail(self, x, context):
        return self.conv(torch.cat([context, x], -1)).relu(), x[..., -4:]


ROW = (1, 1, SIZE)
SHAPES = {
    "lstm": [ROW, ROW, ROW],
    "two_grus": [ROW, ROW, ROW],
    "deep": [(3, 2, SIZE), (3, 2, SIZE)],
    "lstm_cell": [(1, SIZE)] * 3,
    "cell_state_is_read": [ROW, ROW, ROW],
    "gated": [(1, SIZE)] * 2,
    "cache": [(1, 2, 4), (1, 2, 4)],
    "long_cache": [(1, 2, 1), (1, 2, 4)],
    "tail": [(1, 2, 6), (1, 2, 4)],
}


@functools.cache
def exported(kind, opset=17):
    """The module, its ONNX model with inputs and outputs reversed, and the true state map."""
    torch.manual_seed(0)
    module, file = Step(kind).eval(), io.BytesIO()
    inputs, outputs = ["p", "q", "r"][: len(SHAPES[kind])], ["u", "v", "w"][: len(SHAPES[kind])]
    with warnings.catch_warnings(action="ignore"):
        example = tuple(map(torch.zeros, SHAPES[kind]))
        names = {"input_names": inputs, "output_names": outputs}
        torch.onnx.export(module, example, file, dynamo=False, opset_version=opset, **names)
    model = onnx.load_from_string(file.getvalue())
    model.graph.input.reverse()
    model.graph.output.reverse()
    return module, model, dict(zip(inputs[1:], outputs[1:], strict=True))
