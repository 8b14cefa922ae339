"""Why a node cannot work with the shapes that it was given. See notebook 10."""

import math

from audionnx.core.errors import logged
from audionnx.core.nodes import attribute
from audionnx.core.report import shape_text
from audionnx.core.signature import input_specs
from audionnx.tools.diagnose.case import Case
from audionnx.tools.diagnose.causes import numbers
from audionnx.tools.diagnose.causes.clashes import baked, clash, with_axes_swapped
from audionnx.tools.diagnose.hypothesis import Hypothesis
from audionnx.tools.diagnose.lengths import Lengths
from audionnx.tools.diagnose.lineage import WINDOWED, Size, lineage, values_of
from audionnx.tools.diagnose.result import contents, mention
from audionnx.verify.messages import parse
from audionnx.verify.trace import Step
from audionnx.verify.tracer import ancestry, path_to

# The input that holds sizes, and the least that they may be.
_SIZES = {
    "ConstantOfShape": (0, 0),
    "Expand": (1, 0),
    "Reshape": (1, -1),
    "Resize": (3, 1),
    "Split": (1, 0),
    "Tile": (1, 0),
    "TopK": (1, 0),
}
# A node that breaks its own definition, with an axis out of range say, suits no rule.
MALFORMED = (ArithmeticError, LookupError, TypeError, ValueError)


def explain(case: Case, step: Step) -> Hypothesis:
    """The cause of a step's failure, by the first rule that fits."""
    rules = (_spoiled, _empty_constant, numbers.bad_index, _too_short, _impossible, _reshape)
    for rule in (*rules, clash, _too_large, _by_experiment):
        with logged(f"{rule.__name__} does not apply", *MALFORMED):
            if found := rule(case, step):
                return found
    given = [f"{v.dtype} {shape_text(v.shape)}" for v in step.inputs if v]
    return Hypothesis(
        "unknown",
        f"{mention(step)} fails, and no rule explains why: {parse(step.error).gist}",
        "Look at its inputs with break_at, and compare them with the operator's definition.",
        evidence=[f"Its inputs were {', '.join(given)}."],
    )


def _spoiled(case: Case, step: Step) -> Hypothesis | None:
    return numbers.spoiled_size(case, step, _impossible_size(step))


def _empty_constant(case: Case, step: Step) -> Hypothesis | None:
    """Only a few inputs, such as a Resize's unused ones, are rightly given an empty constant."""
    empty = [value for value in step.inputs if value and value.constant and 0 in value.shape]
    if not empty or step.op in ("Concat", "Resize") or step.op.startswith("Reduce"):
        return None
    found = ancestry(empty[:1], lambda value: 0 in value.shape)
    source = [value for value in found if 0 in value.shape][-1]
    cause = (
        f"{mention(source)} is empty, with shape {shape_text(source.shape)}, and "
        f"{mention(step)} needs numbers from it."
    )
    fix = (
        "No feed can cure this. Put the right numbers in that constant, or export the model again."
    )
    return Hypothesis("invalid_graph", cause, fix, path_to(source, found))


def _impossible(case: Case, step: Step) -> Hypothesis | None:
    size = _impossible_size(step)
    return bad_size(case, size, f"{mention(step)} cannot work with that") if size else None


def _impossible_size(step: Step) -> Size | None:
    position, least = _SIZES.get(step.op, (len(step.inputs), 0))
    if (sizes := step.input(position)) and (data := step.input(0)):
        rank = len(data.shape)
        for index, number in enumerate(sizes.numbers):
            means_copy = step.op == "Reshape" and index < rank and sizes.constant
            if number < least or (number == 0 and not means_copy):
                return Size(sizes, index, False)
    empty = (v for v in step.inputs if v and 0 in v.shape and not v.constant)
    return next((Size(value, value.shape.index(0)) for value in empty), None)


def bad_size(case: Case, size: Size, effect: str) -> Hypothesis:
    """A size is zero, negative or enormous. Blame whatever it was worked out from."""
    chain = lineage(size)
    end, path = chain[-1], values_of(chain)
    what = f"a size of {size.number:,}, and {effect}"
    if end.value.constant:
        cause = f"{mention(end.value)} leads to {what}."
        return Hypothesis(
            "bad_size", cause, "Correct that constant, or export the model again.", path
        )
    if end.value.is_input and end.is_axis:
        search, is_short = Lengths(case, end), size.number <= 0
        length = search.longer() if is_short else search.shorter()
        if length is None and (length := search.shorter() if is_short else None):
            is_short = False  # such as the padding up to a fixed length, which has gone negative
        kind, fix = ("too_short", "Pad it.") if is_short else ("too_long", "Split it into pieces.")
        cause = f"{mention(end.value)} is {kind.replace('_', ' ')}: it leads to {what}."
        return search.advise(Hypothesis(kind, cause, fix, path), length)
    back, certain = case.back_to_input(end.value)
    # Several inputs may meet in the arithmetic, such as ids and a speed. Ask which one cures it.
    start = max((place + 1 for place, link in enumerate(chain) if link.is_axis), default=0)
    if start < len(chain):
        other, is_cure = case.back_to_input(chain[start].value)
        if is_cure and other[-1].is_input and other[-1] is not back[-1]:
            path, back, certain = path[:start], other, True
    held = f" ({contents(back[-1])})" if contents(back[-1]) else ""
    cause = f"The values of {mention(back[-1])}{held} lead to {what}."
    fix = "Check for such values before the call, or clamp the size in the model."
    return Hypothesis("bad_size", cause, fix, path + back, certain=certain)


def empty_result(case: Case) -> Hypothesis | None:
    """The first output is empty, and not because a search found nothing."""
    for name, value in list(case.trace.results.items())[:1]:
        if 0 in value.shape and not value.constant:
            size = Size(value, value.shape.index(0))
            source = lineage(size)[-1].value.step
            if not source or source.op not in ("NonZero", "Compress", "Unique", "Loop"):
                return bad_size(case, size, f"output {name!r} is empty")
    return None


def _needs(step: Step) -> list[tuple[int, int]]:
    """The least size that a window needs, by axis of the node's first input."""
    data, second = step.inputs[0], step.input(1)
    assert data
    rank = len(data.shape)
    if step.op == "STFT":
        window, length = step.input(2), step.input(3)
        return [(1, length.numbers[0] if length else window.shape[0] if window else 0)]
    if step.op == "TopK" and second:
        return [(attribute(step.node, "axis", -1) % rank, second.numbers[0])]
    pads = attribute(step.node, "pads", second.numbers if step.op == "Pad" and second else None)
    if step.op == "Pad" and pads:
        axes = listed.numbers if (listed := step.input(3)) else range(rank)
        pairs = zip(axes, pads, pads[len(pads) // 2 :], strict=False)
        if attribute(step.node, "mode") == "reflect":
            return [(axis % rank, max(before, after) + 1) for axis, before, after in pairs]
        return [(axis % rank, -before - after) for axis, before, after in pairs]
    needs = step.window_needs if step.op in WINDOWED else []
    return list(enumerate(needs, 2)) if len(needs) == rank - 2 else []


def _too_short(case: Case, step: Step) -> Hypothesis | None:
    if not (data := step.input(0)) or not data.shape:
        return None
    for axis, least in _needs(step):
        if axis < len(data.shape) and data.shape[axis] < least:
            chain = lineage(Size(data, axis))
            needs = f"{mention(step)} needs at least {least}"
            if not (chain[-1].value.is_input and chain[-1].is_axis):
                return bad_size(case, chain[0], needs)
            end = chain[-1]
            longest = max(end.value.shape)  # audio along the batch axis seems one sample long
            if end.number <= 2 and longest >= 64 and (fix := with_axes_swapped(case, end, longest)):
                cause = f"{mention(end.value)} has its axes in the wrong order."
                return Hypothesis("wrong_feed", cause, fix, values_of(chain))
            search = Lengths(case, chain[-1])
            cause = (
                f"{mention(chain[-1].value)} is too short: its length of "
                f"{chain[-1].number} leaves {data.shape[axis]} on axis {axis} where {needs}."
            )
            found = Hypothesis("too_short", cause, "Pad it.", values_of(chain))
            return search.advise(found, search.longer())
    return None


def _reshape(case: Case, step: Step) -> Hypothesis | None:
    data, target = step.input(0), step.input(1)
    if step.op != "Reshape" or not data or not target or not target.numbers:
        return None
    shape, total = data.shape, math.prod(data.shape)
    asked = [shape[i] if n == 0 and i < len(shape) else n for i, n in enumerate(target.numbers)]
    chains = [lineage(Size(target, i, False)) for i in range(len(asked))]
    fixed = [i for i, n in enumerate(target.numbers) if n > 0 and chains[i][-1].value.constant]
    moving = [a for a in range(len(shape)) if not lineage(Size(data, a))[-1].value.constant]
    moving.sort(key=lambda axis: (shape[axis] in asked or shape[axis] == 1, -shape[axis]))
    misfit = f"{mention(step)} cannot turn {shape_text(shape)} into {shape_text(target.numbers)}"
    if asked.count(-1) > 1 or not total:
        return None
    if not moving:
        odd = max(fixed, key=lambda i: (asked[i] not in shape, asked[i]), default=None)
        return None if odd is None else baked(case, chains[odd], None, misfit)
    size = Size(data, moving[0])
    source = lineage(size)
    search = Lengths(case, source[-1])

    # A constant is baked in if it stands where a size that follows the input should stand.
    for index in sorted(fixed, key=lambda i: (asked[i] in shape, -asked[i])):
        goals = []
        for axis, start, stop in _runs(moving, len(shape)):
            wanted, remainder = divmod(asked[index], math.prod(shape[start:stop]) // shape[axis])
            is_framing = -1 in asked[:index] and shape[axis:] == (search.length,)
            if _fits(asked, index, shape, start, stop) and not remainder and not is_framing:
                goals.append((Size(data, axis), wanted))
        if goals:
            goal = min(goals, key=lambda goal: abs(goal[0].number - goal[1]))
            return baked(case, chains[index], goal, misfit)
    for index, chain in enumerate(chains):
        end = chain[-1].value
        if asked[index] not in shape and not end.constant and end is not source[-1].value:
            cause = f"{mention(end)} gives a size that does not suit the data: {misfit}."
            fix = f"Make it agree with {mention(source[-1].value)}."
            return Hypothesis("wrong_length", cause, fix, values_of(chain), certain=end.is_input)
    follows = (
        -1 in asked
        or any(set(chain) & set(source) for chain in chains)
        or 0 in target.numbers[moving[0] :][:1]
    )
    if fixed and not follows:
        whole = math.prod(asked)
        new = [i for i in fixed if asked[i] > 1 and asked[i] not in shape]
        suspects = (
            [i for i in fixed if whole * size.number == total * asked[i]][:1]
            or [i for i in new if total * asked[i] % whole == 0]
            or new
            or [max(fixed, key=asked.__getitem__)]
        )
        # Where an axis is cut into frames, their number comes before their size.
        found = baked(case, chains[suspects[0]], (size, whole * size.number // total), misfit)
        return found.but(candidates=[f"the {asked[i]} in that shape" for i in suspects[1:]])
    group = math.prod(asked[i] for i in fixed)
    stride = max(1, search.length // (size.number + 1))
    length = search.nearby(stride, group // math.gcd(group, total // size.number))
    if length is None and fixed and -1 not in asked:
        odd = max(fixed, key=lambda i: (asked[i] not in shape, asked[i]))
        return baked(case, chains[odd], None, misfit).but(certain=False)
    cause = f"The length of {mention(source[-1].value)} does not divide evenly: {misfit}."
    found = Hypothesis("wrong_length", cause, "Pad or cut it.", values_of(source))
    return search.advise(found.but(certain=length is not None), length)


def _runs(axes: list[int], rank: int) -> list[tuple[int, int, int]]:
    """Each of `axes` with each run of neighbours that it could be merged with."""
    return [(a, i, j) for a in axes for i in range(a + 1) for j in range(a + 1, rank + 1)]


def _fits(asked: list[int], index: int, shape: tuple[int, ...], start: int, stop: int) -> bool:
    """Whether the target would be right with the axes `start:stop` in place of entry `index`."""
    if asked[index] == math.prod(shape[start:stop]) or math.prod(shape[start:stop]) == 1:
        return False
    for part, sizes in ((asked[:index], shape[:start]), (asked[index + 1 :], shape[stop:])):
        rest, remainder = divmod(math.prod(sizes), abs(math.prod(part)) or 1)
        is_spare = rest == 1 and part.count(1) >= sizes.count(1)  # nobody writes -1 for a new 1
        if remainder or (is_spare if -1 in part else rest != 1):
            return False
    return True


def _too_large(case: Case, step: Step) -> Hypothesis | None:
    if not parse(step.error).is_out_of_memory:
        return None
    given = [value for value in step.inputs if value]
    sizes = [Size(v, axis) for v in given for axis in range(len(v.shape))]
    if step.op in _SIZES or step.op in ("Range", "Pad"):
        sizes += [Size(v, i, False) for v in given for i in range(len(v.numbers))]
    largest = max(sizes, key=lambda size: size.number, default=None)
    effect = f"{mention(step)} cannot get that much memory"
    return bad_size(case, largest, effect) if largest else None


def _by_experiment(case: Case, step: Step) -> Hypothesis | None:
    """No rule knows the operator, so change one thing about the feeds at a time."""
    found = ancestry(step.inputs)
    inputs = {value.name: value for value in found if value.is_input}
    specs = input_specs(case.model, optional=True)
    for name, value in ((n, v) for n, v in inputs.items() if specs[n].shape is None):
        array = case.feeds[name]
        for other in (array[None], array[None, None], array.squeeze(), array.reshape(1, -1)):
            if case.works(case.feeds | {name: other}):
                cause = f"Input {name!r} has rank {array.ndim}, which {mention(step)} cannot take."
                fix = f"The file declares no shape for it, but {shape_text(other.shape)} works."
                case.working_feeds = case.feeds | {name: other}
                return Hypothesis("wrong_feed", cause, fix, path_to(value, found))
    # An input may also act through the condition of an If, so try them all.
    if name := case.curing_input(list(case.feeds)) or "":
        value = case.values[name]
        held = f" ({contents(value)})" if contents(value) else ""
        cause = f"The values of input {name!r}{held} make {mention(step)} fail; ordinary ones work."
        fix = f"Give {name!r} a value that its authors use, and make the other feeds suit it."
        path = path_to(value, found) if name in inputs else [value]
        is_as_fed = all(link.numbers == value.numbers for link in path)  # else a node may be wrong
        return Hypothesis("wrong_value", cause, fix, path, certain=is_as_fed)
    search = Lengths(case)
    if not search.axis or search.axis[0] not in inputs:
        return None
    length = search.nearby(reach=4) if search.length else None
    length = length or search.shorter() or search.longer()
    if length is None:
        return None
    cause = (
        f"At this length of input {search.axis[0]!r}, {mention(step)} gets "
        f"{shape_text(getattr(step.input(0), 'shape', None))} and fails: {parse(step.error).gist}"
    )
    path = path_to(inputs[search.axis[0]], found)
    return search.advise(Hypothesis("wrong_length", cause, "Pad, cut or chunk it.", path), length)
