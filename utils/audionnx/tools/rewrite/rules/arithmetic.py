"""Rules for arithmetic that a runtime gets wrong only on some values, or at odd lengths."""

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import MOVES, attribute, constant, data_inputs, inputs, operator
from audionnx.graph.builder import INT32, INT64, Builder
from audionnx.tools.rewrite.opsets.integers import remainder
from audionnx.tools.rewrite.rule import OPENVINO, TRACT, Replacement, cures, known_fault, rule


@cures(TRACT, "gives Inf here once a value passes 88")
@rule("LogSoftmax", "ReduceLogSumExp", "Softplus", first=[TRACT])
def stable_logarithm(op: Builder, node: ir.Node) -> Replacement:
    """A logarithm of exponentials takes out the largest value first, so that it cannot overflow.

    Exp(89) does not fit in float32, and tract computes these three as they are defined.

        before: Softplus(x)
        after:  Relu(x) + Log(1 + Exp(-Abs(x)))
    """
    x, given_axes = inputs(node, 2)
    if node.op_type == "Softplus":
        return op.Add(op.Relu(x), op.Log(op.Add(op.Exp(op.Neg(op.Abs(x))), 1)))

    if node.op_type == "ReduceLogSumExp":
        listed = op.constant(given_axes, "axes").tolist() if given_axes else attribute(node, "axes")
        if not listed and attribute(node, "noop_with_empty_axes"):
            return x
        axes = list(listed or range(op.rank(x)))
    elif op.opset >= 13:
        axes = [attribute(node, "axis", -1)]
    else:  # it used to work on all axes from this one on
        axes = list(range(op.rank(x))[attribute(node, "axis", 1) :])
    largest = op.ReduceMax(x, axes)
    shifted = op.Sub(x, largest)
    total = op.Log(op.ReduceSum(op.Exp(shifted), axes))
    if node.op_type == "LogSoftmax":
        return op.Sub(shifted, total)
    total = op.Add(total, largest)
    return total if attribute(node, "keepdims", 1) else op.Squeeze(total, axes)


def _length_signs(value: ir.Value | None, depth: int = 0) -> set[int]:
    """With which signs dynamic lengths enter a size: 1 if added, and -1 if subtracted."""
    node = value.producer() if value else None
    name = operator(node)
    if not node or constant(value) is not None or depth > 24:
        return set()
    if name in ("Shape", "Size"):
        return {1}
    if name not in MOVES | {"Add", "Cast", "Div", "Max", "Min", "Mod", "Mul", "Neg", "Sub"}:
        return set()
    if value and value.shape is not None and len(value.shape) > 1:  # data, and not a size
        return set()
    signs = set()
    factors = (constant(operand) for operand in node.inputs if name in ("Mul", "Div"))
    is_negated = name == "Neg" or any(f is not None and np.any(f < 0) for f in factors)
    for slot, operand in enumerate(data_inputs(node) if name in MOVES else node.inputs):
        flip = -1 if is_negated or (name, slot) == ("Sub", 1) else 1
        signs |= {flip * sign for sign in _length_signs(operand, depth + 1)}
    return {1, -1} if name == "Mod" and signs else signs  # a % k is a - k * (a // k)


def _divides_a_subtracted_length(node: ir.Node) -> bool:
    return node.outputs[0].dtype == INT64 and -1 in _length_signs(node.inputs[0])


@cures(
    TRACT,
    "rounds the wrong way when it divides a length that was subtracted",
    _divides_a_subtracted_length,
)
@rule("Div", "Mod", first=[TRACT])
def plain_division(op: Builder, node: ir.Node) -> Replacement:
    """A division of a subtracted length is done on plain numbers.

    tract simplifies int64 sizes as formulas, and gets `-length % hop` wrong. It leaves int32 alone.

        before: Mod(hop - length, hop)
        after:  Cast<int64>(Mod(Cast<int32>(hop - length), Cast<int32>(hop)))
    """
    if not _divides_a_subtracted_length(node):
        return None
    (result,) = op.copy(node, [op.cast(value, INT32) for value in inputs(node, 2)])
    return op.cast(result, INT64)


def _may_wrap_a_negative(node: ir.Node) -> bool:
    """tract gets int32 right, and `plain_division` sees to lengths."""
    is_wide = node.outputs[0].dtype == INT64
    return is_wide and not attribute(node, "fmod") and not _length_signs(node.inputs[0])


@cures(TRACT, "gives a remainder the sign of the dividend", _may_wrap_a_negative)
@rule("Mod", first=[TRACT])
def signed_remainder(op: Builder, node: ir.Node) -> Replacement:
    """A Mod of int64 numbers that may be negative is worked out by division.

    As in Python, -1 % 3 is 2. tract gives -1.

        before: Mod(a, b)
        after:  a - a / b * b, plus b where that differs from b in sign
    """
    return remainder.replace(op, node) if _may_wrap_a_negative(node) else None


def _rounds_a_length(node: ir.Node) -> bool:
    return bool(_length_signs(node.inputs[0]))


@cures(TRACT, "rounds a length down here", _rounds_a_length)
@rule("Ceil", "Round", first=[TRACT])
def plain_rounding(op: Builder, node: ir.Node) -> Replacement:
    """A length that is rounded up is first made a plain number.

    tract follows a length through floats as if they were integers, so it loses the fraction. It
    does not follow one through a sum.

        before: Ceil(length / 2)
        after:  Ceil(ReduceSum([length / 2]))
    """
    if not _rounds_a_length(node):
        return None
    return op.copy(node, [op.ReduceSum(op.Unsqueeze(node.inputs[0], [0]), [0], keepdims=0)])


def _has_an_alpha(node: ir.Node) -> bool:
    return bool(attribute(node, "alpha", 1) != 1)


@cures(TRACT, "leaves out a factor of alpha", _has_an_alpha)
@rule("Celu", first=[TRACT])
def scaled_celu(op: Builder, node: ir.Node) -> Replacement:
    """A Celu with an alpha becomes an Elu.

    before: Celu<alpha=2>(x)
    after:  Elu(x / 2) * 2
    """
    if not _has_an_alpha(node):
        return None
    alpha = attribute(node, "alpha")
    return op.Mul(op.Elu(op.Div(node.inputs[0], alpha)), alpha)


def _steers_a_where(node: ir.Node) -> bool:
    readers = node.outputs[0].consumers()
    logic = [reader for reader in readers if operator(reader) in ("And", "Not", "Or", "Xor")]
    return "Where" in map(operator, readers) or any(map(_steers_a_where, logic))


@cures(OPENVINO, "may give zeros from the Where that reads this", _steers_a_where)
@rule("IsInf", "IsNaN", first=[OPENVINO])
def compared_with_itself(op: Builder, node: ir.Node) -> Replacement:
    """An IsNaN or an IsInf before a Where, as in `nan_to_num`, becomes a comparison.

    With fixed shapes, OpenVINO joins the two to the node before them, and loses that node's result.

        before: Where(IsNaN(x), 0, x)
        after:  Where(Not(Equal(x, x)), 0, x)
    """
    if not _steers_a_where(node):
        return None
    op.require_opset(11)
    x = node.inputs[0]
    if node.op_type == "IsNaN":
        return op.Not(op.Equal(x, x))
    is_high, is_low = (attribute(node, f"detect_{side}", 1) for side in ("positive", "negative"))
    # Nothing equals NaN.
    return op.Or(
        op.Equal(x, np.inf if is_high else np.nan), op.Equal(x, -np.inf if is_low else np.nan)
    )


def _has_wide_constant(node: ir.Node) -> bool:
    stored = (constant(value) for value in node.inputs)
    integers = [array for array in stored if array is not None and array.dtype.kind in "iu"]
    return any(not np.array_equal(array, array.astype(np.int32)) for array in integers)


known_fault(
    OPENVINO,
    ["Add", "Sub", "Mul", "Div", "Mod"],
    "computes int64 in 32 bits, which this node's constant does not fit",
    _has_wide_constant,
)
