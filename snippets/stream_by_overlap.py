"""Measure an offline model's receptive field, and stream it by overlapping chunks."""

import numpy as np


def margin_of(run, example):
    """How many input steps of context a chunk needs on each side. Check the stream all the same:
    an operator such as Max can swallow the NaN."""
    poisoned, middle = example.copy(), example.shape[-1] // 2
    poisoned[..., middle] = np.nan
    output = run(poisoned)
    spoiled = np.isnan(output).reshape(-1, output.shape[-1]).any(axis=0)
    if not spoiled.any() or spoiled[0] or spoiled[-1]:
        raise ValueError("No limit found. The example is too short, or the model needs all of it.")
    steps = np.flatnonzero(spoiled) * example.shape[-1] // output.shape[-1]
    return int(np.abs(steps - middle).max())


def stream_by_overlap(run, pieces, margin):
    """Yield the offline output bit by bit, from input that arrives in pieces. If the model has
    strides, `margin` and each piece must be multiples of their product."""
    held, done = None, 0  # the input still needed, and how much of it has had its output
    for piece in pieces:
        held = piece if held is None else np.concatenate([held, piece], axis=-1)
        if (ready := held.shape[-1] - margin) > done:
            output = run(held)
            ratio = output.shape[-1] / held.shape[-1]
            yield output[..., round(done * ratio) : round(ready * ratio)]
            held, done = held[..., max(ready - margin, 0) :], min(ready, margin)
    if held is not None and held.shape[-1] > done:
        output = run(held)
        yield output[..., round(done * output.shape[-1] / held.shape[-1]) :]
