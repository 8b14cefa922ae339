"""One NumPy constant can turn part of a model to float64, for which kernels are scarce."""

import functools

import onnx_ir as ir

from audionnx.rewrite.analysis import subgraphs
from audionnx.rewrite.builder import FLOAT, Builder
from audionnx.rewrite.rule import Replacement, rule

DOUBLE = ir.DataType.DOUBLE


@rule()
def float64(op: Builder, node: ir.Node) -> Replacement:
    """An operator with no float64 kernel computes in float32."""
    if node.domain or subgraphs(node) or all(not v or v.dtype != DOUBLE for v in node.inputs):
        return None
    if not _lacks_kernel(node.op_type, op.analysis.opset):
        return None
    results = op.copy(
        node, [op.cast(v, FLOAT) if v and v.dtype == DOUBLE else v for v in node.inputs]
    )
    return [
        op.Cast(new, to=int(DOUBLE)) if new.dtype == FLOAT and old.dtype != FLOAT else new
        for old, new in zip(node.outputs, results, strict=True)
    ]


@functools.cache
def _lacks_kernel(operator: str, opset: int) -> bool:
    """Ask the installed ONNX Runtime, whose list of kernels grows with each release."""
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    types = {
        name
        for kernel in get_all_opkernel_def()
        if (kernel.op_name, kernel.domain, kernel.provider)
        == (operator, "", "CPUExecutionProvider")
        and kernel.version_range[0] <= opset <= kernel.version_range[1]
        for names in kernel.type_constraints.values()
        for name in names
    }
    return "tensor(float)" in types and "tensor(double)" not in types
