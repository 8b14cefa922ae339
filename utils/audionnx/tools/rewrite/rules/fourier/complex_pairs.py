"""tf2onnx's leftover complex tensors become pairs of real ones. See notebook 15.

Each operator with a complex result is replaced by `Complex(real, imaginary)`, TensorFlow's own
operator. The next one reads the two parts from there, so no Complex node is needed in the end.
"""

import math
from typing import Any

import onnx
import onnx_ir as ir

from audionnx.core.nodes import attribute, constant, inputs, made_by, operator
from audionnx.graph.builder import FLOAT, Builder, Declined
from audionnx.tools.rewrite.rule import EVERY, Replacement, rule
from audionnx.tools.rewrite.rules.fourier import matrices
from audionnx.tools.rewrite.rules.fourier.matrices import Pair, each, multiply

TENSORFLOW = "ai.onnx.converters.tensorflow"
# tf2onnx's default, what --continue_on_error leaves, and what people pass to --custom-ops.
_COMPLEX_OUTPUT = "an output is complex: return its real and imaginary parts instead"
_DOMAINS = (TENSORFLOW, "", "tf", "tensorflow")
LEFTOVERS = {"RFFT", "IRFFT", "FFT", "IFFT", "ComplexAbs", "Real", "Imag", "Angle", "Conj"}
_COMPLEX = tuple(f"{domain}::Complex".removeprefix("::") for domain in _DOMAINS)
_REAL_TYPE = {ir.DataType.COMPLEX64: FLOAT, ir.DataType.COMPLEX128: ir.DataType.DOUBLE}
# These treat both parts alike, and take their other inputs as they are.
_LINEAR = {
    *("Identity", "Neg", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice"),
    *("Split", "Gather", "GatherND", "Expand", "Tile", "Pad", "ReduceSum", "ReduceMean"),
}


def is_leftover(node: onnx.NodeProto) -> bool:
    """Whether tf2onnx left this node as TensorFlow's own, which no runtime has."""
    return node.op_type in LEFTOVERS and node.domain in _DOMAINS


@rule(first=EVERY, early=True)
def complex_pairs(op: Builder, node: ir.Node) -> Replacement:
    """Complex tensors become pairs of real ones, and FFTs become MatMuls.

    before: ComplexAbs(RFFT(x))
    after:  Sqrt(MatMul(x, cos)**2 + MatMul(x, sin)**2)
    """
    if node.domain not in _DOMAINS:
        return None
    name = node.op_type
    casts_to_complex = name == "Cast" and attribute(node, "to") in _REAL_TYPE
    if not (name in LEFTOVERS or casts_to_complex or any(map(_is_complex, node.inputs))):
        if name == "Complex" and node.outputs[0].is_graph_output():
            raise Declined(_COMPLEX_OUTPUT)
        return None
    results = _lower(op, node)
    for result, output in zip(results, node.outputs, strict=False):
        if isinstance(result, tuple) and output.is_graph_output():
            raise Declined(_COMPLEX_OUTPUT)
    return [_complex(op, x) if isinstance(x, tuple) else x for x in results]


def _lower(op: Builder, node: ir.Node) -> list[Any]:
    name, (first, second) = node.op_type, inputs(node, 2)
    if name in ("Concat", "Add", "Sub", "Sum", "Where"):
        kept = [first] if name == "Where" else []
        pairs = [_both(op, _parts(op, value)) for value in node.inputs[len(kept) :]]
        return [tuple(op.copy(node, [*kept, *parts])[0] for parts in zip(*pairs, strict=True))]
    if name == "ComplexAbs" and not _is_complex(first) and made_by(first, "Reshape", "Concat"):
        if op.shape(first)[0] != 2:
            raise Declined("its input is neither complex nor a stack of two parts")
        x: Pair = op.Gather(first, 0), op.Gather(first, 1)  # tf2onnx's own lowering of RFFT
    else:
        x = _parts(op, first)
    if name == "RFFT" or name == "IRFFT":
        size = op.constant(second, "FFT length").item()
        if name == "IRFFT":
            return [matrices.real_inverse(op, x, size)]
        return [matrices.transform(op, x, size, size // 2 + 1)]
    if name in ("Mul", "MatMul"):
        return [multiply(op, name, x, _parts(op, second))]
    real, imaginary = _both(op, x)
    match name:
        case "FFT" | "IFFT" if isinstance(size := op.shape(real)[-1], int):
            return [matrices.transform(op, x, size, size, name == "IFFT")]
        case "ComplexAbs" | "Abs":
            return [op.Sqrt(_power(op, real, imaginary))]
        case "Real" | "Imag":
            return [real if name == "Real" else imaginary]
        case "Conj":
            return [(real, op.Neg(imaginary))]
        case "Angle":
            return [_angle(op, real, imaginary)]
        case "Exp":
            return [
                multiply(op, "Mul", (op.Exp(real), None), (op.Cos(imaginary), op.Sin(imaginary)))
            ]
        case "Div":
            c, d = _parts(op, second)
            top = x if d is None else multiply(op, "Mul", x, (c, op.Neg(d)))
            bottom = c if d is None else _power(op, c, d)
            return [each(top, lambda part: op.Div(part, bottom))]
        case "Shape" | "Size":
            return list(op.copy(node, [real]))
        case "Cast" if attribute(node, "to") in _REAL_TYPE:
            return [each(x, lambda part: op.cast(part, _REAL_TYPE[attribute(node, "to")]))]
        case "Cast":
            return [x if _is_disguise(node) else op.Cast(real, to=attribute(node, "to"))]
        case "Pad" if (fill := inputs(node, 3)[2]) and op.constant(fill, "fill value").any():
            raise Declined("it pads a complex tensor with other than zero")
        case _ if name in _LINEAR:
            rest = [None if name == "Pad" and i == 1 else v for i, v in enumerate(node.inputs[1:])]
            halves = [op.copy(node, [part, *rest]) for part in (real, imaginary)]
            return list(zip(*halves, strict=True))
    raise Declined(f"there is no real form here for a complex {name}")


def _is_disguise(cast: ir.Node) -> bool:
    """tf2onnx casts a complex tensor to float before a Pad and back after it, meaning nothing."""
    moves = cast.outputs[0].consumers()
    after = [node for move in moves for node in move.outputs[0].consumers()]
    casts_back = all(
        operator(node) == "Cast" and attribute(node, "to") in _REAL_TYPE for node in after
    )
    return bool(after) and casts_back and all(operator(node) in ("Pad", "Slice") for node in moves)


def _is_complex(value: ir.Value | None) -> bool:
    return value is not None and (value.dtype in _REAL_TYPE or bool(made_by(value, *_COMPLEX)))


def _parts(op: Builder, value: Any) -> Pair:
    if node := made_by(value, *_COMPLEX):
        real, imaginary = inputs(node, 2)
        if imaginary is None or real.shape == imaginary.shape:
            return real, imaginary
        return op.Add(real, op.zeros_like(imaginary)), op.Add(imaginary, op.zeros_like(real))
    if value.dtype not in _REAL_TYPE:
        return value, None
    if (array := constant(value)) is None:
        raise Declined(f"{value.name!r} is complex, and is an input or has no real form")
    dtype = _REAL_TYPE[value.dtype]
    return op.value(array.real, dtype), op.value(array.imag, dtype) if array.imag.any() else None


def _complex(op: Builder, x: Any) -> ir.Value:
    return op.add(ir.node("Complex", x, domain=TENSORFLOW))[0]


def _both(op: Builder, x: Pair) -> tuple[ir.Value, ir.Value]:
    return x[0], x[1] or op.zeros_like(x[0])


def _power(op: Builder, real: ir.Value, imaginary: ir.Value) -> ir.Value:
    return op.Add(op.Mul(real, real), op.Mul(imaginary, imaginary))


def _angle(op: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    """atan2, which is 0 and not NaN where both parts are zero."""
    left = op.Less(x, 0)
    slope = op.Div(y, op.Where(left, x, op.Add(x, 1e-30)))
    half_turn = op.Where(op.Less(y, 0), op.value(-math.pi, x.dtype), op.value(math.pi, x.dtype))
    return op.Add(op.Atan(slope), op.Mul(half_turn, op.cast(left, x.dtype)))
