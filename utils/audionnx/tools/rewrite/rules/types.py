"""Rules for element types that a runtime lacks or mishandles."""

import functools

import onnx
import onnx_ir as ir

from audionnx.core.nodes import bodies_of, inputs, made_by, operator
from audionnx.graph.builder import FLOAT, INT32, INT64, Builder
from audionnx.graph.sizes import Axis, leaves
from audionnx.tools.rewrite.rule import EVERY, OPENVINO, ORT, TRACT, Replacement, rule


@rule(first=EVERY, early=True)
def index_types(op: Builder, node: ir.Node) -> Replacement:
    """int32 indices and shapes become int64 where the standard requires it.

    Exporters sometimes write int32 where the standard allows only int64.

        before: ScatterND(x, int32, y)
        after:  ScatterND(x, Cast<int64>(int32), y)
    """
    narrow = [i for i, value in enumerate(node.inputs) if value and value.dtype == INT32]
    if not narrow or node.domain or not onnx.defs.has(node.op_type, op.opset):
        return None
    formal = onnx.defs.get_schema(node.op_type, op.opset).inputs
    # Inputs that share a type parameter, as a Slice's do, must all be wide if one is.
    bound = [formal[min(i, len(formal) - 1)] for i in range(len(node.inputs))]
    wide = {
        port.type_str for port, v in zip(bound, node.inputs, strict=True) if v and v.dtype == INT64
    }
    wrong = [i for i in narrow if bound[i].types == {"tensor(int64)"} or bound[i].type_str in wide]
    given = inputs(node, len(node.inputs))
    if not wrong:
        return None
    return op.copy(node, [op.cast(v, INT64) if i in wrong else v for i, v in enumerate(given)])


DOUBLE = ir.DataType.DOUBLE


@rule(first=[ORT], later=[TRACT])
def float64(op: Builder, node: ir.Node) -> Replacement:
    """An operator with no float64 kernel computes in float32.

    One NumPy constant can turn part of a model to float64, for which kernels are scarce.

        before: Atan(double)
        after:  Cast<double>(Atan(Cast<float>(double)))
    """
    if node.domain or bodies_of(node) or all(not v or v.dtype != DOUBLE for v in node.inputs):
        return None
    if not _lacks_kernel(node.op_type, op.opset):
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


@rule("Pow", first=[TRACT])
def mixed_power(op: Builder, node: ir.Node) -> Replacement:
    """An exponent takes the type of its base.

    tract aborts on a Pow whose base is a float and whose exponent is an integer.

        before: Pow(float, int64)
        after:  Pow(float, Cast<float>(int64))
    """
    base, exponent = inputs(node, 2)
    if base.dtype is None or exponent.dtype in (None, base.dtype) or base.dtype.is_integer():
        return None
    return op.Pow(base, op.cast(exponent, base.dtype))


@rule("CumSum", "Add", "Sub", "Mul", later=[TRACT])
def integer_data(op: Builder, node: ir.Node) -> Replacement:
    """Running sums of int64, and lengths mixed with data, are kept from tract's symbols.

    tract holds int64 as symbolic sizes, which do not mix with data.

        before: CumSum(int64)
        after:  Cast<int64>(CumSum(Cast<double>(int64)))
    """
    first, second = inputs(node, 2)
    if first.dtype != INT64:
        return None
    if node.op_type == "CumSum":
        return op.cast(op.copy(node, [op.cast(first, ir.DataType.DOUBLE), second])[0], INT64)
    for length, data in ((first, second), (second, first)):
        if _is_length(op, length) and data.shape and op.analysis.sizes(data) is None:
            number = op.cast(op.cast(length, INT32), INT64)
            return op.copy(node, [number if value is length else value for value in node.inputs])
    return None


def _is_length(op: Builder, value: ir.Value) -> bool:
    sizes, source = op.analysis.sizes(value), value.producer()
    if sizes is None or (
        source and operator(source) == "Cast" and inputs(source, 1)[0].dtype == INT32
    ):
        return False
    return any(isinstance(leaf, Axis) for size in sizes.flat for leaf in leaves(size))


@rule(later=[TRACT])
def integer_outputs(op: Builder, node: ir.Node) -> Replacement:
    """An int64 output leaves tract as plain numbers.

    tract turns int64 into symbolic sizes, and cannot hand those back to its caller.

        before: y = Shape(x)
        after:  y = CastLike(Shape(x), int64)
    """
    ends = [v for v in node.outputs if v in op.analysis.model.graph.outputs and v.dtype == INT64]
    if len(node.outputs) > 1 or not ends or made_by(ends[0], "CastLike"):
        return None
    op.require_opset(15)
    return op.CastLike(op.copy(node, node.inputs)[0], 0)  # a Cast would give symbols again


@rule("RandomNormalLike", "RandomUniformLike", first=[TRACT])
def random_like(op: Builder, node: ir.Node) -> Replacement:
    """A Random...Like node gets a name that tract recognises.

    tract tells RandomNormalLike from RandomNormal by the end of the node's name.

        before: [noise] RandomNormalLike(x)
        after:  [noise_RandomNormalLike] RandomNormalLike(x)
    """
    if (node.name or "").endswith("Like"):
        return None
    outputs = op.copy(node, node.inputs)
    op.nodes[-1].name = f"{op.nodes[-1].name}_{node.op_type}"
    return outputs


@rule("Where", first=[ORT], later=[TRACT, OPENVINO])
def boolean_where(op: Builder, node: ir.Node) -> Replacement:
    """A Where that chooses between booleans, which ONNX Runtime lacks, becomes And and Or.

    before: Where(c, a, b)
    after:  Or(And(c, a), And(Not(c), b))
    """
    condition, a, b = inputs(node, 3)
    if ir.DataType.BOOL not in (a.dtype, b.dtype):
        return None
    return op.Or(op.And(condition, a), op.And(op.Not(condition), b))
