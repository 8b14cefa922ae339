"""Rules for element types that a runtime lacks or mishandles."""

import functools

import onnx
import onnx_ir as ir

from audionnx.core.model import editable
from audionnx.core.nodes import bodies_of, constant, inputs, made_by, node_name, operator
from audionnx.graph.builder import FLOAT, INT32, INT64, Builder, Declined
from audionnx.graph.edit import serialised
from audionnx.graph.sizes import Axis, leaves
from audionnx.tools.rewrite.rule import EVERY, OPENVINO, ORT, TRACT, Replacement, model_rule, rule

DOUBLE, FLOAT16 = ir.DataType.DOUBLE, ir.DataType.FLOAT16


@rule(first=EVERY, early=True)
def index_types(op: Builder, node: ir.Node) -> Replacement:
    """int32 indices and shapes become int64 where the standard requires it.

    Exporters sometimes write int32 where the standard allows only int64.

        before: ScatterND(x, int32, y)
        after:  ScatterND(x, Cast<int64>(int32), y)
    """
    given = inputs(node, len(node.inputs))
    if not any(value and value.dtype == INT32 for value in given):
        return None
    wrong: set[int] = set()
    for allowed, slots in _type_groups(node, op.opset):
        if allowed == {"tensor(int64)"} or INT64 in [given[slot].dtype for slot in slots]:
            wrong.update(slot for slot in slots if given[slot].dtype == INT32)
    if not wrong:
        return None
    return op.copy(node, [op.cast(v, INT64) if i in wrong else v for i, v in enumerate(given)])


def _type_groups(node: ir.Node, opset: int) -> list[tuple[set[str], list[int]]]:
    """The positions of inputs that must share one type, each group with the types allowed."""
    if node.domain or not onnx.defs.has(node.op_type, opset):
        return []
    formal = onnx.defs.get_schema(node.op_type, opset).inputs
    groups: dict[str, tuple[set[str], list[int]]] = {}
    for slot, value in enumerate(node.inputs):
        port = formal[min(slot, len(formal) - 1)]
        if value is not None and port.is_homogeneous:  # a Scan's inputs may be of any types
            groups.setdefault(port.type_str, (port.types, []))[1].append(slot)
    return list(groups.values())


@rule(first=EVERY, early=True)
def mixed_types(op: Builder, node: ir.Node) -> Replacement:
    """An input of another float type than its partner gets a Cast.

    ONNX never converts a type by itself. NumPy leaves constants in float64, and converters to
    float16 miss a node now and then.

        before: Sub(float, double constant)
        after:  Sub(float, Cast<float>(double constant))
    """
    given = inputs(node, len(node.inputs))
    if len({value.dtype for value in given if value}) < 2:
        return None
    for _, slots in _type_groups(node, op.opset):
        values = [given[slot] for slot in slots]
        floats = [value for value in values if value.dtype and value.dtype.is_floating_point()]
        if not floats or len({value.dtype for value in values} - {None}) == 1:
            continue
        # What is computed decides over what is stored, and the type of the outputs over another.
        ends = {value.dtype for value in op.analysis.model.graph.outputs}
        dtype = max(floats, key=lambda value: (constant(value) is None, value.dtype in ends)).dtype
        if any(value not in floats and constant(value) is None for value in values):
            raise Declined("it mixes computed integers with floats")
        for slot in slots:
            given[slot] = op.cast(given[slot], dtype)
    return op.copy(node, given) if op.nodes else None


@model_rule(last=EVERY)
def float16_to_float32(model: onnx.ModelProto) -> list[str]:
    """A float16 model computes in float32. Its inputs and outputs keep their types.

    ONNX Runtime quietly does that on a CPU, which hides an overflow that tract then meets.
    """
    edited = editable(model)
    changed = []
    for node in edited.graph.all_nodes():
        for name, setting in list(node.attributes.items()):
            if name in ("to", "dtype") and setting.value == FLOAT16:
                node.attributes[name] = ir.AttrInt64(name, FLOAT)
            elif setting.type == ir.AttributeType.TENSOR and setting.value.dtype == FLOAT16:
                node.attributes[name] = ir.AttrTensor(name, _widened(setting.value))
            else:
                continue
            changed.append(node_name(node))
    ends = [
        value for value in (*edited.graph.inputs, *edited.graph.outputs) if value.dtype == FLOAT16
    ]
    ends = [value for value in ends if not value.is_initializer()]
    for graph in edited.graphs():
        made = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *made):
            if value.const_value is not None and value.const_value.dtype == FLOAT16:
                value.const_value, value.dtype = _widened(value.const_value), FLOAT
                changed.append(str(value.name))
            elif value.dtype == FLOAT16:
                value.dtype = FLOAT
    for end in ends:
        _keep_as_float16(edited.graph, end)
    edited.graph.sort()
    model.CopyFrom(serialised(edited))
    return changed + [str(end.name) for end in ends]


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype("float32"), name=tensor.name)


def _keep_as_float16(graph: ir.Graph, wide: ir.Value) -> None:
    """Put a Cast between a widened input or output and the caller."""
    narrow = ir.Value(name=wide.name, type=ir.TensorType(FLOAT16), shape=wide.shape)
    wide.name = f"{wide.name}/float32"
    if wide.is_graph_input():
        graph.inputs[graph.inputs.index(wide)] = narrow
        graph.append(ir.node("Cast", [narrow], {"to": FLOAT}, outputs=[wide]))
    else:
        graph.outputs[graph.outputs.index(wide)] = narrow
        graph.append(ir.node("Cast", [wide], {"to": FLOAT16}, outputs=[narrow]))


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
