"""Work out which outputs go back in as which inputs on the next call. See notebook 07."""

import collections
import functools
import logging
import math
import re
from collections.abc import Mapping

import numpy as np
import onnx

from audionnx.core.errors import InputError, logged
from audionnx.core.flow import Evidence, Flow, Pair
from audionnx.core.inputs import is_count
from audionnx.core.marks import STATE, read_mark
from audionnx.core.model import ModelLike, as_model, editable, without_recorded_shapes
from audionnx.core.nodes import operator
from audionnx.core.seam import tool
from audionnx.core.signature import TensorSpec, check_names, input_specs, output_specs

logger = logging.getLogger(__name__)

Specs = Mapping[str, TensorSpec]

MAX_LISTED, MAX_NAME = 6, 60
MANY, NEAR = 8, 4  # outputs
_ROLE_WORDS = {"in", "input", "out", "output", "new", "next", "prev", "past", "present", "updated"}


def find_state(model: ModelLike) -> dict[str, str]:
    """`{input name: output name}` for each state of a streaming model, or `{}` if it has none.

    Shapes and dtypes give the candidates, data flow ranks them, and names only break ties. A
    decoder's key/value caches are state, those that only its first step computes included.

    Args:
        model: A path or an `onnx.ModelProto`.

    Raises:
        InputError: If that does not decide. It lists the candidates.

    Example:
        >>> import audionnx as ax
        >>> ax.find_state(ax.model_path("silero_vad"))
        {'state': 'stateN'}
    """
    model = as_model(model)
    inputs = input_specs(model)
    if (recorded := _recorded(model)) is not None:
        return recorded
    if not inputs or (len(inputs) == 1 and len(model.graph.output) == 1):
        return {}
    if has_a_flag(model) and (caches := tool("state_if_merged")(model)) is not None:
        return caches
    outputs = _inferred_outputs(model)
    if not any(
        is_compatible(given, made) for given in inputs.values() for made in outputs.values()
    ):
        return {}
    flow, paired = Flow(editable(model)), dict[str, str]()
    # With hundreds of states, each input is first tried with its nearest outputs alone.
    if len(outputs) > MANY:
        with logged("The nearest outputs do not decide it", InputError):
            paired = best_pairs(
                near := candidate_pairs(inputs, outputs, flow, NEAR), inputs, outputs
            )
    pairs = [pair for pair in near if pair.input in paired] if paired else []
    pairs += candidate_pairs({n: s for n, s in inputs.items() if n not in paired}, outputs, flow)
    return best_pairs(pairs, inputs, outputs)


def has_a_flag(model: onnx.ModelProto) -> bool:
    """Whether it may be a merged decoder, whose boolean input chooses between two graphs."""
    has_an_if = "If" in map(operator, model.graph.node)
    return has_an_if and any(spec.dtype == np.bool_ for spec in input_specs(model).values())


def candidate_pairs(
    inputs: Specs, outputs: Specs, flow: Flow, nearest: float = math.inf
) -> list[Pair]:
    """Each input with each output that could refill it, or with only the `nearest` few."""
    pairs = []
    for name, given in inputs.items():
        distances = flow.distances(name, nearest)
        names = (
            outputs if nearest == math.inf else [str(v.name) for v in distances if v in flow.ends]
        )
        fitting = [n for n in names if n in outputs and is_compatible(given, outputs[n])]
        pairs += flow.pairs(given, fitting, distances)
    return pairs


def best_pairs(pairs: list[Pair], inputs: Specs, outputs: Specs) -> dict[str, str]:
    # Beside nothing but settings, such as a rate or a length, a large input is the audio.
    large = [spec.name for spec in inputs.values() if not _is_setting(spec)]
    pairs = [pair for pair in pairs if large != [pair.input] or pair.evidence > Evidence.SHARED]
    state: dict[str, str] = {}
    # One input must bring the audio, and one output is the result.
    while pairs and len(inputs) - len(state) > 1:
        if len(outputs) - len(state) == 1:
            pairs = [pair for pair in pairs if pair.evidence == Evidence.RECURRENT]
            if not pairs:
                break
        winners = clear_winners(pairs, is_recurrent=bool(state))
        if not winners:
            raise cannot_decide(pairs, state)
        room = max(1, min(len(inputs), len(outputs)) - len(state) - 1)
        state |= {pair.input: pair.output for pair in winners[:room]}
        taken = set(state.values())
        pairs = [pair for pair in pairs if pair.input not in state and pair.output not in taken]
    return {name: state[name] for name in inputs if name in state}


def checked_state(model: onnx.ModelProto, state: Mapping[str, str] | None) -> dict[str, str]:
    """`state` if it suits the model, or what `find_state` finds if it is None."""
    if state is None:
        return find_state(model)
    if not isinstance(state, Mapping):
        raise InputError("state must be a dict of {input name: output name}.")
    inputs, outputs = input_specs(model), output_specs(model)
    check_names(state, inputs)
    for given, made in state.items():
        if not isinstance(made, str) or made not in outputs:
            raise InputError(
                f"State {given!r} cannot come from {made!r}. The outputs are {_some(outputs)}.",
                given,
            )
        if not is_compatible(inputs[given], outputs[made]):
            outputs = _inferred_outputs(model)
        if not is_compatible(inputs[given], outputs[made]):
            raise InputError(
                f"State {given!r} is {inputs[given]}, so it cannot come from {made!r}, "
                f"which is {outputs[made]}.",
                given,
            )
    return dict(state)


def _recorded(model: onnx.ModelProto) -> dict[str, str] | None:
    """The pairs that were given to the helper that wrote this model, if it still has them."""
    state = read_mark(model, STATE).get("state")
    if not isinstance(state, dict) or not all(isinstance(name, str) for name in state.values()):
        return None
    fits = (
        state.keys() <= input_specs(model).keys()
        and set(state.values()) <= output_specs(model).keys()
    )
    return state if fits else None


def _some(outputs: Specs) -> str:
    more = len(outputs) - 2 * MAX_LISTED
    listed = str([*outputs][: 2 * MAX_LISTED])
    return f"{listed} and {more} more" if more > 0 else listed


def cannot_decide(pairs: list[Pair], state: Mapping[str, str]) -> InputError:
    def short(name: str) -> str:
        return repr(name if len(name) <= MAX_NAME else f"...{name[-MAX_NAME:]}")

    options = "; ".join(f"{short(p.input)} from {short(p.output)}" for p in pairs[:MAX_LISTED])
    options += f"; and {len(pairs) - MAX_LISTED} more" if len(pairs) > MAX_LISTED else ""
    is_brief = len(str(state)) < 4 * MAX_NAME
    paired = f" Already paired: {state if is_brief else len(state)}." if state else ""
    return InputError(
        f"Cannot decide which inputs are state. Candidates: {options}.{paired}",
        advice="Pass state={input name: output name}, or state={} if there is none.",
    )


def clear_winners(pairs: list[Pair], is_recurrent: bool) -> list[Pair]:
    """The pairs that nothing else competes with, among those with the best evidence."""
    best = max(pair.evidence for pair in pairs)
    leading = [pair for pair in pairs if pair.evidence == best]
    shortest: dict[str, float] = {}
    for pair in leading:
        shortest[pair.input] = min(pair.distance, shortest.get(pair.input, pair.distance))
    nearest = [pair for pair in leading if pair.distance == shortest[pair.input]]
    groups = [nearest] if best > Evidence.SHAPE else []
    if groups and is_recurrent:  # then the tightest loop is taken for more state
        groups.append([pair for pair in nearest if pair.distance == min(shortest.values())])
    groups += [
        [p for p in group if _stem(p.input) == _stem(p.output)] for group in (leading, pairs)
    ]
    for group in groups:
        inputs = collections.Counter(pair.input for pair in group)
        outputs = collections.Counter(pair.output for pair in group)
        if alone := [pair for pair in group if inputs[pair.input] == outputs[pair.output] == 1]:
            return sorted(alone, key=lambda pair: pair.distance)
    return []


def _is_setting(spec: TensorSpec) -> bool:
    if spec.shape is None or spec.dtype is None:
        return False
    return all(size == 1 for size in spec.shape) or (
        len(spec.shape) == 1
        and spec.dtype.kind == "i"
        and is_count(spec.name, np.zeros(1, spec.dtype))
    )


@functools.cache
def _stem(name: str) -> str:
    """What `h0` and `hn`, or `cache_in` and `new_cache`, have in common."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name.replace("key_values", ""))
    stem = "".join(word.lower() for word in words if word.lower() not in _ROLE_WORDS)
    return re.sub(r"(?<=[a-z])[0n]$", "", stem) or name


def is_compatible(given: TensorSpec, made: TensorSpec) -> bool:
    if given.dtype is None or made.dtype is None or given.dtype != made.dtype:
        return False
    if given.shape is None or made.shape is None:
        return True
    return len(given.shape) == len(made.shape) and all(
        a == b or not (isinstance(a, int) and isinstance(b, int))
        for a, b in zip(given.shape, made.shape, strict=True)
    )


def _inferred_outputs(model: onnx.ModelProto) -> dict[str, TensorSpec]:
    """Exporters often declare only an output's rank, and now and then a wrong one."""
    bare = without_recorded_shapes(model)
    try:
        model, bare = (onnx.shape_inference.infer_shapes(m, data_prop=True) for m in (model, bare))
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        logger.debug("The outputs are taken as declared: %s", error)
    fresh = output_specs(bare)
    return {
        name: spec if is_compatible(spec, fresh[name]) else fresh[name]
        for name, spec in output_specs(model).items()
    }
