"""NaN and Inf whose cause is not the node that makes them, and models left in training mode."""

from collections.abc import Iterator

import numpy as np

from audionnx.core.nodes import RANDOM, attribute, reads
from audionnx.tools.diagnose import cures
from audionnx.tools.diagnose.case import Case, Change, is_repeat
from audionnx.tools.diagnose.causes.feeding import scale_notes
from audionnx.tools.diagnose.hypothesis import Hypothesis
from audionnx.tools.diagnose.lengths import Lengths
from audionnx.tools.diagnose.result import mention, sentence
from audionnx.verify.trace import Step, Value
from audionnx.verify.tracer import Tracer, ancestry, path_to

LARGEST_HALF = float(np.finfo(np.float16).max)
SMALLEST_HALF = np.finfo(np.float16).smallest_normal
_NEVER_WIDENED = {"Constant", "ConstantOfShape", "If", "Loop", "Scan", *RANDOM}


def deeper_causes(case: Case, found: Hypothesis) -> Iterator[Hypothesis]:
    """Guesses at why the node that `found` blames was given such numbers."""
    first = found.path[-1]
    if first.step and not first.constant:
        found = found.but(is_guess=True)
        if first.dtype == "float16":
            yield from _narrow_type(case, found, first, first.step)
        yield from _too_short(case, found, first.step)
        yield from _odd_feeds(case, found, first.step)
        yield from _lost_sign(case, found, first.step)


def _narrow_type(case: Case, found: Hypothesis, first: Value, origin: Step) -> Iterator[Hypothesis]:
    """Run it all in float32, and see which nodes need the range."""
    model = case.tracer.model
    computing = {step.index for step in case.trace.steps if step.op not in _NEVER_WIDENED}
    wide = cures.in_float32(model, computing, case.values)
    with Tracer(wide, case.timeout) as tracer:
        seen = [value for step in tracer.trace(case.feeds).steps for value in step.outputs]
    peaks = {v.name.removesuffix("/wide"): max(v.high, -v.low) for v in seen if "/wide" in v.name}
    too_large = {name for name, peak in peaks.items() if peak > LARGEST_HALF}
    kept = [i for i, n in enumerate(model.graph.node) if too_large & {*reads(n), *n.output}]
    if first.name in too_large:
        cause = (
            f"{mention(first)} overflows float16: it reaches {peaks[first.name]:.3g}, and the "
            f"largest float16 is {LARGEST_HALF:.0f}. That makes the first Inf."
        )
        names = [case.tracer.names[index] for index in kept]
        span = f"the nodes from {names[0]!r} to {names[-1]!r}" if kept[1:] else repr(names[0])
        fix = f"Keep {span} in float32: block them in the converter. Or scale the input down."
        change = Change("with those nodes in float32", cures.in_float32(model, kept, case.values))
        yield found.but(cause=cause, fix=fix, changes=[change])
    upstream = ancestry(origin.inputs)
    for value, reader in list(upstream.items())[:12]:
        is_guard = reader and reader.step and reader.step.op in ("Add", "Max", "Clip")
        if is_guard and value.constant and value.dtype == "float16" and value.numbers == [0]:
            cause = (
                f"{mention(value)} is 0, as an epsilon below 3e-8 is in float16, so {found.cause}"
            )
            fix = f"Keep it and {origin.name!r} in float32, or raise it to {SMALLEST_HALF:.1e}."
            raised = cures.with_constant(model, value.name, np.full(value.shape, SMALLEST_HALF))
            changes = [Change(f"with that constant at {SMALLEST_HALF:.1e}", raised)]
            path = [first, *path_to(value, upstream)]
            yield found.but(cause=cause, fix=fix, path=path, changes=changes)
    cause = f"float16 is too coarse or too narrow here: {found.cause}"
    fix = "Keep this node, and those that lead to it, in float32: block them in the converter."
    changes = [Change("with every node in float32", wide)]
    yield found.but(cause=cause, fix=fix, changes=changes, certain=False)


def _too_short(case: Case, found: Hypothesis, origin: Step) -> Iterator[Hypothesis]:
    """A variance of one frame, or a mean of none, is 0 / 0 whatever the audio holds."""
    search = Lengths(case, is_good=lambda feeds: case.is_cured_by(Change("", feeds=feeds)))
    length = search.longer(limit=max(16 * search.length, 1 << 13))
    if not search.axis or length is None or not search.allows_twice(length):
        return
    upstream, feeds = ancestry(origin.outputs), search.feeds_at(length)
    then = case.tracer.trace(feeds).shapes
    sizes = (pair for v in upstream for pair in zip(v.shape, then.get(v.name, ()), strict=False))
    start = next((v for v in upstream if v.is_input and v.name == search.axis[0]), None)
    if start and any(now <= 1 and now < later for now, later in sizes):
        cause = f"{mention(start)} is too short for the statistics that are taken over it."
        short = Hypothesis(
            "too_short",
            f"{cause} {sentence(found.cause)}",
            "Pad it, or skip such clips.",
            path_to(start, upstream),
            [Change(f"at lengths {length} and {2 * length}", feeds=feeds)],
        )
        yield search.advise(short, length)


def _odd_feeds(case: Case, found: Hypothesis, origin: Step) -> Iterator[Hypothesis]:
    """A mask that hides a whole row, or samples on the int16 scale: the node is not at fault."""
    upstream = ancestry(origin.inputs)
    for value in (v for v in upstream if v.is_input and v.shape and 0 not in v.shape):
        name, array = value.name, case.feeds[value.name]
        is_mask = array.dtype.kind in "iub" and array.shape[-1] > 1 and np.isin(array, (0, 1)).all()
        if is_mask and origin.op in ("Softmax", "LogSoftmax", "Div"):
            cured, fault = array.copy(), "masks every position of a row"
            cured[..., 0] = ~array.any(axis=-1) | (array[..., 0] != 0) & ~array.all(axis=-1)
            fix = "Leave at least one position of each row unmasked, or drop that row."
        elif any(scale_notes({name: array})):
            cured, fault = array / 32768, f"peaks at {abs(array).max():.0f}, as int16 samples do"
            fix = "Divide it by 32768."
        else:
            continue
        cause = f"input {name!r} {fault}, so {found.cause}"
        path = [*origin.outputs[:1], *path_to(value, upstream)]
        changes = [Change("with that change", feeds=case.feeds | {name: cured})]
        yield found.but(cause=cause, fix=fix, path=path, changes=changes)


def _lost_sign(case: Case, found: Hypothesis, origin: Step) -> Iterator[Hypothesis]:
    """A root or a logarithm gets a negative number. Which node first made one?"""
    upstream = ancestry(origin.inputs, lambda value: value.low < 0)
    negative = [value for value in upstream if value.low < 0 and not value.constant]
    if origin.op not in ("Sqrt", "Log") or not negative or any(v.is_input for v in negative):
        return
    path = [*origin.outputs[:1], *path_to(negative[-1], upstream)]
    if (reader := path[-2].step) and path[-1] in reader.inputs:
        slot, least = reader.inputs.index(path[-1]), np.array(1e-4, path[-1].dtype)
        clamped = cures.with_node_before(case.tracer.model, reader, slot, "Max", least)
        changes = [Change(f"with the result of {mention(path[-1])} clamped", clamped)]
        cause = f"{mention(path[-1])} goes down to {path[-1].low:.3g}, so {found.cause}"
        fix = "Check that node against the source model. If it is right, clamp its result."
        yield found.but(cause=cause, fix=fix, path=path, changes=changes, has_rivals=True, weight=2)


def training_mode(case: Case) -> Hypothesis | None:
    """A Dropout that still drops makes every run different."""
    live = {}
    for step in (step for step in case.trace.steps if step.op == "Dropout"):
        ratio, flag = step.input(1), step.input(2)
        if flag and flag.high and (not ratio or ratio.high):
            live[step.index] = step, flag
    if not live:
        return None
    steps, flags = zip(*live.values(), strict=True)
    cause = (
        f"{mention(steps[0])} was exported in training mode, so it zeroes values at random and "
        f"every run differs. Dropout nodes in that mode: {len(live)}."
    )
    fix = "Call model.eval() and export again, or set training_mode to false, unless it is meant."
    steady = cures.without_dropout(case.tracer.model, steps)
    change = Change("the same each time with it off", steady, test=_is_steady)
    path = [flags[0] if flags[0].is_input else steps[0].outputs[0]]
    return Hypothesis("training_mode", cause, fix, path, [change])


def _is_steady(_: Case, changed: Case) -> bool:
    runs = changed.but(runtime="onnxruntime", options={"threads": 1}).outcome.runs
    return len(runs) > 1 and is_repeat(runs[0], runs[1])


def batch_statistics(case: Case) -> list[str]:
    """Only a note: a layer that keeps no running statistics is rightly exported this way."""
    norms = (step for step in case.trace.steps if step.op == "BatchNormalization")
    return [
        f"{sentence(mention(step))} is in training mode, so it normalises by each call's own "
        "statistics. Unless that is meant, call model.eval() and export again."
        for step in norms
        if attribute(step.node, "training_mode") or any(step.node.output[1:])
    ][:1]
