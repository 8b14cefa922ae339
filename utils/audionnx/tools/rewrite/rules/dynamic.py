"""Rules that keep dynamic lengths within reach of tract's symbolic shapes. See notebook 13."""

import re
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import attribute, constant, inputs, operator
from audionnx.graph.builder import FLOAT, INT32, INT64, Builder, Declined
from audionnx.graph.sizes import Formula, Size, depends_on_data, formula
from audionnx.tools.rewrite.rule import TRACT, Replacement, rule


@rule("Pad", later=[TRACT])
def dynamic_pad(op: Builder, node: ir.Node) -> Replacement:
    """A Pad by a computed amount becomes a Gather.

    tract pads only by constant amounts.

        before: Pad(x, [0, n])
        after:  Gather(Pad(x, [1, 1]), Range(...) held inside the axis)
    """
    x, pads, fill, axes_input = inputs(node, 4)
    if pads is None or constant(pads) is not None:
        return None
    amounts, rank = op.sizes(pads, "padding"), op.rank(x)
    axes = op.constant(axes_input, "axes").tolist() if axes_input else range(rank)
    mode = attribute(node, "mode", "constant")
    if mode not in ("constant", "edge", "reflect"):
        raise Declined(f"it pads by a computed amount in {mode} mode")
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :], strict=False):
        if before == after == 0:
            continue
        length = op.shape(x)[axis]
        total = formula("Add", formula("Add", length, before), after)
        if mode == "constant":  # add one sample at each end, and repeat those
            ones = [int(i % rank == axis % rank) for i in range(2 * rank)]
            x = op.Pad(x, ones, *([fill] if fill else []))
            before, length = formula("Sub", before, 1), formula("Add", length, 2)
        index = op.Sub(op.count_to(total), op.cast(op.scalar(before), INT32))
        last = op.cast(op.scalar(formula("Sub", length, 1)), INT32)
        # |i| - |i - last| rises only between the ends. tract would brood for minutes on a Less.
        twice = op.Add(op.Sub(op.Abs(index), op.Abs(op.Sub(index, last))), last)
        index = op.Sub(twice, index) if mode == "reflect" else op.Div(twice, 2)
        x = op.Gather(x, index, axis=axis)
    return x


@rule("Reshape", later=[TRACT])
def dynamic_reshape(op: Builder, node: ir.Node) -> Replacement:
    """A Reshape to computed lengths becomes a Gather.

    tract reshapes only where it can prove that both shapes hold as many elements.

        before: Reshape(x, [n, 2n - 1])
        after:  Gather(Reshape(x, [-1]), a table of n by 2n - 1 indices)
    """
    x, shape = inputs(node, 2)
    sizes = op.analysis.sizes(shape)
    wanted: list[Size] = [] if sizes is None else list(sizes.flat)
    if not any(isinstance(size, Formula) for size in wanted) or -1 in wanted or 0 in wanted:
        return None
    # Leading axes that stay as they are need no index.
    kept = 0
    while kept < min(op.rank(x), len(wanted)) - 1 and op.shape(x)[kept] == wanted[kept]:
        kept += 1
    index = op.count_to(wanted[kept])
    for axis, size in enumerate(wanted[kept + 1 :], 1):
        starts = op.Mul(index, op.cast(op.scalar(size), INT32))
        index = op.Add(op.Unsqueeze(starts, [axis]), op.count_to(size))
    return op.Gather(op.Reshape(x, [0] * kept + [-1]), index, axis=kept)


@rule("Expand", "Tile", later=[TRACT])
def dynamic_expand(op: Builder, node: ir.Node) -> Replacement:
    """An Expand or a Tile by a count that is data becomes a Gather.

    tract expands only to shapes that follow from the inputs' shapes, not from their values.

        before: Expand(x, [1, n])
        after:  Gather(x, n zeros)
    """
    x, shape = inputs(node, 2)
    sizes = op.analysis.sizes(shape)
    if sizes is None or not any(map(depends_on_data, sizes.flat)):
        return None
    wanted = [1] * (op.rank(x) - sizes.size) + list(sizes.flat)
    if missing := len(wanted) - op.rank(x):
        x = op.Unsqueeze(x, list(range(missing)))
    counts = {axis: size for axis, size in enumerate(wanted) if depends_on_data(size)}
    if any(op.shape(x)[axis] != 1 for axis in counts):
        raise Declined("it repeats an axis that is longer than 1 by a count that is data")
    (x,) = op.copy(node, [x, op.vector([1 if i in counts else n for i, n in enumerate(wanted)])])
    for axis, count in counts.items():
        x = op.Gather(x, op.zeros_like(op.count_to(count)), axis=axis)
    return x


@rule("Slice", later=[TRACT])
def dynamic_slice(op: Builder, node: ir.Node) -> Replacement:
    """A Slice with bounds that are data becomes a Gather.

    tract can mistake the length of a Slice whose bounds are data.

        before: Slice(x, start, end)
        after:  Gather(x, Range(start, end))
    """
    x, *bounds = inputs(node, 5)
    defaults = None, None, np.array(0), np.array(1)  # of the axis and the step
    known = [op.analysis.sizes(v) if v else d for v, d in zip(bounds, defaults, strict=True)]
    single = [sizes.item() for sizes in known if sizes is not None and sizes.size == 1]
    if len(single) < len(known):
        return None
    start, end, axis, step = single
    if step != 1 or not isinstance(axis, int) or not any(map(depends_on_data, (start, end))):
        return None
    length = op.cast(op.scalar(op.shape(x)[axis]), ir.DataType.DOUBLE)

    def within_axis(bound: ir.Value) -> ir.Value:
        bound = op.cast(bound, length.dtype)
        bound = op.Where(op.Less(bound, 0), op.Add(bound, length), bound)
        return op.cast(op.Max(op.Min(bound, length), op.value(0, length.dtype)), INT32)

    first, last = within_axis(op.scalar(start)), within_axis(op.scalar(end))
    return op.Gather(x, op.Range(first, op.Where(op.Less(last, first), first, last), 1), axis=axis)


@rule("Slice", later=[TRACT])
def slice_from_end(op: Builder, node: ir.Node) -> Replacement:
    """A Slice that starts from the end of a dynamic axis is kept from passing its beginning.

    tract fails on `x[-6:]` when `x` is shorter than 6, as a sliding cache is at first.

        before: Slice(x, -6, END)
        after:  Slice(x, Max(length - 6, 0), END)
    """
    x, starts, _, axes, steps = inputs(node, 5)
    first, along, strides = (constant(value) for value in (starts, axes, steps))
    if first is None or (axes and along is None) or x.shape is None:
        return None
    if steps and (strides is None or (strides < 0).any()):
        return None
    lengths = [op.shape(x)[axis] for axis in (range(first.size) if along is None else along)]
    clamped = [
        formula("Max", formula("Add", n, start), 0)
        if start < -1 and not isinstance(n, int)
        else start
        for start, n in zip(first.tolist(), lengths, strict=True)
    ]
    if clamped == first.tolist():
        return None
    return op.copy(node, [x, op.cast(op.vector(clamped), starts.dtype), *node.inputs[2:]])


@rule("Resize", later=[TRACT])
def fractional_resize(op: Builder, node: ir.Node) -> Replacement:
    """A Resize of a dynamic axis by a fraction becomes Gathers.

    tract resizes a dynamic axis only by a whole number.

        before: Resize<mode="linear">(x, scales=[1, 1, 1/300])
        after:  a mix of Gather(x, floor(places)) and Gather(x, floor(places) + 1)
    """
    x, _, given, _ = inputs(node, 4)
    scales = constant(given)
    if scales is None or np.count_nonzero(scales != 1) != 1 or "axes" in node.attributes:
        return None
    axis = int(np.argmax(scales != 1))
    scale, length = scales[axis], op.shape(x)[axis]
    if scale.is_integer() or isinstance(length, int):
        return None
    ratio = Fraction(float(scale)).limit_denominator(1000)
    mode = attribute(node, "mode", "nearest")
    places_by = attribute(node, "coordinate_transformation_mode", "half_pixel")
    is_floor = mode == "nearest" and attribute(node, "nearest_mode") == "floor"
    is_linear = mode == "linear" and x.dtype and x.dtype.is_floating_point()
    if np.float32(ratio) != scale or attribute(node, "antialias"):
        raise Declined("its scale is no simple fraction, or it filters")
    if float(scale) < ratio * (1 - 2**-25):  # in float32, 41 * (1 / 41) is below 1
        raise Declined("its scale is rounded down so far that some lengths lose a step")
    if places_by not in ("asymmetric", "half_pixel") or not (is_linear or is_floor):
        raise Declined("it places or mixes its samples in an unusual way")
    if is_floor and not np.log2(scale).is_integer():
        raise Declined("which sample is nearest depends on how a runtime rounds its scale")

    count = formula("Div", formula("Mul", length, ratio.numerator), ratio.denominator)
    shift = 0.5 if places_by == "half_pixel" else 0.0
    places = op.Sub(op.Div(op.Add(op.count_to(count, FLOAT), shift), scale), shift)
    last = op.cast(op.scalar(formula("Sub", length, 1)), FLOAT)
    places = op.Min(op.Relu(places), last)
    below = op.Floor(places)
    result = op.Gather(x, op.cast(below, INT32), axis=axis)
    if is_floor:
        return result
    above = op.Gather(x, op.cast(op.Min(op.Add(below, 1), last), INT32), axis=axis)
    share = op.cast(op.Sub(places, below), x.dtype)
    if later_axes := list(range(1, op.rank(x) - axis)):
        share = op.Unsqueeze(share, later_axes)
    return op.Add(result, op.Mul(op.Sub(above, result), share))


@rule("Concat", last=[TRACT])
def equal_lengths(op: Builder, node: ir.Node) -> Replacement:
    """Tensors that are joined side by side take their length from the first.

    tract must prove that the lengths are equal, and cannot see that (2n + 1) / 2 is n.

        before: Concat<axis=1>(a[1, C, n], b[1, 1, (2n + 1) / 2])
        after:  Concat<axis=1>(a, Gather(b, Range(n)))
    """
    first, *others = inputs(node, len(node.inputs))
    joined = attribute(node, "axis") % op.rank(first)
    for axis, length in enumerate(op.shape(first)):
        if axis == joined or isinstance(length, int):
            continue
        own, *theirs = (_input_lengths(op, op.shape(x)[axis]) for x in (first, *others))
        if own and any(names and not names & own for names in theirs):
            raise Declined("it joins inputs whose lengths may differ, and one would be cut short")
        others = [op.Gather(other, op.count_to(length), axis=axis) for other in others]
    return op.copy(node, [first, *others]) if op.nodes else None


def _input_lengths(op: Builder, length: Size) -> set[str]:
    """The names of the inputs' axes that a length is written in."""
    declared = {str(n) for value in op.analysis.model.graph.inputs for n in value.shape or ()}
    return declared.intersection(re.findall(r"[^\W\d]\w*", getattr(length, "symbol", "")))


@rule("Slice", last=[TRACT])
def slice_past_end(op: Builder, node: ir.Node) -> Replacement:
    """A Slice of a fixed axis up to a dynamic length stops at the end of that axis.

    The standard cuts such a Slice short, and tract fails on it.

        before: Slice(x[20], 0, length)
        after:  Slice(x[20], 0, Min(length, 20))
    """
    x, _, ends, axes, steps = inputs(node, 5)
    if ends is None or ends.shape != (1,) or constant(ends) is not None:
        return None
    if steps and constant(steps) != 1:
        return None
    (end,) = op.sizes(ends, "end")
    length = op.shape(x)[op.constant(axes, "axis").item() if axes else 0]
    if not isinstance(length, int):
        return None
    clamped = op.cast(op.vector([formula("Min", end, length)]), ends.dtype)
    return op.copy(node, [*node.inputs[:2], clamped, *node.inputs[3:]])


# The positions of the inputs that decide an operator's output shape.
_SHAPE_INPUTS = {
    "ConstantOfShape": [0],
    "Expand": [1],
    "Pad": [1],
    "Range": [0, 1, 2],
    "Reshape": [1],
    "Slice": [1, 2, 3, 4],
    "Tile": [1],
}


@rule(*_SHAPE_INPUTS, later=[TRACT])
def shape_arithmetic(op: Builder, node: ir.Node) -> Replacement:
    """Shapes computed through int32 or floats are computed in int64.

    tract follows shapes only through plain int64 arithmetic.

        before: Reshape(x, Cast<int64>(Cast<int32>(Shape(x)) + 1))
        after:  Reshape(x, Shape(x) + 1)
    """
    given = {i: v for i, v in enumerate(node.inputs) if v and i in _SHAPE_INPUTS[node.op_type]}
    sizes = {i: s for i, value in given.items() if (s := op.analysis.sizes(value)) is not None}
    if len(sizes) < len(given) or any(depends_on_data(n) for s in sizes.values() for n in s.flat):
        return None
    if not any(_takes_detour(value, set()) for value in given.values()):
        return None
    plain = {i: op.vector(list(s)) if s.ndim else op.scalar(s.item()) for i, s in sizes.items()}
    (result,) = op.copy(node, [plain.get(i, value) for i, value in enumerate(node.inputs)])
    return op.cast(result, given[0].dtype) if node.op_type == "Range" else result


def _takes_detour(value: ir.Value | None, seen: set[ir.Value]) -> bool:
    node = value.producer() if value else None
    if value is None or node is None or value in seen or operator(node) in ("Shape", "Constant"):
        return False
    seen.add(value)
    is_detour = value.dtype != INT64 or operator(node) == "Transpose"
    return is_detour or any(_takes_detour(source, seen) for source in node.inputs)


@rule("Range", later=[TRACT])
def shared_range(op: Builder, node: ir.Node) -> Replacement:
    """A Range as long as an earlier one reuses it.

    tract gives each Range a new symbol. It cannot tell that two of them are equal, and it slows
    down sharply as they mount up.

        before: a = Range(0, n); b = Range(0, Shape(a))
        after:  a = Range(0, n); b = a
    """
    start, limit, step = (op.analysis.sizes(value) for value in inputs(node, 3))
    if start != 0 or step != 1 or node.graph is not op.analysis.model.graph:
        return None
    (result,), earlier = node.outputs, op.analysis.ranges
    if limit is not None and limit.item() in earlier:
        return op.cast(earlier[limit.item()], result.dtype)
    for length in op.shape(result) + ([] if limit is None else [limit.item()]):
        earlier.setdefault(length, result)
    return None
