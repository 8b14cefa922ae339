"""Try each way of exporting, the simplest first, until a file gives PyTorch's outputs."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeGuard

import onnx
import torch

from audionnx.core.errors import InputError
from audionnx.core.marks import STATE, read_mark
from audionnx.core.session import Session
from audionnx.tools.export.child import Failed, Unusable, in_child
from audionnx.tools.export.result import Exported
from audionnx.tools.export.routes import Exporter, Written, fork, write
from audionnx.tools.export.subject import Subject, argument_names
from audionnx.tools.export.survey import EXAMPLES, MOST_PATHS, Probe, Survey, survey
from audionnx.verify.agreement import (
    MEASURED,
    Tolerance,
    holds_a_number,
    is_finite,
    nan_share,
    varies,
)
from audionnx.verify.reference import OPTIMISED
from audionnx.verify.rounding import Rounding
from audionnx.verify.second_opinion import Results, TrialCheck
from audionnx.verify.verdict import Verdict

SCRIPT = "scripting"
# Measuring a model's rounding costs up to 8 runs for each input, each over ten times slower than a
# plain one. So a large model is measured only on an input for which it misses one of these.
LARGE_BYTES, CLOSE = 10_000_000, (Tolerance(min_snr=80), Tolerance(rtol=3e-4))
_UNREPEATABLE = (
    "Two runs of the module on one input differ, so no file can be compared with it. If it draws "
    "noise, make the noise an argument of forward. If it keeps state in a global or in a scripted "
    "module, make the state an argument and a result."
)


def best_file(subject: Subject, timeout: float) -> Exported:
    try:
        found: Survey = in_child(partial(survey, subject), timeout)
    except Unusable as error:
        raise InputError(f"The module cannot be exported. {error}") from None
    except Failed as error:
        reason = f"PyTorch did not finish running the module. {error}"
        return Exported(None, Verdict("not checked", reason), remaining=[reason])

    if not found.repeats and (hidden := _scripted_state(subject.module)):
        return Exported(None, Verdict("no reference", hidden), remaining=[hidden])

    best = Exported(None, Verdict("not checked", "No exporter wrote a file."))
    tried, progress = {}, (-1, -1)
    for name, route in _routes(subject, found):
        try:
            model, applied = in_child(partial(write, route, subject, found), timeout)
        except Failed as error:
            if str(error):
                tried[name] = str(error)
            continue
        check, passed = _judge(model, found, timeout)
        if check.matches and name != SCRIPT and (doubts := [*found.doubts, *_lost(found)]):
            reason = f"It agrees on every input tried, but that is not enough. {doubts[0]}"
            check = replace(check, verdict="undecided", reason=reason)
        tried[name] = check.reason
        if (passed, check.rank) > progress:
            state = read_mark(model, STATE)["state"]
            applied += _preparations(subject, state)
            best, progress = Exported(model, check, applied, state=state), (passed, check.rank)
        if check.matches or check.verdict == "no reference":
            break
    tried = {name: why for name, why in tried.items() if why != best.check.reason}
    if not subject.axes:
        note = "The examples all have the same shapes, so the file takes only those."
        best = replace(best, check=replace(best.check, notes=(*best.check.notes, note)))
    remaining = [] if best.verified else [best.check.reason, *_causes(found, best, tried)]
    return replace(best, remaining=remaining, tried=tried)


def _routes(subject: Subject, found: Survey) -> Iterator[tuple[str, Callable[[Exporter], Written]]]:
    if not isinstance(subject.module, torch.jit.ScriptModule):
        yield "tracing", Exporter.trace
        yield "tracing with patches", partial(Exporter.trace, patched=True)
        if 1 < len(found.paths) <= MOST_PATHS:
            # One side may serve for all, as when it pads by an amount that can be zero.
            for probe in found.paths[:3]:
                route = partial(Exporter.trace, patched=True, probe=probe)
                yield f"tracing at {probe.trial.detail}", route
            yield "tracing every path", Exporter.trace_every_path
        yield "dynamo=True", Exporter.dynamo
    yield SCRIPT, Exporter.script


def _judge(model: onnx.ModelProto, found: Survey, timeout: float) -> tuple[Verdict, int]:
    """The verdict, and how many probes the file got through."""
    matches: list[tuple[Probe, Verdict]] = []
    notes: dict[tuple[str, str], str] = {}
    is_large = model.ByteSize() > LARGE_BYTES
    session, rounding = Session(model, options=OPTIMISED, timeout=timeout), Rounding(model, timeout)
    with session, contextlib.closing(rounding):
        for passed, probe in enumerate(found.probes):
            trial, values = probe.trial, [x for run in probe.expected for x in run.values()]
            is_blank = nan_share(values) > 0 or not any(map(holds_a_number, values))
            if trial in found.rough and not all(map(is_finite, values)):
                continue  # the module itself overflows
            outcome = session.play(trial)
            if outcome.failure:
                one = Verdict.of_failure(outcome.failure)
            elif not found.repeats:
                return Verdict("no reference", _UNREPEATABLE), passed
            else:
                names = list(dict.fromkeys(n for run in probe.expected for n in run))
                may_be_empty = () if is_blank else names
                check = TrialCheck(trial, (), MEASURED, names, may_be_empty, True, [rounding])
                wanted = Results("PyTorch", "torch", probe.expected)
                got = Results("ONNX Runtime", "onnxruntime", outcome.runs)
                shortcut = CLOSE if is_large or trial in found.rough else ()
                quick = [check.compare(wanted, got, tolerance) for tolerance in shortcut]
                is_close = quick and all(verdict.matches for verdict in quick)
                one = quick[0] if is_close else check.compare(wanted, got)
            if one.matches:
                matches.append((probe, one))
            elif trial.label != EXAMPLES and (one.undecided or (is_blank and one.failure)):
                why = "PyTorch gives NaN or nothing" if is_blank else "rounding hides the result"
                notes.setdefault(
                    (trial.label, why), f"On {trial.detail}, {why}, so it proves nothing."
                )
            else:
                return replace(one, reason=f"On {trial.detail}: {one.reason}", trial=trial), passed
    worst = min((one for _, one in matches), key=lambda one: one.snr or 0)
    for name in found.outputs:
        if not any(holds_a_number(run.get(name, [])) for p, _ in matches for run in p.expected):
            reason = f"{name!r} was always empty. Use other examples."
            return Verdict("no reference", reason), passed
    if not varies([x for probe, _ in matches for run in probe.expected for x in run.values()]):
        return Verdict("no reference", "The outputs never changed. Use other examples."), passed
    labels = tuple(dict.fromkeys(probe.trial.label for probe, _ in matches))
    return replace(worst, checked_on=labels, notes=tuple(notes.values())), passed


def _scripted_state(module: torch.nn.Module) -> str | None:
    """What to do about attributes that scripted code assigns to. Its source may be out of reach."""
    for path, part in module.named_modules(prefix="module"):
        if not _has_script(part):
            continue
        graph = part.inlined_graph  # its nodes live only as long as it does
        if stores := graph.findAllNodes("prim::SetAttr"):
            names = ", ".join(dict.fromkeys(store.s("name") for store in stores))
            inner = [
                f"{path}.{name}({', '.join(argument_names(child))})"
                for name, child in part.named_children()
                if _has_script(child)
            ]
            return (
                f"`{path}` is scripted, and keeps state between calls where a file cannot: "
                f"{names}. Export the Python module that it was scripted from. Or export a part "
                "that takes the state as an argument, and do the rest in your own code "
                f"(`print({path}.code)` shows it). Its parts: {', '.join(inner) or 'none'}."
            )
    return None


def _has_script(module: torch.nn.Module) -> TypeGuard[Any]:
    return isinstance(module, torch.jit.ScriptModule) and module._c._has_method("forward")


def _preparations(subject: Subject, state: dict[str, str]) -> Iterator[str]:
    if any(module.training for module in subject.module.modules()):
        yield "The module was in training mode. The file is of its eval() mode."
    if subject.constants:
        yield f"Arguments that are not tensors became constants: {', '.join(subject.constants)}."
    if state:
        yield f"What it keeps between calls became inputs and outputs: {', '.join(state)}."


def _lost(found: Survey) -> list[str]:
    return [
        f"A number that depends on the input leaves PyTorch in {site}, so the file keeps the "
        "example's. Write this step with tensor operations, or put a loop in a function under "
        "@torch.jit.script."
        for site in found.lost
    ]


def _causes(found: Survey, best: Exported, tried: dict[str, str]) -> list[str]:
    """The lines of the user's source that are likely at fault, each with the edit to make."""
    trial, causes = best.check.trial, _lost(found)
    if best.check.verdict == "no reference":
        return []
    failed = next((probe for probe in found.probes if probe.trial is trial), None)
    first = found.paths[0].record.path
    if failed and failed.record.path != first:
        with contextlib.suppress(Failed):
            site = first[fork(first, failed.record.path)][0]
            causes.append(
                f"That input takes the other side of the branch in {site}. Compute both sides "
                "and choose with torch.where, or pad by an amount that can be zero."
            )
    if failed and len(failed.trial.calls) > 1:
        places = "".join(f" Look at {'.'.join(s.place).strip('.')!r}." for s in found.state[:3])
        causes.append(
            "Its state may not start as zeros, or may be kept where it cannot be reached. Make the "
            f"state an argument and a result of forward.{places}"
        )
    if not best.model:
        why = tried.get("tracing with patches") or next(iter(tried.values()))
        causes.append(f"{why} Write that step with other operations, or move it out of the module.")
    return [cause for cause in causes + found.doubts if cause not in best.check.reason]
