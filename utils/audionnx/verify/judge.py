"""Does this run give what the original should? docs/repair.md#what-verified-means has the rules."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import onnx

from audionnx.core.errors import InputError
from audionnx.core.nodes import all_nodes, node_name, operator
from audionnx.core.runtimes import Options, family_of
from audionnx.core.session import TIMEOUT_SECONDS, Outcome, Session, Setup, attempt
from audionnx.core.signature import input_specs, output_specs
from audionnx.core.state import Trial
from audionnx.graph.randomness import is_random, live_dropouts
from audionnx.verify.agreement import MEASURED, Tolerance, column, varies
from audionnx.verify.noise import Noise
from audionnx.verify.reference import Implementation, implementations_of, with_exact_transforms
from audionnx.verify.rounding import Rounding
from audionnx.verify.second_opinion import Results, TrialCheck, why_nothing_was_compared
from audionnx.verify.variations import OTHER_LENGTHS, Variations, branches, with_branches_taken
from audionnx.verify.verdict import Verdict

SHORTCUT_SNR = 30.0  # ONNX Runtime's known shortcuts are excused down to this


class Judge:
    """Compares runs of a model, or of another version of it, with the original. Use it in `with`.

    `expected` gives the trial's true outputs, a value a call, in place of the original's. `outputs`
    limits what is compared. With `equal_nan`, NaN where the original has NaN is no difference,
    though it leaves the verdict undecided.
    """

    def __init__(
        self,
        original: onnx.ModelProto,
        trial: Trial,
        tolerance: Tolerance = MEASURED,
        *,
        expected: Mapping[str, Sequence[Any]] | None = None,
        outputs: Collection[str] | None = None,
        equal_nan: bool = False,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        self.original, self.tolerance, self.timeout = original, tolerance, timeout
        self.noise = Noise(original)
        self._given, self.trial = trial, self.noise.drawn_for(trial)
        self.quiet = self.noise.held_in(original)
        self._implementations = implementations_of(self.quiet, timeout)
        self._rounding = Rounding(self.quiet, timeout, self._implementations[0])
        self._expected, self._equal_nan = expected, equal_nan
        self._outputs = list(expected or outputs or output_specs(original))
        self._checks: dict[Trial, TrialCheck] = {}
        self._chosen: dict[object, Trial | None] = {}
        self._variations = Variations(original, trial)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._rounding.close()
        for implementation in self._implementations:
            implementation.session.close()

    def verdict(
        self,
        candidate: onnx.ModelProto,
        runtime: str = "onnxruntime",
        options: Options | None = None,
        *,
        vary: bool = True,
    ) -> Verdict:
        """Run `candidate` on the trial and, with `vary`, on all that could tell the two apart."""
        quiet, setup = self.noise.held_in(candidate), Setup(runtime, options or {}, runtime)
        if quiet is not candidate:  # it has to run with its own Random nodes too
            one_call = self._given.but(self._given.calls[:1])
            outcome = attempt(candidate, one_call, runtime, options, timeout=self.timeout)
            if outcome.failure:
                return self.assess(outcome, setup, candidate)

        with Session(quiet, runtime, options, timeout=self.timeout) as session:
            found = self.assess(session.play(self.trial), setup, quiet)
            if found.failure and quiet is not candidate:
                reason = (
                    f"{runtime} runs it, but not with its noise held fixed, so no two runs agree."
                )
                return Verdict("no reference", reason)
            if not vary or not found.matches or self._expected is not None:
                return found
            others = []
            for trial in self.other_trials(candidate):
                others.append(trial)
                also = self.assess(session.play(trial), setup, quiet, trial)
                if also.verdict in ("differs", "fails") and not self._is_too_short(trial):
                    return replace(also, reason=f"On {trial.detail or trial.label}: {also.reason}")
                if also.matches and trial.label not in found.checked_on:
                    found = replace(found, checked_on=(*found.checked_on, trial.label))

        is_the_reference = family_of(runtime) == "onnxruntime" and candidate == self.original
        if not is_the_reference and (wrong := self._in_each_branch(quiet, setup)):
            return wrong
        found = replace(found, notes=(*found.notes, *self._length_note(candidate, others)))
        return self.unless_blank(found, others)

    def assess(
        self, outcome: Outcome, setup: Setup, model: onnx.ModelProto, trial: Trial | None = None
    ) -> Verdict:
        """Judge runs that `setup` made of `model`, which must have its noise held."""
        trial = trial or self.trial
        if outcome.failure:
            return replace(Verdict.of_failure(outcome.failure), trial=trial)
        found = self._compared(outcome, setup, model, trial)
        if found.verdict == "differs" and (is_random(model) or is_random(self.quiet)):
            reason = "The model is random, and its noise could not be held fixed."
            if dropouts := live_dropouts(model):
                reason += f" Its Dropout {node_name(dropouts[0])!r} is in training mode."
            found = replace(found, verdict="no reference", reason=reason)
        if found.verdict == "differs" and self.tolerance.is_measured:
            found = self._without_shortcuts(found, setup, model, trial) or found
        if found.matches and self.noise.sources:
            found = replace(found, reason=f"{found.reason} Both were given the same noise.")
        return replace(found, trial=trial, checked_on=(trial.label,))

    def unless_blank(self, found: Verdict, others: Sequence[Trial] = ()) -> Verdict:
        """A match is no evidence if the outputs were one value, on feeds that show little."""
        reference = self.reference() if found.matches and self._expected is None else None
        shows_little = self._variations.with_a_signal() if others else self._variations.is_silent
        if reference is None or not shows_little:
            return found
        runs = [run for trial in (self.trial, *others) for run in reference.answer(trial).runs]
        if any(varies(column(runs, output)) for output in self._outputs):
            return found
        reason = "The outputs never changed, so little was compared. Use feeds that it responds to."
        return replace(found, verdict="no reference", reason=reason)

    def reference(self, trial: Trial | None = None) -> Implementation | None:
        """Whose outputs stand for the original's."""
        return self._check_of(trial or self.trial).reference

    def prefer(self, setup: Setup, outcome: Outcome) -> None:
        """Make these runs the reference, unless they turn out to be the odd one out."""
        session = Session(self.quiet, setup.runtime, setup.options, timeout=self.timeout)
        self._implementations.insert(
            0, Implementation(str(setup), family_of(setup.runtime), session)
        )
        self._implementations[0].answers[self.trial] = outcome

    def other_trials(self, candidate: onnx.ModelProto) -> Iterator[Trial]:
        """Of each kind of variation, the first that the original runs and that gives numbers."""
        for kind, trials in self._variations.kinds(candidate, self._chosen):
            if kind not in self._chosen:
                self._chosen[kind] = self._first_telling(trials)
            if (trial := self._chosen[kind]) and _takes(candidate, trial, self._given):
                yield trial

    def _first_telling(self, trials: Iterable[Trial]) -> Trial | None:
        reference = self.reference()
        for trial in map(self.noise.drawn_for, trials if reference else ()):
            assert reference
            outcome = reference.answer(trial)
            if not outcome.failure and not why_nothing_was_compared(
                outcome.runs, self._outputs, self._variations.caches
            ):
                return trial
        return None

    def _is_too_short(self, trial: Trial) -> bool:
        """By the standard it gives nothing, as when a pool is wider than its input."""
        if trial.label != OTHER_LENGTHS:
            return False
        trusted = (one.answer(trial) for one in self._implementations if one.trusted)
        rules = self._outputs, self._variations.caches
        return any(why_nothing_was_compared(o.runs, *rules) for o in trusted if not o.failure)

    def _check_of(self, trial: Trial) -> TrialCheck:
        if trial not in self._checks:
            rules = self.tolerance, self._outputs, self._variations.caches, self._equal_nan
            self._checks[trial] = TrialCheck(trial, self._implementations, *rules)
        return self._checks[trial]

    def _compared(
        self, outcome: Outcome, setup: Setup, model: onnx.ModelProto, trial: Trial
    ) -> Verdict:
        check = self._check_of(trial)
        got = Results(str(setup), family_of(setup.runtime), outcome.runs)
        # Where ONNX Runtime cannot run the original, the candidate's rounding stands for it.
        stand_in = Rounding(model, self.timeout)
        check.roundings = (self._rounding, stand_in)
        try:
            if self._expected is None:
                return check.assess(got)
            calls = zip(*self._expected.values(), strict=True)
            runs = [dict(zip(self._expected, call, strict=True)) for call in calls]
            return check.compare(Results("the reference", "given", runs), got)
        finally:
            stand_in.close()

    def _without_shortcuts(
        self, found: Verdict, setup: Setup, model: onnx.ModelProto, trial: Trial
    ) -> Verdict | None:
        """ONNX Runtime gives up precision in two known places. Is it right without them?"""
        if family_of(setup.runtime) != "onnxruntime" or (found.snr or 0) < SHORTCUT_SNR:
            return None
        options, notes = dict(setup.options), []
        if exact := with_exact_transforms(model):
            notes.append(
                "ONNX Runtime's float32 Fourier transform is inexact, and that is all that "
                "differs there. audionnx.rewrite(model, 'onnxruntime', feeds) replaces it."
            )
        if "DequantizeLinear" in map(operator, all_nodes(model)):
            options["session.qdq_matmulnbits_accuracy_level"] = "1"
            notes.append(
                "ONNX Runtime fuses quantized weights into MatMulNBits, which is less exact. "
                "The option session.qdq_matmulnbits_accuracy_level=1 stops that."
            )
        if not notes:
            return None
        outcome = attempt(exact or model, trial, setup.runtime, options, timeout=self.timeout)
        if outcome.failure or not (careful := self._compared(outcome, setup, model, trial)).matches:
            return None
        excused = {n: replace(d, problem=None, first_chunk=None) for n, d in found.outputs.items()}
        return replace(careful, outputs=excused, notes=(*careful.notes, *notes))

    def _in_each_branch(self, candidate: onnx.ModelProto, setup: Setup) -> Verdict | None:
        """Send both models down each branch, whatever the feeds say. None if they still agree."""
        one_call = self.trial.but(self.trial.calls[:1])
        for choices in branches(candidate):
            original, forced = (with_branches_taken(m, choices) for m in (self.quiet, candidate))
            if original is None or forced is None:
                continue
            with Judge(
                original, one_call, self.tolerance, equal_nan=True, timeout=self.timeout
            ) as judge:
                if judge._implementations[0].answer(one_call).failure:
                    continue  # the branch is for inputs of another shape
                found = judge.verdict(forced, setup.runtime, setup.options, vary=False)
            if found.verdict == "differs":
                name, is_then = list(choices.items())[-1]
                where = (
                    f"In the {'then' if is_then else 'else'} branch of the If that gives {name!r}"
                )
                return replace(found, reason=f"{where}: {found.reason}", trial=self.trial)
        return None

    def _length_note(self, candidate: onnx.ModelProto, tried: Sequence[Trial]) -> list[str]:
        """A traced model can declare an axis dynamic, and still run at only one size."""
        axis = self._variations.longest_axis(candidate)
        if not axis:
            return []
        name, index = axis
        if len({trial.calls[0][name].shape[index] for trial in (self.trial, *tried)}) > 1:
            return []
        sizes = sorted({size for some in self._variations.other_lengths(axis) for size in some})
        return [
            f"Axis {axis[1]} of {axis[0]!r} is declared dynamic, but the original gave no result "
            f"at any other size that was tried: {sizes}. Give diagnose such feeds to see why."
        ]


def _takes(model: onnx.ModelProto, trial: Trial, given: Trial) -> bool:
    """A version with its shapes fixed is not asked to take another length, or another value."""
    specs = input_specs(model, optional=True)
    for name in (trial.calls[0].keys() & given.calls[0].keys()) - specs.keys():
        if not np.array_equal(trial.calls[0][name], given.calls[0][name]):
            return False
    try:
        for name in specs.keys() & trial.calls[0].keys():
            specs[name].accept(trial.calls[0][name])
    except InputError:
        return False
    return True
