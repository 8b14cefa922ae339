"""The one verdict: does this run give what the original should, and who says so?"""

import functools
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import onnx

from audionnx.errors import InputError
from audionnx.graph.exact import with_exact_transforms
from audionnx.graph.nodes import node_name, operator
from audionnx.graph.randomness import is_random, live_dropouts
from audionnx.graph.signature import input_specs, output_specs
from audionnx.graph.walk import all_nodes
from audionnx.runtimes.child import TIMEOUT_SECONDS, Options
from audionnx.runtimes.protocol import check_runtime
from audionnx.runtimes.trials import Outcome, Player, Setup, Trial, attempt
from audionnx.verify.agreement import (
    MEASURED,
    Tolerance,
    holds_a_number,
    nan_share,
    varies,
)
from audionnx.verify.hearing import Account, Hearing
from audionnx.verify.noise import Noise
from audionnx.verify.reference import Witness, witnesses_of
from audionnx.verify.rounding import Rounding, column
from audionnx.verify.variations import (
    CONSECUTIVE,
    OTHER_LENGTHS,
    Variations,
    branches,
    with_branches_taken,
)
from audionnx.verify.verdict import Verdict

logger = logging.getLogger(__name__)

SHORTCUT_SNR = 30.0  # ONNX Runtime's known shortcuts are excused down to this


class Judge:
    """Holds runs of a model, or of another version of it, against the original. Use it in `with`.

    `expected` gives the trial's true outputs, a value a call, in place of any witness. `outputs`
    limits what is compared. With `equal_nan`, NaN may stand where the original has NaN.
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
        self._witnesses = witnesses_of(self.quiet, timeout)
        self._rounding = Rounding(self.quiet, timeout)
        self._expected, self._equal_nan = expected, equal_nan
        self._outputs = list(expected or outputs or output_specs(original))
        self._hearings: dict[Trial, Hearing] = {}
        self._chosen: dict[object, Trial | None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._rounding.close()
        for witness in self._witnesses:
            witness.player.close()

    def verdict(
        self,
        candidate: onnx.ModelProto,
        runtime: str = "onnxruntime",
        options: Options | None = None,
        *,
        vary: bool = True,
    ) -> Verdict:
        """Run `candidate` on the trial and, with `vary`, on all that could tell it apart."""
        quiet = self.noise.held_in(candidate)
        if quiet is not candidate:  # it has to run with its own Random nodes too
            one_call = self._given.but(self._given.calls[:1])
            outcome = attempt(candidate, one_call, runtime, options, timeout=self.timeout)
            if outcome.failure:
                return self.assess(outcome, Setup(runtime), candidate)
        setup = Setup(runtime, options or {}, runtime)
        with Player(quiet, runtime, options, timeout=self.timeout) as player:
            found = self.assess(player.play(self.trial), setup, quiet)
            if found.failure and quiet is not candidate:
                reason = (
                    f"{runtime} runs it, but not with its noise held fixed, so no two runs agree."
                )
                return Verdict("undecided", reason, lacks_reference=True)
            vary = vary and found.matches and self._expected is None
            for trial in self._other_trials(candidate) if vary else ():
                also = self.assess(player.play(trial), setup, quiet, trial)
                if also.status in ("differs", "fails"):
                    return replace(also, reason=f"On {trial.description}: {also.reason}")
                if also.matches and trial.label not in found.checked_on:
                    found = replace(found, checked_on=(*found.checked_on, trial.label))
        is_the_reference = check_runtime(runtime) == "onnxruntime" and candidate == self.original
        if vary and not is_the_reference and (wrong := self._in_each_branch(quiet, setup)):
            return wrong
        if vary:
            found = replace(found, notes=(*found.notes, *self._length_note(candidate)))
            return self.unless_blank(found, self._other_trials(candidate))
        return found

    def unless_blank(self, found: Verdict, others: Sequence[Trial] = ()) -> Verdict:
        """A match is no evidence if the outputs were one value, on feeds that show little."""
        witness = self.reference() if found.matches and self._expected is None else None
        shows_little = self._variations.with_a_signal() if others else self._variations.is_silent
        if witness is None or not shows_little:
            return found
        runs = [run for trial in (self.trial, *others) for run in witness.answer(trial).runs]
        if any(varies(column(runs, output)) for output in self._outputs):
            return found
        reason = "The outputs never changed, so little was compared. Use feeds that it responds to."
        return replace(found, status="undecided", reason=reason, lacks_reference=True)

    def assess(
        self, outcome: Outcome, setup: Setup, model: onnx.ModelProto, trial: Trial | None = None
    ) -> Verdict:
        """Judge runs that `setup` made of `model`, which must have its noise held."""
        trial = trial or self.trial
        if outcome.failure:
            return Verdict("fails", str(outcome.failure), trial=trial, failure=outcome.failure)
        found = self._heard(outcome, setup, model, trial)
        if found.status == "differs" and (is_random(model) or is_random(self.quiet)):
            reason = "The model is random, and its noise could not be held fixed."
            for node in live_dropouts(model)[:1]:
                reason += f" Its Dropout {node_name(node)!r} is in training mode."
            found = replace(found, status="undecided", reason=reason, lacks_reference=True)
        if found.status == "differs" and self.tolerance.is_measured and found.snr >= SHORTCUT_SNR:
            found = self._without_shortcuts(found, setup, model, trial) or found
        if found.matches and self.noise.sources:
            found = replace(found, reason=f"{found.reason} Both were given the same noise.")
        return replace(found, trial=trial, checked_on=(trial.label,))

    def reference(self, trial: Trial | None = None) -> Witness | None:
        """Whose outputs stand for the original's."""
        return self._hearing(trial or self.trial).reference

    def prefer(self, setup: Setup, outcome: Outcome) -> None:
        """Make these runs the reference, unless they turn out to be the odd one out."""
        player = Player(self.quiet, setup.runtime, setup.options, timeout=self.timeout)
        self._witnesses.insert(0, Witness(str(setup), check_runtime(setup.runtime), player))
        self._witnesses[0].remember(self.trial, outcome)

    def _hearing(self, trial: Trial) -> Hearing:
        if trial not in self._hearings:
            rules = self.tolerance, self._outputs, self._equal_nan
            self._hearings[trial] = Hearing(trial, self._witnesses, *rules)
            self._hearings[trial].may_be_empty = self._variations.caches
        return self._hearings[trial]

    def _heard(
        self, outcome: Outcome, setup: Setup, model: onnx.ModelProto, trial: Trial
    ) -> Verdict:
        hearing = self._hearing(trial)
        account = Account(str(setup), check_runtime(setup.runtime), outcome.runs)
        # Where ONNX Runtime cannot run the original, the candidate's rounding stands for it.
        stand_in = Rounding(model, self.timeout)
        hearing.roundings = (self._rounding, stand_in)
        try:
            if self._expected is None:
                return hearing.assess(account)
            calls = zip(*self._expected.values(), strict=True)
            runs = [dict(zip(self._expected, call, strict=True)) for call in calls]
            return hearing.compare(Account("the reference", "given", runs), account)
        finally:
            stand_in.close()

    def _without_shortcuts(
        self, found: Verdict, setup: Setup, model: onnx.ModelProto, trial: Trial
    ) -> Verdict | None:
        """ONNX Runtime gives up precision in two known places. Is it right without them?"""
        options, notes = dict(setup.options), []
        if exact := with_exact_transforms(model):
            notes.append(
                "ONNX Runtime's float32 Fourier transform is inexact, and that is all that "
                "differs there. audionnx.rewrite(model, 'onnxruntime', feeds) replaces it."
            )
        if any(operator(node) == "DequantizeLinear" for node in all_nodes(model)):
            options["session.qdq_matmulnbits_accuracy_level"] = "1"
            notes.append(
                "ONNX Runtime fuses quantized weights into MatMulNBits, which is less exact. "
                "The option session.qdq_matmulnbits_accuracy_level=1 stops that."
            )
        if not notes or check_runtime(setup.runtime) != "onnxruntime":
            return None
        outcome = attempt(exact or model, trial, setup.runtime, options, timeout=self.timeout)
        if outcome.failure or not (careful := self._heard(outcome, setup, model, trial)).matches:
            return None
        excused = {n: replace(d, problem=None, first_chunk=None) for n, d in found.outputs.items()}
        return replace(careful, outputs=excused, notes=(*careful.notes, *notes))

    @functools.cached_property
    def _variations(self) -> Variations:
        return Variations(self.original, self._given)

    def _other_trials(self, candidate: onnx.ModelProto) -> list[Trial]:
        """What could tell the two apart, as far as the original runs it and gives numbers."""
        more, axis = self._variations, self._variations.longest_axis(candidate)
        chosen = [
            self._first_telling("state", more.with_state_carried),
            self._first_telling("count", more.after_a_long_time),
            self._first_telling("silence", more.in_silence),
            self._first_telling("signal", more.with_a_signal),
            self._first_telling("loud", more.at_full_scale),
            self._first_telling("batch", more.in_a_batch),
        ]
        if axis:
            for lengths in more.other_lengths(axis):
                make = functools.partial(more.at_lengths, axis, lengths)
                chosen.append(self._first_telling((axis, *lengths), make))
            if short := chosen[6]:
                start = short.calls[0][axis[0]].shape[axis[1]] + 1
                for length in range(start, start + CONSECUTIVE - 1):
                    make = functools.partial(more.at_lengths, axis, [length])
                    chosen.append(self._first_telling((axis, length), make))
        return [trial for trial in chosen if trial and _takes(candidate, trial)]

    def _first_telling(self, kind: object, make: Callable[[], Iterable[Trial]]) -> Trial | None:
        if kind not in self._chosen:
            self._chosen[kind] = next(
                filter(self._is_telling, map(self.noise.drawn_for, make())), None
            )
        return self._chosen[kind]

    def _length_note(self, candidate: onnx.ModelProto) -> list[str]:
        """A traced model can declare an axis dynamic, and still run at only one size."""
        axis = self._variations.longest_axis(candidate)
        if not axis or any(trial.label == OTHER_LENGTHS for trial in self._other_trials(candidate)):
            return []
        sizes = sorted({size for some in self._variations.other_lengths(axis) for size in some})
        return [
            f"Axis {axis[1]} of {axis[0]!r} is declared dynamic, but the original gave no result "
            f"at any other size that was tried: {sizes}. Give diagnose such feeds to see why."
        ]

    def _in_each_branch(self, candidate: onnx.ModelProto, setup: Setup) -> Verdict | None:
        """Send both models down each branch, whatever the feeds say. None if they still agree."""
        for choices in branches(candidate):
            original = with_branches_taken(self.quiet, choices)
            forced = with_branches_taken(candidate, choices)
            if original is None or forced is None:
                continue
            one_call = self.trial.but(self.trial.calls[:1])
            with Judge(original, one_call, self.tolerance, timeout=self.timeout) as judge:
                if judge._witnesses[0].answer(one_call).failure:
                    continue  # the branch is for inputs of another shape
                found = judge.verdict(forced, setup.runtime, setup.options, vary=False)
            if found.status == "differs" and judge._is_telling(one_call):
                name, side = list(choices.items())[-1]
                where = f"In the {'then' if side else 'else'} branch of the If that gives {name!r}"
                return replace(found, reason=f"{where}: {found.reason}", trial=self.trial)
        return None

    def _is_telling(self, trial: Trial) -> bool:
        witness = self.reference()
        if witness is None or (outcome := witness.answer(trial)).failure:
            return False
        names = [name for name in self._outputs if name not in self._variations.caches]
        columns = [column(outcome.runs, name) for name in names]
        return all(not nan_share(values) and any(map(holds_a_number, values)) for values in columns)


def _takes(model: onnx.ModelProto, trial: Trial) -> bool:
    """A version with its shapes fixed is not asked to take another length."""
    specs = input_specs(model, optional=True)
    try:
        for name in specs.keys() & trial.calls[0].keys():
            specs[name].accept(trial.calls[0][name])
    except InputError as error:
        logger.debug("This version is not tried on %s: %s", trial.label, error)
        return False
    return True
