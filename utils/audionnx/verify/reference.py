"""The implementations that a result can be held against, in the order that they are trusted."""

import copy
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import numpy_helper

from audionnx.core.model import copy_of
from audionnx.core.nodes import INTEGER_WEIGHTS, MOVES, all_nodes, bodies, operator, stored_tensors
from audionnx.core.session import Outcome, Session
from audionnx.core.signature import output_specs
from audionnx.core.state import Trial
from audionnx.graph.edit import inlined, known_types
from audionnx.verify.tracer import SPECIFICATION

UNOPTIMISED = {"graph_optimization_level": "ORT_DISABLE_ALL"}
# Fusions may trade precision for speed, and on several threads ScatterND races.
CAREFUL = {**UNOPTIMISED, "threads": 1}
OPTIMISED = {"threads": 1, "session.qdq_matmulnbits_accuracy_level": "1"}


@dataclass(eq=False)
class Implementation:
    """One way to run the original, which remembers what it has answered.

    Two of one `family` share their code, and so their mistakes. A `trusted` one may replace the
    reference. Any other may only cast doubt on it.
    """

    name: str
    family: str
    session: Session
    trusted: bool = False
    answers: dict[Trial, Outcome] = field(default_factory=dict)

    def answer(self, trial: Trial) -> Outcome:
        if trial not in self.answers:
            self.answers[trial] = self.session.play(trial)
        return self.answers[trial]

    def runs_as_declared(self, trial: Trial) -> bool:
        """tract runs a graph that mixes types, but then gives another type than the file states."""
        outcome, specs = self.answer(trial), output_specs(self.session.model)
        if outcome.failure or self.family != "tract":
            return not outcome.failure
        given = [
            (specs[name].dtype, array.dtype) for run in outcome.runs for name, array in run.items()
        ]
        return all(declared is None or declared == dtype for declared, dtype in given)


def implementations_of(model: onnx.ModelProto, timeout: float) -> list[Implementation]:
    """None starts a process until it is asked."""
    ort = "onnxruntime"
    careful = Session(as_reference(model), ort, CAREFUL, timeout=timeout)
    specification = Session(
        inlined(with_unsigned_weights(model)), timeout=timeout, adapter=SPECIFICATION
    )
    reference, family = "onnx.reference", "onnx"
    computing = [node for node in all_nodes(model) if operator(node) not in MOVES | {"Constant"}]
    own = [node.domain == "com.microsoft" for node in computing]
    if any(own):  # the specification runs those on ONNX Runtime's kernels
        reference += " (except for ONNX Runtime's own operators)"
        family = ort if all(own) else family
    return [
        Implementation(ort, ort, careful, trusted=True),
        # It has no kernel for some nodes that its optimiser can fold away.
        Implementation(ort, ort, Session(as_reference(model), ort, OPTIMISED, timeout=timeout)),
        Implementation(reference, family, specification, trusted=True),
        Implementation("tract", "tract", Session(model, "tract", timeout=timeout)),
        Implementation("openvino", "openvino", Session(model, "openvino", timeout=timeout)),
    ]


# The positions of each transform's signal and window.
_FLOAT_INPUTS = {"STFT": (0, 2), "DFT": (0,)}


def as_reference(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same arithmetic, written so that ONNX Runtime does it rightly on every processor."""
    return with_unsigned_weights(with_exact_transforms(model) or model)


def with_unsigned_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Without VNNI, ONNX Runtime saturates on uint8 times int8. It is exact on uint8 alone."""
    if not any(operator(node) in INTEGER_WEIGHTS for node in all_nodes(model)):
        return model
    model = copy_of(model)
    stored, types = stored_tensors(model), known_types(model)
    shifted: dict[str, onnx.TensorProto] = {}

    def is_signed(name: str) -> bool:
        return name in types and types[name].tensor_type.elem_type == onnx.TensorProto.INT8

    for node in all_nodes(model):
        slots = [slot for pair in INTEGER_WEIGHTS.get(operator(node), []) for slot in pair]
        if not slots or not is_signed(node.input[slots[0]]) or is_signed(node.input[0]):
            continue
        node.input.extend([""] * (slots[-1] + 1 - len(node.input)))
        if all(node.input[slot] in stored for slot in slots if node.input[slot]):
            for slot in slots:
                name = node.input[slot]
                array = numpy_helper.to_array(stored[name]) if name else np.array(0)
                node.input[slot] = new = f"{name}/unsigned"
                shifted[new] = numpy_helper.from_array((array.astype(int) + 128).astype("u1"), new)
    model.graph.initializer.extend(shifted.values())
    return model


def with_exact_transforms(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """A copy whose Fourier transforms compute in float64, or None if it has none. Notebook 14."""
    if not any(operator(node) in _FLOAT_INPUTS for node in all_nodes(model)):
        return None
    exact = copy_of(model)
    for body, _ in reversed(list(bodies(exact))):  # inner graphs first: `extend` copies nodes
        nodes = [new for node in body.node for new in _widened(node)]
        body.ClearField("node")
        body.node.extend(nodes)
    return exact


def _widened(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    if operator(node) not in _FLOAT_INPUTS:
        return [node]
    make, (result,), wide, casts = onnx.helper.make_node, node.output, copy.deepcopy(node), []
    for slot, name in enumerate(node.input):
        if name and slot in _FLOAT_INPUTS[node.op_type]:
            wide.input[slot] = f"{result}/wide_{slot}"
            casts.append(make("Cast", [name], [wide.input[slot]], to=onnx.TensorProto.DOUBLE))
    wide.output[0] = f"{result}/wide"
    return [*casts, wide, make("CastLike", [wide.output[0], node.input[0]], [result])]
