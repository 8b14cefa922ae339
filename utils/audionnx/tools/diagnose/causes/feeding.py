"""Faults that show in the feeds alone, before any runtime is asked."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx

from audionnx.core.errors import InputError, ShapeError, logged
from audionnx.core.find_state import find_state
from audionnx.core.inputs import is_feature_axis, is_state, plausible_feeds
from audionnx.core.report import shape_text
from audionnx.core.signature import Arrays, Feeds, TensorSpec, input_specs, model_feeds
from audionnx.core.state import Trial
from audionnx.tools.diagnose.case import Case, Change
from audionnx.tools.diagnose.hypothesis import Hypothesis


def wrong_feed(case: Case, feeds: Feeds) -> Hypothesis | None:
    model = case.model
    specs, required = input_specs(model, optional=True), input_specs(model)
    errors: dict[str, InputError] = {}
    for name in (name for name in specs if name in feeds):
        try:
            specs[name].accept(feeds[name])
        except ValueError as error:
            errors[name] = error if isinstance(error, InputError) else InputError(str(error))
    missing = [name for name in required if name not in feeds]
    unknown = [name for name in feeds if name not in specs]
    if not (missing or unknown or errors):
        return None
    corrected: dict[str, Any] = {name: value for name, value in feeds.items() if name in specs}
    findings = []
    for name in errors:
        found, corrected[name] = _misfit(model, specs[name], feeds[name], errors[name])
        findings.append(found)

    if missing or unknown:
        return _wrong_names(case, missing, unknown, corrected).but(*map(str, errors.values()))
    pairs = (pair for pair in itertools.combinations(corrected, 2) if set(errors) <= set(pair))
    for a, b in pairs:  # as happens when they are passed by position
        exchanged = {**feeds, a: feeds[b], b: feeds[a]}
        change = Change("with the two exchanged", feeds=exchanged, test=_is_taken)
        if case.is_cured_by(change):
            cause = f"inputs {a!r} and {b!r} were given each other's arrays."
            return Hypothesis("wrong_feed", cause, "Exchange them.", changes=[change], origin=a)
    change = Change("with feeds of that shape and type", feeds=corrected, test=_is_taken)
    return findings[0].but(*map(str, list(errors.values())[1:]), changes=[change])


def _is_taken(_: Case, changed: Case) -> bool:
    """Whether ONNX Runtime runs the corrected feeds. The user's runtime may have other faults."""
    with logged("The corrected feeds do not fit either", ValueError):
        feeds = model_feeds(changed.model, changed.feeds)
        return not changed.but(feeds=feeds, runtime="onnxruntime", options={}).attempt(1).failure
    return False


def _wrong_names(case: Case, missing: list[str], unknown: list[str], given: Arrays) -> Hypothesis:
    specs = input_specs(case.model)
    faults = [f"lack {_listed(missing)}"] if missing else []
    faults += [f"have {_listed(unknown)}, which the model does not take"] if unknown else []
    cause, origin = f"The feeds {' and '.join(faults)}.", str((missing + unknown)[0])
    states = [name for name in missing if is_state(specs[name])]
    flags = [name for name in missing if specs[name].dtype == np.bool_ and states]
    changes = [
        Change("with those feeds", feeds=given | start, test=_is_taken)
        for start in _first_values(case.model, missing, given)
    ]
    start = next((change.feeds for change in changes if case.is_cured_by(change)), None)
    listed = _listed([f"{spec.name!r} ({spec})" for spec in specs.values()], str)
    fix = f"Feed exactly these: {listed or 'nothing'}."
    if states and start:
        shapes = _listed([f"{n!r} of shape {shape_text(start[n].shape)}" for n in states], str)
        fix += f" On the first call feed zeros for {shapes}"
        fix += "".join(f", and {name!r} = {start[name].tolist()}" for name in flags)
        fix += ". After that, feed back the outputs that hold the new state"
        fix += "".join(f", with {name!r} = {(~start[name]).tolist()}" for name in flags) + "."
    if flags:
        cause += " A merged decoder takes its flag and its caches on every step, the first too."
    kind = "wrong_state" if states else "wrong_feed"
    return Hypothesis(kind, cause, fix, changes=changes, origin=origin)


def _first_values(model: onnx.ModelProto, missing: list[str], given: Feeds) -> Iterator[Arrays]:
    """Values for the missing inputs: caches that start empty, and then caches of one step."""
    specs, sizes = input_specs(model), dict[object, int]()
    for name in specs.keys() & given.keys():
        sizes.update(zip(specs[name].shape or (), np.shape(given[name]), strict=False))
    with logged("No values can be made up", InputError):
        made_up = {name: array for name, array in plausible_feeds(model).items() if name in missing}
        for free in (0, 1):
            states = {}
            for name in (name for name in missing if is_state(specs[name])):
                shape = [
                    size
                    if isinstance(size, int)
                    else sizes.get(size or "", free if axis and "batch" not in str(size) else 1)
                    for axis, size in enumerate(specs[name].shape or ())
                ]
                states[name] = np.zeros(shape, specs[name].dtype)
            yield made_up | states


def _misfit(
    model: onnx.ModelProto, spec: TensorSpec, value: object, error: InputError
) -> tuple[Hypothesis, object]:
    """What is wrong with one feed, and that feed as the fix would leave it."""
    found = Hypothesis(
        "wrong_feed", error.problem, error.advice or f"Feed {spec}.", origin=spec.name
    )
    array = np.zeros(0)
    with logged("The feed cannot be converted", ValueError, TypeError):
        array = np.asarray(value).astype(spec.dtype)
    if not isinstance(error, ShapeError):
        return found, array
    wanted = spec.shape or ()
    if array.ndim != len(wanted):
        fix = f"Feed {shape_text(wanted)}: add or drop the batch axis, and mix stereo down to mono."
        free = [axis for axis, size in enumerate(wanted) if not isinstance(size, int)]
        shape = [size if isinstance(size, int) else 1 for size in wanted]
        if free:
            shape[free[-1]] = max(array.shape, default=1)
        fix = fix if wanted else "Feed a scalar with no axes: numpy.array(value)."
        return found.but(fix=fix), np.resize(array, shape)
    for a, b in itertools.combinations(range(array.ndim), 2):
        turned = np.swapaxes(array, a, b)
        if not _wrong_axes(spec, turned):
            fix = f"Swap its axes {a} and {b}, which gives {shape_text(turned.shape)}."
            return found.but(fix=fix), turned
    axes = _wrong_axes(spec, array)
    sizes = zip(wanted, array.shape, strict=True)
    fitted = np.resize(array, [size if isinstance(size, int) else n for size, n in sizes])
    size = wanted[axes[0]]
    if len(axes) > 1 or is_state(spec):
        return found.but(fix=f"Feed {shape_text(wanted)}. Check the order of the axes too."), fitted
    if axes[0] == 0 and size == 1:
        return found.but(fix="Feed one recording at a time, and mix stereo down to mono."), fitted
    features = (
        f"Compute the features with {size} mel bins or coefficients, as its authors do. "
        "Padding them would run, and be wrong."
    )
    length = f"Pad, cut or chunk it to {size}, or export the model again with that axis dynamic."
    match is_feature_axis(model, spec, axes[0]):
        case True if size == 1:
            return found.but(fix="Mix the channels down to one."), fitted
        case True:
            cause = f"{found.cause} That axis holds {size} features a frame, and is not time."
            return found.but(cause=cause, fix=features), fitted
        case None:
            fix = f"If that axis is time: {length} If it is not: {features}"
            return found.but(fix=fix, certain=False), fitted
    return found.but(fix=length, nearest_length=size), fitted


def _wrong_axes(spec: TensorSpec, array: np.ndarray) -> list[int]:
    pairs = enumerate(zip(spec.shape or (), array.shape, strict=True))
    return [axis for axis, (size, given) in pairs if isinstance(size, int) and size != given]


def _listed(names: list[str], spell: Callable[[str], str] = repr) -> str:
    """A merged decoder has dozens of inputs, and a message must fit on a screen."""
    shown = ", ".join(map(spell, names[:6]))
    return f"{shown} and {len(names) - 6} more" if len(names) > 6 else shown


def scale_notes(feeds: Arrays) -> Iterator[str]:
    """A waveform of huge floats runs, and is misheard. Some models do want them, so only say so."""
    for name, array in feeds.items():
        if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size >= 80:
            swings = array.min() < -100 and array.max() > 100
            if swings and array.size <= 2 * max(array.shape):
                yield (
                    f"Input {name!r} peaks at {abs(array).max():.0f}. If it is audio, most models "
                    "want it between -1 and 1: divide int16 values by 32768."
                )


def state_notes(model: onnx.ModelProto, trial: Trial) -> Iterator[str]:
    """A log of calls that each hold their state shows whether the program carried it."""
    with logged("The model's state is not known", InputError):
        for name in find_state(model) if len(trial.calls) > 1 and not trial.state else ():
            if all(np.array_equal(call[name], trial.calls[0][name]) for call in trial.calls):
                yield (
                    f"The state {name!r} is the same in all {len(trial.calls)} calls. If they are "
                    "the chunks of one stream, your program does not carry it."
                )
                return
