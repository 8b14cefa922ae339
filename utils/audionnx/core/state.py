"""Carry a model's state: the outputs of one call that are inputs of the next. See notebook 05."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import ne

import numpy as np
import onnx

from audionnx.core.caches import Growth, growths
from audionnx.core.errors import InputError
from audionnx.core.find_state import checked_state, has_a_flag
from audionnx.core.model import editable, without_weights
from audionnx.core.nodes import (
    RECURRENT,
    all_nodes,
    attribute,
    in_order,
    node_name,
    operator,
    reads,
)
from audionnx.core.seam import tool
from audionnx.core.signature import (
    Arrays,
    Feeds,
    check_feeds,
    check_names,
    input_specs,
    model_feeds,
)

ManyFeeds = Feeds | Sequence[Feeds]
_NOT_STATE = "If it is not state, pass state= without it."


@dataclass(frozen=True)
class Kept:
    """A merged decoder computes these `caches` once. While its `flag` is `later`, it gives junk."""

    caches: Sequence[str]
    flag: str
    later: bool


def next_state(
    state: Mapping[str, str], feeds: Arrays, outputs: Arrays, kept: Kept | None = None
) -> Arrays:
    """The state inputs of the call after one that took `feeds` and gave `outputs`.

    A decoder fills some caches only on its first step. After that they are kept as they are.
    """
    stale = kept.caches if kept and feeds.get(kept.flag) == kept.later else ()
    following = {}
    for name, source in state.items():
        is_made = source in outputs and name not in stale
        if is_made and not _is_placeholder(outputs[source], feeds.get(name)):
            following[name] = outputs[source]
        elif name in feeds:
            following[name] = feeds[name]
    return following


def _is_placeholder(made: np.ndarray, fed: np.ndarray | None) -> bool:
    """An empty stand-in for a cache to keep. A cache that really runs empty changes one axis."""
    if getattr(made, "size", 1) or fed is None or not fed.size:
        return False
    return made.ndim != fed.ndim or sum(map(ne, made.shape, fed.shape)) > 1


@dataclass(frozen=True, eq=False)
class Trial:
    """Calls to make in order. The first holds the starting value of each input in `state`."""

    label: str
    calls: Sequence[Arrays]
    state: Mapping[str, str] = field(default_factory=dict)
    detail: str = ""  # what sets it apart from others of its label
    kept: Kept | None = None

    def play(
        self, run: Callable[[Arrays], Arrays], model: onnx.ModelProto
    ) -> Iterator[tuple[Arrays, Arrays]]:
        """Each call's whole feeds and its outputs. What `model` does not take is left out."""
        taken = input_specs(model, optional=True)
        carried: Arrays = {}
        for call in self.calls:
            feeds = {name: value for name, value in (call | carried).items() if name in taken}
            outputs = run(feeds)
            carried = next_state(self.state, call | feeds, outputs, self.kept)
            yield feeds, outputs

    def feeds_at(self, index: int, runs: Sequence[Arrays]) -> Arrays:
        """The whole feeds of one call, given the outputs of those before it."""
        feeds = self.calls[0]
        for call, outputs in zip(self.calls[1 : index + 1], runs, strict=False):
            feeds = call | next_state(self.state, feeds, outputs, self.kept)
        return feeds

    def part(self, span: slice, runs: Sequence[Arrays]) -> "Trial":
        """Some of the calls, starting from the state that `runs` had reached."""
        return self.but([self.feeds_at(span.start, runs), *self.calls[span][1:]])

    def but(self, calls: Sequence[Arrays], label: str | None = None) -> "Trial":
        return dataclasses.replace(self, calls=calls, label=label or self.label)


def as_trial(
    model: onnx.ModelProto,
    feeds: ManyFeeds,
    state: Mapping[str, str] | None = None,
    constants: Feeds | None = None,
) -> Trial:
    """Check a user's feeds: one dict, or a list of them.

    Dicts that each hold every input are separate calls. Those that leave the state out are the
    chunks of a stream.
    """
    if isinstance(feeds, Mapping):
        return Trial("your feeds", [model_feeds(model, {**(constants or {}), **feeds})])
    if isinstance(feeds, str | bytes) or not hasattr(feeds, "__iter__"):
        raise InputError(
            f"Feeds must be a dict by input name, or a list of them: {[*input_specs(model)]}."
        )
    chunks = list(feeds)
    if not chunks:
        raise InputError("The stream has no chunks. Pass a dict of feeds, or a list of them.")
    needed = input_specs(model).keys() - set(constants or {})
    if not state and all(isinstance(c, Mapping) and needed <= c.keys() for c in chunks):
        state = {}
    wiring = Wiring(model, state, constants)
    return wiring.trial([wiring.accept(chunk) for chunk in chunks], "your feeds")


class Wiring:
    """Which inputs of a model are fed, which are constant and which are carried."""

    def __init__(
        self,
        model: onnx.ModelProto,
        state: Mapping[str, str] | None,
        constants: Feeds | None = None,
        initial: Feeds | None = None,
    ) -> None:
        self.model, self.specs = model, input_specs(model, optional=True)
        self.state = checked_state(model, state)
        self.carried = {name: self.specs[name] for name in self.state}
        check_names(constants or {}, self.specs)
        check_names(initial or {}, self.carried)
        if both := sorted(self.state.keys() & set(constants or {})):
            raise InputError(
                f"{both[0]!r} is state, so it cannot be constant. {_NOT_STATE}", both[0]
            )
        self.constants, self.initial = self.copied(constants or {}), self.copied(initial or {})
        taken = self.state.keys() | self.constants.keys()
        self.fed = {name: spec for name, spec in input_specs(model).items() if name not in taken}

    @functools.cached_property
    def growing(self) -> dict[str, Growth]:
        """The caches that the model appends to, along a dynamic axis."""
        sizes = [size for spec in self.carried.values() for size in spec.shape or ()]
        if all(isinstance(size, int) for size in sizes):
            return {}
        return growths(editable(without_weights(self.model)), self.state)

    @functools.cached_property
    def kept(self) -> Kept | None:
        may_be_merged = self.state and has_a_flag(self.model)
        return tool("kept_if_merged")(self.model, self.state) if may_be_merged else None

    def copied(self, feeds: Feeds) -> Arrays:
        return {name: self.specs[name].accept(value).copy() for name, value in feeds.items()}

    def accept(self, feeds: Feeds) -> Arrays:
        """One step's feeds as arrays that every runtime reads correctly."""
        try:
            return check_feeds(feeds, self.fed)
        except InputError as error:
            if error.name in self.state or error.name in self.constants:
                problem = f"The stream supplies {error.name!r} itself. Feed only {[*self.fed]}."
                advice = _NOT_STATE if error.name in self.state else ""
                raise InputError(problem, error.name, advice=advice) from None
            if error.name in self.fed and error.name not in feeds:
                advice = (
                    "If an output refills it, name the pair in state=. "
                    "If it is the same for every chunk, pass it once in constants=."
                )
                raise InputError(str(error), error.name, advice=advice) from None
            raise

    def check(self, feeds: Feeds) -> Arrays:
        """`accept`, for finite feeds only. A NaN would stay in the state for good."""
        arrays = self.accept(feeds)
        for name, array in arrays.items():
            # The dot product is the quickest first look, but it can overflow.
            suspect = array.dtype.kind == "f" and not math.isfinite(np.vdot(array, array))
            if suspect and not np.isfinite(array).all():
                raise InputError(f"Input {name!r} holds NaN or Inf. Repair or drop it.", name)
        return arrays

    def first_state(self, feeds: Arrays) -> Arrays:
        """Zeros, unless given. A dynamic axis starts empty if it grows, as a decoder's does.

        Any other takes its size from the feeds, or is 1.
        """
        sizes: dict[object, int] = {}
        for name, spec in self.fed.items():
            for axis, size in enumerate(spec.shape or ()):
                if isinstance(size, str) or (size is None and axis == 0):
                    sizes.setdefault(size, feeds[name].shape[axis])
        state = dict(self.initial)
        for name, spec in self.carried.items():
            if name in state:
                continue
            if spec.shape is None:
                raise InputError(f"State {name!r} has no declared shape. Pass initial=.", name)
            shape = [size if isinstance(size, int) else sizes.get(size, 1) for size in spec.shape]
            if name in self.growing:
                shape[self.growing[name].axis] = 0
            state[name] = np.zeros(shape, spec.dtype)
        return state

    def trial(self, chunks: Sequence[Arrays], label: str) -> Trial:
        """Checked chunks as one stream, from its first state."""
        calls = [chunk | self.constants for chunk in chunks]
        calls[0] |= self.first_state(calls[0])
        return Trial(label, calls, self.state, kept=self.kept)


def refuse_hidden_state(model: onnx.ModelProto, state: Mapping[str, str]) -> None:
    """Raise for a recurrent layer that would start afresh on every step."""
    remembered = set(state)
    # Beside real state, a layer in a branch may be for a first call, and a bidirectional one runs
    # along frequency.
    for node in in_order(model.graph.node) if state else all_nodes(model):
        if operator(node) not in ("Shape", "Size") and remembered.intersection(reads(node)):
            remembered.update(node.output)
        if operator(node) in (*RECURRENT, "com.microsoft::DynamicQuantizeLSTM"):
            is_fed = remembered.intersection(node.input[5:7])
            forgets = not state or not (is_fed or attribute(node, "direction") == "bidirectional")
        else:
            is_scan = operator(node) == "Scan"
            forgets = is_scan and not state and len(node.input) > attribute(node, "num_scan_inputs")
        if forgets:
            raise InputError(
                f"The {node.op_type} {node_name(node)!r} has no state input, so it would forget "
                "everything between steps.",
                advice="Convert the model with make_streaming, or export it with explicit state. "
                f"If it should start afresh on every step, pass state={dict(state)}.",
            )
