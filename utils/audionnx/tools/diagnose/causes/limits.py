"""A decoder or a stream has reached the last row of its table of positions. The model is sound."""

from collections.abc import Iterator

import numpy as np

from audionnx.core.errors import InputError, logged
from audionnx.core.find_state import find_state
from audionnx.core.inputs import dynamic_axes, resized
from audionnx.core.nodes import attribute
from audionnx.core.signature import Arrays
from audionnx.tools.diagnose.case import Case, Change
from audionnx.tools.diagnose.hypothesis import Hypothesis
from audionnx.tools.diagnose.result import mention
from audionnx.verify.trace import Step, Value
from audionnx.verify.tracer import ancestry, path_to


def last_position(case: Case) -> Iterator[Hypothesis]:
    """A guess for each cache and each offset that sends a look-up past the end of its table."""
    for step in case.trace.steps:
        if not (found := _overrun(step)):
            continue
        table, position, rows, excess = found
        upstream = ancestry([position])
        for value in (value for value in upstream if value.is_input):
            path = path_to(value, upstream)
            # A number that is looked up as it came is a token, and not a position.
            is_token = step.op == "Gather" and not any(
                v.step and v.step.op in _COUNTING for v in path
            )
            if is_token and "pos" not in value.name.lower():
                continue
            for state, limit, feeds in _earlier(case, value, excess):
                cause = (
                    f"input {value.name!r} {state}, so this step runs past the end of "
                    f"{mention(table)}, which has {rows} positions. The model is sound."
                )
                fix = (
                    f"{limit} Stop before that, or start again with empty caches. If a decoder "
                    "gets that far, find out why no end token came."
                )
                change = Change("one step short of that limit", feeds=feeds)
                yield Hypothesis(
                    "too_long", cause, fix, path, [change], case.failing_step, is_guess=True
                )
        return


_COUNTING = ("Add", "CumSum", "Range", "Shape")


def _overrun(step: Step) -> tuple[Value, Value, int, int] | None:
    """The table, the position that is asked of it, its rows, and how far that is past its end."""
    table = step.input(0)
    if step.op == "Slice" and (ends := step.input(2)) and len(ends.numbers) == 1:
        axes = step.input(3)
        position, axis, needed = ends, axes.numbers[0] if axes else 0, ends.numbers[0]
    elif step.op == "Gather" and (indices := step.input(1)):
        position, axis, needed = indices, attribute(step.node, "axis", 0), int(indices.high) + 1
    else:
        return None
    if not table or not table.constant or position.constant or len(table.shape) <= axis:
        return None
    rows = table.shape[axis]
    return (table, position, rows, needed - rows) if needed > rows else None


def _earlier(case: Case, value: Value, excess: int) -> Iterator[tuple[str, str, Arrays]]:
    """How far the input has got, its limit in words, and the feeds of that many steps earlier."""
    name, array = value.name, case.feeds[value.name]
    caches: list[tuple[str, int]] = []
    with logged("The model's state is not known", InputError):
        state = find_state(case.model)
        axes = dynamic_axes(case.model, case.feeds)
        caches = [
            (n, axis) for n, axis in axes if n in state and case.feeds[n].shape[axis] > excess
        ]

    def shortened(cache: tuple[str, int]) -> Arrays:
        return resized(case.model, case.feeds, cache, case.feeds[cache[0]].shape[cache[1]] - excess)

    for cache in (cache for cache in caches if cache[0] == name):
        size = array.shape[cache[1]]
        limit = f"With this many new steps, the cache {name!r} may hold {size - excess} at most."
        yield f"holds {size} steps", limit, shortened(cache)
    if array.dtype.kind in "iu" and array.size and array.min() >= excess and name != case.signal:
        limit = f"With this many new steps, keep {name!r} at or below {array.max() - excess}."
        for feeds in [case.feeds, *map(shortened, caches[:1])]:
            yield (
                f"is {array.max()}",
                limit,
                feeds | {name: np.asarray(array - excess, array.dtype)},
            )
