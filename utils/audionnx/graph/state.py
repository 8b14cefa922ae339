"""Work out which outputs go back in as which inputs on the next call. See notebook 05."""

import collections
import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import onnx
import onnx_ir as ir

from audionnx.errors import InputError
from audionnx.graph.edit import editable
from audionnx.graph.load import ModelLike, as_model
from audionnx.graph.signature import TensorSpec, check_names, input_specs, output_specs
from audionnx.graph.walk import bodies

# Operators that rearrange numbers without computing new ones.
MOVES = frozenset(
    """
    Concat Expand Flatten Gather GatherElements GatherND Identity Pad Reshape ScatterElements
    ScatterND Slice Split Squeeze Tile Transpose Unsqueeze
    """.split()
)
RECURRENT = ("LSTM", "GRU", "RNN")
# What lies between a counter and its next value. A length meets a Div or a Sub instead.
_COUNTING = MOVES | {"Add", "Cast", "Clip", "If", "Max", "Min", "Mod", "Where"}
_ROLE_WORDS = {"in", "input", "out", "output", "new", "next", "prev", "past", "present", "updated"}


class Evidence(IntEnum):
    """How strongly the data flow says that an output is the next value of an input."""

    SHAPE = 0  # they could be connected, and no more is known
    SHARED = 1  # the output is made from the input, and another output is made from it
    CACHE = 2  # the input is joined to new data, and the output is cut from that
    OLDEST = 3  # the same, with the input first; or a gated sum; or a recurrent layer's sequence
    RECURRENT = 4  # the first and last state of one recurrent layer


@dataclass(frozen=True)
class _Pair:
    input: str
    output: str
    evidence: Evidence
    distance: float


def find_state(model: ModelLike) -> dict[str, str]:
    """`{input name: output name}` for each state of a streaming model, or `{}` if it has none.

    Shapes and dtypes give the candidates, data flow ranks them, and names only break ties.
    Raises `InputError`, listing the candidates, when that does not decide.
    """
    model = as_model(model)
    inputs, outputs = input_specs(model), _inferred_outputs(model)
    flow = _Flow(editable(model))
    pairs = [
        flow.pair(given.name, made.name)
        for given in inputs.values()
        for made in outputs.values()
        if _compatible(given, made)
    ]
    pairs = [pair for pair in pairs if flow.may_remember(pair, inputs[pair.input])]
    # Beside nothing but settings, such as a rate or a gain, a large input is the audio.
    large = [spec.name for spec in inputs.values() if not _is_setting(spec)]
    pairs = [pair for pair in pairs if large != [pair.input] or pair.evidence > Evidence.SHARED]
    state: dict[str, str] = {}
    # One input must bring the audio, and one output is the result.
    while pairs and len(inputs) - len(state) > 1:
        if len(outputs) - len(state) == 1:
            pairs = [pair for pair in pairs if pair.evidence == Evidence.RECURRENT]
            if not pairs:
                break
        chosen = _clear_winner(pairs, is_recurrent=bool(state))
        if chosen is None:
            options = "; ".join(f"{p.input!r} from {p.output!r}" for p in pairs)
            raise InputError(
                f"Cannot decide which inputs are state. Candidates: {options}."
                + (f" Already paired: {state}." if state else "")
                + " Pass state={input name: output name}, or state={} if there is none."
            )
        state[chosen.input] = chosen.output
        pairs = [p for p in pairs if p.input != chosen.input and p.output != chosen.output]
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
                f"State {given!r} cannot come from {made!r}. The outputs are {[*outputs]}.", given
            )
        if not _compatible(inputs[given], outputs[made]):
            outputs = _inferred_outputs(model)
        if not _compatible(inputs[given], outputs[made]):
            raise InputError(
                f"State {given!r} is {inputs[given]}, so it cannot come from {made!r}, "
                f"which is {outputs[made]}.",
                given,
            )
    return dict(state)


def _clear_winner(pairs: list[_Pair], is_recurrent: bool) -> _Pair | None:
    """A pair that nothing else competes with, among those with the best evidence."""
    best = max(pair.evidence for pair in pairs)
    leading = [pair for pair in pairs if pair.evidence == best]
    nearest = [
        pair
        for pair in leading
        if pair.distance == min(p.distance for p in leading if p.input == pair.input)
    ]
    by_flow = [nearest] if best > Evidence.SHAPE else []
    by_name = [
        [p for p in group if _stem(p.input) == _stem(p.output)] for group in (leading, pairs)
    ]
    # Once the model is known to have state, the tightest loop is taken for more of it.
    tightest = min(pair.distance for pair in nearest)
    by_loop = [[p for p in group if p.distance == tightest] for group in by_flow if is_recurrent]
    for group in by_flow + by_loop + by_name:
        for pair in sorted(group, key=lambda pair: pair.distance):
            if sum(p.input == pair.input or p.output == pair.output for p in group) == 1:
                return pair
    return None


def _is_setting(spec: TensorSpec) -> bool:
    return spec.shape is not None and all(size == 1 for size in spec.shape)


def _stem(name: str) -> str:
    """What `h0` and `hn`, or `cache_in` and `new_cache`, have in common."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name)
    stem = "".join(word.lower() for word in words if word.lower() not in _ROLE_WORDS)
    return re.sub(r"(?<=[a-z])[0n]$", "", stem) or name


def _compatible(given: TensorSpec, made: TensorSpec) -> bool:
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
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    for body, _ in bodies(bare):
        body.ClearField("value_info")
    for value in bare.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model, bare = (onnx.shape_inference.infer_shapes(m, data_prop=True) for m in (model, bare))
    fresh = output_specs(bare)
    return {
        name: spec if _compatible(spec, fresh[name]) else fresh[name]
        for name, spec in output_specs(model).items()
    }


class _Flow:
    """Where each value's numbers go, through subgraphs too. An edge costs 0 if it only moves."""

    def __init__(self, model: ir.Model) -> None:
        self.inputs = {value.name: value for value in model.graph.inputs}
        self.outputs = {str(value.name): value for value in model.graph.outputs}
        self.later: dict[ir.Value, list[tuple[ir.Value, int]]] = collections.defaultdict(list)
        self.earlier: dict[ir.Value, list[tuple[ir.Value, int]]] = collections.defaultdict(list)
        for node in model.graph.all_nodes():
            for source, target, cost in _edges(node):
                self.later[source].append((target, cost))
                self.earlier[target].append((source, cost))
        self.distances = {n: _distances([v], self.later) for n, v in self.inputs.items()}
        self.sources = {n: self._moved_into([value]) for n, value in self.outputs.items()}
        self.shared = {name: self._feeds_another_output(name) for name in self.outputs}

    def pair(self, given: str, made: str) -> _Pair:
        distances = self.distances[given]
        distance = distances.get(self.outputs[made], float("inf"))
        shared = self.shared[made] and distance < float("inf")
        found = [Evidence.SHARED if shared else Evidence.SHAPE]
        for value in (value for value, cost in distances.items() if cost == 0):
            for node, slot in value.uses():
                found += self._evidence_at(node, slot, self.sources[made], distances, shared)
        return _Pair(given, made, max(found), distance)

    def may_remember(self, pair: _Pair, spec: TensorSpec) -> bool:
        """State takes in the signal, or counts. A length or a mask that is passed on does not."""
        result = self.outputs[pair.output]
        is_float = spec.dtype is not None and spec.dtype.kind == "f"
        hears = any(result in seen for name, seen in self.distances.items() if name != pair.input)
        # A length may depend on the signal too, as a voice's number of frames does.
        if pair.evidence > Evidence.SHARED or (hears and spec.dtype not in (np.int32, np.int64)):
            return True
        allowed = _COUNTING | {"Mul", "Sub"} if is_float else _COUNTING
        route = {
            value: [(v, cost) for v, cost in onward if _operator(v) in allowed]
            for value, onward in self.later.items()
        }
        sums = [v for v in _distances([self.inputs[pair.input]], route) if _operator(v) == "Add"]
        return result in _distances(sums, route)

    def _evidence_at(
        self,
        node: ir.Node,
        slot: int,
        sources: set[ir.Value],
        distances: Mapping[ir.Value, int],
        shared: bool,
    ) -> Iterator[Evidence]:
        """What it means that the input enters `node` at `slot`, given the output's `sources`."""
        made_here = {index for index, value in enumerate(node.outputs) if value in sources}
        if node.op_type in RECURRENT and slot in (5, 6):
            if slot - 4 in made_here:
                yield Evidence.RECURRENT
            elif last := [v for v in node.outputs[slot - 4 :][:1] if self.later[v]]:
                if sources & _distances(last, self.later).keys():  # such as a clamped last state
                    yield Evidence.OLDEST
            elif slot == 5 and 0 in made_here:
                yield Evidence.OLDEST
        elif node.op_type in ("Scan", "Loop"):
            sequences = node.attributes.get_int("num_scan_inputs", 0)
            carried = slot - 2 * (node.op_type == "Loop")
            if slot < len(node.inputs) - sequences and carried in made_here:
                yield Evidence.RECURRENT
        elif node.op_type == "Concat":
            fresh = [v for v in node.inputs if v is not None and distances.get(v) != 0]
            if any(not v.is_initializer() for v in self._moved_into(fresh) & sources):
                yield Evidence.OLDEST if slot == 0 else Evidence.CACHE
        elif node.op_type == "Mul" and shared and (gate := node.inputs[1 - slot]):
            is_gate = (maker := gate.producer()) and maker.op_type in ("Sigmoid", "Sub")
            sums = [user for user in node.outputs[0].consumers() if user.op_type == "Add"]
            if is_gate and gate in distances and any(user.outputs[0] in sources for user in sums):
                yield Evidence.OLDEST

    def _moved_into(self, values: Iterable[ir.Value]) -> set[ir.Value]:
        return {value for value, cost in _distances(values, self.earlier).items() if cost == 0}

    def _feeds_another_output(self, name: str) -> bool:
        computed = [
            value
            for value in self.sources[name]
            if any(cost for _, cost in self.earlier[value])  # the last arithmetic on the way
        ]
        reached = _distances(computed, self.later)
        return any(v in reached for other, v in self.outputs.items() if other != name)


def _operator(value: ir.Value) -> str | None:
    return node.op_type if (node := value.producer()) else None


def _edges(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value, int]]:
    if node.op_type in ("Shape", "Size"):
        return
    graphs = [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
    if node.op_type == "If":
        for graph in graphs:
            yield from ((a, b, 0) for a, b in zip(graph.outputs, node.outputs, strict=False))
        return
    moves = node.op_type in MOVES or node.op_type == "Cast"
    sources = (
        data_inputs(node) if moves else [*node.inputs, *(v for g in graphs for v in g.outputs)]
    )
    for source in filter(None, sources):
        yield from ((source, target, int(not moves)) for target in node.outputs)


def data_inputs(node: ir.Node) -> list[ir.Value | None]:
    """The inputs whose numbers a moving operator passes on. The others are indices and sizes."""
    if node.op_type == "Concat":
        return list(node.inputs)
    return list(node.inputs[0:3:2] if node.op_type.startswith("Scatter") else node.inputs[:1])


def _distances(
    starts: Iterable[ir.Value], edges: Mapping[ir.Value, list[tuple[ir.Value, int]]]
) -> dict[ir.Value, int]:
    """The fewest computing nodes between `starts` and each value that they reach."""
    found: dict[ir.Value, int] = {}
    queue = collections.deque((value, 0) for value in starts)
    while queue:
        value, distance = queue.popleft()
        if value not in found:
            found[value] = distance
            for other, cost in edges.get(value, ()):
                (queue.append if cost else queue.appendleft)((other, distance + cost))
    return found
