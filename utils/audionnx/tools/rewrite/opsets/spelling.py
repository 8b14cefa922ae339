"""Write a node as an older opset does, by comparing ONNX's two definitions of its operator."""

import contextlib
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from audionnx.core.nodes import attribute, constant, inputs, is_used
from audionnx.graph.builder import Declined

# Inputs that had another name as attributes.
_ATTRIBUTE_NAMES = {"constant_value": "value", "K": "k"}
# What stood for these before they existed, where that is not their default.
_IMPLIED = {
    ("RoiAlign", "coordinate_transformation_mode"): "output_half_pixel",
    ("Resize", "coordinate_transformation_mode"): "asymmetric",
    ("Resize", "nearest_mode"): "floor",
}
# Each matters only with a type or a mode that the older operator refuses anyway.
_IRRELEVANT = {"saturate", "round_mode", "cubic_coeff_a", "extrapolation_value", "seed"}


def schema_at(name: str, opset: int) -> OpSchema | None:
    with contextlib.suppress(onnx.defs.SchemaError):
        return onnx.defs.get_schema(name, opset)
    return None


def respell(node: ir.Node, source: int, target: int) -> None:
    """Edit a standard node in place, or raise `Declined` with what the older opset lacks."""
    new = schema_at(node.op_type, source)
    is_upsample = node.op_type == "Resize" and target < 10
    old = schema_at("Upsample" if is_upsample else node.op_type, target)
    if new is None:
        raise Declined(f"ONNX defines no such operator at opset {source}")
    if old is None:
        first = next(n for n in range(target, source + 1) if schema_at(node.op_type, n))
        raise Declined(f"the operator first appears in opset {first}")
    if old.since_version != new.since_version:
        _special_cases(node, source, target)
        _move_attributes(node, new, old)
        _move_inputs(node, new, old)
    _check_types(node, old)
    node.op_type = old.name


def _special_cases(node: ir.Node, source: int, target: int) -> None:
    """Changes that the two definitions show only in their prose."""

    def crosses(opset: int) -> bool:
        return target < opset <= source

    match node.op_type:
        case "Constant" if "value" not in node.attributes:
            tensor = ir.convenience.get_const_tensor(node.outputs[0])
            node.attributes.clear()
            node.attributes["value"] = ir.AttrTensor("value", tensor)  # type: ignore[arg-type]
        case "QuantizeLinear" | "DequantizeLinear" if crosses(13):
            if (shape := inputs(node, 2)[1].shape) is None or any(n != 1 for n in shape):
                raise Declined("a scale for each channel needs opset 13")
            node.attributes.pop("axis", None)
        case "Dropout" if crosses(12) and any(map(is_used, node.outputs[1:])):
            raise Declined("its mask is undefined before opset 12")
        case "Gemm" if crosses(29):
            if (shape := inputs(node, 1)[0].shape) is None or len(shape) != 2:
                raise Declined("it takes only matrices before opset 29")
        case "Mod" if crosses(28) and not attribute(node, "fmod"):
            if (dtype := inputs(node, 1)[0].dtype) is None or not dtype.is_integer():
                raise Declined("floats need fmod=1 before opset 28")
        case "GridSample" if crosses(20):
            if (shape := inputs(node, 1)[0].shape) is None or len(shape) != 4:
                raise Declined("it takes only images before opset 20")
            mode = attribute(node, "mode", "linear")
            _set(node, "mode", {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode))
        case "ScatterElements" | "ScatterND" if crosses(18):
            if attribute(node, "reduction") in ("min", "max"):
                raise Declined("its reduction needs opset 18")
        case "Resize" if crosses(19) and "symmetric" in str(
            attribute(node, "coordinate_transformation_mode")
        ).split("_"):
            raise Declined("half_pixel_symmetric needs opset 19")
        case "Resize" if crosses(11):
            if attribute(node, "mode", "nearest") != "nearest":
                raise Declined("before opset 11, only nearest is defined exactly")
            scales = constant(inputs(node, 3)[2])
            if scales is None or not scales.size or (scales % 1).any():
                raise Declined("before opset 11, only constant whole scales are defined exactly")
        case "Resize" if crosses(13):  # roi and scales could not yet be left out
            for place in (place for place in (1, 2) if node.inputs[place] is None):
                empty = ir.node("Constant", [], {"value": ir.tensor(np.zeros(0, np.float32))})
                node.prepend(empty)
                node.replace_input_with(place, empty.outputs[0])


def _move_attributes(node: ir.Node, new: OpSchema, old: OpSchema) -> None:
    for name, declared in new.attributes.items():
        default = _default(declared)
        value = attribute(node, name, default)
        if name in old.attributes:
            if value is not None and default != _default(old.attributes[name]):
                _set(node, name, value)
            continue
        is_neutral = value is None or value == _IMPLIED.get((node.op_type, name), default)
        if name == "dilations":
            is_neutral = set(value or ()) <= {1}
        if name == "noop_with_empty_axes":
            is_neutral |= (axes := constant(inputs(node, 2)[1])) is not None and axes.size > 0
        if not (is_neutral or name in _IRRELEVANT or (name, value) == ("sorted", 0)):
            raise Declined(f"the older operator has no {name}={value}")
        node.attributes.pop(name, None)


def _move_inputs(node: ir.Node, new: OpSchema, old: OpSchema) -> None:
    """Many inputs began as attributes, and so must be constants."""
    kept = list(node.inputs)
    if node.op_type == "Resize" and len(old.inputs) < len(new.inputs):
        kept = kept[0:3:2]
    elif len(old.inputs) < len(new.inputs):
        kept = kept[: len(old.inputs)]
        for port, value in list(zip(new.inputs, node.inputs, strict=False))[len(kept) :]:
            if value is None:
                continue
            if (name := _ATTRIBUTE_NAMES.get(port.name, port.name)) not in old.attributes:
                raise Declined(f"the older operator has no input {port.name!r}")
            if (array := constant(value)) is None:
                raise Declined(
                    f"its input {port.name!r} is computed, and the older operator needs a "
                    "constant: fix the inputs with fix_inputs"
                )
            kind = old.attributes[name].type
            if array.size:
                content = array.ravel().tolist() if kind == OpSchema.AttrType.INTS else array.item()
                _set(node, name, float(content) if kind == OpSchema.AttrType.FLOAT else content)
    for place, value in enumerate(kept):
        node.replace_input_with(place, value)
    node.resize_inputs(len(kept))
    if any(map(is_used, node.outputs[old.max_output :])):
        raise Declined("the older operator has fewer outputs")


def _check_types(node: ir.Node, old: OpSchema) -> None:
    for values, ports in ((node.inputs, old.inputs), (node.outputs, old.outputs)):
        for place, value in enumerate(values if ports else ()):
            if value is None or value.dtype is None or not value.name:
                continue
            kind = f"tensor({value.dtype.name.lower()})"
            if not isinstance(value.type, ir.TensorType):
                kind = f"seq({kind})"
            port = ports[min(place, len(ports) - 1)]
            if kind not in port.types and not isinstance(value.type, ir.OptionalType):
                raise Declined(f"the older operator takes no {kind} as {port.name!r}")


def _default(declared: OpSchema.Attribute) -> Any:
    if not declared.default_value.name:
        return None
    value = onnx.helper.get_attribute_value(declared.default_value)
    return value.decode() if isinstance(value, bytes) else value


def _set(node: ir.Node, name: str, value: Any) -> None:
    node.attributes[name] = ir.convenience.convert_attribute(name, value)
