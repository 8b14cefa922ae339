"""Split a merged decoder into one model for its first step and one for the rest. Notebook 17."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import onnx
from onnx import numpy_helper

from audionnx.core.errors import InputError
from audionnx.core.find_state import (
    best_pairs,
    candidate_pairs,
    cannot_decide,
    checked_state,
    clear_winners,
    is_compatible,
)
from audionnx.core.flow import Evidence, Pair
from audionnx.core.marks import SOURCE, mark_state
from audionnx.core.model import LARGE_WEIGHT, ModelLike, as_model, copy_of, editable
from audionnx.core.nodes import attribute, is_used, operator
from audionnx.core.report import Block, Field, Report
from audionnx.core.signature import TensorSpec, input_specs, output_specs
from audionnx.core.state import Kept
from audionnx.graph.edit import remove_unused, serialised
from audionnx.graph.merged import Branch, Merged, as_merged, with_weights


@dataclass(frozen=True)
class Halves(Report):
    """Run `first` once, and then `later`, for which the merged file's `flag` was `later_flag`.

    `state` maps every cache to the output that fills it. Only `first` returns those in `kept`.
    """

    first: onnx.ModelProto = field(repr=False)
    later: onnx.ModelProto = field(repr=False)
    flag: str
    later_flag: bool
    state: dict[str, str]
    kept: list[str]

    def blocks(self) -> Iterator[Block]:
        yield Field("Split on", self.flag)
        for label, half in (("The first step", self.first), ("Later steps", self.later)):
            takes = [name for name in input_specs(half) if name not in self.state]
            count = len(input_specs(half)) - len(takes)
            yield Field(label, ", ".join(takes) + (f" and {count} caches" if count else ""))
        yield Field("Caches that every step refills", len(self.state) - len(self.kept))
        yield Field("Caches to keep from the first step", len(self.kept))


def split_decoder(model: ModelLike, state: Mapping[str, str] | None = None) -> Halves:
    """The two graphs of a merged decoder, each without the If and without what it does not use.

    Nothing is run: `repair` also checks the halves in a runtime. See notebook 17.

    Args:
        model: A path or an `onnx.ModelProto`, with a boolean input such as `use_cache_branch`.
        state: `{input: output}` for every cache. The default is what `find_state` finds.

    Example:
        >>> import audionnx as ax
        >>> halves = ax.split_decoder(ax.parse_model('''g (float[1] x, float[n] past, bool cached)
        ...     => (float[1] y, float[m] present) { y = ReduceSum(present)
        ...     present = If(cached) <
        ...         then_branch = a () => (float[m] both) { both = Concat<axis=0>(past, x) },
        ...         else_branch = b () => (float[1] one) { one = Identity(x) }> }'''))
        >>> [[value.name for value in half.graph.input] for half in (halves.first, halves.later)]
        [['x'], ['x', 'past']]
    """
    model = as_model(model)
    if (halves := halves_if_merged(model, state)) is None:
        raise InputError(
            "This is not a merged decoder: no boolean input chooses between a branch that reads "
            "caches and one that does not.",
            advice="Stream and repair take it as it is. fix_inputs binds any other flag.",
        )
    return halves


def halves_if_merged(model: onnx.ModelProto, state: Mapping[str, str] | None) -> Halves | None:
    merged = as_merged(model)
    if merged is None:
        return None
    state = merged_state(merged) if state is None else checked_state(model, state)
    kept = _kept(merged, state)
    first = _half(model, merged.first, ())
    later = _half(model, merged.later, {state[name] for name in kept})
    for half in (first, later):
        takes = input_specs(half)
        mark_state(half, {n: o for n, o in state.items() if n in takes and n not in kept})
    return Halves(first, later, merged.flag, merged.later.value, state, kept)


def state_if_merged(model: onnx.ModelProto) -> dict[str, str] | None:
    merged = as_merged(model)
    return merged_state(merged) if merged else None


def kept_if_merged(model: onnx.ModelProto, state: Mapping[str, str]) -> Kept | None:
    merged = as_merged(model)
    return Kept(_kept(merged, state), merged.flag, merged.later.value) if merged else None


def _kept(merged: Merged, state: Mapping[str, str]) -> list[str]:
    unchanged = merged.later.passed_through()
    return [n for n, o in state.items() if merged.later.is_placeholder(o) or unchanged.get(n) == o]


def _half(model: onnx.ModelProto, branch: Branch, dropped: Collection[str]) -> onnx.ModelProto:
    half = editable(branch.outline)
    half.metadata_props.pop(SOURCE, None)  # it describes the outline
    for value in [value for value in half.graph.outputs if value.name in dropped]:
        half.graph.outputs.remove(value)
    remove_unused(half.graph)
    for value in [value for value in half.graph.inputs if not is_used(value)]:
        half.graph.inputs.remove(value)
    outline = serialised(half)
    # tract reads an axis called "length / 2" as arithmetic, on a length that it never learns.
    for value in (*outline.graph.input, *outline.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param not in ("", "?"):
                dim.dim_param = re.sub(r"\W+|^(?=\d)", "_", dim.dim_param, flags=re.ASCII)
    return with_weights(outline, model)


def merged_state(merged: Merged) -> dict[str, str]:
    """The caches that later steps refill, and those that they take from the first step."""
    first, later = merged.first, merged.later
    inputs = {n: s for n, s in input_specs(later.outline).items() if n in later.flow.inputs}
    state = {n: o for n, o in later.passed_through().items() if not first.reads(n)}
    fresh = {
        name: spec
        for name, spec in output_specs(later.outline).items()
        if not later.is_placeholder(name) and name not in state.values()
    }
    pairs = candidate_pairs({n: s for n, s in inputs.items() if n not in state}, fresh, later.flow)
    # What is only read, as a cross-attention cache is, may have the shape of any other cache.
    has_placeholders = len(fresh) + len(state) < len(later.flow.outputs)
    least = Evidence.CACHE if has_placeholders else Evidence.SHAPE
    state |= best_pairs([pair for pair in pairs if pair.evidence >= least], inputs, fresh)

    unfed = [s for n, s in inputs.items() if n not in state and later.reads(n) > first.reads(n)]
    made_once = [
        spec
        for name, spec in output_specs(first.outline).items()
        if later.is_placeholder(name) and not first.is_placeholder(name)
    ]
    state |= _by_place(merged, unfed, made_once, state)
    return {name: state[name] for name in inputs if name in state}


def _by_place(
    merged: Merged, inputs: list[TensorSpec], outputs: list[TensorSpec], state: dict[str, str]
) -> dict[str, str]:
    """No path joins these. But where one branch uses the output, the other uses the input."""
    fitting = [(i.name, o.name) for i in inputs for o in outputs if is_compatible(i, o)]
    given = _ranks({i: merged.later.place(merged.later.flow.inputs[i]) for i, _ in fitting})
    made = _ranks({o: merged.first.place(merged.first.flow.outputs[o]) for _, o in fitting})
    if sorted(given.values()) == sorted(made.values()):
        fitting = [(i, o) for i, o in fitting if given[i] == made[o]]
        evidence = Evidence.SHARED
    else:  # the branches are not built alike, so only names can tell
        evidence = Evidence.SHAPE
    pairs = [Pair(i, o, evidence, 0) for i, o in fitting]
    found: dict[str, str] = {}
    while pairs:
        if not (winners := clear_winners(pairs, is_recurrent=False)):
            raise cannot_decide(pairs, state | found)
        found |= {pair.input: pair.output for pair in winners}
        pairs = [p for p in pairs if p.input not in found and p.output not in found.values()]
    return found


def _ranks(places: dict[str, tuple[int, int]]) -> dict[str, int]:
    order = sorted(places.values())
    return {name: order.index(place) for name, place in places.items()}


LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, with room for the nodes


def untied(model: onnx.ModelProto) -> onnx.ModelProto:
    """Each Transpose of a large weight that a Gather reads too becomes a weight itself.

    tract leaves such a Transpose, and so packs the whole matrix anew for every token.
    """
    graph = model.graph
    looked_up = {node.input[0] for node in graph.node if operator(node) == "Gather"}
    looked_up -= {value.name for value in graph.input}  # a caller may replace those
    weights = {
        tensor.name: tensor
        for tensor in graph.initializer
        if tensor.name in looked_up and len(tensor.raw_data) > 4 * LARGE_WEIGHT
    }
    outputs = {value.name for value in graph.output}
    tied = {
        index: weights[node.input[0]]
        for index, node in enumerate(graph.node)
        if operator(node) == "Transpose" and node.input[0] in weights
        if node.output[0] not in outputs
    }
    if not tied or model.ir_version < 4:  # before that, a weight had to be an input too
        return model
    if sum(part.ByteSize() for part in (model, *tied.values())) > LARGEST_FILE:
        return model
    result = copy_of(model)
    for index, weight in reversed(tied.items()):
        node = graph.node[index]
        values = numpy_helper.to_array(weight).transpose(attribute(node, "perm", None))
        result.graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
        del result.graph.node[index]
    return result
