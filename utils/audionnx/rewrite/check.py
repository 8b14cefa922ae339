"""Run a rewritten model in its target, and hold it against the original."""

import contextlib
import functools
import re
from collections.abc import Sequence

import numpy as np
import onnx

from audionnx.errors import RuntimeFailure
from audionnx.graph.edit import editable, quiet_libraries
from audionnx.graph.exact import with_exact_transforms
from audionnx.graph.randomness import is_random, noise_as_inputs
from audionnx.graph.signature import Arrays, output_specs
from audionnx.metrics import snr
from audionnx.rewrite.analysis import Analysis
from audionnx.rewrite.result import Check
from audionnx.runtimes.child import ChildSession, Options

# Rounding alone leaves about 130 dB, but a logarithm or a deep network can cost half of that.
MIN_SNR = 60.0
_PLAIN = {"graph_optimization_level": "ORT_DISABLE_ALL"}
# A runtime that runs the original, its outputs there, and the noise that it drew.
Reference = tuple[str, Arrays, Arrays]


class Checker:
    """Judges candidates for one target. Everything runs in child processes."""

    def __init__(
        self, original: onnx.ModelProto, target: str, feeds: Arrays | None, min_snr: float
    ) -> None:
        self.original, self.target, self.feeds, self.min_snr = original, target, feeds, min_snr

    def __call__(self, candidate: onnx.ModelProto) -> Check:
        try:
            with ChildSession(candidate, self.target) as session:
                if self.feeds is None:
                    advice = "Pass feeds to compare its outputs with the original's."
                    return Check("loads", f"It was not run in {self.target}. {advice}")
                outputs = session.run(self.feeds)
            exact = self._exact_reference and self._judge(candidate, outputs, self._exact_reference)
            if exact and exact.verdict == "matches":
                return exact
            return self._judge(candidate, outputs, self._reference)
        except RuntimeFailure as failure:
            if failure.kind == "missing":
                return Check("not checked", failure.message)
            return Check("fails", re.sub(r"\s+", " ", str(failure)))

    def _judge(
        self, candidate: onnx.ModelProto, outputs: Arrays, reference: Reference | None
    ) -> Check:
        if reference is None:
            return Check(
                "no reference",
                f"{self.target} runs it, but no runtime runs the original on these feeds, so "
                "nothing was compared. Check it against the framework that it came from.",
            )
        runtime, expected, noise = reference
        if runtime == self.target == "tract" and candidate == self.original:
            return Check(
                "no reference",
                "Only tract runs it, and nothing was changed, so there is nothing to compare. "
                "Check it against the framework that it came from.",
            )
        if is_random(candidate):
            repeatable, sources = noise_as_inputs(candidate)
            if not noise.keys() >= set(sources.values()):
                return Check("no reference", "It draws noise in a subgraph, so no two runs agree.")
            _declare_noise(repeatable, sources, candidate)
            fixed = {name: noise[source] for name, source in sources.items()}
            with ChildSession(repeatable, self.target) as session:
                outputs = session.run((self.feeds or {}) | fixed)
        against = f"the original in {runtime}{', with the same noise' if noise else ''}"
        scores = {name: _score(expected[name], outputs[name]) for name in expected}
        name = min(scores, key=scores.__getitem__)
        if scores[name] >= self.min_snr and not any(map(_holds_a_number, expected.values())):
            advice = "so nothing was compared. Use other feeds."
            return Check("no reference", f"The original's outputs are empty or NaN, {advice}")
        if scores[name] >= self.min_snr:
            detail = f"In {self.target} its SNR is {self.min_snr:g} dB or more against {against}."
            return Check("matches", detail, scores[name])
        shapes = [list(getattr(x[name], "shape", ())) for x in (outputs, expected)]
        how = f"has an SNR of only {scores[name]:.0f} dB against"
        if shapes[0] != shapes[1]:
            how = f"has shape {shapes[0]}, not the {shapes[1]} of"
        detail = f"In {self.target}, {name!r} {how} {against}."
        return Check("differs", detail + self._excuse, scores[name])

    @functools.cached_property
    def _excuse(self) -> str:
        """Some models magnify rounding so much that they differ even from themselves."""
        if self._reference and not is_random(self.original):
            with (
                contextlib.suppress(RuntimeFailure),
                ChildSession(self.original, options=_PLAIN) as session,
            ):
                again = session.run(self.feeds or {})
                if any(
                    _score(y, again[name]) < self.min_snr for name, y in self._reference[1].items()
                ):
                    return " But the original differs from itself too, once optimisations are off."
        return ""

    @functools.cached_property
    def _reference(self) -> Reference | None:
        # OpenVINO is no witness: it runs several of the constructs rewritten here wrongly.
        attempts = [("onnxruntime", None), ("onnxruntime", _PLAIN), ("tract", None)]
        return self._first_to_run(self.original, attempts)

    @functools.cached_property
    def _exact_reference(self) -> Reference | None:
        exact = with_exact_transforms(self.original)
        found = None if exact is None else self._first_to_run(exact, [("onnxruntime", None)])
        return found and ("onnxruntime, with float64 Fourier transforms", *found[1:])

    def _first_to_run(
        self, model: onnx.ModelProto, attempts: Sequence[tuple[str, Options | None]]
    ) -> Reference | None:
        exposed = onnx.ModelProto()
        exposed.CopyFrom(model)
        ends = output_specs(self.original)
        repeatable, sources = noise_as_inputs(self.original)
        top_level = {name for node in exposed.graph.node for name in node.output}
        drawn = {name: new for new, name in sources.items() if name in top_level}
        for name in drawn.keys() - ends.keys():
            kind = next(v.type for v in repeatable.graph.input if v.name == drawn[name])
            exposed.graph.output.add(name=name, type=kind)
        for runtime, options in attempts:
            try:
                with ChildSession(exposed, runtime, options) as session:
                    outputs = session.run(self.feeds or {})
            except RuntimeFailure:
                continue
            return runtime, {n: outputs[n] for n in ends}, {n: outputs[n] for n in drawn}
        return None


def _holds_a_number(value: object) -> bool:
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return bool(np.isfinite(value).any())
    return getattr(value, "size", 1) > 0


def _declare_noise(model: onnx.ModelProto, sources: dict[str, str], drawn: onnx.ModelProto) -> None:
    """Give each noise input the shape that it had in `drawn`. tract needs every axis named."""
    edited = editable(drawn)
    analysis = Analysis(edited)
    with quiet_libraries():
        for node in edited.graph:
            analysis.enter(node)
            analysis.infer(node)
    shapes = {value.name: value.shape for node in edited.graph for value in node.outputs}
    for noise in model.graph.input:
        if noise.name in sources and (shape := shapes[sources[noise.name]]) is not None:
            sizes = [n if isinstance(n, int) else re.sub(r"\W|^_", "n", str(n)) for n in shape]
            noise.type.CopyFrom(
                onnx.helper.make_tensor_type_proto(noise.type.tensor_type.elem_type, sizes)
            )


def _score(expected: object, found: object) -> float:
    """The SNR of floats. Anything else, NaN and Inf included, must be the same exactly."""
    if isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        return min(map(_score, expected, found), default=np.inf)
    wanted, got = (
        np.asarray(x, None if hasattr(x, "dtype") else object) for x in (expected, found)
    )
    if wanted.shape != got.shape:
        return -np.inf
    exact = ~np.isfinite(wanted) if wanted.dtype.kind == "f" else np.ones(wanted.shape, bool)
    if not np.array_equal(wanted[exact], got[exact], equal_nan=wanted.dtype.kind == "f"):
        return -np.inf
    return np.inf if exact.all() else snr(wanted[~exact], got[~exact])
