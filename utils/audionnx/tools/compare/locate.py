"""Find the first node at which two runtimes, or two versions of a model, part. See notebook 11."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from audionnx.core.errors import InputError
from audionnx.core.model import ModelLike, as_model
from audionnx.core.nodes import node_name, operator
from audionnx.core.report import Block, Field, Report, progress
from audionnx.core.session import Outcome, Setup, attempt
from audionnx.core.signature import Arrays, Feeds, model_feeds
from audionnx.core.state import Trial
from audionnx.graph.edit import inlined
from audionnx.tools.compare.runtimes import SetupLike, as_setups
from audionnx.verify.agreement import Tolerance
from audionnx.verify.bisect import Cutter, Part, up_to
from audionnx.verify.judge import Judge
from audionnx.verify.messages import parse
from audionnx.verify.noise import Noise
from audionnx.verify.tracer import Tracer


@dataclass(frozen=True)
class Parting(Report):
    """Where two runtimes part. `node` is None if they agree. An unnamed node goes by its output."""

    node: str | None
    operator: str | None = None
    tensor: str | None = None
    problem: str | None = None

    def blocks(self) -> Iterator[Block]:
        if self.node is None:
            yield "The two runtimes agree."
        else:
            yield Field("They part at", f"{self.node} ({self.operator})")
            yield Field(f"Its result {self.tensor}" if self.tensor else "There", self.problem)


def first_difference(
    model: ModelLike,
    feeds: Feeds,
    runtimes: Sequence[SetupLike] = ("onnxruntime", "openvino"),
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> Parting:
    """The node before which two runtimes agree, and after which they do not.

    It says where they part, and `compare` says which is right. Where it cannot tell whether they
    part at all, it raises `InputError` with the reason.

    Args:
        model: A path or an `onnx.ModelProto`.
        feeds: One array for each input.
        runtimes: Exactly two. A `Setup` may hold another version of the model, whose tensors are
            then matched by name.
        rtol: With `atol`, replaces the measured tolerance, as in `compare`.
        atol: See `rtol`.

    Example:
        >>> import audionnx as ax
        >>> text = "g (float[2] x) => (float[2] y) { h = Abs(x)  [last] y = %s(h) }"
        >>> old, new = ax.parse_model(text % "Neg"), ax.parse_model(text % "Sqrt")
        >>> ax.first_difference(old, {"x": [1, 4]}, ["onnxruntime", ax.Setup(model=new)]).node
        'last'
    """
    setups, tolerance = as_setups(runtimes), Tolerance(rtol, atol)
    if len(setups) != 2:
        raise InputError("first_difference takes exactly two runtimes; the first is the reference.")
    model = as_model(model)
    first, second = (model if s.model is None else as_model(s.model) for s in setups)
    noise = Noise(first)
    trial = noise.drawn_for(Trial("your feeds", [model_feeds(model, feeds)]))
    other = None if second is first else inlined(noise.held_in(second))
    probe = _Probe(setups, other, tolerance)
    first = noise.held_in(first)
    if (found := probe(Part(first, trial.calls[0]), is_whole=True)) is None:
        return Parting(None)

    with Tracer(first) as tracer, progress("Bisecting", None, " cuts") as bar:
        has_tract = any(setup.runtime == "tract" for setup in setups)
        cutter = Cutter(tracer, trial.calls[0], fixed_shapes=has_tract, sizes_as_floats=has_tract)
        seen = [found]

        def shows(part: Part) -> bool:
            bar.update()
            if parting := probe(part):
                seen.append(parting)
            return parting is not None

        node = cutter.first_faulty(shows)
    if node is None:
        return replace(found, node=found.tensor or "the model", operator="no node")
    return replace(seen[-1], node=node_name(node), operator=operator(node))


class _Probe:
    """Runs a part both ways, and gives the first output that differs."""

    def __init__(
        self, setups: list[Setup], other: onnx.ModelProto | None, tolerance: Tolerance
    ) -> None:
        self._setups, self._other, self._tolerance = setups, other, tolerance
        self._feeds: dict = {}

    def __call__(self, part: Part, *, is_whole: bool = False) -> Parting | None:
        first, second = self._setups
        self._feeds = part.feeds if is_whole else self._feeds
        trial = Trial("your feeds", [self._feeds | part.feeds])
        reference = attempt(part.model, trial, first.runtime, first.options)
        if reference.failure and (is_whole or reference.failure.kind == "missing"):
            raise reference.failure  # with no reference, there is nothing to part from
        other: onnx.ModelProto | None = part.model
        if self._other:
            other = (
                self._other
                if is_whole
                else up_to(self._other, [v.name for v in part.model.graph.output])
            )
        if reference.failure or other is None:
            return None
        outcome = attempt(other, trial, second.runtime, second.options)
        if outcome.failure and outcome.failure.kind == "missing":
            raise outcome.failure
        if outcome.failure:
            return Parting("", problem=f"{second} fails: {parse(outcome.failure.message).gist}")
        (wanted,), (got,) = reference.runs, outcome.runs
        if self._other and not is_whole:  # inside, another version may use other types
            got = {n: np.asarray(array).astype(wanted[n].dtype) for n, array in got.items()}
        expected = {name: [wanted[name]] for name in wanted if is_whole or name in got}
        with Judge(part.model, trial, self._tolerance, expected=expected, equal_nan=True) as judge:
            verdict = judge.assess(Outcome([got]), second, other)
        if verdict.undecided and is_whole:
            raise InputError(f"Cannot tell where they part. {verdict.reason}")
        for name, found in verdict.outputs.items():
            if not found.agree:
                return Parting(
                    "", None, name, f"{found.problem} in {self._blame(part, trial, got)}"
                )
        return None

    def _blame(self, part: Part, trial: Trial, got: Arrays) -> str:
        """The first runtime may be the wrong one, as ONNX Runtime is on some quantized weights."""
        first, second = self._setups
        with Judge(part.model, trial, outputs=got, equal_nan=True) as judge:
            if not self._other and judge.assess(Outcome([got]), second, part.model).matches:
                return f"{first}, which is the one that is wrong there"
        return str(second)
