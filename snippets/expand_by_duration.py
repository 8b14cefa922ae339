"""Repeat each phoneme by its duration, with no Loop in the exported file."""

import torch


def expand_by_duration(hidden, durations, dim):
    """`hidden.repeat_interleave(durations, dim)`, with no Loop or Sequence in the ONNX file.

    `durations` is one sentence's whole numbers, as [N], [1, N] or [1, 1, N]. Below 0 counts as 0.
    """
    if not torch.jit.is_tracing() and durations.numel() != hidden.shape[dim]:
        raise ValueError(f"Give one duration for each step on axis {dim}, a sentence at a time.")
    ends = durations.reshape(-1).float().clamp(min=0).cumsum(0)  # tract cannot sum int64
    ended = ends[:, None] <= torch.arange(ends[-1].long())  # [phonemes, frames]
    return hidden.index_select(dim, ended.float().sum(0).int())
