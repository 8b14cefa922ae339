"""Tell a model what you know about its inputs, and fold what follows. See notebook 04."""

import hashlib
import json
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from audionnx.core.errors import InputError
from audionnx.core.inputs import is_rate
from audionnx.core.marks import mark_rate, mark_source
from audionnx.core.model import ModelLike, as_model, editable
from audionnx.core.nodes import POOLS, RECURRENT, attribute, constant, node_name, operator
from audionnx.core.report import shape_text
from audionnx.core.signature import (
    Dimension,
    Feeds,
    TensorSpec,
    check_names,
    input_specs,
    output_specs,
)
from audionnx.graph.edit import forget_shapes, serialised
from audionnx.graph.fold import fold
from audionnx.graph.window import windows_of

Shapes = Mapping[str, Sequence[Dimension]]


def fix_inputs(
    model: ModelLike, shapes: Shapes | None = None, values: Feeds | None = None
) -> onnx.ModelProto:
    """A copy of a model with facts applied, and every branch that they decide folded away.

    Args:
        model: A path or an `onnx.ModelProto`.
        shapes: Sizes by input name. An int fixes an axis, a string keeps it dynamic under that
            name, and None leaves it as declared. Fixing a named axis fixes it in every input.
        values: Inputs to turn into constants, so that they are no longer fed.

    Example:
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[N] x) => (float[N] y) { [minus] y = Neg(x) }")
        >>> ax.describe(ax.fix_inputs(model, {"x": [512]})).outputs[0].shape
        (512,)
    """
    original = as_model(model)
    specs = input_specs(original, optional=True)
    if not all(isinstance(facts, Mapping | None) for facts in (shapes, values)):
        raise InputError(f"shapes and values must be dicts by input name: {list(specs)}.")
    shapes, values = dict(shapes or {}), dict(values or {})
    check_names([*shapes, *values], specs)
    for name in [*shapes, *values]:
        if specs[name].kind != "tensor":
            problem = f"Input {name!r} is a {specs[name].kind}, and only a tensor can be fixed."
            raise InputError(problem, name, advice="Leave it out, and feed it on each call.")
    constants = {name: specs[name].accept(value) for name, value in values.items()}
    for name in shapes.keys() & constants.keys():
        _with_shape(specs[name], shapes[name]).check_shape(constants[name].shape)
    known = _known_shapes(specs, shapes | {name: v.shape for name, v in constants.items()})

    edited = editable(original)
    edited.ir_version = max(edited.ir_version, 4)  # before 4, each weight must be an input too
    for value in list(edited.graph.inputs):
        if value.name in constants:
            value.const_value = ir.tensor(constants[value.name].copy(), name=value.name)
            edited.graph.register_initializer(value)
        if value.is_initializer() and value.name not in shapes.keys() - constants.keys():
            edited.graph.inputs.remove(value)
        elif value.name in known:
            value.shape = ir.Shape(known[value.name])
    forget_shapes(edited)
    fold(edited)
    # A conflict that the model has without the facts is not theirs.
    if (conflict := _impossible_shape(edited)) and not _impossible_shape(_refolded(original)):
        facts = [f"{name!r} of shape {shape_text(shape)}" for name, shape in shapes.items()]
        facts += [f"{name!r} = {value}" for name, value in constants.items() if value.size == 1]
        raise InputError(
            f"The model cannot work with {', '.join(facts)}: {conflict}. "
            "Give the shapes and values that its authors' own code feeds it, or ask diagnose why.",
            next(iter(shapes | values)),
        )
    fixed = without_inner_shapes(edited, output_specs(original))
    bound = {
        name: hashlib.sha256(repr(v.tolist()).encode()).hexdigest() for name, v in constants.items()
    }
    for name in (name for name, value in constants.items() if is_rate(name, value)):
        mark_rate(fixed, int(constants[name].item()))
    mark_source(fixed, original, json.dumps(["fix_inputs", known, bound], sort_keys=True))
    return fixed


def without_inner_shapes(model: ir.Model, declared: Mapping[str, TensorSpec]) -> onnx.ModelProto:
    """Serialise with shapes on the inputs and outputs only, using only the inputs' symbols."""
    symbols = {str(size) for value in model.graph.inputs for size in value.shape or ()}
    outputs = {}
    for value in model.graph.outputs:
        sizes = value.shape
        if sizes is None and (spec := declared.get(str(value.name))) and spec.shape is not None:
            sizes = ir.Shape([None] * len(spec.shape))
        if sizes is not None:
            outputs[value] = [s if isinstance(s, int) or str(s) in symbols else None for s in sizes]
    forget_shapes(model)
    for value, kept in outputs.items():
        value.shape = ir.Shape(kept)
    proto = serialised(model)
    proto.graph.ClearField("value_info")
    return proto


def _refolded(model: onnx.ModelProto) -> ir.Model:
    copy = editable(model)
    forget_shapes(copy)
    fold(copy)
    return copy


def _with_shape(spec: TensorSpec, shape: Sequence[Dimension]) -> TensorSpec:
    def is_valid(size: object) -> bool:
        if isinstance(size, str):
            return re.fullmatch(r"[A-Za-z_]\w*", size, re.ASCII) is not None  # tract parses them
        return size is None or (isinstance(size, numbers.Integral) and int(size) >= 0)

    if isinstance(shape, str) or not hasattr(shape, "__len__") or not all(map(is_valid, shape)):
        raise InputError(
            f"Input {spec.name!r} cannot have the shape {shape!r}. Expected a list like "
            f"{shape_text(spec.shape)}, of sizes, plain names such as 'batch', or None.",
            spec.name,
        )
    sizes = [size if size is None or isinstance(size, str) else int(size) for size in shape]
    if spec.shape is not None and len(sizes) == len(spec.shape):
        sizes = [old if new is None else new for old, new in zip(spec.shape, sizes, strict=True)]
    spec.check_shape(sizes)
    return TensorSpec(spec.name, spec.dtype, tuple(sizes))


def _known_shapes(specs: Mapping[str, TensorSpec], shapes: Shapes) -> dict[str, list[Dimension]]:
    """Each input's shape once the given ones are applied and their symbols substituted."""
    given = {name: _with_shape(specs[name], shape).shape for name, shape in shapes.items()}
    meanings: dict[Dimension, tuple[Dimension, str]] = {}
    for name, shape in given.items():
        for old, new in zip(specs[name].shape or (), shape or (), strict=False):
            if isinstance(old, str) and old.isidentifier() and new != old:
                earlier, other = meanings.setdefault(old, (new, name))
                if earlier != new:
                    raise InputError(
                        f"Input {name!r} sets the axis {old!r} to {new}, but input {other!r} "
                        f"sets it to {earlier}. The model declares them equal: use one size.",
                        name,
                    )
    return {
        name: [meanings[size][0] if size in meanings else size for size in shape]
        for name, spec in specs.items()
        if (shape := given.get(name, spec.shape)) is not None
    }


def _impossible_shape(model: ir.Model) -> str | None:
    """Why no runtime could run the folded graph, if its shapes show that."""
    for node in model.graph:
        if problem := _misfit(node):
            return f"{problem} at the {node.op_type} node {node_name(node)!r}"
    if any(operator(node) in POOLS and attribute(node, "ceil_mode") for node in model.graph):
        return None  # before opset 22, ONNX's inference counts a window that every runtime drops
    try:
        onnx.shape_inference.infer_shapes(serialised(model), strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        return re.sub(r"\[\w+Error\] |Inference error\(s\): ", "", str(error).splitlines()[0])
    return None


def _misfit(node: ir.Node) -> str | None:
    """The contradictions that ONNX's own shape inference lets through."""
    shapes: list[list[Any]] = [
        list(v.shape) if v is not None and v.shape else [] for v in node.inputs
    ]
    if operator(node) == "Conv" and all(isinstance(taps, int) for taps in shapes[1][2:]):
        for size, window in zip(shapes[0][2:], windows_of(node, shapes[1][2:]), strict=False):
            if isinstance(size, int) and size < window.least_length and not window.is_same:
                return f"it is too short, with {size} steps where {window.least_length} are needed"
    if operator(node) == "Reshape" and (target := constant(node.inputs[1])) is not None:
        asked, given = target.tolist(), shapes[0]
        is_known = given and all(isinstance(size, int) and size > 0 for size in [*given, *asked])
        if is_known and np.prod(np.array(given)) != np.prod(asked):
            return f"{shape_text(given)} cannot take the shape {shape_text(asked)}"
    if operator(node) in RECURRENT:
        axis = 1 - node.attributes.get_int("layout", 0)
        batches = [shape[axis] for shape in [shapes[0], *shapes[5:7]] if len(shape) == 3]
        if len({size for size in batches if isinstance(size, int)}) > 1:
            return "the input and the state have different batch sizes"
    return None
