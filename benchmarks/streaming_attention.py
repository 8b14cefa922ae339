"""Attention with caches, against a sliding window: python benchmarks/streaming_attention.py

The model is ours, with random weights: four transformer layers of width 256, with rotary positions.
Exits with 1 if caches are not three times cheaper, or if a call grows dearer over the recording.
"""

import argparse
import io
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

import audionnx as ax
from audionnx.core.report import Table

LAYERS, WIDTH, HEADS, FRAMES_A_MINUTE = 4, 256, 4, 6000
TURN = 75  # the sliding window is timed once in so many calls


class Layer(nn.Module):
    def __init__(self, band: int) -> None:
        super().__init__()
        self.band, self.out = band, nn.Linear(WIDTH, WIDTH)
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.SiLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        steps, half = torch.arange(x.shape[1]), WIDTH // HEADS // 2
        distance = steps[:, None] - steps
        angle = steps[:, None] * (1e-4 ** (torch.arange(half) / half)).repeat(2)
        q, k, v = self.qkv(x).reshape(1, -1, 3, HEADS, 2 * half).permute(2, 0, 3, 1, 4)
        q, k = (
            p * angle.cos() + torch.cat([-p[..., half:], p[..., :half]], -1) * angle.sin()
            for p in (q, k)
        )
        seen = (distance >= 0) & (distance < self.band)
        heard = nn.functional.scaled_dot_product_attention(q, k, v, seen)
        x = x + self.out(heard.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


def exported(band: int) -> onnx.ModelProto:
    torch.manual_seed(0)
    module, file = nn.Sequential(*(Layer(band) for _ in range(LAYERS))).eval(), io.BytesIO()
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {1: "time"}}}
    with warnings.catch_warnings(action="ignore"):  # the exporter's own
        torch.onnx.export(module, (torch.zeros(1, 20, WIDTH),), file, dynamo=False, **names)
    return onnx.load_from_string(file.getvalue())


def timed(call: Callable[[Any], Any], x: np.ndarray) -> tuple[float, np.ndarray]:
    """CPU milliseconds, and the output."""
    start = time.process_time()
    y = call({"x": x})["y"]
    return 1000 * (time.process_time() - start), y


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--band", type=int, default=64, help="frames that each frame sees")
    parser.add_argument("--chunk", type=int, default=16, help="frames a call")
    parser.add_argument("--minutes", type=int, default=10)
    options = parser.parse_args()
    model, chunk, random = exported(options.band), options.chunk, np.random.default_rng(0)
    result = ax.make_streaming(model, chunk)
    stream, fresh = result.stream(), result.stream()
    offline = ax.Session(model, "onnxruntime", {"threads": 1}, in_process=True)
    window = np.zeros(
        (1, LAYERS * (options.band - 1) + chunk, WIDTH), "f"
    )  # the least that is exact
    rows, savings = [], []
    for minute in range(1, options.minutes + 1):
        cached, again, snrs = [], [], []
        for call in range(1, FRAMES_A_MINUTE // chunk + 1):
            piece = random.standard_normal((1, chunk, WIDTH), "f")
            window = np.concatenate([window[:, chunk:], piece], axis=1)
            cost, got = timed(stream.push, piece)
            cached.append(cost)
            if call % TURN == 0 and call * chunk >= window.shape[1]:
                cost, wanted = timed(offline.run, window)
                again.append(cost)
                snrs.append(ax.snr(wanted[:, -chunk:], got))
        costs = np.median(cached), np.median(again)
        savings.append(costs[1] / costs[0])
        rows.append([minute, *(f"{n:.2f}" for n in (*costs, savings[-1])), f"{min(snrs):.0f}"])
    print(f"{chunk} frames a call, or a window of {window.shape[1]}. ONNX Runtime, one thread.")
    print(Table(["minute", "caches ms", "window ms", "cheaper", "SNR dB"], rows).text())
    # Taking turns cancels any change in the machine's speed.
    turns = [[timed(each.push, piece)[0] for each in (stream, fresh)] for _ in range(200)]
    growth = np.median([old / new for old, new in turns])
    print(f"Caches are {np.median(savings):.1f} times cheaper.")
    print(f"At the end, a call costs {growth:.2f} of one to a new stream.")
    return 0 if min(savings) >= 3 and growth < 1.25 else 1


if __name__ == "__main__":
    sys.exit(main())
