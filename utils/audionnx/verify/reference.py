"""The implementations that a result can be held against, in the order that they are trusted."""

import logging

import onnx

from audionnx.graph.exact import as_reference, with_unsigned_weights
from audionnx.graph.nodes import MOVES, operator
from audionnx.graph.walk import all_nodes
from audionnx.runtimes.trials import Outcome, Player, Trial
from audionnx.tracing.tracer import SPECIFICATION, inlined

logger = logging.getLogger(__name__)

UNOPTIMISED = {"graph_optimization_level": "ORT_DISABLE_ALL"}
# Fusions may trade precision for speed, and on several threads ScatterND races.
CAREFUL = {**UNOPTIMISED, "threads": 1}
OPTIMISED = {"threads": 1, "session.qdq_matmulnbits_accuracy_level": "1"}


class Witness:
    """One implementation of the original, which remembers what it has answered.

    Two witnesses of one `family` share their kernels, and so their mistakes. A `trusted` one may
    overrule the reference. Any other may only cast doubt on it.
    """

    def __init__(self, name: str, family: str, player: Player, *, trusted: bool = False) -> None:
        self.name, self.family, self.trusted, self.player = name, family, trusted, player
        self._answers: dict[Trial, Outcome] = {}

    def answer(self, trial: Trial) -> Outcome:
        if trial not in self._answers:
            self.remember(trial, self.player.play(trial))
        return self._answers[trial]

    def remember(self, trial: Trial, outcome: Outcome) -> None:
        if outcome.failure:
            logger.debug("%s is no witness: %s", self.name, outcome.failure)
        self._answers[trial] = outcome


def witnesses_of(model: onnx.ModelProto, timeout: float) -> list[Witness]:
    """None starts a process until it is asked."""
    ort = "onnxruntime"
    careful = Player(as_reference(model), ort, CAREFUL, timeout=timeout)
    specification = Player(
        inlined(with_unsigned_weights(model)), timeout=timeout, adapter=SPECIFICATION
    )
    reference, family = "onnx.reference", "onnx"
    computing = [node for node in all_nodes(model) if operator(node) not in MOVES | {"Constant"}]
    own = [node.domain == "com.microsoft" for node in computing]
    if any(own):  # the specification runs those on ONNX Runtime's kernels
        reference += " (except for ONNX Runtime's own operators)"
        family = ort if all(own) else family
    return [
        Witness(ort, ort, careful, trusted=True),
        # It has no kernel for some nodes that its optimiser can fold away.
        Witness(ort, ort, Player(as_reference(model), ort, OPTIMISED, timeout=timeout)),
        Witness(reference, family, specification, trusted=True),
        Witness("tract", "tract", Player(model, "tract", timeout=timeout)),
        Witness("openvino", "openvino", Player(model, "openvino", timeout=timeout)),
    ]
