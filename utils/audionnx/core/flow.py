"""What the data flow says about an input and an output that might be one state."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import onnx_ir as ir

from audionnx.core.caches import ATTENTION_SLOTS
from audionnx.core.nodes import MOVES, RECURRENT, bodies_of, constant, data_inputs, operator
from audionnx.core.signature import TensorSpec

# What lies between a counter and its next value. A length meets a Div or a Sub instead.
_COUNTING = MOVES | {"Add", "Cast", "Clip", "If", "Max", "Min", "Mod", "Where"}
Edges = Mapping[ir.Value, list[tuple[ir.Value, int]]]


class Evidence(IntEnum):
    """How strongly the data flow says that an output is the next value of an input."""

    SHAPE = 0  # they could be connected, and no more is known
    SHARED = 1  # the output is made from the input, and another output is made from it
    CACHE = 2  # the input is joined to new data, and the output is cut from that
    OLDEST = 3  # the same, with the input first; or a gated sum; or a recurrent layer's sequence
    RECURRENT = 4  # the first and last state of one recurrent layer


@dataclass(frozen=True, slots=True)
class Pair:
    input: str
    output: str
    evidence: Evidence
    distance: float


class Flow:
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
        self.ends = set(self.outputs.values())
        self.sources = {n: self._moved_into([value]) for n, value in self.outputs.items()}
        self.shared = {name: self._feeds_another_output(name) for name in self.outputs}
        self.listeners = self._count_listeners()
        self._counted: dict[str, set[ir.Value]] = {}

    def distances(self, name: str, outputs: float = math.inf) -> dict[ir.Value, int]:
        """How far each value is from an input, as far as the nearest few `outputs`."""
        found, horizon = {}, math.inf
        for value, distance in _nearest_first([self.inputs[name]], self.later):
            if distance > horizon:
                break
            found[value] = distance
            if value in self.ends and (outputs := outputs - 1) == 0:
                horizon = distance
        return found

    def reaches_an_output(self, name: str) -> bool:
        return name in self.inputs and not self.ends.isdisjoint(self.distances(name, 1))

    def pairs(
        self, given: TensorSpec, outputs: Iterable[str], distances: Mapping[ir.Value, int]
    ) -> list[Pair]:
        """Those of `outputs` that could be the next value of an input with these `distances`."""
        # Where the input's own numbers enter a node.
        entries = [use for value, cost in distances.items() if cost == 0 for use in value.uses()]
        return list(filter(None, (self._pair(given, made, distances, entries) for made in outputs)))

    def _pair(
        self,
        given: TensorSpec,
        made: str,
        distances: Mapping[ir.Value, int],
        entries: Sequence[tuple[ir.Node, int]],
    ) -> Pair | None:
        """State takes in the signal, or counts. A length or a mask that is passed on does not."""
        distance = distances.get(self.outputs[made], math.inf)
        is_reached = distance < math.inf
        shared = self.shared[made] and is_reached
        found = [Evidence.SHARED if shared else Evidence.SHAPE]
        for node, slot in entries:
            found += self._evidence_at(node, slot, self.sources[made], distances, shared)
        hears = self.listeners[made] > is_reached
        # A length may depend on the signal too, as a voice's number of frames does.
        if max(found) > Evidence.SHARED or (hears and given.dtype not in (np.int32, np.int64)):
            return Pair(given.name, made, max(found), distance)
        if is_reached and self.outputs[made] in self._counted_from(given):
            is_counter = given.dtype is not None and given.dtype.kind in "iu"
            return Pair(given.name, made, Evidence.SHARED if is_counter else max(found), distance)
        return None

    def _counted_from(self, given: TensorSpec) -> set[ir.Value]:
        """The values that are this input after it has counted up."""
        if given.name not in self._counted:
            is_float = given.dtype is not None and given.dtype.kind == "f"
            allowed = _COUNTING | {"Mul", "Sub"} if is_float else _COUNTING
            added = {self.inputs[given.name]: 0.0}
            pending = list(added)
            while pending:
                value = pending.pop()
                for later, _ in self.later.get(value, ()):
                    if later not in added and _operator(later) in allowed:
                        added[later] = added[value] + _increase(later, value, is_float)
                        pending.append(later)
            self._counted[given.name] = {value for value, total in added.items() if total > 0}
        return self._counted[given.name]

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
        if operator(node) in (*RECURRENT, "com.microsoft::DynamicQuantizeLSTM") and slot in (5, 6):
            if slot - 4 in made_here:
                yield Evidence.RECURRENT
            elif last := [v for v in node.outputs[slot - 4 :][:1] if self.later[v]]:
                after = (value for value, _ in _nearest_first(last, self.later))
                if not sources.isdisjoint(after):  # such as a clamped last state
                    yield Evidence.OLDEST
            elif slot == 5 and 0 in made_here:
                yield Evidence.OLDEST
        elif operator(node) in ("Scan", "Loop"):
            sequences = node.attributes.get_int("num_scan_inputs", 0)
            carried = slot - 2 if operator(node) == "Loop" else slot
            if slot < len(node.inputs) - sequences and carried in made_here:
                yield Evidence.RECURRENT
        elif ATTENTION_SLOTS.get(operator(node), {}).get(slot) in made_here:
            yield Evidence.OLDEST
        elif operator(node) == "Concat":
            fresh = [v for v in node.inputs if v is not None and distances.get(v) != 0]
            if any(not v.is_initializer() for v in self._moved_into(fresh) & sources):
                yield Evidence.OLDEST if slot == 0 else Evidence.CACHE
        elif operator(node) == "Mul" and shared and (gate := node.inputs[1 - slot]):
            is_gate = (producer := gate.producer()) and operator(producer) in ("Sigmoid", "Sub")
            sums = [user for user in node.outputs[0].consumers() if operator(user) == "Add"]
            if is_gate and gate in distances and any(user.outputs[0] in sources for user in sums):
                yield Evidence.OLDEST

    def _moved_into(self, values: Iterable[ir.Value]) -> set[ir.Value]:
        return moves(values, self.earlier)

    def _feeds_another_output(self, name: str) -> bool:
        computed = [
            value
            for value in self.sources[name]
            if any(cost for _, cost in self.earlier[value])  # the last arithmetic on the way
        ]
        reached = (value for value, _ in _nearest_first(computed, self.later))
        return any(value in self.ends and value is not self.outputs[name] for value in reached)

    def _count_listeners(self) -> dict[str, int]:
        """For each output, whether none, one, or two or more of the inputs reach it."""
        heard: dict[ir.Value, set[ir.Value]] = collections.defaultdict(set)
        for source in self.inputs.values():
            pending = [source]
            while pending:
                value = pending.pop()
                if source not in heard[value] and len(heard[value]) < 2:
                    heard[value].add(source)
                    pending += [later for later, _ in self.later.get(value, ())]
        return {name: len(heard[value]) for name, value in self.outputs.items()}


def _increase(result: ir.Value, operand: ir.Value, is_float: bool) -> float:
    """What a node adds to a count. A length that a convolution shortens gets a negative number."""
    node = result.producer()
    if node is None or operator(node) != "Add":
        return 0
    step = constant(node.inputs[1] if node.inputs[0] is operand else node.inputs[0])
    return np.inf if step is None or is_float or not step.size else float(step.max())


def _operator(value: ir.Value) -> str:
    return operator(value.producer())


def _edges(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value, int]]:
    if operator(node) in ("Shape", "Size"):
        return
    graphs = bodies_of(node)
    if operator(node) == "If":
        for graph in graphs:
            yield from ((a, b, 0) for a, b in zip(graph.outputs, node.outputs, strict=False))
        return
    if operator(node) == "Gather" and _is_weight(node.inputs[0]) and node.inputs[1]:
        yield node.inputs[1], node.outputs[0], 1  # an embedding is computed from its tokens
    moves = operator(node) in MOVES or operator(node) == "Cast"
    sources = (
        data_inputs(node) if moves else [*node.inputs, *(v for g in graphs for v in g.outputs)]
    )
    for source in filter(None, sources):
        yield from ((source, target, int(not moves)) for target in node.outputs)


def _is_weight(value: ir.Value | None) -> bool:
    if value is None or value.is_graph_input():
        return False
    return value.producer() is None or _operator(value) == "Constant"


def moves(starts: Iterable[ir.Value], edges: Edges) -> set[ir.Value]:
    """The values that hold the same numbers."""
    free = itertools.takewhile(lambda found: found[1] == 0, _nearest_first(starts, edges))
    return {value for value, _ in free}


def _nearest_first(starts: Iterable[ir.Value], edges: Edges) -> Iterator[tuple[ir.Value, int]]:
    """Each value that `starts` reach, with the fewest computing nodes on the way."""
    seen = set()
    queue = collections.deque((value, 0) for value in starts)
    while queue:
        value, distance = queue.popleft()
        if value not in seen:
            seen.add(value)
            yield value, distance
            for other, cost in edges.get(value, ()):
                (queue.append if cost else queue.appendleft)((other, distance + cost))
