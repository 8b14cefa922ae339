"""The public function: prepare the model, walk it, assemble the file, and check it."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from audionnx.core.errors import InputError, RuntimeFailure
from audionnx.core.marks import STREAMING, mark_source, mark_state, read_mark
from audionnx.core.model import (
    ModelLike,
    as_model,
    editable,
    quiet_libraries,
    without_recorded_shapes,
)
from audionnx.core.nodes import default_opset, node_name
from audionnx.core.session import Session
from audionnx.core.signature import Feeds, TensorSpec, input_specs
from audionnx.graph.compact import compact
from audionnx.graph.edit import inlined, remove_unused
from audionnx.tools.streaming.builder import State
from audionnx.tools.streaming.check import DRIFT_SNR, Check
from audionnx.tools.streaming.plan import Draft, TimeAxis, checked_chunk, drafted, time_axes
from audionnx.tools.streaming.signals import (
    Known,
    NotStreamable,
    Signal,
    dtype_of,
    offline_shape,
    shape_of,
    varies,
)
from audionnx.tools.streaming.stream import (
    Layout,
    StreamingModel,
    Track,
)
from audionnx.tools.streaming.timeline import Timeline

OLDEST_OPSET = 13  # from here on, axes and pads are inputs
FAR_IF_ATTENDING = 1500  # offline, its memory grows with the square of the length


def make_streaming(
    model: ModelLike, chunk: int, time_axis: TimeAxis = None, *, feeds: Feeds | None = None
) -> StreamingModel:
    """Turn an offline model into one with fixed shapes and explicit state. See notebook 08.

    The result is checked against the offline model before it is returned. A layer that needs the
    whole recording, or an operator without a rule, raises `NotStreamable` with the node's name.

    Args:
        model: A path or an `onnx.ModelProto`. Dynamic axes other than time become 1.
        chunk: Steps a call, of the first input that runs along time.
        time_axis: That input's axis, or `{input: axis}`. It is found if only one makes sense.
        feeds: A whole recording to check on, besides noise. Values are drawn from it for the noise.

    Example:
        >>> import audionnx as ax
        >>> offline = ax.parse_model('''g (float[1, 1, T] x) => (float[1, 1, T] y)
        ...     <float[1, 1, 3] w = {1, 1, 1}> { y = Conv <pads = [1, 1]> (x, w) }''')
        >>> streaming = ax.make_streaming(offline, chunk=2)
        >>> streaming.delay
        {'y': 1}
        >>> stream = streaming.stream()
        >>> stream.push({"x": [[[1, 2, 3]]]})["y"].tolist(), stream.flush()["y"].tolist()
        ([[[3.0]]], [[[6.0, 5.0]]])
    """
    original, chunk = as_model(model), checked_chunk(chunk)
    if read_mark(original, STREAMING):
        raise InputError("This model streams already. Start again from the offline one.")
    specs, graph = input_specs(original), _prepared(original)
    axes = time_axes(graph, specs, time_axis)
    draft = drafted(graph, specs, axes, chunk)
    line = draft.line
    try:
        result = StreamingModel(compact(assembled(draft)))
        reach = line.latest + line.longest_cache
        offline = original if line.traced else _reference(original, draft)
        check = Check(
            offline,
            result.layout,
            reach,
            feeds,
            line.traced,
            affordable=_affordable_calls(line),
            drifts=bool(line.drifting),
        )
        result.layout = replace(result.layout, optional=check.lengths)
        result.check = check.verdict(result.stream())
        if check.lengths and not result.check.matches:  # they do more than mask the end
            result.layout = replace(result.layout, optional=[])
            result.check = check.verdict(result.stream())
        if line.blind and check.lengths and not check.takes_padding(result.stream()):
            result.layout = replace(result.layout, unpadded=check.lengths)
        result.layout.write(result.model)
    except RuntimeFailure as failure:
        raise NotStreamable(
            f"The streaming model could not be checked. {failure}",
            advice="If the offline model fails too, ask diagnose why.",
        ) from failure
    if line.blind and not result.check.matches:
        raise NotStreamable(
            "The streaming model differs from the offline one. An input may hide every key from a "
            f"query of {node_name(line.blind)!r}, which then sees them all. {result.check}",
            advice="Export it without the padding mask, or let each step see itself.",
        )
    if not result.check.matches:
        raise NotStreamable(
            f"The streaming model differs from the offline one, and is withheld. {result.check}",
            advice="Every node had a rule, so please report this model.",
        )
    for name in check.silent_outputs:
        if getattr(draft.outputs[name], "value", None) in line.build.fed:
            raise InputError(
                f"The output {name!r} never changed during the check, so nothing was shown.",
                advice="Pass feeds= with a recording on which it changes.",
            )
    result.assumed = [*_about_axes(specs, axes, result, time_axis), *_about_lengths(line)]
    own = [entry for entry in original.metadata_props if not entry.key.startswith("audionnx.")]
    result.model.metadata_props.extend(own)
    mark_source(result.model, original, ["make_streaming", chunk, sorted(axes.items())])
    return result


def _affordable_calls(line: Timeline) -> int:
    """About as many as make twenty million numbers, so that a large model's check stays quick."""
    numbers = sum(math.prod(shape_of(node.outputs[0])) for node in line.build.nodes)
    most = FAR_IF_ATTENDING // line.attended if line.attended else 1000
    return min(20_000_000 // numbers, most, 1000)


def _prepared(original: onnx.ModelProto) -> ir.Model:
    proto = inlined(without_recorded_shapes(original))
    opset = default_opset(proto)
    if 0 < opset < OLDEST_OPSET:
        try:
            proto = onnx.version_converter.convert_version(proto, OLDEST_OPSET)
        except Exception as error:  # the converter has no error class of its own
            raise InputError(
                f"The model has opset {opset}, and ONNX cannot convert it: {error}",
                advice=f"Export it again at opset {OLDEST_OPSET} or later.",
            ) from error
    model = editable(proto)
    model.opset_imports[""] = max(opset, OLDEST_OPSET)
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(value)
    try:
        model.graph.sort()
    except ValueError as error:
        raise InputError("The graph has a cycle, so no runtime runs it. Ask diagnose.") from error
    remove_unused(model.graph)
    with quiet_libraries():  # twin nodes would each get a cache
        passes.CommonSubexpressionEliminationPass()(model)
    return model


def _reference(original: onnx.ModelProto, draft: Draft) -> onnx.ModelProto:
    """The offline model, declared with a dynamic time axis and every other size as it was taken."""
    model = without_recorded_shapes(original)
    for value in (value for value in model.graph.input if value.name in draft.inputs):
        sizes = offline_shape(draft.inputs[value.name])
        for dim, size in zip(value.type.tensor_type.shape.dim, sizes, strict=True):
            if varies(size):
                dim.dim_param = f"{value.name}_time"
            else:
                dim.dim_value = size
    return model


def _about_axes(
    specs: Mapping[str, TensorSpec],
    axes: Mapping[str, int],
    result: StreamingModel,
    given: TimeAxis,
) -> Iterator[str]:
    for name, spec in specs.items():
        for axis, size in enumerate(spec.shape or ()):
            if not isinstance(size, int) and axes.get(name) != axis:
                yield f"axis {axis} of {name!r} has size 1; fix_inputs can set another"
    name, axis = next(iter(axes.items()))
    if given is None and not result.state:
        yield (
            f"axis {axis} of {name!r} is time, though nothing is carried along it; "
            "if it is a batch, name the right one with time_axis"
        )


def _about_lengths(line: Timeline) -> Iterator[str]:
    if line.traced:
        yield (
            f"the offline model takes {line.traced} steps and no other length, so only that was "
            "checked; its sizes of that length are taken to grow with the recording"
        )
    if (shortest := line.shortest[0]) > 1:
        yield (
            f"a recording has at least {shortest} steps; offline, the node {line.shortest[1]!r} "
            "treats a shorter one differently, so `flush` refuses it"
        )
    if line.drifting:
        yield (
            f"{DRIFT_SNR} dB is a match: offline, the node {line.drifting[0]!r} rounds its "
            "positions to float32, so the two drift apart as a recording goes on"
        )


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
