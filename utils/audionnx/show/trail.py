"""Draw a diagnosis's trail, from the origin down to the failure. See notebook 10."""

from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt

from audionnx.core.errors import InputError
from audionnx.core.report import printable
from audionnx.show.drawing import FILLS
from audionnx.show.plots import GREY, RED, WIDTH_INCHES

if TYPE_CHECKING:
    from audionnx.tools.diagnose.result import Diagnosis

MAX_ROWS = 40


def trail(diagnosis: "Diagnosis", title: str = "") -> None:
    """One row for each stop, with what it gave. NaN, Inf and empty tensors are in red."""
    rows = [(hop.op, hop.name, hop.tensor, hop.values) for hop in diagnosis.trail]
    if not rows:
        raise InputError("This diagnosis has no trail to draw. Print it instead.")
    if (hidden := len(rows) - MAX_ROWS) > 1:
        rows[MAX_ROWS // 2 : -MAX_ROWS // 2] = [("...", f"{hidden} more", "", "")]
    _, axes = plt.subplots(figsize=(WIDTH_INCHES, 0.27 * len(rows) + 0.5))
    axes.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5))
    axes.set_axis_off()
    axes.set_title(title, parse_math=False)
    axes.plot([0.16, 0.16], [0, len(rows) - 1], color=GREY, zorder=1)
    for row, (op, name, tensor, values) in enumerate(rows):
        role = "origin" if row == 0 and name == diagnosis.origin else ""
        role = "fails" if row == len(rows) - 1 and name == diagnosis.failing_node else role
        fill = FILLS["marked" if role else "node"]
        is_odd = any(word in values.lower() for word in ("nan", "inf", "empty"))
        style: dict[str, Any] = {"va": "center", "size": 8.5, "parse_math": False}
        frame = {"boxstyle": "round,pad=0.22", "fc": fill, "ec": "#777777", "lw": 0.6}
        axes.text(0.0, row, role, weight="bold", color=RED, **style)
        axes.text(0.16, row, printable(op)[:20], ha="center", bbox=frame, **style)
        axes.text(0.26, row, printable(name)[-38:], **style)
        axes.text(0.55, row, tensor, color="#555555", **style)
        if values != "fails":
            axes.text(0.76, row, values[:34], color=RED if is_odd else "k", **style)
