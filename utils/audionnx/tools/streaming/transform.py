"""The public function: prepare, walk, assemble and check."""

import math
from collections.abc import Iterator, Mapping

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from audionnx.core.errors import InputError, RuntimeFailure
from audionnx.core.marks import STREAMING, mark_source, read_mark
from audionnx.core.model import (
    ModelLike,
    as_model,
    editable,
    quiet_libraries,
    without_recorded_shapes,
)
from audionnx.core.signature import Feeds, TensorSpec, input_specs
from audionnx.graph.compact import compact
from audionnx.graph.edit import inlined, remove_unused
from audionnx.tools.streaming.assemble import assembled
from audionnx.tools.streaming.builder import shape_of
from audionnx.tools.streaming.check import DRIFT_SNR, Check
from audionnx.tools.streaming.plan import Draft, TimeAxis, checked_chunk, drafted, time_axes
from audionnx.tools.streaming.refusal import NotStreamable
from audionnx.tools.streaming.result import StreamingModel
from audionnx.tools.streaming.signals import offline_shape, varies
from audionnx.tools.streaming.timeline import Timeline

OLDEST_OPSET = 13  # from here on, axes and pads are inputs


def make_streaming(
    model: ModelLike, chunk: int, time_axis: TimeAxis = None, *, feeds: Feeds | None = None
) -> StreamingModel:
    """Turn an offline model into one with fixed shapes and explicit state. See notebook 16.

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
        result.verdict = check.verdict(result.stream())
    except RuntimeFailure as failure:
        raise NotStreamable(
            f"The streaming model could not be checked. {failure}",
            advice="If the offline model fails too, ask diagnose why.",
        ) from failure
    if not result.verdict.matches:
        raise NotStreamable(
            f"The streaming model differs from the offline one, and is withheld. {result.verdict}",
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
    return min(20_000_000 // numbers, 1000)


def _prepared(original: onnx.ModelProto) -> ir.Model:
    proto = inlined(without_recorded_shapes(original))
    opset = max((o.version for o in proto.opset_import if o.domain in ("", "ai.onnx")), default=0)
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
