"""Runtimes draw different random numbers, so a comparison first holds the noise fixed."""

import re
from collections.abc import Sequence

import numpy as np
import onnx

from audionnx.core.model import editable, quiet_libraries
from audionnx.core.nodes import all_nodes, declaration
from audionnx.core.signature import Arrays, TensorSpec
from audionnx.core.state import Trial
from audionnx.graph.analysis import Analysis
from audionnx.graph.edit import inlined
from audionnx.graph.randomness import noise_as_inputs
from audionnx.verify.trace import Trace
from audionnx.verify.tracer import Tracer


class Noise:
    """The random numbers of one model, as inputs. It does nothing for a model that has none."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._original = inlined(model)
        self._template, self.sources = noise_as_inputs(self._original)
        self._examples: Arrays = {}

    def drawn_for(self, trial: Trial) -> Trial:
        """The trial with the noise of one real run in each call, from subgraphs too."""
        if not self.sources:
            return trial
        noises: list[Arrays] = []

        def run(feeds: Arrays) -> Arrays:
            trace = tracer.trace(feeds, self.sources.values())
            noises.append(self.seen_in(trace))
            return trace.outputs

        with Tracer(self._original) as tracer:
            list(trial.play(run, self._original))
        return trial.but([call | noise for call, noise in zip(trial.calls, noises, strict=True)])

    def seen_in(self, trace: Trace) -> Arrays:
        """The feeds for the noise that a trace kept. A node that it never reached gets zeros."""
        kept, feeds = trace.kept, {}
        for value in self._template.graph.input:
            if value.name in self.sources:
                spec = TensorSpec.of(value)
                shape = [size if isinstance(size, int) else 1 for size in spec.shape or ()]
                feeds[value.name] = kept.get(self.sources[value.name], np.zeros(shape, spec.dtype))
        self._examples = feeds
        return feeds

    def held_in(self, model: onnx.ModelProto, *, exact_shapes: bool = False) -> onnx.ModelProto:
        """This model, or another version of it, reading the noise from the inputs that we feed.

        A Random node with no namesake in the original stays random.
        """
        if not self.sources:
            return model
        model = inlined(model)
        quiet, sources = noise_as_inputs(model)
        ours = {source: name for name, source in self.sources.items()}
        if not sources or not ours.keys() >= set(sources.values()):
            return model
        shapes = {} if exact_shapes else _symbolic_shapes(model)
        readers = {
            node.input[0]: node
            for node in all_nodes(quiet)
            if node.input[:1] and node.input[0] in sources
        }
        for value in [value for value in quiet.graph.input if value.name in sources]:
            source, reader = sources[value.name], readers[value.name]
            name, element = ours[source], value.type.tensor_type.elem_type
            value.CopyFrom(declaration(name, self._examples[name]))
            reader.input[0] = name
            if value.type.tensor_type.elem_type != element:  # a float16 version, for one
                reader.op_type = "Cast"
                reader.attribute.append(onnx.helper.make_attribute("to", element))
            if not exact_shapes:
                _name_axes(value, shapes.get(source))
        return quiet


def held_for_one_run(model: onnx.ModelProto, feeds: Arrays) -> tuple[onnx.ModelProto, Arrays]:
    """A model without Random nodes, and `feeds` with the noise of one run added."""
    noise = Noise(model)
    (call,) = noise.drawn_for(Trial("one run", [feeds])).calls
    return noise.held_in(model, exact_shapes=True), call


def _symbolic_shapes(model: onnx.ModelProto) -> dict[str, Sequence[object] | None]:
    edited = editable(model)
    with quiet_libraries():
        Analysis(edited).infer_all()
    return {str(v.name): list(v.shape or ()) for n in edited.graph.all_nodes() for v in n.outputs}


def _name_axes(value: onnx.ValueInfoProto, shape: Sequence[object] | None) -> None:
    """tract needs every axis to have a size or a name, and must see which lengths are equal."""
    axes = value.type.tensor_type.shape.dim
    if shape is None or len(shape) != len(axes):
        shape = [f"{value.name}_{index}" for index in range(len(axes))]
    for axis, size in zip(axes, shape, strict=True):
        if not isinstance(size, int):
            axis.dim_param = re.sub(r"\W|^[_\d]", "n", str(size))
