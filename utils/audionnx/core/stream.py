"""Run any stateful model one chunk at a time. See notebooks 05, 07 and 17."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from audionnx.core.binding import BoundSteps
from audionnx.core.errors import InputError, ShapeError, logged
from audionnx.core.find_state import has_a_flag
from audionnx.core.live import OneCaller, Resumable
from audionnx.core.marks import origin_of
from audionnx.core.model import ModelLike, copy_of, fingerprint
from audionnx.core.runtimes import ADAPTERS, Options
from audionnx.core.seam import tool
from audionnx.core.session import Session, attempt, may_have_known_faults
from audionnx.core.signature import Arrays, Feeds, check_feeds, input_specs, require_tensors
from audionnx.core.state import Trial, Wiring, next_state, refuse_hidden_state

# The second stops ONNX Runtime from rounding the input of a MatMul with quantized weights.
_ORT_DEFAULTS = {"threads": 1, "session.qdq_matmulnbits_accuracy_level": "1"}
FULLNESS = "audionnx_integer_fullness"  # an extra output for OpenVINO; at 1, a count is too large


class Stream(Resumable):
    """A model and its state. `step` takes one chunk's feeds and gives the other outputs.

    Where the runtime is known to get a node wrong, the node is rewritten or the model is refused.
    The model is first tried in a child process. If the runtime cannot load it with dynamic shapes,
    it is fixed to those of the first step. A merged decoder is run as its two halves: pass the
    tokens and the flag, and the stream keeps the caches (notebook 17).

    A stream is one recording, so it refuses two threads at once. Give each thread a stream of its
    own, or use a `StreamPool`.

    Args:
        model: A path or an `onnx.ModelProto`.
        runtime: `"onnxruntime"`, `"tract"` or `"openvino"`.
        state: `{input: output that refills it}`. The default is what `find_state` finds.
        constants: Feeds that are the same on every step, such as a rate or an encoder's output.
        initial: Where state starts. The default is zeros, or empty for a cache that only grows.
        options: The runtime's settings. ONNX Runtime gets one thread unless they say otherwise.
        trusted: Skip the trial in a child process.

    Example:
        >>> import audionnx as ax
        >>> stream = ax.Stream(ax.parse_model('''g (float[1] x, float[n] past)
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
        if runtime not in list(ADAPTERS):
            raise InputError(f"A stream cannot use {runtime!r}. Choose: {', '.join(ADAPTERS)}.")
        model, self.runtime = copy_of(model), runtime
        require_tensors(model, "A stream's feeds and state", outputs=False)
        self._halves = tool("halves_if_merged")(model, state) if has_a_flag(model) else None
        self.wiring = Wiring(
            model, self._halves.state if self._halves else state, constants, initial
        )
        if state is None:
            refuse_hidden_state(model, self.wiring.state)

        # A decoder has one model for its first step and one for the rest. Any other has just one.
        parts = [self._halves.first, self._halves.later] if self._halves else [model]
        self._refuse_unknown_starts(parts[0])
        options = {**(_ORT_DEFAULTS if runtime == "onnxruntime" else {}), **(options or {})}
        self._runners = [Runner(part, runtime, options, self.wiring, trusted) for part in parts]
        self._may_bind = runtime == "onnxruntime" and not self._halves and _can_bind(self.wiring)

        self.identity = f"Stream of model {fingerprint(model)}"
        self.origin, self.pairs = origin_of(model), self.wiring.state
        self._one_caller = OneCaller("Stream")
        self._state: Arrays | None = None
        self._last_shapes: object = None
        self.bound: BoundSteps | None = None  # the fast path, once the shapes are steady

    def step(self, feeds: Feeds) -> Arrays:
        """Advance by one chunk. If this raises, the state is as it was."""
        return self.step_unchecked(self.wiring.check(feeds))

    def step_unchecked(self, feeds: Arrays) -> Arrays:
        """`step` for callers that build their feeds themselves and know them to be right."""
        with self._one_caller:
            if self.bound is not None:
                try:
                    if (outputs := self.bound.step(feeds)) is not None:
                        return outputs
                except Exception:  # such as an output whose size depends on the data
                    self._may_bind = False
                self._state, self.bound = self.bound.state, None
            return self._plain_step(feeds)

    def reset(self, constants: Feeds | None = None) -> None:
        """Start a new recording. `constants` replace those of the same names."""
        with self._one_caller:
            if constants is not None:
                self._replace_constants(constants)
            self._state = self.bound = None

    def snapshot(self) -> Arrays:
        """A copy of the state by input name. It is empty before the first step."""
        with self._one_caller:
            state = self.bound.state if self.bound else self._state
            return {name: array.copy() for name, array in (state or {}).items()}

    def restore(self, snapshot: Arrays) -> None:
        state = check_feeds(snapshot, self.wiring.carried) if len(snapshot) else {}
        with self._one_caller:
            self._state, self.bound = self.wiring.copied(state) or None, None

    def constant_hashes(self) -> dict[str, str]:
        arrays = {name: np.asarray(value) for name, value in self.wiring.constants.items()}
        return {
            n: hashlib.sha256(a.tobytes()).hexdigest()
            for n, a in arrays.items()
            if a.dtype != object
        }

    def _plain_step(self, feeds: Arrays) -> Arrays:
        wiring, runner = self.wiring, self._runner_for(feeds)
        state = wiring.first_state(feeds) if self._state is None else self._state
        results = runner.run(feeds, state)
        following = next_state(wiring.state, state, results)
        if self._state is None:
            self._refuse_guessed_sizes(runner.taken(state), following)
        outputs = {n: array for n, array in results.items() if n not in wiring.state.values()}
        if self._may_bind:
            self._bind_if_steady(runner, feeds, outputs, following)
        self._state = following
        return outputs

    def _runner_for(self, feeds: Arrays) -> "Runner":
        if self._halves is None:
            return self._runners[0]
        flag, later = self._halves.flag, self._halves.later_flag
        if (feeds | self.wiring.constants)[flag].item() != later:
            return self._runners[0]
        missing = [name for name in self._halves.kept if name not in self.wiring.initial]
        if self._state is None and missing:
            raise InputError(
                f"{flag!r} is {later}, so the model reads {missing[0]!r}, which no step has "
                "computed yet.",
                flag,
                advice=f"Pass {not later} on the first step, and after each reset.",
            )
        return self._runners[1]

    def _refuse_unknown_starts(self, first: onnx.ModelProto) -> None:
        """A cache that only grows starts empty. One that is also trimmed may need zeros."""
        for name, growth in self.wiring.growing.items():
            if growth.is_trimmed and name not in self.wiring.initial and name in input_specs(first):
                raise InputError(
                    f"State {name!r} has a dynamic length, and nothing says how it starts.",
                    name,
                    advice="Pass its start in initial=: empty for a window of attention, and zeros "
                    "of its full length for a convolution's cache.",
                )

    def _refuse_guessed_sizes(self, first: Arrays, following: Arrays) -> None:
        for name, array in first.items():
            if name not in self.wiring.initial and array.size not in (0, following[name].size):
                raise InputError(
                    f"State {name!r} started as zeros of shape {list(array.shape)}, a guess, and "
                    f"came back as {list(following[name].shape)}.",
                    name,
                    advice="Pass its true start in initial=.",
                )

    def _replace_constants(self, constants: Feeds) -> None:
        known = self.wiring.constants
        if not isinstance(constants, Mapping) or not constants.keys() <= known.keys():
            raise InputError(f"reset takes a dict of this stream's constants: {[*known]}.")
        arrays = self.wiring.copied(constants)
        for name, array in arrays.items():
            is_built_in = any(name in runner.built_in for runner in self._runners)
            if is_built_in and not np.array_equal(array, known[name]):
                problem = f"{self.runtime} loads this model only with {name!r} built in."
                raise InputError(problem, name, advice="Make another Stream for another value.")
        known |= arrays

    def _bind_if_steady(
        self, runner: "Runner", feeds: Arrays, outputs: Arrays, state: Arrays
    ) -> None:
        """Switch to preallocated buffers once two steps in a row have had the same shapes."""
        given = runner.taken(feeds | self.wiring.constants)
        arrays = [*given.values(), *outputs.values(), *state.values()]
        plain = all(isinstance(a, np.ndarray) and a.size and a.dtype.kind in "fiub" for a in arrays)
        shapes = [array.shape for array in arrays] if plain else None
        if shapes and shapes == self._last_shapes:
            adapter: Any = runner.session.local
            with logged("IO binding is not used", Exception):
                self.bound = BoundSteps(adapter.session, given, outputs, state, self.wiring.state)
        self._last_shapes = shapes


def _can_bind(wiring: Wiring) -> bool:
    """A buffer is not filled if it is bound to a passed-through input, or to two inputs at once."""
    made = {name for node in wiring.model.graph.node for name in node.output}
    is_computed = made.issuperset(value.name for value in wiring.model.graph.output)
    return is_computed and len(set(wiring.state.values())) == len(wiring.state)


class Runner:
    """A stream's model in this process, in the first form that its runtime takes."""

    def __init__(
        self, model: onnx.ModelProto, runtime: str, options: Options, wiring: Wiring, trusted: bool
    ) -> None:
        if may_have_known_faults(model, runtime):
            model = tool("without_known_faults")(model, runtime)
        self.session = Session(model, runtime, options, in_process=True)
        self.built_in: set[str] = set()  # the constants that are no longer inputs
        self._wiring, self._specs = wiring, input_specs(model, optional=True)
        self._smallest_tried = 0 if trusted else math.inf
        self._is_fixed = False

    def taken(self, arrays: Arrays) -> Arrays:
        """Those that the model takes."""
        return {name: array for name, array in arrays.items() if name in self._specs}

    def run(self, feeds: Arrays, state: Arrays) -> Arrays:
        given = feeds | state | self._wiring.constants
        if self._is_fixed:
            self._check_sizes(self.taken(given))
        # Input that is too short is what crashes runtimes, so each new minimum is tried too.
        if (size := sum(array.size for array in feeds.values())) < self._smallest_tried:
            self._try_in_a_child(self.taken(given))
            self._smallest_tried = size
        outputs = self.session.run(self.taken(given))
        if outputs.pop(FULLNESS, 0) >= 1:
            raise InputError(
                "OpenVINO computes integers in 32 bits or in float32, and a count in this stream "
                "has grown too large for that.",
                advice="reset() it, or use another runtime.",
            )
        return outputs

    def _try_in_a_child(self, feeds: Arrays) -> None:
        model, runtime, options = self.session.model, self.session.runtime, self.session.options
        failure = attempt(model, Trial("the first chunk", [feeds]), runtime, options).failure
        if self.session.local and failure:
            raise failure
        if self.session.local or (runtime == "onnxruntime" and not failure):
            return
        form = tool("form_that_runs")(self.session, self._wiring, feeds, failure)
        if form is not model:
            specs = input_specs(form, optional=True)
            self.built_in, self._specs = self._specs.keys() - specs.keys(), specs
            self.session, self._is_fixed = Session(form, runtime, options, in_process=True), True

    def _check_sizes(self, feeds: Arrays) -> None:
        for name, array in feeds.items():
            try:
                self._specs[name].check_shape(array.shape)
            except ShapeError as error:
                runtime, advice = self.session.runtime, "Pad the chunk."
                if name in self._wiring.state:
                    advice = f"State {name!r} changes size. Use ONNX Runtime, or a fixed cache."
                problem = (
                    f"{error} {runtime} loads this model only with the sizes of its first step."
                )
                raise InputError(problem, name, advice=advice) from None
