"""Two sizes that must be equal are not. Follow each back, and see where they part."""

import itertools

from audionnx.core.nodes import RECURRENT, attribute
from audionnx.core.report import shape_text
from audionnx.tools.diagnose.case import Case, Change
from audionnx.tools.diagnose.hypothesis import Hypothesis
from audionnx.tools.diagnose.lengths import Lengths
from audionnx.tools.diagnose.lineage import BROADCASTING, Size, lineage, pairs_at, values_of
from audionnx.tools.diagnose.result import mention
from audionnx.verify.trace import Step


def clash(case: Case, step: Step) -> Hypothesis | None:
    if step.op == "Split" and (data := step.input(0)):
        whole = Size(data, attribute(step.node, "axis", 0) % len(data.shape))
        if (parts := step.input(1)) and (total := sum(parts.numbers)) != whole.number:
            chain = lineage(Size(parts, parts.numbers.index(max(parts.numbers)), False))
            meets = f"{mention(step)} cuts {whole.number} into parts that add up to {total}"
            return _blame(case, step, lineage(whole), chain, total, meets)
    for first, second, factor in pairs_at(step):
        if first.number != second.number * factor:
            wanted = second.number * factor
            meets = f"{mention(step)} gets sizes {first.number} and {wanted}"
            return _blame(case, step, lineage(first), lineage(second), wanted, meets)
    return None


def baked(case: Case, chain: list[Size], goal: tuple[Size, int] | None, misfit: str) -> Hypothesis:
    """A constant stands where a size should follow the input. `goal` is a size that would suit."""
    constant = mention(chain[-1].value)
    if goal is None:
        cause = f"{constant} holds a size, {chain[0].number}, that does not fit: {misfit}."
        return Hypothesis("baked_size", cause, "Replace it with the true size.", values_of(chain))
    source = lineage(goal[0])
    search = Lengths(case, source[-1])
    length = search.reaching(*goal) or search.nearby()
    if length and search.is_periodic(length):
        cause = f"The length of {mention(source[-1].value)} does not divide evenly: {misfit}."
        found = Hypothesis("wrong_length", cause, "Pad or cut it.", values_of(source))
        return search.advise(found, length)
    cause = (
        f"The size {chain[0].number} is baked into {constant}, as happens in tracing, although "
        f"it should follow the input: {misfit}."
    )
    fix = "Export again with a dynamic axis, so that this size is -1 or comes from Shape."
    found = Hypothesis("baked_size", cause, fix, values_of(chain))
    return search.advise(found, length)


def _blame(
    case: Case, step: Step, one: list[Size], other: list[Size], wanted: int, meets: str
) -> Hypothesis:
    if one[-1].value.constant and not other[-1].value.constant:
        one, other, wanted = other, one, one[0].number
    ends = one[-1].value, other[-1].value
    if ends[0].constant:
        cause = f"{mention(ends[1])} does not fit {mention(ends[0])}: {meets}."
        fix = "No feed can cure this. Export the model again, or undo the last edit to it."
        return Hypothesis("invalid_graph", cause, fix, values_of(other))
    if ends[1].constant:
        return _against_constant(case, step, one, other, wanted, meets)
    if fork := next((size for size in one if size in other), None):
        return _branches(case, one[: one.index(fork) + 1], other[: other.index(fork) + 1], meets)

    def is_secondary(chain: list[Size]) -> tuple[bool, int]:
        end, names = chain[-1], [value.name for value in case.model.graph.input]
        return not end.is_axis, names.index(end.value.name) if end.value.is_input else len(names)

    one, other = sorted((one, other), key=is_secondary)
    path, certain = values_of(other), True
    if not path[-1].is_input:
        back, certain = case.back_to_input(path[-1])
        path += back
    cause = f"{mention(path[-1])} does not agree with {mention(one[-1].value)}: {meets}."
    fix = "Make the two describe the same length and the same batch."
    return Hypothesis("wrong_length", cause, fix, path, certain=certain)


def _against_constant(
    case: Case, step: Step, free: list[Size], fixed: list[Size], wanted: int, meets: str
) -> Hypothesis:
    end, table = free[-1], fixed[-1]
    if not table.is_axis:
        found = baked(case, fixed, (free[0], wanted), meets)
        if step.op in RECURRENT and fixed[0].value is step.input(4):
            fix = (
                "Export again with the lengths as a tensor, or remove sequence_lens. "
                "Padding would hide the error, and ignore all past that length."
            )
            cause = f"{found.cause} It is the layer's sequence_lens."
            return found.but(cause=cause, fix=fix, nearest_length=None)
        return found
    search = Lengths(case, end)
    is_cropped = any(v.step and v.step.op == "Slice" for v in values_of(fixed))
    is_weight = step.op != "Concat" and not BROADCASTING.fullmatch(step.op)
    is_weight |= sum(size > 1 for size in table.value.shape) == 1 and not search.is_time
    is_first_state = step.op in RECURRENT and fixed[0].value in step.inputs[5:7]
    is_weight &= not is_first_state and not (step.op == "Concat" and wanted == 1)
    is_as_fed = end.value.is_input and end.is_axis and end.number == free[0].number
    if is_as_fed and is_weight and not is_cropped:
        cause = (
            f"Input {end.value.name!r} has size {end.number} on axis {end.index}, but "
            f"{mention(step)} has weights for {wanted}."
        )
        if turned := with_axes_swapped(case, end, wanted):
            return Hypothesis(
                "wrong_feed", f"{cause} Its axes are swapped.", turned, values_of(free)
            )
        fix = f"Feed {wanted} features there, such as mel bins. Check the order of the axes too."
        if search.axis is None:
            fix = f"The file itself declares that size. Declare {wanted}, or export it again."
        found = Hypothesis("wrong_feed", cause, fix, values_of(free))
        return search.advise(found, search.reaching(free[0], wanted))
    held = f"{mention(table.value)}, whose shape is {shape_text(table.value.shape)}"
    if wanted == 1 and (is_first_state or end.index == 0) and not is_cropped:
        cause = f"A batch size of 1 is baked into {held}, as happens in tracing: {meets}."
        fix = "Feed one recording at a time, or export again with that tensor sized from the input."
        return Hypothesis("baked_size", cause, fix, values_of(fixed))
    kind, cause = "baked_size", f"only one length suits {held}, as happens in tracing: {meets}."
    fix = "Export again with a dynamic length, so that its size follows the input."
    if is_cropped and free[0].number > wanted:
        kind, fix = "too_long", "Split the input into shorter pieces."
        cause = f"the input is too long for {held}: Slice stops at its end, so {meets}."
    found = Hypothesis(kind, cause, fix, values_of(fixed))
    return search.advise(found, search.reaching(free[0], wanted))


def with_axes_swapped(case: Case, size: Size, wanted: int) -> str | None:
    """The fix, if another axis of this input has the wanted size, and swapping the two works."""
    name, array = size.value.name, case.feeds[size.value.name]
    for axis in (axis for axis, length in enumerate(array.shape) if length == wanted > 1):
        turned = case.feeds | {name: array.swapaxes(axis, size.index).copy()}
        if case.is_cured_by(Change("", feeds=turned)):
            case.working_feeds = turned
            return f"Swap its axes {size.index} and {axis}: {shape_text(turned[name].shape)} works."
    return None


def _branches(case: Case, one: list[Size], other: list[Size], meets: str) -> Hypothesis:
    """Both sizes come from `one[-1]`. Blame the first node after it that rounds, or trims."""
    end = lineage(one[-1])[-1]
    search = Lengths(case, end)
    length = search.nearby(max(1, search.length // (one[-1].number + 1)))
    changes = []
    for chain in (one, other):
        for depth, (before, after) in enumerate(itertools.pairwise(chain[::-1])):
            if before.number != after.number and after.value.step:
                ratio = _stride(after, before)
                rounds = ratio > 1 and before.number % ratio != 0
                trims = abs(before.number - after.number) == abs(one[0].number - other[0].number)
                order = (not rounds, ratio == 1) if length else (not trims, ratio > 1)
                changes.append((order, depth, before, after, chain))
    _, _, before, after, chain = min(changes, key=lambda change: change[:2])
    cause = (
        f"{mention(after.value)} turns a length of {before.number} into {after.number} "
        f"on one of two branches, so they disagree where they meet: {meets}."
    )
    fix = "Crop the longer branch to the shorter before they meet"
    fix += ", or pad the input." if length else ", or correct that node's padding."
    path = values_of(chain[: chain.index(after) + 1])
    return search.advise(Hypothesis("branches", cause, fix, path), length)


def _stride(after: Size, before: Size) -> int:
    """By how much a node divides a length."""
    step = after.value.step
    assert step
    if step.op != "ConvTranspose" and (strides := attribute(step.node, "strides")):
        return int(strides[after.index - 2])
    if step.op in ("STFT", "Div") and (divisor := step.input(1)) and divisor.numbers:
        return max(1, int(divisor.numbers[0]))
    return max(1, round(before.number / after.number)) if after.number > 0 else 1
