"""Recognise a merged decoder: two graphs in one file, and a flag to choose. See notebook 17."""

import collections
import functools
import graphlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from audionnx.core.errors import InputError, logged
from audionnx.core.flow import Evidence, Flow, moves
from audionnx.core.model import editable, without_weights
from audionnx.core.nodes import ELEMENTWISE, operator
from audionnx.core.signature import TensorSpec, input_specs
from audionnx.graph.facts import fix_inputs

_KEEP_A_FLAG = ("Cast", "Identity", "Not", "Reshape", "Squeeze")


@dataclass(frozen=True)
class Branch:
    """What is left of a model when its flag is `value`. Its large weights are inputs."""

    value: bool
    outline: onnx.ModelProto
    flow: Flow

    def reads(self, name: str) -> bool:
        return self.flow.reaches_an_output(name)

    def is_placeholder(self, output: str) -> bool:
        return not self.flow.listeners[output]

    def passed_through(self) -> dict[str, str]:
        """`{input: output}` for each input that is handed back as it came."""
        pairs = {}
        for name, value in self.flow.outputs.items():
            while operator(node := value.producer()) == "Identity":
                value = node.inputs[0]  # type: ignore[union-attr,assignment]
            if value.name in self.flow.inputs:
                pairs[str(value.name)] = name
        return pairs

    def place(self, value: ir.Value) -> tuple[int, int]:
        """Where a tensor is put to work: how long before the end, and as which operand.

        A layer's keys come before its values, and those before the next layer's keys.
        """
        places = [(0, 0)]
        for holder in moves(moves([value], self.flow.earlier), self.flow.later):
            for node, slot in holder.uses():
                made = [v for v, cost in self.flow.later[holder] if cost and v in node.outputs]
                order = 0 if operator(node) in ELEMENTWISE else -slot
                places += [(self._depths[result] + 1, order) for result in made]
        return max(places)

    @functools.cached_property
    def _depths(self) -> dict[ir.Value, int]:
        """The most computing nodes that follow each value, one after another."""
        depths: dict[ir.Value, int] = collections.defaultdict(int)
        later = {value: [v for v, _ in edges] for value, edges in self.flow.later.items()}
        for value in graphlib.TopologicalSorter(later).static_order():
            steps = (depths[v] + cost for v, cost in self.flow.later.get(value, ()))
            depths[value] = max(steps, default=0)
        return depths


@dataclass(frozen=True)
class Merged:
    """`first` makes the caches from nothing, and `later` reads them."""

    flag: str
    first: Branch
    later: Branch


def as_merged(model: onnx.ModelProto) -> Merged | None:
    """The two branches, if a boolean input chooses between one with caches and one without."""
    for flag in _flags(model):
        with logged(f"The model cannot be split on {flag.name}", InputError):
            off, on = (_branch(model, flag, value) for value in (False, True))
            signs = [_signs_of_caching(model, *pair) for pair in ((off, on), (on, off))]
            if signs[0] != signs[1]:
                return Merged(flag.name, *((off, on) if signs[1] > signs[0] else (on, off)))
    return None


def with_weights(outline: onnx.ModelProto, model: onnx.ModelProto) -> onnx.ModelProto:
    """A branch's outline as a model that runs: the weights that it reads go back in."""
    whole = onnx.ModelProto()
    whole.CopyFrom(outline)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for value in list(whole.graph.input):
        if value.name in weights:
            whole.graph.input.remove(value)
            whole.graph.initializer.append(weights[value.name])
    return whole


def _flags(model: onnx.ModelProto) -> Iterator[TensorSpec]:
    """The inputs of one boolean that an If of the main graph asks."""
    for spec in input_specs(model).values():
        is_one = spec.shape is not None and all(size == 1 for size in spec.shape)
        names = {spec.name}
        for node in model.graph.node if spec.dtype == np.bool_ and is_one else ():
            if names.intersection(node.input[:1]) and operator(node) == "If":
                yield spec
                break
            if names.intersection(node.input[:1]) and operator(node) in _KEEP_A_FLAG:
                names.update(node.output)


def _branch(model: onnx.ModelProto, flag: TensorSpec, value: bool) -> Branch:
    setting = np.full([1] * len(flag.shape or ()), value)
    outline = fix_inputs(without_weights(model), values={flag.name: setting})
    edited, given = editable(outline), input_specs(model)
    for weight in [v for v in edited.graph.inputs if v.name not in given]:
        edited.graph.inputs.remove(weight)
    return Branch(value, outline, Flow(edited))


def _signs_of_caching(model: onnx.ModelProto, branch: Branch, other: Branch) -> int:
    """Outputs that only `other` computes, and inputs that only `branch` appends to or returns."""
    outputs = branch.flow.outputs
    own = [
        spec
        for name, spec in input_specs(model).items()
        if branch.reads(name) and not other.reads(name)
    ]
    skipped = sum(branch.is_placeholder(o) and not other.is_placeholder(o) for o in outputs)
    pairs = (branch.flow.pairs(spec, outputs, branch.flow.distances(spec.name)) for spec in own)
    appended = sum(any(pair.evidence >= Evidence.CACHE for pair in some) for some in pairs)
    handed_back = sum(spec.name in branch.passed_through() for spec in own)
    return appended + handed_back + skipped if own else 0
