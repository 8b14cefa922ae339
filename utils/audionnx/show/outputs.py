"""Draw and play the outputs of a model that we know nothing about. See notebook 25."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from audionnx.show.plots import GREY, rows, waveform
from audionnx.show.widgets import players

MOST_OUTPUTS, MOST_LINES = 4, 4
LEAST_SAMPLES, PLAYED_SECONDS = 4000, 15


def outputs(
    results: Mapping[str, np.ndarray],
    audio: np.ndarray | None = None,
    sample_rate: int = 16000,
    chunk: int | None = None,
    context: int = 0,
) -> None:
    """A plot for each output, and a player for each that looks like sound.

    Args:
        results: Each output with its chunks along the first axis, as `run_model.py` saves them.
        audio: The recording that went in, if one did.
        sample_rate: The rate of the recording, and of any sound that came out.
        chunk, context: How the recording was cut. None if it went in whole.
    """
    numeric = {n: a for n, a in results.items() if a.size and a.dtype.kind in "biuf"}
    shown = dict(list(numeric.items())[:MOST_OUTPUTS])
    if left_out := [name for name in results if name not in shown]:
        print(f"Not drawn: {left_out[:8]}", "and more" if len(left_out) > 8 else "")
    sounds = {} if audio is None else {"what went in": audio}
    all_axes = rows(max(1, len(sounds) + len(shown)), sharex=False)
    if audio is not None:
        waveform(audio, sample_rate, "What went in", all_axes[0], GREY)
    for axes, (name, array) in zip(all_axes[len(sounds) :], shown.items(), strict=False):
        title = f"{name} {list(array.shape[1:])}"
        if len(array) > 1:
            title += f", {len(array)} calls"
        if found := _as_sounds(name, array.astype(np.float32), chunk, context):
            for place, sound in enumerate(found.values()):
                waveform(sound, sample_rate, title, axes, f"C{place}")
            sounds |= found
        else:
            _draw(axes, array.astype(np.float32), chunk and chunk / sample_rate)
            axes.set_title(title, parse_math=False)
    plt.show()
    if sounds:
        players({n: s[: PLAYED_SECONDS * sample_rate] for n, s in sounds.items()}, sample_rate)


def _as_sounds(
    name: str, array: np.ndarray, chunk: int | None, context: int
) -> dict[str, np.ndarray]:
    """Samples swing about zero, and come as fast as they went in."""
    width = max(array.shape[1:], default=1)
    is_sound = width in (chunk, chunk + context) if chunk else width >= LEAST_SAMPLES
    swings = -2 < array.min() < 0 < array.max() < 2
    if not is_sound or not swings or array[0].size > MOST_LINES * width:
        return {}
    frames = np.moveaxis(array, array.shape.index(width, 1), -1).reshape(len(array), -1, width)
    hop = chunk or width
    joined = np.zeros((frames.shape[1], (len(frames) - 1) * hop + width), np.float32)
    for index, frame in enumerate(frames):
        joined[:, index * hop :][:, :width] += frame
    label = f"{name}, overlap-added" if width > hop else name
    if len(joined) == 1:
        return {label: joined[0]}
    return {f"{label} {row}": sound for row, sound in enumerate(joined, 1)}


def _draw(axes: Axes, array: np.ndarray, seconds_a_call: float | None) -> None:
    """A few values as lines, and many as an image. Along x are the calls, or the longest axis."""
    label, step = "seconds" if seconds_a_call else "call", seconds_a_call or 1.0
    if len(array) == 1:
        longest = int(np.argmax(array.shape))
        array, label, step = np.moveaxis(array, longest, 0), "place on its longest axis", 1.0
    table = array.reshape(len(array), -1)
    if table.shape[1] <= MOST_LINES:
        axes.plot(np.arange(len(table)) * step, table, marker="." if len(table) < 50 else "")
        axes.margins(x=0)
    else:
        extent = (0, len(table) * step, 0, table.shape[1])
        colours = plt.get_cmap("magma", 24)
        image = axes.imshow(table.T, colours, origin="lower", aspect="auto", extent=extent)
        plt.colorbar(image, cax=axes.inset_axes((1.01, 0, 0.015, 1)))
    axes.set_xlabel(label)
