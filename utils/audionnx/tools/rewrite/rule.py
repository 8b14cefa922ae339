"""The rule table. A rule is one function in `rules/`, and its decorators say all the rest.

    @cures(TRACT, "overflows past 88")      # a fault that raises no error, if there is one
    @rule("Softplus", first=[TRACT])        # what it matches, and who needs it
    def stable_softplus(op, node):
        '''Softplus cannot overflow.'''     # its words
        return op.Add(...)                  # the edit

`rewrite`, `repair`, `diagnose` and `Stream` all read this table.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import onnx
import onnx_ir as ir

from audionnx.core.runtimes import RUNTIMES, family_of
from audionnx.graph.builder import Builder

EVERY = ORT, TRACT, OPENVINO = RUNTIMES

# The node's new outputs; or new values by the old ones; or None if the node needs no change.
Replacement = ir.Value | Sequence[ir.Value] | dict[ir.Value, ir.Value] | None
Replace = Callable[[Builder, ir.Node], Replacement]
EditModel = Callable[[onnx.ModelProto], list[str]]
Stage = Literal["first", "later", "last"]


@dataclass(frozen=True, eq=False)
class Rule:
    """One rewrite: of a node, by `replace`, or of the whole model, by `edit_model`."""

    name: str
    summary: str
    operators: Sequence[str] = ()  # with none, `replace` sees every node
    replace: Replace = lambda op, node: None
    edit_model: EditModel | None = None
    first: Sequence[str] = ()  # the runtimes that get it wherever it matches
    later: Sequence[str] = ()  # those that get it when their first rules are not enough
    last: Sequence[str] = ()  # those that get it when nothing else works
    optional: Sequence[str] = ()  # those that go without it if its result fails
    early: bool = False  # it tidies nodes for the other rules, so it sees each node before them
    follows_tensorflow: bool = False  # it changes what a file computes, to what TensorFlow does


@dataclass(frozen=True)
class Fault:
    """Something that a runtime gets wrong with no error. The tests reproduce each."""

    runtime: str
    operators: Sequence[str]
    what: str
    when: Callable[[ir.Node], object]
    cure: Rule | None = None


_RULES: list[Rule] = []
_FAULTS: list[Fault] = []


def rule(*operators: str, **needs: Any) -> Callable[[Replace], Rule]:
    """Make a rule that replaces nodes. `needs` are the fields of `Rule` from `first` on.

    `Conv` matches only the standard operator. Another domain's is `com.microsoft::Gelu`.
    """
    return lambda replace: _register(replace, operators=operators, replace=replace, **needs)


def model_rule(**needs: Any) -> Callable[[EditModel], Rule]:
    """Make a rule that edits a whole model in place, and returns the names of what it changed."""
    return lambda edit: _register(edit, edit_model=edit, **needs)


def cures(
    runtime: str, what: str, when: Callable[[ir.Node], object] = bool
) -> Callable[[Rule], Rule]:
    """Record the silent fault that the rule below removes. `when` picks the nodes that have it."""

    def record(cure: Rule) -> Rule:
        _FAULTS.append(Fault(runtime, cure.operators, what, when, cure))
        return cure

    return record


def known_fault(
    runtime: str, operators: Sequence[str], what: str, when: Callable[[ir.Node], object] = bool
) -> None:
    """Record a silent fault that no rule removes."""
    _FAULTS.append(Fault(runtime, operators, what, when))


@functools.cache
def table() -> dict[str, Rule]:
    """Every rule in `rules/`, by name, in the order in which they are offered a node."""
    package = importlib.import_module("audionnx.tools.rewrite.rules")
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(found.name)

    def place(rule: Rule) -> tuple[bool, str]:
        return not rule.early, (rule.edit_model or rule.replace).__module__

    ours = [rule for rule in _RULES if place(rule)[1].startswith(package.__name__)]
    return {rule.name: rule for rule in sorted(ours, key=place)}


def rules_for(runtime: str, stage: Stage) -> list[Rule]:
    return [rule for rule in table().values() if family_of(runtime) in getattr(rule, stage)]


def faults_of(runtime: str) -> list[Fault]:
    table()
    return [fault for fault in _FAULTS if fault.runtime == family_of(runtime)]


def _register(function: Callable[..., Any], **fields: Any) -> Rule:
    summary = (function.__doc__ or "").partition("\n")[0]
    _RULES.append(Rule(function.__name__, summary, **fields))
    return _RULES[-1]
