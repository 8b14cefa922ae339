"""Turn a finished walk into a file: its first state, its names and its metadata."""

from collections.abc import Collection

import numpy as np
import onnx
import onnx_ir as ir

from audionnx.core.marks import mark_state
from audionnx.core.session import Session
from audionnx.tools.streaming.builder import State, dtype_of, shape_of
from audionnx.tools.streaming.layout import Layout, Track
from audionnx.tools.streaming.plan import Draft
from audionnx.tools.streaming.signals import Known, Signal
from audionnx.tools.streaming.timeline import Timeline


def assembled(draft: Draft) -> onnx.ModelProto:
    line = draft.line
    timed = {name: known for name, known in draft.outputs.items() if isinstance(known, Signal)}
    for name, signal in timed.items():
        if signal.delay and dtype_of(signal.value).kind == "f":  # the delay is silence, not junk
            line.build.scope = name
            draft.outputs[name] = line.masked(signal, 0, True, False)
    line.build.scope = "stream"
    line.bound_counts(map(_value, draft.outputs.values()))
    firsts = _first_states(draft)
    for masked, plain in reversed(line.priming_only):
        masked.replace_all_uses_with(plain)
        for name, known in draft.outputs.items():
            if isinstance(known, Signal) and known.value is masked:
                draft.outputs[name] = known.but(value=plain)
    for state, first in firsts:
        line.prime(state, first)
    model, states, valid = _written(draft)
    mark_state(model, {before: after for before, (after, _) in states.items()})
    period = next(
        size
        for size in range(1, line.chunk + 1)
        if line.chunk % size == 0 and (line.allowed[size:] == line.allowed[:-size]).all()
    )
    tracks = {name: _track(line, signal) for name, signal in timed.items()}
    # Where a layer is short of steps, the lengths after it are right only if they come to nothing.
    if any(track.length(line.starved[0] - 1, line.chunk) for track in tracks.values()):
        line.shortest = max(line.shortest, line.starved)
    Layout(
        line.chunk,
        valid,
        {name: signal.delay for name, signal in timed.items()},
        {name: _track(line, signal) for name, signal in line.inputs.items()},
        tracks,
        period,
        np.flatnonzero(line.allowed[:period]).tolist(),
        line.shortest[0],
    ).write(model)
    return model


def _written(draft: Draft) -> tuple[onnx.ModelProto, dict[str, tuple[str, State]], str | None]:
    """The model, each state input's output and state, and the name of `valid` if it is needed."""
    build = draft.line.build
    inputs = {name: _value(known) for name, known in draft.inputs.items()}
    outputs = {name: _value(known) for name, known in draft.outputs.items()}
    needed, taken = build.needed(outputs.values()), {*inputs, *outputs}
    valid = _unused("valid", taken) if draft.line.valid in needed else None
    if valid:
        inputs[valid] = draft.line.valid
    states = {}
    for index, state in enumerate(s for s in build.states if s.before in needed):
        before, after = _unused(f"state_{index}", taken), _unused(f"state_{index}_out", taken)
        inputs[before], outputs[after] = state.before, state.after
        states[before] = after, state
    return build.model(inputs, outputs), states, valid


def _first_states(draft: Draft) -> list[tuple[State, np.ndarray]]:
    """The states that must not start as zeros, such as one that holds padding with a bias added.

    Padding before the first step does not depend on the recording. So the model is run through it
    here, with its clock below zero.
    """
    line = draft.line
    if not any(state.primed for state in line.build.states):
        return []
    model, states, valid = _written(draft)
    values = {name: _value(known) for name, known in draft.inputs.items()}
    values |= {name: state.before for name, (_, state) in states.items()}
    feeds = {name: np.zeros(shape_of(value), dtype_of(value)) for name, value in values.items()}
    calls = line.longest_cache - line.earliest + 1
    for name, (_, state) in states.items():
        if state is line.clock or state is line.counter:
            feeds[name] -= calls
    if valid:
        feeds[valid] = np.array(line.chunk)
    with Session(model, options={"threads": 1}) as child:
        for _ in range(calls):
            outputs = child.run(feeds)
            feeds |= {name: outputs[after] for name, (after, _) in states.items()}
    return [(s, feeds[name]) for name, (_, s) in states.items() if s.primed and feeds[name].any()]


def _track(line: Timeline, signal: Signal) -> Track:
    table, slope = line.table(signal)[:-1], signal.steps // line.chunk
    rests = [0, *(np.flatnonzero(np.diff(table) != slope) + 1).tolist()]
    return Track(signal.axis, signal.steps, [[rest, int(table[rest])] for rest in rests], slope)


def _value(known: Known) -> ir.Value:
    value = known.value if isinstance(known, Signal) else known
    assert isinstance(value, ir.Value)
    return value


def _unused(name: str, taken: Collection[str]) -> str:
    return _unused(f"stream_{name}", taken) if name in taken else name
