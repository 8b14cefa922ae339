"""Look a pasted error up in the course's table of errors, data/errors.toml."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from audionnx.core.assets import data_path
from audionnx.core.files import course_dir
from audionnx.core.report import Block, Field, Report


@dataclass(frozen=True)
class Cause:
    """One reason for an error, and the section of the chapter that teaches it."""

    cause: str
    fix: str
    chapter: int
    section: str

    @property
    def notebook(self) -> Path:
        return next((course_dir() / "notebooks").glob(f"{self.chapter:02}_*.ipynb"))


@dataclass(frozen=True)
class KnownError:
    """One entry of the table, whose first lines explain these fields."""

    group: str
    causes: Sequence[Cause]
    says: Sequence[str] = ()
    symptom: str = ""
    general: bool = False
    kinds: Sequence[str] = ()

    def words_in(self, message: str) -> str | None:
        """The first of its wordings that the message holds."""
        return next((words for words in self.says if _holds(message, words)), None)


@dataclass(frozen=True)
class Explanation(Report):
    """`causes` has every known cause of a message, under the words that were recognised."""

    causes: dict[str, Sequence[Cause]]

    def blocks(self) -> Iterator[Block]:
        if not self.causes:
            yield "This message is not in the index. Check that you pasted all of it."
            yield "If so, `audionnx doctor MODEL` can look for the cause in the model itself."
        for words, causes in self.causes.items():
            yield Field("The message says", words)
            for number, one in enumerate(causes, 1):
                yield ""
                yield Field(
                    f"Cause {number} of {len(causes)}" if causes[1:] else "Cause", one.cause
                )
                yield Field("Fix", one.fix)
                yield Field("Read", f'notebooks/{one.notebook.name}, "{one.section}"')
            yield ""


def known_errors() -> list[KnownError]:
    entries = tomllib.loads(data_path("errors.toml").read_text(encoding="utf-8"))["error"]
    return [KnownError(**e | {"causes": [Cause(**one) for one in e["causes"]]}) for e in entries]


def explain(message: str | Exception) -> Explanation:
    """The causes, fixes and notebooks for an error message. It needs no model.

    Args:
        message: The whole message, with your own names and paths in it, or the exception.

    Example:
        >>> import audionnx as ax
        >>> list(ax.explain("Load model from vad.onnx failed:Protobuf parsing failed.").causes)
        ['Protobuf parsing failed']
    """
    found = {words: error for error in known_errors() if (words := error.words_in(str(message)))}
    exact = {words: error for words, error in found.items() if not error.general}
    chosen = exact or dict(list(found.items())[:1])  # general entries run from narrow to wide
    return Explanation({words: error.causes for words, error in chosen.items()})


def _holds(message: str, words: str) -> bool:
    """Spaces are ignored, because a terminal breaks long lines anywhere, even inside a word."""
    rest = re.sub(r"\s", "", message).lower()
    for part in words.replace(" ", "").lower().split("…"):
        _, found, rest = rest.partition(part)
        if not found:
            return False
    return True
