"""A sound model that a runtime will not run rightly: input facts, our rules, or a newer release."""

from collections.abc import Iterator, Sequence

import onnx

from audionnx.core.errors import InputError, logged
from audionnx.core.inputs import is_rate
from audionnx.core.nodes import all_nodes, operator
from audionnx.core.signature import Dimension, input_specs
from audionnx.graph.facts import fix_inputs
from audionnx.tools.diagnose.case import Case, Change
from audionnx.tools.diagnose.causes.static_shapes import if_ranks
from audionnx.tools.diagnose.hypothesis import Hypothesis
from audionnx.tools.rewrite.needed_facts import Fact, possible_facts, with_fewest_facts
from audionnx.tools.rewrite.plan import check
from audionnx.verify.tracer import ancestry, path_to

# These steps tell a runtime about shapes, and change no operator.
_ABOUT_SHAPES = {"axis_names", "equal_axes", "recorded_shapes", "decided_ifs", "constants"}
_PASSES = {
    "matches": "after that, and matches the original",
    "no reference": "after that, though nothing runs the original to compare with",
}


def deciding_facts(case: Case) -> Iterator[Hypothesis]:
    """The runtime stops at an If or an input. Facts that decide every If are the likely cure."""
    stops = any(s.op == "If" for s in case.named) or case.feeds.keys() & case.complaint.nodes
    if not (stops and _has_ifs(case.model)) or case.failing_step:
        return
    facts = possible_facts(case.model, case.trial)
    timeless = [fact for fact in facts if not fact.is_length]
    for some in (timeless, facts) if timeless != facts else (facts,):
        with logged("The facts contradict the model", InputError):
            fixed = fix_inputs(case.model, *_arguments(case, some))
            if some and not _has_ifs(fixed):
                with case.judge() as judge:
                    verdict = check(fixed, case.runtime, judge).verdict
                fix = f"Give it these input facts: audionnx.fix_inputs(model, {_text(case, some)})."
                ranks = if_ranks(case) if case.named else None
                yield _cured(ranks or _needs_facts(case, some), fix, verdict, some)
                return


def with_remedies(case: Case, found: Hypothesis) -> Iterator[Hypothesis]:
    """`found`, and then `found` with each fix of ours."""
    yield found
    if "==" in case.runtime:
        newer = Change("in the installed release", runtime=case.family, test=Case.is_right)
        fix = "Upgrade ONNX Runtime: the installed release runs it rightly."
        yield found.but(fix=fix, changes=[newer], is_guess=True)
    with case.judge() as judge:
        best = with_fewest_facts(case.model, case.runtime, judge)
    applied = best.result.applied
    if not (applied or best.facts):
        return
    if not best.facts:
        told = [
            step.summary for step in applied if step.rule not in ("recorded_shapes", "constants")
        ]
        fix = f"Use audionnx.rewrite(model, {case.runtime!r}, feeds). {' '.join(told[:3])}".strip()
    elif applied:
        fix = f"Use audionnx.repair(model, {case.runtime!r}, feeds, {_text(case, best.facts)})."
    else:
        fix = f"Give it these input facts: audionnx.fix_inputs(model, {_text(case, best.facts)})."
    rules = {step.rule for step in applied}
    if found.kind == "missing_operator":
        fix += f" Or: {found.fix}"
    elif found.kind == "refused" and rules <= _ABOUT_SHAPES:
        if best.facts:
            found = _needs_facts(case, best.facts)
        elif rules & {"axis_names", "equal_axes"}:
            after = input_specs(best.result.model)
            names = [n for n, spec in input_specs(case.model).items() if spec != after.get(n)]
            cause = (
                f"{case.runtime} needs a plain name for each dynamic axis, and one name for axes "
                f"that must be equal. That is not so for {_listed(names)}."
            )
            found = _blaming(case, names, cause)
    yield _cured(found, fix, best.result.check.verdict, best.facts)


def _has_ifs(model: onnx.ModelProto) -> bool:
    return any(operator(node) == "If" for node in all_nodes(model))


def _cured(found: Hypothesis, fix: str, verdict: str, facts: Sequence[Fact]) -> Hypothesis:
    """The rewriter has run its own result, so its verdict is the test."""
    change = Change(_PASSES.get(verdict, ""), test=lambda *_: verdict in _PASSES)
    lengths = [str(fact) for fact in facts if fact.is_length]
    return found.but(fix=fix, changes=[change], facts=lengths, is_guess=True, certain=True)


def _needs_facts(case: Case, facts: Sequence[Fact]) -> Hypothesis:
    shapes, values = _arguments(case, facts)
    lacks = [f"the input shapes ({_listed(list(shapes))})"] if shapes else []
    for name in values:
        what = "the sample rate" if is_rate(name, case.feeds[name]) else "an input's value"
        lacks.append(f"{what} ({name!r})")
    cause = (
        f"{case.runtime} lacks {' and '.join(lacks)}. It works out every shape before it runs "
        "anything, and the file leaves these open."
    )
    return _blaming(case, [*shapes, *values], cause)


def _blaming(case: Case, inputs: list[str], cause: str) -> Hypothesis:
    upstream = ancestry(case.named[-1].inputs if case.named else [])
    paths = (path_to(v, upstream) for v in upstream if v.is_input and v.name in inputs[:1])
    return Hypothesis("needs_facts", cause, "", next(paths, []), origin=next(iter(inputs), None))


def _arguments(case: Case, facts: Sequence[Fact]) -> tuple[dict, dict]:
    """The facts as `fix_inputs` takes them. An axis that stays free is None, and gets no name."""
    values = {fact.name: case.feeds[fact.name].tolist() for fact in facts if fact.axis is None}
    specs, shapes = input_specs(case.model), dict[str, list[Dimension]]()
    for fact in facts:
        if fact.axis is not None and fact.name not in values:
            declared = specs[fact.name].shape or [None] * case.feeds[fact.name].ndim
            shape: list[Dimension] = [size if isinstance(size, int) else None for size in declared]
            shapes.setdefault(fact.name, shape)[fact.axis] = int(fact.content)
    return shapes, values


def _text(case: Case, facts: Sequence[Fact]) -> str:
    given = zip(("shapes", "values"), _arguments(case, facts), strict=True)
    return ", ".join(f"{key}={content}" for key, content in given if content)


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))
