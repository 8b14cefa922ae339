"""Settle what the caller left open: the time axes, the inputs' rates, whether the chunk fits."""

import logging
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.errors import InputError
from audionnx.core.inputs import is_batch_name, is_time_name, role_of
from audionnx.core.signature import TensorSpec, check_names
from audionnx.tools.streaming.signals import (
    Blocked,
    Known,
    NotStreamable,
    OtherRate,
    Signal,
    UnevenChunk,
)
from audionnx.tools.streaming.timeline import MAX_CHUNK, Timeline
from audionnx.tools.streaming.walk import Walk, refused
from audionnx.tools.streaming.windows import with_edges

logger = logging.getLogger(__name__)

TimeAxis = int | Mapping[str, int] | None
Specs = Mapping[str, TensorSpec]


@dataclass
class Draft:
    """A finished walk: the streaming graph's ends, by the offline names."""

    line: Timeline
    inputs: dict[str, Known]
    outputs: dict[str, Known]


def drafted(model: ir.Model, specs: Specs, axes: Mapping[str, int], chunk: int) -> Draft:
    """The walk at this chunk size. If the length is declared, constants may turn out to hold it."""
    first = next(iter(axes))
    declared = (specs[first].shape or ())[axes[first]]
    if not isinstance(declared, int) or declared < 2:
        return _at_chunk(model, specs, axes, chunk)
    try:
        return _at_chunk(model, specs, axes, chunk, whole=declared)
    except NotStreamable as error:
        logger.debug("Constants may hold the declared length: %s", error)
    return _at_chunk(model, specs, axes, chunk, declared)


def _at_chunk(
    model: ir.Model,
    specs: Specs,
    axes: Mapping[str, int],
    chunk: int,
    traced: int | None = None,
    whole: int | None = None,
) -> Draft:
    """The walk, or an error with the nearest sizes that suit the strides.

    A "stride" of the `whole` declared length is a Reshape that takes more time for more batch.
    """
    try:
        return _with_rates(model, specs, axes, chunk, traced=traced)
    except UnevenChunk:
        unit = _smallest(model, specs, axes, traced=traced).line.chunk
    if unit == whole:
        raise NotStreamable("Cannot stream: a Reshape holds the whole length.")
    nearest = [size for size in (chunk // unit * unit, (chunk // unit + 1) * unit) if size]
    raise InputError(
        f"A chunk of {chunk} does not suit this model's strides: it must be a multiple of {unit}.",
        advice=f"Use {' or '.join(map(str, nearest))}.",
    )


def time_axes(model: ir.Model, specs: Specs, given: TimeAxis) -> dict[str, int]:
    """`{input: axis}` for each input that runs along time, in the model's order."""
    for spec in specs.values():
        if spec.shape is None or spec.dtype is None:
            advice = "Declare it with fix_inputs(model, {name: [1, 'time']}), for example."
            raise InputError(f"Input {spec.name!r} has no shape.", spec.name, advice=advice)
    if isinstance(given, Mapping) and given:
        check_names(given, specs)
        return {name: _axis(spec, given[name]) for name, spec in specs.items() if name in given}
    free = {name: _dynamic_axes(spec) for name, spec in specs.items()}
    if given is not None:
        if not _is_whole(given) or not specs:
            raise InputError(f"time_axis must be an int or {{input: axis}}, not {given!r}.")
        fitting = [
            name
            for name, spec in specs.items()
            if any(given in (axis, axis - len(spec.shape or ())) for axis in free[name])
        ]
        first = specs[(fitting or [*specs])[0]]
        return _with_other_inputs(specs, first.name, _axis(first, given))
    options = {name: _likely_axes(spec) for name, spec in specs.items()}
    name = next((name for name in specs if options[name]), None)
    if name is None:
        declared = ", ".join(f"{spec.name!r} is {spec}" for spec in specs.values())
        raise InputError(
            f"No input has a dynamic axis that could be time: {declared or 'there is none'}.",
            advice="Name one with time_axis=. A model of one fixed length can stream too.",
        )
    choices = [_with_other_inputs(specs, name, axis) for axis in options[name]]
    if len(choices) > 1:
        choices = [axes for axes in choices if _mixes_steps(model, specs, axes)]
    if len(choices) != 1:
        raise InputError(
            f"Input {name!r} is {specs[name]}, and any of the axes {options[name]} could be time.",
            name,
            advice="Say which with time_axis=.",
        )
    return choices[0]


def _is_whole(number: Any) -> bool:
    return isinstance(number, numbers.Integral) and not isinstance(number, bool)


def checked_chunk(chunk: Any) -> int:
    if not _is_whole(chunk) or not 1 <= chunk <= MAX_CHUNK:
        raise InputError(f"chunk must be a whole number from 1 to {MAX_CHUNK}, not {chunk!r}.")
    return int(chunk)


def _axis(spec: TensorSpec, axis: Any) -> int:
    rank = len(spec.shape or ())
    if not _is_whole(axis) or not -rank <= axis < rank:
        raise InputError(f"Input {spec.name!r} is {spec}, so it has no axis {axis!r}.", spec.name)
    return int(axis) % rank


def _dynamic_axes(spec: TensorSpec) -> list[int]:
    return [axis for axis, size in enumerate(spec.shape or ()) if not isinstance(size, int)]


def _likely_axes(spec: TensorSpec) -> list[int]:
    shape = spec.shape or ()
    axes = [axis for axis in _dynamic_axes(spec) if not is_batch_name(shape[axis])]
    if role_of(spec.name, spec) in ("length", "rate"):
        return []
    return [axis for axis in axes if is_time_name(shape[axis])] or axes


def _with_other_inputs(specs: Specs, first: str, axis: int) -> dict[str, int]:
    """Another input's time has the same name, or is its one dynamic axis that is no batch."""
    shape = specs[first].shape or ()
    taken = {size for place, size in enumerate(shape) if place != axis and isinstance(size, str)}
    has_batch = axis != 0 and not isinstance(shape[0], int)
    axes = {first: axis}
    for name, spec in specs.items():
        own = spec.shape or ()
        same = [a for a in _dynamic_axes(spec) if own[a] is not None and own[a] == shape[axis]]
        free = [a for a in _likely_axes(spec) if own[a] not in taken and (a or not has_batch)]
        if name != first and len(same or free) > 1:
            advice = "Say which with time_axis={input: axis}."
            raise InputError(f"Input {name!r} has several axes that could be time.", advice=advice)
        if name != first and (same or free):
            axes[name] = (same or free)[0]
    return axes


def _mixes_steps(model: ir.Model, specs: Specs, axes: Mapping[str, int]) -> bool:
    """A batch axis would stream too, but nothing is ever carried along it."""
    try:
        draft = _smallest(model, specs, axes, other_size=256)
    except NotStreamable as error:
        logger.debug("The axes %s do not stream, so they are no batch axes: %s", axes, error)
        return True
    return len(draft.line.build.states) > 2 or draft.line.chunk > 1


def _smallest(
    model: ir.Model,
    specs: Specs,
    axes: Mapping[str, int],
    other_size: int = 1,
    traced: int | None = None,
) -> Draft:
    chunk = 1
    while chunk <= MAX_CHUNK:
        try:
            return _with_rates(model, specs, axes, chunk, other_size, traced)
        except UnevenChunk as uneven:
            chunk *= uneven.factor
    raise NotStreamable(f"Cannot stream: the strides fit no chunk of up to {MAX_CHUNK} steps.")


def _with_rates(
    model: ir.Model,
    specs: Specs,
    axes: Mapping[str, int],
    chunk: int,
    other_size: int = 1,
    traced: int | None = None,
) -> Draft:
    """Every input starts at the first one's rate, and is corrected where the two meet."""
    rates, first = dict.fromkeys(axes, Fraction(1)), next(iter(axes))
    extras: dict[str, np.ndarray | int] = dict.fromkeys(axes, 0)
    for _ in range(8 * len(axes)):
        line = Timeline(model.opset_imports[""], chunk, traced)
        line.settled.add(first)
        inputs: dict[str, Known] = {}
        for name, spec in specs.items():
            shape = [size if isinstance(size, int) else other_size for size in spec.shape or ()]
            if name in axes:
                up, down = rates[name].as_integer_ratio()
                shape[axes[name]] = line.divide(chunk * up, down)
            inputs[name] = value = line.build.input(shape, spec.dtype)
            line.build.fed.add(value)
            if name in axes:
                length = line.lengths * up // down + extras[name]
                signal = Signal(value, axes[name], length, sources=frozenset([name]), before=0)
                inputs[name] = line.inputs[name] = signal
        try:
            return _walked(model, line, inputs)
        except OtherRate as other:
            rates[other.name] *= other.factor
            extras[other.name] = extras[other.name] + other.extra if other.factor == 1 else 0
        except UnevenChunk as uneven:
            # The stride may be on an input whose rate is not known yet.
            if not (open_ := uneven.sources - line.settled) or uneven.sources & line.settled:
                raise
            for name in open_:
                rates[name] *= uneven.factor
    raise NotStreamable(
        f"Cannot stream: no fixed ratio between the lengths of {[*axes]} suits the model.",
        advice="Name only the inputs that run along time, with time_axis={input: axis}.",
    )


def _walked(model: ir.Model, line: Timeline, inputs: dict[str, Known]) -> Draft:
    graph = model.graph
    results = Walk(line, {value: inputs[str(value.name)] for value in graph.inputs}).through(graph)
    outputs: dict[str, Known] = {}
    for value, known in zip(graph.outputs, results, strict=True):
        line.build.scope = str(value.name)
        if isinstance(known, Signal) and not known.is_head and known.outer == 1:
            known = line.delayed(with_edges(line, known), 0)
        elif not isinstance(known, ir.Value):
            problem = f"gives the output {value.name!r}, which does not run along time"
            node = value.producer()
            assert node is not None
            raise refused(node, Blocked(problem, "Drop that output, or give it a time axis."))
        outputs[str(value.name)] = known
    if not any(isinstance(known, Signal) for known in outputs.values()):
        raise InputError("No output runs along that axis.", advice="Name another with time_axis=.")
    return Draft(line, inputs, outputs)
