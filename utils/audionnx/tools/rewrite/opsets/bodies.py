"""The nodes by which ONNX itself defines an operator."""

from typing import Any

import onnx
import onnx_ir as ir

from audionnx.core.nodes import bodies_of, inputs, is_used
from audionnx.graph.builder import Builder, Declined
from audionnx.tools.rewrite.opsets.spelling import schema_at
from audionnx.tools.rewrite.rule import Replacement


def function_nodes(op: Builder, node: ir.Node) -> Replacement:
    schema: Any = schema_at(node.op_type, op.opset)
    if not schema or not (schema.has_function or schema.has_context_dependent_function):
        return None
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max(number for number in versions if number <= op.opset)
    if schema.has_function:
        text = schema.get_function_with_opset_version(version)
    else:
        types = [ir.serde.serialize_value(v).type if v else onnx.TypeProto() for v in node.inputs]
        text = schema.get_context_dependent_function_with_opset_version(
            version,
            ir.serde.serialize_node(node).SerializeToString(),
            [kind.SerializeToString() for kind in types],
        )
    if not text:
        return None
    function = onnx.FunctionProto.FromString(text)
    del function.output[len(node.outputs) :]  # it lists optional outputs that it never makes
    body = ir.serde.deserialize_function(function)
    given = {
        name: ir.serde.deserialize_attribute(declared.default_value)
        for name, declared in schema.attributes.items()
        if declared.default_value.name
    } | dict(node.attributes)
    values = dict(zip(body.inputs, inputs(node, len(body.inputs)), strict=True))
    for inner in body:
        if bodies_of(inner):
            raise Declined("ONNX defines it by a loop")
        attributes = {
            name: given[str(found.ref_attr_name)].value if found.is_ref() else found
            for name, found in inner.attributes.items()
            if not found.is_ref() or found.ref_attr_name in given
        }
        operands = [value and values[value] for value in inner.inputs]
        new = ir.node(inner.op_type, operands, attributes, num_outputs=len(inner.outputs))
        values |= zip(inner.outputs, op.add(new), strict=True)
    ends = zip(node.outputs, body.outputs, strict=False)
    return {old: values[new] for old, new in ends if is_used(old)}
