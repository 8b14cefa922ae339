"""Results that print as plain text and as Markdown. Text from a model never becomes markup."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm


def printable(text: object) -> str:
    """One line of text, with control characters spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def print_anywhere(text: str) -> None:
    """A node's name may not suit a Windows console."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def escape_markdown(text: object) -> str:
    """One line that Markdown shows exactly as written."""
    # Character references are inert in every renderer; backslashes confuse MathJax.
    special = r"[\\`*\[\]<>|$~&#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]"
    return re.sub(special, lambda found: f"&#{ord(found[0])};", printable(text))


def shape_text(shape: Iterable[object] | None) -> str:
    """A shape as the course writes it: `[batch, 576]`, with `?` for an unknown size."""
    if shape is None:
        return "any shape"
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


@dataclass(frozen=True)
class Field:
    """A labelled line."""

    label: str
    value: object

    def text(self) -> str:
        return f"{self.label}: {printable(self.value)}"

    def markdown(self) -> str:
        return f"**{escape_markdown(self.label)}:** {escape_markdown(self.value)}"


@dataclass(frozen=True)
class Verbatim:
    """Lines kept as they are, such as a runtime's error."""

    content: str

    def text(self) -> str:
        return "\n".join("    " + printable(line) for line in self.content.splitlines())

    def markdown(self) -> str:
        return self.text()  # an indented code block has no fence to break out of


@dataclass(frozen=True)
class Table:
    """Rows under a header."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def text(self) -> str:
        lines = [[printable(cell) for cell in row] for row in [self.header, *self.rows]]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def markdown(self) -> str:
        lines = [[escape_markdown(cell) for cell in row] for row in [self.header, *self.rows]]
        lines.insert(1, [":--"] * len(self.header))
        return "\n".join("| " + " | ".join(line) + " |" for line in lines)


Block = str | Field | Verbatim | Table


class Report:
    """Base of the result dataclasses: `blocks` says what to show, and this class shows it."""

    def __init_subclass__(cls) -> None:
        # IPython prefers a dataclass's own __repr__ to an inherited _repr_pretty_.
        cls._repr_pretty_ = Report._repr_pretty_  # type: ignore[method-assign]

    def blocks(self) -> Iterable[Block]:
        raise NotImplementedError

    def __str__(self) -> str:
        parts = []
        for block in self.blocks():
            text = printable(block) if isinstance(block, str) else block.text()
            parts.append(f"\n{text}\n" if isinstance(block, Table | Verbatim) else text)
        return "\n".join(parts).replace("\n\n\n", "\n\n").strip("\n")

    def _repr_markdown_(self) -> str:
        return "\n\n".join(
            escape_markdown(block) if isinstance(block, str) else block.markdown()
            for block in self.blocks()
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


QUIET_SECONDS = 2.0


def progress(
    description: str, total: int | None, unit: str, *, at_once: bool = False, wanted: bool = True
) -> Any:
    """A tqdm bar on stderr, in a terminal or a notebook. `AUDIONNX_NO_PROGRESS` hides every bar."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        leave=False,
        delay=0 if at_once else QUIET_SECONDS,
        disable=not (wanted and is_watched) or bool(os.environ.get("AUDIONNX_NO_PROGRESS")),
    )
