"""Changes to a model as a whole: its recorded shapes, the names of its axes, and folding."""

import itertools
import re
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from audionnx.core.model import copy_of, editable, quiet_libraries
from audionnx.core.nodes import RECURRENT, all_nodes, attribute, bodies, node_name, operator
from audionnx.core.signature import output_specs
from audionnx.graph.analysis import Analysis
from audionnx.graph.edit import forget_shapes
from audionnx.graph.facts import without_inner_shapes
from audionnx.graph.fold import fold
from audionnx.tools.rewrite.result import Applied, Blocker, Rewritten
from audionnx.tools.rewrite.sweep import apply_rules


def clear_shapes(model: onnx.ModelProto) -> Rewritten:
    """Drop recorded shapes, which tract enforces, and give every axis a name that it can parse."""
    cleared = apply_rules(model, []).model
    taken = {dim.dim_param for end in cleared.graph.input for dim in _dims(end)}
    renamed: dict[str, str] = {}
    for end in cleared.graph.input:
        for axis, dim in enumerate(_dims(end)):
            is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
            if is_fixed or re.fullmatch(r"[A-Za-z_]\w*", dim.dim_param, re.ASCII):
                continue
            old = dim.dim_param if dim.dim_param not in ("", "?") else f"{end.name} {axis}"
            plain = "n_" + re.sub(r"\W+", "_", old, flags=re.ASCII)
            while old not in renamed and plain in taken:
                plain += "_"
            dim.dim_param = renamed.setdefault(old, plain)
            taken.add(dim.dim_param)
    _forget_other_symbols(cleared)
    recorded = [v.name for body, _ in bodies(model) for v in body.value_info]
    ends = zip(model.graph.output, cleared.graph.output, strict=True)
    recorded += [old.name for old, new in ends if old != new]
    applied = [
        Applied("recorded_shapes", "Shapes recorded at export are dropped.", recorded),
        Applied("axis_names", "Axes get names that tract can parse.", list(renamed)),
    ]
    return Rewritten(cleared, [change for change in applied if change.nodes], [])


def join_axes(model: onnx.ModelProto) -> Rewritten:
    """Give one name to input axes that some node needs to be equal. tract will not assume it."""
    model, joined = copy_of(model), []
    dims = [dim for end in model.graph.input for dim in _dims(end) if dim.dim_param]
    while len(names := {dim.dim_param for dim in dims}) > 1:
        edited = editable(model)
        with quiet_libraries():
            Analysis(edited).infer_all()
        pairs = (tuple(map(str, pair)) for node in edited.graph for pair in _must_be_equal(node))
        pair = next((pair for pair in pairs if len(names.intersection(pair)) == 2), None)
        if pair is None:
            break
        joined.append(pair[1])
        for dim in dims:
            dim.dim_param = pair[0] if dim.dim_param == pair[1] else dim.dim_param
    _forget_other_symbols(model)
    summary = "Axes that must be equal get one name."
    return Rewritten(model, [Applied("equal_axes", summary, joined)] if joined else [], [])


def fold_constants(model: onnx.ModelProto) -> Rewritten:
    """Fold what the declared shapes decide, and say what each If that is left depends on."""
    edited = editable(model)
    forget_shapes(edited)
    for branch in edited.graph.all_nodes():
        if operator(branch) == "If":  # folding would make up a name that the original lacks
            branch.name = node_name(branch)
    fold(edited)
    undecided = [node for node in edited.graph.all_nodes() if operator(node) == "If"]
    blockers = [Blocker(node_name(node), "If", _advice(node)) for node in undecided]
    folded = without_inner_shapes(edited, output_specs(model))
    left = {name for node in all_nodes(folded) for name in (node.name, *node.output)}
    left_ifs = {blocker.node for blocker in blockers}
    ifs, others = [], []
    for node in all_nodes(model):
        if operator(node) == "If" and node_name(node) not in left_ifs:
            ifs.append(node_name(node))
        elif operator(node) not in ("Constant", "Identity") and node_name(node) not in left:
            others.append(node_name(node))
    applied = [
        Applied("decided_ifs", "A decided If is folded away.", ifs),
        Applied("constants", "What no input can change is worked out.", [] if ifs else others),
    ]
    return Rewritten(folded, [change for change in applied if change.nodes], blockers)


def _advice(branch: ir.Node) -> str:
    """Name the inputs that the condition is computed from, and not those that the branches read."""
    needs: dict[str, str] = {}
    pending, seen = [(branch.inputs[0], "value")], set()
    while pending:
        value, part = entry = pending.pop()
        if value is None or entry in seen:
            continue
        seen.add(entry)
        if (node := value.producer()) is not None:
            part = "shape" if operator(node) in ("Shape", "Size") else part
            inside = ir.traversal.RecursiveGraphIterator([node])  # type: ignore[arg-type]
            pending += [(source, part) for inner in inside for source in inner.inputs]
        elif value.is_graph_input() and needs.get(str(value.name)) != "value":
            needs[str(value.name)] = part
    listed = " and ".join(f"the {part} of {name!r}" for name, part in sorted(needs.items()))
    return (
        f"its condition depends on {listed or 'what the model computes'}. If you know that, give "
        "it to fix_inputs(model, shapes, values) and rewrite the result, or use repair"
    )


def _must_be_equal(node: ir.Node) -> Iterator[tuple[object, object]]:
    shapes = [list(value.shape or ()) if value else [] for value in node.inputs]
    if operator(node) == "Concat" and shapes[0]:
        joined = attribute(node, "axis") % len(shapes[0])
        for one, other in itertools.pairwise(shapes):
            yield from (pair for i, pair in enumerate(zip(one, other, strict=False)) if i != joined)
    elif operator(node) in RECURRENT and shapes[0]:
        batch = 1 - attribute(node, "layout", 0)
        yield from ((shapes[0][batch], state[batch]) for state in shapes[5:7] if state)
        yield from ((shapes[0][batch], lengths[0]) for lengths in shapes[4:5] if lengths)
    elif operator(node) == "MatMul" and all(shapes):
        yield shapes[0][-1], shapes[1][-2:][0]


def _forget_other_symbols(model: onnx.ModelProto) -> None:
    """An output may use only the names that the inputs give."""
    names = {dim.dim_param for end in model.graph.input for dim in _dims(end)}
    for dim in (dim for end in model.graph.output for dim in _dims(end)):
        if dim.dim_value < 0 or (dim.dim_param and dim.dim_param not in names):
            dim.Clear()


def _dims(value: onnx.ValueInfoProto) -> list[onnx.TensorShapeProto.Dimension]:
    return list(value.type.tensor_type.shape.dim)
