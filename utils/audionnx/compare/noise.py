"""Runtimes draw different random numbers, so a comparison first holds the noise fixed."""

import contextlib

import onnx

from audionnx.errors import RuntimeFailure
from audionnx.graph.randomness import noise_as_inputs
from audionnx.graph.signature import Arrays
from audionnx.runtimes.child import ChildSession


def with_fixed_noise(model: onnx.ModelProto, feeds: Arrays) -> tuple[onnx.ModelProto, Arrays]:
    """A model whose Random nodes are inputs, and the noise that ONNX Runtime drew for them.

    A model with no Random nodes, or whose noise cannot be captured, comes back with no noise.
    """
    quiet, sources = noise_as_inputs(model)
    if sources:
        exposed = onnx.ModelProto()
        exposed.CopyFrom(model)
        wanted = set(sources.values()) - {value.name for value in model.graph.output}
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(wanted))
        with contextlib.suppress(RuntimeFailure), ChildSession(exposed) as child:
            drawn = child.run(feeds)
            noise = {name: drawn[source] for name, source in sources.items()}
            for value in (value for value in quiet.graph.input if value.name in noise):
                if not value.type.tensor_type.HasField("shape"):  # tract needs the rank
                    value.type.tensor_type.shape.SetInParent()
                    for _ in noise[value.name].shape:
                        value.type.tensor_type.shape.dim.add()
            return quiet, noise
    return model, {}
