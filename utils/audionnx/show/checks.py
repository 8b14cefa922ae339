"""What a notebook checks in front of its reader: parity, a live error, an answer."""

import os
import re
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from audionnx.core.files import cache_dir
from audionnx.core.report import printable
from audionnx.show.optional import is_not_installed, skip
from audionnx.verify import messages
from audionnx.verify.agreement import difference

UNANSWERED, RIGHT, WRONG = "No answer yet.", "That is right.", "Not yet."


def parity(
    reference: ArrayLike,
    results: Mapping[str, ArrayLike],
    controls: Mapping[str, ArrayLike] | None = None,
    *,
    against: str,
    tolerance: float = 1e-4,
) -> None:
    """Print how far each array is from a reference, and raise if a result is out of tolerance.

    Args:
        reference: The right values.
        results: Arrays that must match it, by label.
        controls: Arrays that were made wrongly on purpose, by label.
        against: What the reference is, for the heading.
        tolerance: The largest absolute difference that counts as a match.

    Example:
        >>> from audionnx import show
        >>> show.parity([1, 2], {"sum": [1, 2]}, {"reversed": [2, 1]}, against="NumPy")
        Largest difference from NumPy:
          sum                         identical
          wrong on purpose: reversed  1
    """
    arrays = {**results, **{f"wrong on purpose: {k}": x for k, x in (controls or {}).items()}}
    width, failed = max(map(len, arrays), default=0), []
    print(f"Largest difference from {against}:")
    for label, array in arrays.items():
        found = difference([np.asarray(reference, float)], [np.asarray(array, float)])
        if found.max_error < tolerance:
            text = f"{found.max_error:.1e}" if found.max_error else "identical"
            if label not in results:
                text += ", so the test cannot see this mistake"
        else:
            rounded = float(f"{found.max_error:.1g}")
            text = f"{rounded:g}" if found.same_shape else str(found.problem)
            if label in results:
                failed.append(label)
        print(f"  {label:{width}}  {text}")
    if failed:
        raise AssertionError(f"These do not match {against}: {', '.join(failed)}.")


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


def check(answer: Any, is_right: Callable[[Any], object], hint: str) -> None:
    """Print whether `answer` passes `is_right`, with `hint` if it does not.

    Args:
        answer: What the learner gave. None means that they have not answered.
        is_right: Takes the answer, and returns something true if it is right.
        hint: Where to look next. It should not give the answer away.

    Example:
        >>> from audionnx import show
        >>> show.check(5, lambda count: count == 4, "Count inside the subgraphs too.")
        Not yet. Count inside the subgraphs too.
    """
    if answer is None:
        print(UNANSWERED, "Fill in the cell above, run it, and run this one again.")
        return
    try:
        print(RIGHT if is_right(answer) else f"{WRONG} {hint}")
    except Exception as error:
        if is_not_installed(error):  # that is no fault of the answer
            skip(error)
            return
        print(f"{WRONG} Trying your answer raised {type(error).__name__}: {error}\n{hint}")


def close(answer: Any, wanted: ArrayLike, within: float = 1e-4) -> bool:
    """Whether `answer` holds the numbers of `wanted`, each to `within`, in any reasonable form.

    A number, a list, an array and a tensor all count, and so do extra axes of size 1.

    Example:
        >>> from audionnx import show
        >>> show.close([[0.2]], 0.217, within=0.05), show.close([0.2, 0.2], 0.217, within=0.05)
        (True, False)
    """
    answer = answer.tolist() if hasattr(answer, "tolist") else answer  # a tensor may hold gradients
    given, right = (np.squeeze(np.asarray(numbers, float)) for numbers in (answer, wanted))
    return given.shape == right.shape and bool(np.allclose(given, right, rtol=0, atol=within))
