"""A node fails. One cause was read from the trace: how to test it, and who else it could be.

Many changes silence an error: padding the audio, stretching a constant, or changing a node
upstream. The one that explains it also holds at other lengths.
"""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import onnx

from audionnx.core.errors import InputError, logged
from audionnx.core.inputs import dynamic_axes, is_count, is_state, resized
from audionnx.core.nodes import POOLS, attribute, stored_tensors
from audionnx.core.report import shape_text
from audionnx.core.signature import Arrays, input_specs, model_feeds
from audionnx.tools.diagnose import cures
from audionnx.tools.diagnose.case import Case, Change
from audionnx.tools.diagnose.causes.static_shapes import records
from audionnx.tools.diagnose.hypothesis import Hypothesis
from audionnx.tools.diagnose.lengths import Lengths, edge
from audionnx.tools.diagnose.lineage import WINDOWED, Gaps, clashing, lineage, mismatches
from audionnx.tools.diagnose.result import mention
from audionnx.verify.trace import Step, Value
from audionnx.verify.tracer import Tracer, ancestry, path_to

MAX_SUSPECTS = 8  # of each sort, nearest first
SHAPE_ENTRIES = 8  # a longer constant is data, not a shape
_OF_NUMBERS = {"not_finite", "wrong_value"}
# The inputs whose numbers set the size of a node's result, or shift a size or an index.
_SETTINGS = {"Slice": (1, 2), "Pad": (1,), "Resize": (2,), "Tile": (1,), "Add": (0, 1), "Sub": (1,)}


def with_rivals(case: Case, read: Hypothesis) -> Iterator[Hypothesis]:
    """`read` with the changes that test it, then the inputs, nodes and constants upstream."""
    step, gaps = read.step, mismatches(read.step) if read.step else []
    changes = _changes_for(case, read, gaps)
    if step is None or read.kind in _OF_NUMBERS:
        yield read.but(changes=changes)
        return
    upstream = ancestry(step.inputs)
    is_own_length = _is_at_own_length(case, step)
    first = _unless_length_is_innocent(case, read, is_own_length)
    weight = 2 if read.kind == "wrong_feed" else 1  # a file is less often wrong than its feeds
    holds = partial(_holds_nearby, case, first)
    guesses = itertools.chain(
        _settings(case, read, upstream, gaps),
        _exchanged(case, upstream),
        () if read.kind == "too_short" else _other_ranks(case, step, upstream),
        _nodes(case, first, upstream, gaps, is_own_length),
        _constants(case, first, upstream, gaps),
    )
    yield first.but(changes=changes, holds=holds, weight=weight, has_rivals=True)
    for guess in guesses:
        yield guess.but(step=step, is_guess=True, has_rivals=True)


def _changes_for(case: Case, read: Hypothesis, gaps: Gaps) -> Iterator[Change]:
    """The fix that `read` gives, in the forms that can be tried here."""
    model, suspect = case.tracer.model, read.path[-1] if read.path else None
    if case.working_feeds and read.kind != "baked_size":
        yield _feeding(case, case.working_feeds)
    if suspect is None:
        return
    if suspect.is_input:
        yield from _other_values(case, suspect.name)
        yield from _other_settings(case, suspect.name, gaps)
    elif suspect.constant:
        yield from _other_constants(model, suspect, gaps)
    elif suspect.step and read.kind == "not_finite":
        for clamped in cures.clamped(model, suspect.step):
            yield Change(f"with the input of {mention(suspect)} clamped", clamped)
    elif read.step and read.kind == "index" and (indices := read.step.input(1)):
        zeroed = cures.with_node_before(model, read.step, 1, "Mul", np.array(0, indices.dtype))
        yield Change(f"with indices in range at {mention(read.step)}", zeroed)
    elif read.step and read.kind == "branches":
        for cropped in cures.cropped(model, read.step, gaps):
            yield Change(f"with the longer branch cropped before {mention(read.step)}", cropped)


def _is_at_own_length(case: Case, step: Step) -> bool:
    """Whether the file itself declares or records the length that the failing node was given."""
    shapes = {value.name: spec.shape for value, spec in records(case)}
    shapes |= {name: spec.shape for name, spec in input_specs(case.model).items()}
    chains = [lineage(size) for pair in clashing(step) for size in pair]
    return Lengths(case).axis is None or any(
        (shapes.get(size.value.name) or ())[size.index :][:1] == (size.number,)
        for chain in chains
        if chain[-1].value.is_input and chain[-1].value.name == case.signal
        for size in chain
        if size.is_axis and size.number > 1
    )


def _unless_length_is_innocent(case: Case, read: Hypothesis, is_own_length: bool) -> Hypothesis:
    """An input is too long only if the file was made for less, and shorter ones pass that node."""
    assert read.step
    if read.kind != "too_long":
        is_of_length = read.kind in ("baked_size", "too_short")
        return read.but(certain=False) if is_own_length and is_of_length else read
    kind, why = "invalid_graph", "the file was made for this length"
    if not is_own_length:
        length, search = read.nearest_length, Lengths(case)
        shorter = [search.feeds_at(length * quarters // 4) for quarters in (3, 2)] if length else []
        failed = {step.index for feeds in shorter for step in case.tracer.trace(feeds).failures}
        if length and read.step.index not in failed:
            return read
        kind, why = "unknown", "shorter ones fail there too"
    cause = f"{mention(read.step)} fails, and not because the input is too long: {why}."
    fix = "Compare the sizes on the trail with those in the source model, and export it again."
    return read.but(kind=kind, cause=cause, fix=fix, certain=False)


def _holds_nearby(case: Case, read: Hypothesis, cure: Change) -> bool:
    """Padding that works at one length alone has only found the length that was traced."""
    length = read.nearest_length
    if not length or cure.model or read.kind not in ("too_short", "wrong_length"):
        return True
    return any(_runs_at(case, cure, (2 * length, length + 1, length - 1, length // 2)))


def _runs_at(case: Case, cure: Change, lengths: Iterable[int], kept: str = "") -> Iterator[bool]:
    """Whether `cure` still cures at each length of the signal. Input `kept` may stay as it is."""
    feeds, axis = cure.feeds or case.feeds, Lengths(case).axis
    for length in lengths:
        if axis and length > 0:
            other = resized(case.model, feeds, axis, length)
            forms = [other, other | {kept: feeds[kept]}] if kept else [other]
            yield any(case.is_cured_by(Change("", cure.model, form)) for form in forms)


def _settings(
    case: Case, read: Hypothesis, upstream: dict[Value, Value | None], gaps: Gaps
) -> Iterator[Hypothesis]:
    """If another offset or size of cache cures it, the file and the audio may be sound."""
    assert read.step
    search = Lengths(case)
    is_free = search.axis is not None and search.axis[0] == case.signal and search.length > 1
    lengths = (search.length - 1, search.length // 2, 2 * search.length)
    for value in upstream:
        if not value.is_input or value.name in (case.signal, read.blamed):
            continue
        if is_count(value.name, case.feeds[value.name]) and value.high == search.length:
            continue  # it is the signal's true length
        for change in _other_settings(case, value.name, gaps):
            if change.feeds and case.is_cured_by(change):
                kind, cause, fix = _setting_words(case, read, value.name, change.feeds)
                holds = not is_free or any(_runs_at(case, change, lengths, value.name))
                path = path_to(value, upstream)
                yield Hypothesis(kind, cause, fix, path, [change], weight=2 if holds else 0)
                break


def _setting_words(case: Case, read: Hypothesis, name: str, cured: Arrays) -> tuple[str, str, str]:
    assert read.step
    old, new, fails = case.feeds[name], cured[name], f"{mention(read.step)} fails"
    if old.shape != new.shape:
        shape = shape_text(new.shape)
        cause = (
            f"input {name!r} has shape {shape_text(old.shape)}, but the model needs {shape}, "
            f"although the file declares that axis dynamic. So {fails}."
        )
        if is_state(input_specs(case.model, optional=True)[name]):
            return "wrong_state", cause, f"Start it as zeros of shape {shape}, and then carry it."
        return "wrong_length", cause, f"Feed it with shape {shape}."
    bad = int(old.flat[0])

    def runs(number: int) -> bool:
        return case.is_cured_by(Change("", feeds=cured | {name: np.full_like(old, number)}))

    good = edge(bad, int(new.flat[0]), runs)
    cause = f"input {name!r} is {bad}, which does not suit the other feeds, so {fails}."
    return "wrong_length", cause, f"The nearest value that works is {good}."


def _exchanged(case: Case, upstream: dict[Value, Value | None]) -> Iterator[Hypothesis]:
    """Two arrays were passed by position, in the wrong order, to inputs that take any size."""
    for a, b in itertools.combinations(list(case.feeds)[:MAX_SUSPECTS], 2):
        feeds = case.feeds | {a: case.feeds[b], b: case.feeds[a]}
        blamed = [value for value in upstream if value.is_input and value.name in (a, b)]
        if not blamed or np.shape(feeds[a]) == np.shape(feeds[b]):
            continue
        with logged("They cannot be exchanged", InputError):
            model_feeds(case.model, feeds)
            cause = f"inputs {a!r} and {b!r} were given each other's arrays."
            changes = [Change("with the two exchanged", feeds=feeds)]
            path = path_to(blamed[0], upstream)
            yield Hypothesis("wrong_feed", cause, "Exchange them.", path, changes, weight=3)


def _other_ranks(
    case: Case, step: Step, upstream: dict[Value, Value | None]
) -> Iterator[Hypothesis]:
    """A constant holds the right numbers with an axis too many or too few."""
    stored, length = stored_tensors(case.tracer.model), Lengths(case).length
    for value in step.inputs[1:] if step.op.startswith("Gather") else step.inputs:
        if not value or value.name not in stored or 0 in value.shape:
            continue
        array = onnx.numpy_helper.to_array(stored[value.name])
        shapes = [array.squeeze().shape, *((*array.shape, *[1] * more) for more in (1, 2))]
        shapes.append((array.size,) if array.dtype.kind == "i" else (1, *array.shape))
        for shape in shapes:
            if len(shape) == array.ndim or _enlarges(step, value, shape):
                continue
            reshaped = cures.with_constant(case.tracer.model, value.name, array.reshape(shape))
            change = Change(f"with that constant in shape {shape_text(shape)}", reshaped)
            if case.is_cured_by(change) and all(_runs_at(case, change, [length + 1])):
                cause = (
                    f"{mention(value)} has rank {array.ndim}, shape {shape_text(array.shape)}, "
                    f"and {mention(step)} needs rank {len(shape)}."
                )
                fix = f"Reshape that constant to {shape_text(shape)}. No feed can cure this."
                path = path_to(value, upstream)
                yield Hypothesis("invalid_graph", cause, fix, path, [change], weight=2)
                break


def _enlarges(step: Step, constant: Value, shape: tuple[int, ...]) -> bool:
    """Whether it would fit only by broadcasting the other input, which silences any error."""
    other = max((v.shape for v in step.inputs if v and v is not constant), key=len, default=())
    pairs = itertools.zip_longest(shape[::-1], other[::-1], fillvalue=1)
    is_larger = len(shape) > len(other) or any(mine > 1 and its == 1 for mine, its in pairs)
    return is_larger and step.op in ("Add", "Div", "Mul", "Pow", "Sub", "Where")


def _nodes(
    case: Case, read: Hypothesis, upstream: dict[Value, Value | None], gaps: Gaps, is_own: bool
) -> Iterator[Hypothesis]:
    """A node upstream with one wrong setting. Once that is put right, every length runs."""
    assert read.step
    if read.kind == "too_short" and not is_own:
        return  # more padding anywhere would cure that
    length = Lengths(case).length
    # A few more samples seldom make another frame, so much longer inputs are tried too.
    lengths = [length + n for n in (1, 2, 3, *(length * part // 7 for part in range(1, 7)))]
    # The nodes that set the sizes that clash come first, however far away they are.
    setters = [link.value for pair in clashing(read.step) for s in pair for link in lineage(s)]
    values = [v for v in dict.fromkeys([*setters, *upstream]) if v in upstream and not v.constant]
    count = 0
    for value in values:
        changes = _other_nodes(case, value.step, read, gaps) if value.step else iter(())
        if count < MAX_SUSPECTS and (first := next(changes, None)):
            count += 1
            for change in itertools.chain([first], changes):
                if case.is_cured_by(change) and not _is_luck(case, change, read.step, value):
                    holds = is_own or all(_runs_at(case, change, lengths))
                    yield _blaming_node(read, path_to(value, upstream), change, holds)


def _is_luck(case: Case, cure: Change, failed: Step, changed: Value) -> bool:
    """A size that clashed has only become 1, which broadcasts against anything."""
    assert cure.model and changed.step
    if changed.step.op.startswith(("Unsqueeze", "Reduce")):  # an axis of 1 is their purpose
        return False
    with Tracer(cure.model, case.timeout) as tracer:
        shapes = tracer.trace(case.feeds).shapes
    sizes = [size for pair in clashing(failed) for size in pair if size.is_axis and size.number > 1]
    return any(shapes.get(size.value.name, ())[size.index :][:1] == (1,) for size in sizes)


def _blaming_node(read: Hypothesis, path: list[Value], cure: Change, holds: bool) -> Hypothesis:
    assert read.step
    cause = (
        f"{mention(path[-1])} gives shape {shape_text(path[-1].shape)}, which leads to a mismatch "
        f"at {mention(read.step)}. One of its settings seems wrong."
    )
    fix = f"Export the model again, or edit it: it runs {cure.how}."
    found = Hypothesis("branches", cause, fix, path, [cure], weight=2 if holds else 0)
    # Beside a baked size or a table, no cure of one node could hold at every length.
    return found.but(holds=lambda _: holds or read.kind in ("baked_size", "too_long"))


def _other_nodes(case: Case, step: Step, read: Hypothesis, gaps: Gaps) -> Iterator[Change]:
    model = case.tracer.model
    if read.kind == "index" and step.name == read.blamed:
        return
    if read.kind == "too_long" and step.op not in (*WINDOWED, "Add", "Sub"):
        return  # only what sets the number of frames, or shifts them, can overrun a table
    for key, setting in _usual_attributes(step, gaps):
        if setting != attribute(step.node, key):
            changed = cures.with_attributes(model, step, **{key: setting})
            yield Change(f"with {key}={setting} on {mention(step)}", changed)
    for value in filter(None, map(step.input, _SETTINGS.get(step.op, ()))):
        is_setting = "int" in value.dtype or step.op == "Resize"
        if value.constant and is_setting and value not in read.path[-1:]:
            yield from itertools.islice(_other_numbers(model, value, gaps), 6)
    axes = step.input(1) if step.op.startswith(("Unsqueeze", "Reduce")) else None
    if axes and axes.constant and axes.shape == (1,):
        for axis in range(len(step.outputs[0].shape)):  # other nodes may share that constant
            shift = np.int64(axis - axes.numbers[0])
            changed = cures.with_node_before(model, step, 1, "Add", shift)
            yield Change(f"with axes=[{axis}] on {mention(step)}", changed)


def _usual_attributes(step: Step, gaps: Gaps) -> Iterator[tuple[str, object]]:
    """What a node's author may have meant. Some odd padding fits any size, so none is tried."""
    rank = len(step.inputs[0].shape) if step.inputs and step.inputs[0] else 0
    if step.op in POOLS:
        yield "ceil_mode", 1 - attribute(step.node, "ceil_mode", 0)
    if step.op in WINDOWED | {"ConvTranspose"} and (needs := step.window_needs):
        pads = attribute(step.node, "pads", [0] * 2 * len(needs))
        *others, stride = attribute(step.node, "strides", [1] * len(needs))
        spans = [need - 1 + sum(pads[axis :: len(needs)]) for axis, need in enumerate(needs)]
        same = [span // 2 for span in spans] + [span - span // 2 for span in spans]
        yield from (("pads", other) for other in (same, [0] * len(pads)) if other != pads)
        if attribute(step.node, "dilations"):
            yield "dilations", [1] * len(needs)
        if step.op == "ConvTranspose" and stride > 1:
            yield from (("output_padding", [*(0 for _ in others), n]) for n in (0, stride - 1))
        for small, large in map(sorted, gaps[:1]):
            ratio = round(large / max(small, 1))
            if ratio > 1 and abs(large - ratio * small) <= ratio:
                yield "strides", [*others, stride * ratio]
                yield "strides", [*others, max(1, stride // ratio)]
    elif step.op == "Transpose" and rank <= 4:
        orders = (list(order) for order in itertools.permutations(range(rank)))
        yield from (("perm", order) for order in orders if rank < 4 or order[0] == 0)
    elif step.op in ("Concat", "Flatten"):
        yield from (("axis", axis) for axis in range(rank))
    elif step.op.startswith("Reduce"):
        yield "keepdims", 1 - attribute(step.node, "keepdims", 1)
        if attribute(step.node, "axes"):
            yield from (("axes", [axis]) for axis in range(rank))


def _constants(
    case: Case, read: Hypothesis, upstream: dict[Value, Value | None], gaps: Gaps
) -> Iterator[Hypothesis]:
    """A constant that holds a size, where the trace gave no better cause."""
    assert read.step
    if read.kind not in ("unknown", "wrong_length") or read.blamed not in (None, case.signal):
        return
    if case.working_feeds:
        if _holds_nearby(case, read, _feeding(case, case.working_feeds)):
            return
        then = case.tracer.trace(case.working_feeds).shapes
        pairs = (p for v in upstream for p in zip(v.shape, then.get(v.name, ()), strict=False))
        gaps = list(dict.fromkeys([*((a, b) for a, b in pairs if a != b), *gaps]))
    sizes = {size for pair in gaps for size in pair if size > 1}
    stored = [value for value in upstream if value.constant and not value.parents]
    for value in [v for v in stored if sizes & {*v.numbers, *v.shape}][:MAX_SUSPECTS]:
        cause = (
            f"{mention(value)} holds a size that should follow the input, as happens in "
            f"tracing, so {mention(read.step)} fails at this length."
        )
        fix = "Export again with a dynamic axis, so that this size comes from Shape."
        changes = _other_constants(case.tracer.model, value, gaps)
        yield Hypothesis("baked_size", cause, fix, path_to(value, upstream), changes, weight=0)


def _feeding(case: Case, feeds: Arrays) -> Change:
    changed = [name for name in feeds if np.shape(feeds[name]) != np.shape(case.feeds[name])]
    sizes = [f"{name!r} of shape {shape_text(feeds[name].shape)}" for name in changed]
    return Change(f"with {' and '.join(sizes) or 'other feeds'}", feeds=feeds)


def _other_values(case: Case, name: str) -> Iterator[Change]:
    array = case.feeds[name]
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        finite = np.where(np.isfinite(array), array, array.size <= 4).astype(array.dtype)
        yield Change(f"with finite values in {name!r}", feeds=case.feeds | {name: finite})
    for values in case.ordinary_values(name):
        yield Change(f"with ordinary values in {name!r}", feeds=case.feeds | {name: values})


def _other_settings(case: Case, name: str, gaps: Gaps) -> Iterator[Change]:
    """Other sizes for a cache, and other numbers for a length or an offset."""
    array = case.feeds[name]
    for owner, axis in reversed(dynamic_axes(case.model, case.feeds)):
        if owner == name != case.signal:
            for size in _followers(array.shape[axis], gaps):
                yield _feeding(case, case.feeds | {name: cures.stretched(array, axis, size)})
    if array.dtype.kind in "iu" and 0 < array.size <= 4:
        lengths = case.feeds[case.signal or name].shape if is_count(name, array) else ()
        others = [*(n for n in lengths if n > 1), *_followers(int(array.flat[0]), gaps), 0]
        for other in (n for n in others if n >= 0):
            feeds = case.feeds | {name: np.full_like(array, other)}
            yield Change(f"with {name!r} = {other}", feeds=feeds)


def _other_constants(model: onnx.ModelProto, value: Value, gaps: Gaps) -> Iterator[Change]:
    if (tensor := stored_tensors(model).get(value.name)) is None:
        return
    array = onnx.numpy_helper.to_array(tensor)
    if not value.finite:
        finite = cures.with_constant(model, value.name, np.nan_to_num(array, posinf=1, neginf=-1))
        yield Change(f"with finite numbers in {mention(value)}", finite)
    elif array.size <= SHAPE_ENTRIES:
        yield from _other_numbers(model, value, gaps)
    for axis, size in reversed(list(enumerate(array.shape))):
        for other in (a if b == size else b for a, b in gaps if size in (a, b)):
            changed = cures.with_constant(model, value.name, cures.stretched(array, axis, other))
            yield Change(f"with {mention(value)} stretched to {other}", changed)
    if value.finite and array.size > SHAPE_ENTRIES:
        yield from _other_numbers(model, value, gaps)


def _other_numbers(model: onnx.ModelProto, value: Value, gaps: Gaps) -> Iterator[Change]:
    sizes = {size for pair in gaps for size in pair}
    entries = list(enumerate(value.numbers[:SHAPE_ENTRIES]))[::-1]
    for index, number in sorted(entries, key=lambda entry: (entry[1] not in sizes, not entry[1])):
        for other in _followers(int(number), gaps):
            edited = np.array(value.data)
            edited.flat[index] = other
            changed = cures.with_constant(model, value.name, edited)
            yield Change(f"with {other} in place of {number} in {mention(value)}", changed)


def _followers(number: int, gaps: Gaps) -> list[int]:
    """What `number` would be, if it followed one of two sizes that should have been equal."""
    found = []
    for pair in gaps:
        for old, new in (pair, pair[::-1]):
            found.append(number + new - old)
            if old and number * new % old == 0:
                found.append(number * new // old)
    sign = 1 if number >= 0 else -1
    return [n for n in dict.fromkeys(found) if n != number and 0 <= n * sign < 1 << 24]
