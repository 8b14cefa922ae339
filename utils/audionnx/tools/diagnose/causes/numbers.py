"""Faults in the numbers themselves: NaN, Inf, overflow, and an index out of range."""

import math

import numpy as np

from audionnx.core.nodes import attribute
from audionnx.tools.diagnose.case import Case
from audionnx.tools.diagnose.hypothesis import Hypothesis
from audionnx.tools.diagnose.lengths import Lengths
from audionnx.tools.diagnose.lineage import Size, lineage, values_of
from audionnx.tools.diagnose.result import contents, mention
from audionnx.verify.trace import Step, Value
from audionnx.verify.tracer import ancestry, path_to

# These turn NaN into an ordinary-looking answer.
_DECIDERS = {"ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "TopK"}
_GUARDS = {
    "Div": ("divides by zero", "Add a small constant to the denominator, or clamp it."),
    "Reciprocal": ("divides by zero", "Add a small constant to its input, or clamp it."),
    "Log": ("takes the logarithm of zero or less", "Clamp its input at a small positive number."),
    "Sqrt": ("takes the root of a negative number", "Clamp its input at zero."),
    "Exp": ("overflows", "Check the scale of the feeds, or clamp its input."),
    "Cast": ("overflows", "Keep this part of the model in float32, or scale its input down."),
    "Softmax": ("gets a row with no finite number", "Leave at least one position unmasked."),
}


def is_bad_cast(value: Value) -> bool:
    """Whether `value` is an integer made from a float that no integer can hold."""
    if not value.step or value.step.op not in ("Cast", "CastLike") or "int" not in value.dtype:
        return False
    data = value.parents[0]
    if data.constant or not data.dtype.startswith("float"):
        return False
    return not data.finite or max(data.high, -data.low) > np.iinfo(value.dtype).max


def _hides_a_number(value: Value) -> bool:
    decides = value.step is not None and value.step.op in _DECIDERS
    return is_bad_cast(value) or (decides and any(parent.nans for parent in value.parents))


def spoiled_size(case: Case, step: Step, suspect: Size | None) -> Hypothesis | None:
    """A node fails because NaN, Inf or an enormous number became a size or an index."""
    found = ancestry(step.inputs)
    direct = [v for v in step.inputs if v and not v.finite and step.op in ("Range", "Resize")]
    spoiled = direct + list(filter(is_bad_cast, found)) or list(filter(_hides_a_number, found))
    if not spoiled:
        return None
    chain = values_of(lineage(suspect)) if suspect else []
    end = next((value for value in chain if value in spoiled), None)
    path = chain[: chain.index(end) + 1] if end else path_to(spoiled[0], found)
    effect = f"{mention(path[-1])} turns it into a meaningless {path[-1].dtype}"
    return _first_bad_number(case, path, f"{effect}, which breaks {mention(step)}")


def spoiled_result(case: Case) -> Hypothesis | None:
    """Nothing raises, but NaN or Inf is in the outputs, or has decided them."""
    results = list(case.trace.results.values())
    for name, value in sorted(case.trace.results.items(), key=lambda item: not item[1].nans):
        path = [] if value.finite else _not_finite_path(value)
        if path and (value.nans or not path[-1].constant):  # a constant -Inf is a mask
            share = f"{value.nans + value.infs:,} of the {math.prod(value.shape):,} numbers"
            share = "all" if value.nans + value.infs == math.prod(value.shape) else share
            return _first_bad_number(case, [value], f"that reaches {share} of output {name!r}")
    # What only a Where reads may be masked on purpose.
    found = ancestry(results, lambda v: not v.step or v.step.op not in ("Where", "Shape"))
    if hider := next(filter(_hides_a_number, found), None):
        effect = f"{mention(hider)} hides it in an ordinary-looking {hider.dtype}"
        return _first_bad_number(case, path_to(hider, found), effect)
    if spoiled := [value for value in found if value.is_input and value.nans]:
        return _first_bad_number(case, spoiled[:1], "the outputs hide it, so they mean little")
    return None


def _not_finite_path(value: Value) -> list[Value]:
    path = [value]
    while True:
        value = path[-1]
        # Inf - Inf is the fault of whatever made the Inf, unless that is a constant mask.
        bad = [v for v in value.parents if v.nans]
        bad = bad or [v for v in value.parents if v.infs]
        if not bad or (value.nans and not bad[0].nans and _not_finite_path(bad[0])[-1].constant):
            return path
        path.append(bad[0])


def _first_bad_number(case: Case, path: list[Value], effect: str) -> Hypothesis:
    carrier = next((v for v in (path[-1], *path[-1].parents) if not v.finite), None)
    if carrier is None:
        back, certain = case.back_to_input(path[-1].parents[0])
        if clamped := [value for value in back if not value.finite]:
            return _first_bad_number(case, path + back[: back.index(clamped[0]) + 1], effect)
        cause = f"{mention(back[-1])} leads to a number too large for an integer"
        fix = f"Keep {back[-1].name!r} within the range that the model was made for."
        return Hypothesis("bad_size", f"{cause}, and {effect}.", fix, path + back, certain=certain)
    path = path + _not_finite_path(carrier)
    first = path[-1]
    word = "NaN" if first.nans else "Inf"
    if first.step is None or not first.parents:
        fix = "Check the feeds with numpy.isfinite before the call."
        if first.constant:
            fix = "The file's own numbers are bad. Check the checkpoint, and export it again."
        cause = f"{mention(first)} holds {word}, and {effect}."
        return Hypothesis("not_finite", cause, fix, path)
    act, fix = _GUARDS.get(first.step.op, ("leaves the range of its type", "Clamp its input."))
    cause = f"{mention(first)} {act}, which makes the first {word}, and {effect}."
    operand = first.parents[-1 if first.step.op == "Div" else 0]
    moved = values_of(lineage(Size(operand, 0, False))) if len(operand.numbers) == 1 else []
    # A few numbers are a setting, such as a speed. A signal may hold anything.
    setting = moved[-1].numbers if moved and moved[-1].is_input else []
    if 0 < len(setting) <= 4 and operand.numbers[0] in setting:
        cause = f"{mention(moved[-1])} is {contents(moved[-1])}, so {cause}"
        return Hypothesis("not_finite", cause, f"Check {moved[-1].name!r} first.", path + moved)
    ranges = [
        f"{v.name!r} ({f'{v.low:.3g} to {v.high:.3g}' if v.finite else contents(v)})"
        for v in first.parents
    ]
    seen = [f"Its inputs were {' and '.join(ranges)}."]
    return Hypothesis("not_finite", cause, fix, path, evidence=seen)


def bad_index(case: Case, step: Step) -> Hypothesis | None:
    data, indices = step.input(0), step.input(1)
    if not step.op.startswith(("Gather", "Scatter")) or not data or not indices or not data.shape:
        return None
    axis = attribute(step.node, "axis", attribute(step.node, "batch_dims", 0)) % len(data.shape)
    if step.op.endswith("ND"):  # the last axis of the indices runs over several axes of the data
        axis = max(range(len(data.shape))[axis:][: indices.shape[-1]], key=data.shape.__getitem__)
    rows = Size(data, axis)

    def is_outside(value: Value) -> bool:
        return not -rows.number <= value.low <= value.high < rows.number

    if not is_outside(indices) or 0 in data.shape:
        return None
    worst = int(indices.high if indices.high >= rows.number else indices.low)
    table = values_of(lineage(rows))
    asks = f"{mention(step)} looks up index {worst} on an axis of size {rows.number}"
    path = [indices]
    while earlier := [v for v in path[-1].parents if not v.constant and is_outside(v)]:
        if path[-1].step and path[-1].step.op in ("Shape", "Range"):
            break
        path.append(earlier[0])
    by_value = ancestry([indices], lambda v: not v.step or v.step.op not in ("Shape", "Size"))
    if indices.constant and not table[-1].constant:
        search = Lengths(case, lineage(rows)[-1])
        length = search.reaching(rows, worst + 1 if worst > 0 else -worst)
        if worst > 3:
            if indices.numbers:
                path = values_of(lineage(Size(indices, indices.numbers.index(worst), False)))
            cause = f"{mention(path[-1])} fixes an index that suited another length: {asks}."
            fix = "Count the index from the end, or work it out from Shape."
            return search.advise(Hypothesis("baked_size", cause, fix, path), length)
        cause = f"{mention(table[-1])} is too short: {asks}."
        return search.advise(Hypothesis("too_short", cause, "Pad it.", table), length)
    if not indices.constant and not any(value.is_input for value in by_value):
        if not table[-1].constant:
            return None
        search = Lengths(case)
        cause = f"The input is too long for {mention(table[-1])}: {asks}."
        found = Hypothesis("too_long", cause, "Split the input into shorter pieces.", table)
        return search.advise(found, search.shorter())
    first, certain = path[-1], True
    shifted = first.step and first.step.op in ("Add", "Sub", "Mul") and "int" in first.dtype
    if indices.constant:
        path = path_to(next(v for v in by_value if not v.parents), by_value)
    elif not first.is_input and not (shifted and any(v.constant for v in first.parents)):
        back, certain = case.back_to_input(first)
        path += back
    cause = f"{mention(path[-1])} gives an index that is out of range: {asks}."
    fix = f"Keep these indices between 0 and {rows.number - 1}."
    if path[-1].is_input and "int" in path[-1].dtype:
        fix += " If they are ids, use the vocabulary that belongs to this model."
    return Hypothesis("index", cause, fix, path, certain=certain)
