"""Run any stateful model one chunk at a time. See notebooks 03, 05 and 18."""

import hashlib
import logging
from collections.abc import Mapping

import numpy as np
import onnx

from audionnx.errors import InputError
from audionnx.graph.caches import growths
from audionnx.graph.edit import copy_of, editable, in_order
from audionnx.graph.load import ModelLike, fingerprint
from audionnx.graph.marks import origin_of
from audionnx.graph.merged import Merged, as_merged, without_weights
from audionnx.graph.nodes import RECURRENT, attribute, node_name, operator, reads
from audionnx.graph.signature import Arrays, Feeds, check_feeds, input_specs, require_tensors
from audionnx.graph.split import halves_of, state_of
from audionnx.graph.walk import all_nodes
from audionnx.runtimes.child import Options
from audionnx.runtimes.protocol import RUNTIMES
from audionnx.runtimes.wiring import Wiring
from audionnx.stream.binding import BoundSteps
from audionnx.stream.runner import Runner
from audionnx.stream.saved import Resumable
from audionnx.threads import OneCaller

logger = logging.getLogger(__name__)

# The second stops ONNX Runtime from rounding the input of a MatMul with quantized weights.
_ORT_DEFAULTS = {"threads": 1, "session.qdq_matmulnbits_accuracy_level": "1"}


class Stream(Resumable):
    """A model and its state. `step` takes one chunk's feeds and gives the non-state outputs.

    The model is first tried in a child process. If the runtime cannot load it with dynamic shapes,
    it is fixed to those of the first step. A merged decoder is run as its two halves: pass the
    tokens and the flag, and the stream keeps the caches (notebook 18).

    A stream is one recording, so it serves one thread at a time. If a second thread calls while
    a call is under way, `OneCaller` refuses it with an `InputError`, and nothing changes. Give each
    thread a stream of its own, or use a `StreamPool`.

    Args:
        model: A path or an `onnx.ModelProto`.
        runtime: `"onnxruntime"`, `"tract"` or `"openvino"`.
        state: `{input: output that refills it}`. The default is what `find_state` finds.
        constants: Feeds that are the same on every step, such as a rate or an encoder's output.
        initial: Where state starts. The default is zeros, or empty for a cache that grows.
        options: The runtime's settings. ONNX Runtime gets one thread unless they say otherwise.
        trusted: Skip the trial in a child process.

    Example:
        >>> import audionnx as ax
        >>> from audionnx.graph.text import parse
        >>> stream = ax.Stream(parse('''g (float[1] x, float[n] past)
        ...     => (float[1] mean, float[m] present) {
        ...     present = Concat<axis=0>(past, x)  mean = ReduceMean(present) }'''))
        >>> [stream.step({"x": [x]})["mean"].item() for x in (2, 4, 9)]
        [2.0, 3.0, 5.0]
    """

    def __init__(
        self,
        model: ModelLike,
        runtime: str = "onnxruntime",
        state: Mapping[str, str] | None = None,
        constants: Feeds | None = None,
        *,
        initial: Feeds | None = None,
        options: Options | None = None,
        trusted: bool = False,
    ) -> None:
        if runtime not in RUNTIMES:
            raise InputError(f"A stream cannot use {runtime!r}. Choose: {', '.join(RUNTIMES)}.")
        model, self.runtime = copy_of(model), runtime
        require_tensors(model, "A stream's feeds and state", outputs=False)
        merged = as_merged(model)
        self.wiring = Wiring(model, state_of(model, merged, state), constants, initial)
        if state is None:
            refuse_hidden_state(model, self.wiring.state)
        self.identity = f"Stream of model {fingerprint(model)}"
        self.origin, self.pairs = origin_of(model), self.wiring.state
        self._specs = input_specs(model, optional=True)
        self._one_caller = OneCaller("Stream")
        self._state: Arrays | None = None
        self._bound: BoundSteps | None = None
        self._last_shapes: object = None
        self._hash_constants()

        growing = self._growing_caches(model, merged)
        settings = {**(_ORT_DEFAULTS if runtime == "onnxruntime" else {}), **(options or {})}
        self._flag, self._kept = "", set[str]()
        if merged:
            halves = halves_of(model, merged, self.wiring.state)
            self._flag, self._kept = halves.flag, set(halves.kept)
            self._later_flag = halves.later_flag
            self._first = Runner(halves.first, runtime, settings, growing, trusted)
            model = halves.later
        self._runner = Runner(model, runtime, settings, growing, trusted)
        made = {name for node in model.graph.node for name in node.output}
        self._may_bind = (
            runtime == "onnxruntime"
            and not merged
            # A buffer that is bound to a passed-through input is not filled.
            and made.issuperset(value.name for value in model.graph.output)
            and len(set(self.wiring.state.values())) == len(self.wiring.state)
        )

    def step(self, feeds: Feeds) -> Arrays:
        """Advance by one chunk. If this raises, the state is as it was."""
        return self.step_unchecked(self.wiring.check(feeds))

    def step_unchecked(self, feeds: Arrays) -> Arrays:
        """`step` for callers that build their feeds themselves and know them to be right."""
        with self._one_caller:
            if self._bound is not None:
                try:
                    if (outputs := self._bound.step(feeds)) is not None:
                        return outputs
                except Exception as error:  # such as an output whose size depends on the data
                    logger.debug("IO binding is given up: %r", error)
                    self._may_bind = False
                self._state, self._bound = self._bound.state, None
            return self._step_unbound(feeds)

    @property
    def bound(self) -> BoundSteps | None:
        """The buffers that steps now run in, once their shapes are steady."""
        return self._bound

    def reset(self, constants: Feeds | None = None) -> None:
        """Start a new recording. `constants` replace those of the same names."""
        with self._one_caller:
            if constants is not None:
                self._replace_constants(constants)
            self._state = self._bound = None

    def snapshot(self) -> Arrays:
        """A copy of the state by input name. It is empty before the first step."""
        with self._one_caller:
            state = self._bound.state if self._bound else self._state
            return {name: array.copy() for name, array in (state or {}).items()}

    def restore(self, snapshot: Arrays) -> None:
        state = check_feeds(snapshot, self.wiring.carried) if len(snapshot) else {}
        copies = {name: array.copy() for name, array in state.items()}
        with self._one_caller:
            self._state, self._bound = copies or None, None

    def _step_unbound(self, feeds: Arrays) -> Arrays:
        wiring = self.wiring
        state = wiring.first_state(feeds) if self._state is None else self._state
        runner = self._half_for(feeds) if self._flag else self._runner
        results = runner.run(feeds, state, wiring.constants)
        # The later half of a decoder does not return what it only reads.
        following = {name: results.get(made, state[name]) for name, made in wiring.state.items()}
        if self._state is None:
            self._refuse_guessed_sizes(runner.taken(state), following)
        outputs = {n: v for n, v in results.items() if n not in wiring.state.values()}
        if self._may_bind:
            self._bind_if_steady(feeds, outputs, following)
        self._state = following
        return outputs

    def _half_for(self, feeds: Arrays) -> Runner:
        given = feeds | self.wiring.constants
        if self._flag not in given:
            raise InputError(f"Input {self._flag!r} is missing: it chooses the branch.", self._flag)
        if given[self._flag].item() != self._later_flag:
            return self._first
        if self._state is None and (missing := sorted(self._kept - self.wiring.initial.keys())):
            raise InputError(
                f"{self._flag!r} is {self._later_flag}, so the model reads {missing[0]!r}, which "
                "no step has computed yet.",
                self._flag,
                advice=f"Pass {not self._later_flag} on the first step, and after each reset.",
            )
        return self._runner

    def _growing_caches(self, model: onnx.ModelProto, merged: Merged | None) -> dict[str, int]:
        """The caches that start empty, with the axis of each. A guess is refused."""
        wiring = self.wiring
        found = {}
        if any(
            not isinstance(size, int) for s in wiring.carried.values() for size in s.shape or ()
        ):
            outline = merged.later.outline if merged else without_weights(model)
            found = growths(editable(outline), wiring.state)
        sure = {name: growth.axis for name, growth in found.items() if not growth.is_trimmed}
        wiring.growing |= sure
        growing = {name: axis for name, axis in wiring.growing.items() if axis is not None}
        guessed = [name for name in growing if name not in sure and name not in wiring.initial]
        for name in [name for name in guessed if not merged or merged.first.reads(name)][:1]:
            raise InputError(
                f"State {name!r} has a dynamic length, and the model does not say how it starts.",
                name,
                advice="Pass its start in initial=: empty for a window of attention, and zeros of "
                "its full length for a convolution's cache.",
            )
        return growing

    def _replace_constants(self, constants: Feeds) -> None:
        known = {name: self._specs[name] for name in self.wiring.constants}
        if not isinstance(constants, Mapping) or not constants.keys() <= known.keys():
            raise InputError(f"reset takes a dict of this stream's constants: {[*known]}.")
        arrays = {name: known[name].accept(value).copy() for name, value in constants.items()}
        built_in = self._runner.built_in | (self._first.built_in if self._flag else set())
        for name in built_in & arrays.keys():
            if not np.array_equal(arrays[name], self.wiring.constants[name]):
                problem = f"{self.runtime} loads this model only with {name!r} built in."
                raise InputError(problem, name, advice="Make another Stream for another value.")
        self.wiring.constants |= arrays
        self._hash_constants()

    def _hash_constants(self) -> None:
        self.constant_hashes = {
            name: hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
            for name, value in self.wiring.constants.items()
            if np.asarray(value).dtype.kind != "O"
        }

    def _refuse_guessed_sizes(self, first: Arrays, following: Arrays) -> None:
        for name, array in first.items():
            if (
                array.size
                and name not in self.wiring.initial
                and array.size != following[name].size
            ):
                raise InputError(
                    f"State {name!r} started as zeros of shape {list(array.shape)}, a guess, and "
                    f"came back as {list(following[name].shape)}.",
                    name,
                    advice="Pass its true start in initial=.",
                )

    def _bind_if_steady(self, feeds: Arrays, outputs: Arrays, state: Arrays) -> None:
        """Switch to preallocated buffers once two steps in a row have had the same shapes."""
        given = self._runner.taken(feeds | self.wiring.constants)
        arrays = [*given.values(), *outputs.values(), *state.values()]
        plain = all(isinstance(a, np.ndarray) and a.size and a.dtype.kind in "fiub" for a in arrays)
        shapes = [array.shape for array in arrays] if plain else None
        if shapes and shapes == self._last_shapes:
            session = self._runner.session.session  # type: ignore[union-attr]
            self._bound = BoundSteps(session, given, outputs, state, self.wiring.state)
        self._last_shapes = shapes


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
