"""Plots, players and widgets for the notebooks. Importing this sets the course's plot style."""

# ruff: noqa: E402
from audionnx.core.errors import require

for _module in ("matplotlib", "IPython", "soundfile"):
    require(_module, "show")

from audionnx.show.checks import check, close, expect_error, gist, parity
from audionnx.show.drawing import Box, draw_boxes, graph, neighbourhood
from audionnx.show.optional import available, runtimes
from audionnx.show.outputs import outputs
from audionnx.show.plots import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    bars,
    rows,
    spectrograms,
    speech,
    table,
    waveform,
)
from audionnx.show.trail import trail
from audionnx.show.uploads import chosen_files, recording, upload_button
from audionnx.show.widgets import netron, players

__all__ = [
    "BLUE",
    "GREEN",
    "GREY",
    "ORANGE",
    "PURPLE",
    "RED",
    "Box",
    "available",
    "bars",
    "check",
    "chosen_files",
    "close",
    "draw_boxes",
    "expect_error",
    "gist",
    "graph",
    "neighbourhood",
    "netron",
    "outputs",
    "parity",
    "players",
    "recording",
    "rows",
    "runtimes",
    "spectrograms",
    "speech",
    "table",
    "trail",
    "upload_button",
    "waveform",
]
