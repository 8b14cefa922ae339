"""Offer each node of a model to the rules, and find the nodes with a known fault."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from audionnx.core.errors import InputError
from audionnx.core.model import ModelLike, as_model, copy_of, editable, quiet_libraries
from audionnx.core.nodes import all_nodes, bodies_of, is_used, node_name, operator
from audionnx.graph.analysis import Analysis
from audionnx.graph.builder import Builder, Declined
from audionnx.graph.edit import detach, forget_shapes, inlined, remove_unused, serialised
from audionnx.tools.rewrite.result import Applied, Blocker, Rewritten
from audionnx.tools.rewrite.rule import Fault, Rule, faults_of, table

MADE = "/rewritten_"  # in a new node's name, after that of the user's node


def apply_rules(model: ModelLike, rules: str | Sequence[str | Rule]) -> Rewritten:
    """A copy of a model with these rules applied, unchecked. docs/rewrites.md lists them.

    Nothing is run. `.remaining` says why a rule passed over a node. The copy records no shapes
    but those of its inputs and outputs.

    Args:
        model: A path or an `onnx.ModelProto`.
        rules: The name of a rule, or a list of names.

    Example:
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[1, 8, 1] x) => (float[1, 8, 2] y) { y = DFT(x) }")
        >>> "DFT" in ax.describe(ax.apply_rules(model, "dft").model).operators
        False
    """
    chosen = [_by_name(rule) for rule in ([rules] if isinstance(rules, str) else rules)]
    original, applied = as_model(model), []
    for rule in chosen:
        if rule.edit_model and (places := rule.edit_model(changed := copy_of(original))):
            original = changed
            applied.append(Applied(rule.name, rule.summary, places))

    if chosen and all(rule.edit_model for rule in chosen):
        return Rewritten(original if applied else copy_of(original), applied, [])
    edited = editable(original)
    with quiet_libraries():
        if edited.functions:
            passes.InlinePass()(edited)
        passes.TopologicalSortPass()(edited)
        remove_unused(edited.graph)
        sweep = _Sweep(edited, chosen)
        sweep.visit(edited.graph)
        remove_unused(edited.graph)
        proto = _serialise(edited, original)
    alive = set(edited.graph.all_nodes())
    applied += [Applied(rule.name, rule.summary, nodes) for rule, nodes in sweep.applied.items()]
    blockers = [blocker for node, blocker in sweep.declined.items() if node in alive]
    return Rewritten(proto, applied, blockers)


def _by_name(rule: str | Rule) -> Rule:
    if isinstance(rule, Rule):
        return rule
    if rule not in table():
        raise InputError(f"There is no rule {rule!r}. Choose from: {', '.join(sorted(table()))}.")
    return table()[rule]


class _Sweep:
    """One pass from the inputs to the outputs. New nodes are visited next, so rules compose."""

    def __init__(self, model: ir.Model, rules: Sequence[Rule]) -> None:
        self.rules, self.analysis = rules, Analysis(model, symbolic=bool(rules))
        self.applied: dict[Rule, list[str]] = defaultdict(list)
        self.declined: dict[ir.Node, Blocker] = {}
        self.names = _unused_names(model)
        self._authors: dict[ir.Node, tuple[Rule, ...]] = {}

    def visit(self, graph: ir.Graph) -> None:
        for node in graph:
            if operator(node) != "If":  # its branches are inferred as they are visited
                self.analysis.enter(node)
            for body in bodies_of(node):
                self.visit(body)
            self.analysis.infer(node)
            if any(map(is_used, node.outputs)):
                for rule in self.rules:
                    if self._offer(node, graph, rule):
                        break

    def _offer(self, node: ir.Node, graph: ir.Graph, rule: Rule) -> bool:
        if rule.operators and operator(node) not in rule.operators:
            return False
        if rule in self._authors.get(node, ()):  # or a rule could feed on its own work for ever
            return False
        op, new, name = (
            Builder(self.analysis.opset, self.names, self.analysis),
            None,
            node_name(node),
        )
        try:
            new = rule.replace(op, node)
        except Exception as error:  # an odd graph is a blocker to report, never a crash
            reason = str(error) if isinstance(error, Declined) else f"it failed with {error!r}"
            earlier = f"{self.declined[node].reason}; " if node in self.declined else ""
            self.declined[node] = Blocker(name, operator(node), f"{earlier}{rule.name}: {reason}")
        if new is None:
            for unwanted in op.nodes:
                detach(unwanted)
            return False
        if not isinstance(new, dict):
            new = dict(zip(node.outputs, [new] if isinstance(new, ir.Value) else new, strict=False))
        for old, value in new.items():
            _substitute(op, old, value)
        handed_on = [body for made in op.nodes for body in bodies_of(made)]
        for key, setting in list(node.attributes.items()):
            if any(setting.value is body for body in handed_on):
                del node.attributes[key]  # or removing the old node would gut the new one
        for made in op.nodes:  # it may be a blocker in its turn, and the user must find where
            made.name = f"{name.partition(MADE)[0]}/{made.name}"
        graph.insert_after(node, op.nodes)
        self._authors |= dict.fromkeys(op.nodes, (*self._authors.get(node, ()), rule))
        self.applied[rule].append(name)
        self.declined.pop(node, None)
        return True


def _substitute(op: Builder, old: ir.Value, new: ir.Value) -> None:
    """Put `new` in the place of `old`, under its name, so that the user can still find it."""
    if new.producer() not in op.nodes or new.uses() or new.is_graph_output():
        new = op.Identity(new)
    new.name, old.name = old.name, new.name
    new.type = new.type or old.type
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def _unused_names(model: ir.Model) -> Iterator[str]:
    names = [
        f"{getattr(item, 'name', '')} "
        for graph in model.graphs()
        for node in graph
        for item in (node, *node.outputs, *node.inputs)
    ]
    taken = re.findall(r"rewritten_(\d{1,9})", "".join(names))
    return (f"rewritten_{i}" for i in itertools.count(max(map(int, taken), default=0) + 1))


def _serialise(model: ir.Model, original: onnx.ModelProto) -> onnx.ModelProto:
    """Inputs stay as declared. An output keeps the declared sizes that inference confirms."""
    inferred = [value.shape for value in model.graph.outputs]
    for body in itertools.islice(model.graphs(), 1, None):
        for value in (value for value in body.inputs if value.shape is not None):
            value.shape = ir.Shape(n if isinstance(n, int) else None for n in value.shape or ())
    forget_shapes(model)
    in_use = {"", *(node.domain for node in model.graph.all_nodes())}
    for domain in {node.domain for node in all_nodes(original)} - in_use:
        model.opset_imports.pop(domain, None)
    proto = serialised(model)
    proto.graph.ClearField("value_info")
    declared: Mapping[str, onnx.ValueInfoProto] = {v.name: v for v in original.graph.input}
    for end in proto.graph.input:
        end.CopyFrom(declared[end.name])
    for end, old, shape in zip(proto.graph.output, original.graph.output, inferred, strict=True):
        end.CopyFrom(old)
        dims = end.type.tensor_type.shape.dim
        for axis, dim in enumerate(dims):
            size = dim.dim_value if dim.HasField("dim_value") else dim.dim_param
            if shape is None or len(shape) != len(dims) or shape[axis] != size:
                dim.Clear()
    return proto


def faults_in(model: onnx.ModelProto, runtime: str) -> list[tuple[Fault, Blocker]]:
    """Each node that `runtime` is known to get wrong."""
    present = set(map(operator, all_nodes(model)))
    known = [fault for fault in faults_of(runtime) if present.intersection(fault.operators)]
    found = []
    for node in with_types(model).graph.all_nodes() if known else ():
        for fault in known:
            if operator(node) in fault.operators and fault.when(node):
                reason = f"{runtime} {fault.what}, with no error"
                found.append(
                    (fault, Blocker(node_name(node).partition(MADE)[0], operator(node), reason))
                )
    return found


def with_types(model: onnx.ModelProto) -> ir.Model:
    edited = editable(inlined(model))
    with quiet_libraries():
        edited.graph.sort()
        Analysis(edited, symbolic=False).infer_all()
    return edited
