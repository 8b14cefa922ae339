"""Open a stream's model when its first feeds arrive, in the first form that its runtime takes."""

import math
from collections.abc import Iterator, Mapping

import onnx

from audionnx.errors import InputError, RuntimeFailure, ShapeError, logged
from audionnx.graph.facts import fix_inputs
from audionnx.graph.nodes import operator
from audionnx.graph.signature import Arrays, Dimension, input_specs
from audionnx.graph.tied import untied
from audionnx.graph.walk import all_nodes
from audionnx.rewrite.hazards import cured, with_integers_watched
from audionnx.rewrite.whole_model import clear_shapes, join_axes
from audionnx.runtimes.child import Options
from audionnx.runtimes.protocol import Session
from audionnx.runtimes.run import open_in_process
from audionnx.runtimes.trials import Trial, attempt
from audionnx.verify.judge import Judge

FULLNESS = "audionnx_integer_fullness"
LARGEST_SETTING = 16  # a constant with more elements is data, and is not built into the model


class Runner:
    """One model in one runtime. `growing` gives the axis of each input that is a growing cache."""

    def __init__(
        self,
        model: onnx.ModelProto,
        runtime: str,
        options: Options,
        growing: Mapping[str, int],
        trusted: bool,
    ) -> None:
        self.model = cured(untied(model) if runtime == "tract" else model, runtime)
        if runtime == "openvino":
            self.model = with_integers_watched(self.model, FULLNESS)
        self.runtime, self.options = runtime, dict(options)
        self.session: Session | None = None
        self.built_in: set[str] = set()  # the constants that are no longer inputs
        self.specs = input_specs(model, optional=True)
        self._growing = {name: axis for name, axis in growing.items() if name in self.specs}
        self._smallest_tried = 0 if trusted else math.inf
        self._is_fixed = False

    def taken(self, arrays: Arrays) -> Arrays:
        return {name: array for name, array in arrays.items() if name in self.specs}

    def run(self, feeds: Arrays, state: Arrays, constants: Arrays) -> Arrays:
        """What the model does not take is left out."""
        if self._is_fixed:
            self._check_sizes(feeds | constants, state)
        # Input that is too short is what crashes runtimes, so each new minimum is tried too.
        if (size := sum(array.size for array in feeds.values())) < self._smallest_tried:
            self._settle(self.taken(feeds | state), self.taken(constants))
            self._smallest_tried = size
        if self.session is None:
            self.session = open_in_process(self.model, self.runtime, self.options)
        try:
            outputs = self.session.run(self.taken(feeds | state | constants))
        except Exception as error:
            raise RuntimeFailure(self.runtime, "run", str(error)) from error
        if outputs.pop(FULLNESS, 0) >= 1:
            raise InputError(
                "OpenVINO computes integers in 32 bits or in float32, and a count in this stream "
                "has grown too large for that.",
                advice="reset() it, or use another runtime.",
            )
        return outputs

    def _check_sizes(self, feeds: Arrays, state: Arrays) -> None:
        for name, array in self.taken(feeds | state).items():
            try:
                self.specs[name].check_shape(array.shape)
            except ShapeError as error:
                reason = f"{self.runtime} loads this model only with the sizes of its first step."
                advice = "Pad the chunk."
                if name in state:
                    advice = f"State {name!r} changes size. Use ONNX Runtime, or a fixed cache."
                raise InputError(f"{error} {reason} {advice}", name) from None

    def _settle(self, feeds: Arrays, constants: Arrays) -> None:
        """Try the model in a child process. If it is refused, go on to forms that promise more."""
        failure = self._failure(self.model, feeds | constants)
        if failure is None:
            return
        # tract finds out only when it runs that it has no size for a cache's axis.
        may_help = failure.stage != "run" or (self._growing and self.runtime == "tract")
        if self.session or failure.kind in ("missing", "timeout") or not may_help:
            raise failure
        for form in self._forms(feeds, constants):
            specs = input_specs(form, optional=True)
            given = {name: array for name, array in (feeds | constants).items() if name in specs}
            if (failure := self._failure(form, given)) is None:
                self.built_in = self.specs.keys() - specs.keys()
                self.model, self.specs, self._is_fixed = form, specs, True
                return
        raise failure

    def _forms(self, feeds: Arrays, constants: Arrays) -> Iterator[onnx.ModelProto]:
        settings = {n: array for n, array in constants.items() if array.size <= LARGEST_SETTING}
        arrays = {name: a for name, a in (feeds | constants).items() if name not in settings}
        shapes: dict[str, list[Dimension]] = {name: list(a.shape) for name, a in arrays.items()}
        if not self._growing:
            yield fix_inputs(self.model, shapes, settings)
            return
        # A decoder's prompt, mask and caches all change length. Only its batch is safe to fix.
        named = clear_shapes(self.model).model
        yield join_axes(named).model
        for name, spec in input_specs(named).items():
            for axis, size in enumerate(spec.shape or () if name in shapes else ()):
                is_batch = shapes[name][axis] == 1 and (axis == 0 or name in self._growing)
                if axis == self._growing.get(name) or not is_batch:
                    shapes[name][axis] = size
        with logged("The batch cannot be fixed", InputError):
            yield join_axes(fix_inputs(named, shapes, settings)).model

    def _failure(self, model: onnx.ModelProto, feeds: Arrays) -> RuntimeFailure | None:
        trial = Trial("the first chunk", [feeds])
        if failure := attempt(model, trial, self.runtime, self.options).failure:
            return failure
        has_scan = any(operator(node) == "Scan" for node in all_nodes(model))
        if self.runtime != "onnxruntime" and has_scan:
            with Judge(model, trial) as judge:
                verdict = judge.verdict(model, self.runtime, self.options, vary=False)
            if verdict.status == "differs":
                raise InputError(
                    f"{self.runtime} runs this model's Scan wrongly. {verdict.reason} "
                    "Use ONNX Runtime, or the model before batch_over_time."
                )
        return None
