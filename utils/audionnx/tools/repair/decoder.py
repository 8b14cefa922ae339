"""Repair a merged decoder: as it is if the target takes it, and else as its two halves."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from audionnx.core.errors import InputError
from audionnx.core.files import PathLike
from audionnx.core.inputs import plausible_feeds
from audionnx.core.report import Block, Field
from audionnx.core.session import Outcome, Session, Setup
from audionnx.core.signature import Arrays, check_names, input_specs, output_specs
from audionnx.core.state import Trial, Wiring
from audionnx.graph.facts import Shapes
from audionnx.graph.halves import Halves, halves_of, state_of, untied
from audionnx.graph.merged import Merged
from audionnx.tools.repair.decoder_folder import Loop, write_decoder
from audionnx.tools.repair.folder import Script
from audionnx.tools.repair.front_end import Repair
from audionnx.tools.repair.result import Repaired
from audionnx.tools.repair.steps import as_prompt, one_more
from audionnx.tools.repair.usage import GIVE_FEEDS, Request, listed
from audionnx.tools.rewrite.result import Applied
from audionnx.verify.judge import Judge
from audionnx.verify.verdict import Verdict

LEAST_STEPS = 4  # so that the growing caches are seen at several lengths


@dataclass(frozen=True)
class RepairedDecoder(Repaired):
    """`first` runs the first step, and `model` the rest. They are one model if it stayed merged."""

    first: onnx.ModelProto = field(repr=False)
    loop: Loop = field(repr=False)

    def save(self, folder: PathLike) -> Path:
        """Write the models, a README, the original's steps and `run_model.py`. Replaces no file."""
        models = self.first, self.model
        return write_decoder(
            folder, models, self.loop, self.source, self._repr_markdown_(), self.doubts()
        )

    def blocks(self) -> Iterator[Block]:
        yield from super().blocks()
        kept = len(self.loop.kept)
        refilled = len(self.loop.state) - kept
        yield Field(
            "Caches", f"{refilled} are refilled by every step, and {kept} by the first only"
        )


def repair_decoder(
    original: onnx.ModelProto,
    merged: Merged,
    target: str,
    request: Request,
    shapes: Shapes | None,
    repair: Repair,
) -> RepairedDecoder:
    """Each model is repaired alone. Then the target decodes with caches of its own making."""
    check_names(shapes or {}, input_specs(original))
    halves = halves_of(original, merged, state_of(original, merged, request.state))
    wiring = Wiring(original, halves.state, request.values)
    steps = _steps(original, halves, wiring, request)
    start = wiring.first_state(steps[0])
    calls, truth = _decode((original, original), "onnxruntime", halves, steps, start)
    if truth.failure:
        problem = " ".join(str(truth.failure).split())[:400]
        raise InputError(
            f"The original fails on step {len(truth.runs) + 1} of decoding. {problem}",
            advice=f"{GIVE_FEEDS} Make it a list of {LEAST_STEPS} steps, without the caches.",
        )

    def repaired(part: onnx.ModelProto, feeds: Sequence[Arrays]) -> Repaired:
        def its(named: Mapping) -> dict:
            return {name: item for name, item in named.items() if name in input_specs(part)}

        alone = Request([*map(its, feeds)], its(request.values), {}, None, None, None, None)
        return repair(part, alone, its(shapes or {}))

    parts, applied = [], []
    if not _decode((original, original), target, halves, steps, start)[1].failure:
        parts = [repaired(original, calls)]
    if not parts or parts[0].check.verdict in ("fails", "differs"):
        later = untied(halves.later) if target == "tract" else halves.later
        parts = [repaired(halves.first, calls[:1]), repaired(later, calls[1:])]
        summary = "Makes one model for the first step, and one for the steps that have caches."
        applied = [Applied("split_decoder", summary, [halves.flag])]
        if later is not halves.later:
            summary = "Stores the embedding transposed too, or tract would repack it on every step."
            applied.append(Applied("untie_weights", summary, []))
    models = parts[0].model, parts[-1].model

    results = [name for name in output_specs(original) if name not in halves.state.values()]
    label = f"{len(steps)} steps from " + (
        "made-up feeds" if request.feeds is None else "your feeds"
    )
    check = next((part.check for part in parts if part.check.verdict != "matches"), None)
    if check is None:
        outcome = _decode(models, target, halves, steps, start)[1]
        with Judge(original, Trial(label, calls), outputs=results, equal_nan=True) as judge:
            check = judge.assess(outcome, Setup(target), original)

    facts, assumed = _facts(parts, request, shapes)
    applied += {step.rule: step for part in parts for step in part.applied}.values()
    expected = [{name: run[name] for name in results} for run in truth.runs]
    return RepairedDecoder(
        model=models[1],
        target=target,
        applied=applied,
        facts=facts,
        assumed=assumed,
        remaining=[blocker for part in parts for blocker in part.remaining],
        check=check,
        warnings=[],
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        script=Script(target, halves.state, calls[0], None, None, [], []),
        first=models[0],
        loop=Loop(
            target,
            halves.state,
            halves.kept,
            halves.flag,
            start,
            steps,
            expected,
            _tolerance(check),
        ),
    )


def _steps(
    model: onnx.ModelProto, halves: Halves, wiring: Wiring, request: Request
) -> list[Arrays]:
    """The user's steps with the flag set and the caches left out, continued if they are few."""
    feeds = as_prompt(plausible_feeds(model)) if request.feeds is None else request.feeds
    flag = input_specs(model)[halves.flag]
    steps: list[Arrays] = []
    for call in [feeds] if isinstance(feeds, Mapping) else listed(feeds):
        given = {n: v for n, v in call.items() if n not in halves.state and n not in request.values}
        given[flag.name] = np.full([1] * len(flag.shape or ()), halves.later_flag == bool(steps))
        steps.append(wiring.accept(given) | wiring.constants)
    while len(steps) < LEAST_STEPS:
        following = one_more({name: steps[-1][name] for name in wiring.fed})
        following[flag.name] = np.full_like(steps[0][flag.name], halves.later_flag)
        steps.append(following | wiring.constants)
    return steps


def _decode(
    models: tuple[onnx.ModelProto, onnx.ModelProto],
    runtime: str,
    halves: Halves,
    steps: list[Arrays],
    start: Arrays,
) -> tuple[list[Arrays], Outcome]:
    """Each step's whole feeds, and what came of them."""
    calls: list[Arrays] = []
    runs: list[Arrays] = []
    caches = dict(start)
    with Session(models[0], runtime) as first, Session(models[1], runtime) as later:
        for step in steps:
            calls.append(step | caches)
            player = later if runs and models[0] is not models[1] else first
            outcome = player.play(Trial("a step", calls[-1:]))
            if outcome.failure:
                return calls, Outcome(runs, outcome.failure)
            fresh = [name for name in halves.state if not (runs and name in halves.kept)]
            caches |= {name: outcome.runs[0][halves.state[name]] for name in fresh}
            runs += outcome.runs
    return calls, Outcome(runs)


def _tolerance(check: Verdict) -> float:
    """A float16 or quantized model can pass its check further off than the usual tolerance."""
    snr = check.snr if check.verdict == "matches" and check.snr else np.inf
    return max(1e-3, float(f"{4 * 10 ** (-snr / 20):.1g}"))


def _facts(
    parts: list[Repaired], request: Request, shapes: Shapes | None
) -> tuple[list[str], list[str]]:
    """What was fixed in the models, and which of it came from steps that the user never gave."""
    feeds = request.feeds
    given = 0 if feeds is None else 1 if isinstance(feeds, Mapping) else len(listed(feeds))
    stated = tuple(f"{name!r} " for name in (*(shapes or {}), *request.values))
    places = [""] if len(parts) == 1 else ["on the first step, ", "on later steps, "]
    facts, assumed = [], [guess for part in parts for guess in part.assumed]
    for index, (place, part) in enumerate(zip(places, parts, strict=True)):
        for fact in part.facts:
            is_batch = fact.startswith("axis 0 ") and fact.endswith(" size 1")
            if fact.startswith(stated) or given > index or (given and is_batch):
                facts.append(place + fact)
            else:
                assumed.append(
                    f"In the model, {place}{fact}. Give real steps as feeds= (--inputs)."
                )
    return facts, assumed
