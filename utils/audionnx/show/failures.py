"""Show a live error without stopping the notebook."""

import os
import re
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

from audionnx.core.files import cache_dir
from audionnx.core.report import printable
from audionnx.show.optional import is_not_installed, skip
from audionnx.verify import messages


@contextmanager
def expect_error(containing: str, *, lines: int = 24) -> Iterator[None]:
    """Print the first `lines` lines of the error that the block raises, without local folders.

    The block must raise, and the error must contain `containing`. So when a new release of a
    runtime changes its behaviour, the notebook stops and does not teach what is no longer true.
    A block whose runtime is not installed is skipped.
    """
    try:
        yield
    except Exception as error:
        if is_not_installed(error):
            skip(error)
            return
        if containing not in str(error):
            raise
        text = _without_folders(f"{type(error).__name__}: {error}")
        text = text.partition("Stack backtrace:")[0]  # tract adds one if RUST_BACKTRACE is set
        found = [printable(line.expandtabs(2)) for line in text.splitlines() if line.strip()]
        for line in found[:lines]:
            print(textwrap.fill(line, 100, subsequent_indent="  ", break_long_words=False))
        if len(found) > lines:
            print("...")
    else:
        raise AssertionError(f"Expected an error containing {containing!r}, but there was none.")


def _without_folders(text: str) -> str:
    folders = [tempfile.gettempdir(), str(cache_dir()), os.path.expanduser("~")]
    folders += filter(None, [os.environ.get("AUDIONNX_MODELS")])
    starts = "|".join(map(re.escape, folders))
    return re.sub(rf"(?<![\w/])(?:{starts})[/\\](?:[^\s/\\]+[/\\])*", "", text)


def gist(message: str) -> str:
    """The telling part of a runtime's error, without its C++ and Rust scaffolding."""
    return messages.parse(message).gist
