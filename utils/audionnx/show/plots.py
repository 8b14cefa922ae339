"""The course's static plots, in one style. GitHub shows these where it shows no players."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from IPython.core.getipython import get_ipython
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from audionnx.core.report import Block, Report, Table

# Okabe and Ito's colours, which colour-blind readers can tell apart. RED marks what is wrong.
BLUE, ORANGE, GREEN, RED, PURPLE = "#0072B2", "#E69F00", "#009E73", "#c62828", "#CC79A7"
GREY = "#999999"
WIDTH_INCHES = 9.0

plt.switch_backend(plt.get_backend())  # a notebook's backend resets the style when it starts
plt.style.use(
    {
        "figure.figsize": (WIDTH_INCHES, 2.8),
        "figure.dpi": 96,
        "figure.constrained_layout.use": True,
        "figure.facecolor": "white",
        "font.size": 10,
        "axes.prop_cycle": f"cycler(color={[BLUE, ORANGE, GREEN, RED, PURPLE, GREY]})",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlelocation": "left",
        "axes.titlesize": 11,
        "legend.frameon": False,
        "lines.linewidth": 1.4,
    }
)


def _in_words(figure: Figure) -> str:
    """A figure's titles and labels: what a screen reader says, and the site's alt text."""
    parts = [figure.get_suptitle()]
    for axes in figure.axes:
        parts += [axes.get_title(side) for side in ("left", "center")]
        if axes.get_xlabel() and axes.get_ylabel():
            parts.append(f"{axes.get_ylabel()} against {axes.get_xlabel()}")
    return "Plot: " + "; ".join(dict.fromkeys(" ".join(part.split()) for part in parts if part))


if (shell := get_ipython()) and shell.display_formatter:
    plain_text = shell.display_formatter.formatters["text/plain"]
    plain_text.for_type(Figure, lambda figure, printer, _: printer.text(_in_words(figure)))


def rows(count: int, height: float = 1.6, **options: Any) -> list[Axes]:
    """`count` plots above one another, each `height` inches tall, that share their x axis."""
    size = (WIDTH_INCHES, count * height + 0.5)
    _, axes = plt.subplots(count, squeeze=False, figsize=size, **{"sharex": True, **options})
    return list(axes[:, 0])


def waveform(
    audio: np.ndarray,
    sample_rate: int = 16000,
    title: str = "",
    axes: Axes | None = None,
    colour: str = BLUE,
) -> None:
    """Amplitude over time. Long audio is drawn as its envelope."""
    axes = axes or rows(1, 1.8)[0]
    starts = np.arange(0, len(audio), max(1, len(audio) // 2000))
    if len(starts) == len(audio):
        axes.plot(starts / sample_rate, audio, color=colour, linewidth=0.8)
    else:
        low, high = np.minimum.reduceat(audio, starts), np.maximum.reduceat(audio, starts)
        axes.fill_between(starts / sample_rate, low, high, color=colour, linewidth=0.4)
    axes.margins(x=0)
    axes.set_ylabel("amplitude")
    _label(axes, title)


def speech(
    audio: np.ndarray,
    probabilities: np.ndarray,
    segments: Iterable[tuple[int, int]] = (),
    *,
    sample_rate: int = 16000,
    chunk: int = 512,
    title: str = "",
    axes: Axes | None = None,
    colour: str = BLUE,
) -> None:
    """One speech probability a chunk over the outline of the waveform, with segments shaded."""
    axes = axes or rows(1, 2.1)[0]
    for start, end in segments:
        axes.axvspan(start / sample_rate, end / sample_rate, color=GREEN, alpha=0.18, linewidth=0)
    peak = np.abs(audio).max(initial=1e-9)
    waveform(0.5 + 0.45 * audio / peak, sample_rate, title, axes, "#c8c8c8")
    edges = np.arange(len(probabilities) + 1) * chunk / sample_rate
    axes.stairs(probabilities, edges, baseline=None, color=colour, linewidth=1.4)
    axes.set(ylim=(-0.04, 1.04), yticks=[0, 0.5, 1], ylabel="P(speech)")


def spectrograms(signals: Mapping[str, np.ndarray], sample_rate: int = 16000) -> None:
    """A spectrogram of each mono signal, all on one colour scale so that levels compare."""
    size = 512
    window = np.hanning(size)
    levels = {}
    for title, audio in signals.items():
        padded = np.pad(audio, size // 2)
        hop = max(size // 4, len(audio) // 1000)
        frames = np.lib.stride_tricks.sliding_window_view(padded, size)[::hop]
        magnitude = np.abs(np.fft.rfft(frames * window)) * 2 / window.sum()
        levels[title] = 20 * np.log10(magnitude.T + 1e-9)
    loudest = max(level.max() for level in levels.values())
    all_axes = rows(len(signals), 1.5)
    for axes, (title, level) in zip(all_axes, levels.items(), strict=True):
        image = axes.imshow(
            level,
            origin="lower",
            aspect="auto",
            extent=(0, len(signals[title]) / sample_rate, 0, sample_rate / 2000),
            cmap=plt.get_cmap("magma", 24),  # few colours keep the notebook small
            vmin=loudest - 72,
            vmax=loudest,
        )
        axes.set_ylabel("kHz")
        _label(axes, title)
    plt.colorbar(image, ax=all_axes, label="dB", pad=0.01, aspect=12 * len(signals))


def bars(
    values: Mapping[str, float],
    label: str,
    title: str = "",
    *,
    colours: str | Sequence[str] = BLUE,
    number_format: str = "{:g}",
) -> None:
    """A labelled horizontal bar for each value, from the top down."""
    (axes,) = rows(1, 0.25 * len(values) + 0.45)
    drawn = axes.barh(range(len(values)), list(values.values()), color=colours)
    axes.set_yticks(range(len(values)), list(values), parse_math=False)
    axes.bar_label(drawn, fmt=number_format, padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel(label)
    axes.set_title(title, parse_math=False)


@dataclass(frozen=True)
class _TableReport(Report):
    content: Table

    def blocks(self) -> Iterator[Block]:
        yield self.content


def table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> Report:
    """A table to end a cell with."""
    return _TableReport(Table(header, list(lines)))


def _label(axes: Axes, title: str) -> None:
    axes.set_title(title, parse_math=False)
    place = axes.get_subplotspec()
    if place is None or place.is_last_row():
        axes.set_xlabel("seconds")
