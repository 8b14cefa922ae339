"""Changes to a model as a whole: its recorded shapes, and the Ifs that those decide."""

import re

import onnx

from audionnx.graph.edit import editable, forget_shapes
from audionnx.graph.facts import fold, without_inner_shapes
from audionnx.graph.signature import input_specs, output_specs
from audionnx.graph.walk import all_nodes, bodies
from audionnx.rewrite.result import Applied, Blocker, Rewritten
from audionnx.rewrite.rule import apply_rules


def clear_shapes(model: onnx.ModelProto) -> Rewritten:
    """Drop recorded shapes, which tract enforces, and rename the axes that it cannot parse."""
    cleared = apply_rules(model, []).model
    dims = [dim for end in (*cleared.graph.input, *cleared.graph.output) for dim in _dims(end)]
    taken, renamed = {dim.dim_param for dim in dims}, dict[str, str]()
    for dim in dims:
        name = dim.dim_param
        if dim.dim_value < 0 or name == "?":
            dim.Clear()
        elif name and not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            plain = "n_" + re.sub(r"\W+", "_", name, flags=re.ASCII)
            while name not in renamed and plain in taken:
                plain += "_"
            dim.dim_param = renamed.setdefault(name, plain)
            taken.add(dim.dim_param)
    recorded = [v.name for body, _ in bodies(model) for v in body.value_info]
    ends = zip(model.graph.output, cleared.graph.output, strict=True)
    recorded += [old.name for old, new in ends if old != new]
    applied = [
        Applied("recorded_shapes", "Shapes recorded at export are dropped.", recorded),
        Applied("axis_names", "Axes get names that tract can parse.", list(renamed)),
    ]
    return Rewritten(cleared, [change for change in applied if change.nodes], [])


def fold_ifs(model: onnx.ModelProto) -> Rewritten:
    """Fold each If that the declared shapes decide, and advise on the others."""
    applied = []
    if before := _ifs(model):
        edited = editable(model)
        forget_shapes(edited)
        try:
            fold(edited)
            folded = without_inner_shapes(edited, output_specs(model))
        except Exception:  # onnxscript raises on some valid graphs; the advice below still holds
            folded = model
        if len(after := _ifs(folded)) < len(before):
            gone = [name for name in before if name not in after]
            model, applied = folded, [Applied("decided_ifs", "A decided If is folded away.", gone)]
    inputs = ", ".join(map(repr, input_specs(model)))
    advice = (
        f"its condition is open until the model runs. If it follows from the shapes or values of "
        f"the inputs ({inputs}), give those to fix_inputs(model, shapes, values) and rewrite that"
    )
    return Rewritten(model, applied, [Blocker(name, "If", advice) for name in _ifs(model)])


def _ifs(model: onnx.ModelProto) -> list[str]:
    return [node.name or node.output[0] for node in all_nodes(model) if node.op_type == "If"]


def _dims(value: onnx.ValueInfoProto) -> list[onnx.TensorShapeProto.Dimension]:
    return list(value.type.tensor_type.shape.dim)
