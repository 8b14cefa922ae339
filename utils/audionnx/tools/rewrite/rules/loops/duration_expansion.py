"""A Loop that repeats each phoneme for its duration is one Gather. See notebook 12."""

from dataclasses import dataclass, field

import onnx_ir as ir

from audionnx.core.nodes import attribute, bodies_of, made_by, operator
from audionnx.graph.builder import FLOAT, INT64, Builder, Declined
from audionnx.tools.rewrite.rule import OPENVINO, ORT, TRACT, Replacement, rule
from audionnx.tools.rewrite.rules.loops.counted import CountedLoop, appended, joins
from audionnx.tools.rewrite.rules.loops.vectorise import Rows, Vectoriser


@dataclass
class Growth:
    """What a step adds to a result: `piece`, if each guard has its value, once an inner step."""

    piece: ir.Value
    guards: list[tuple[ir.Value, bool]] = field(default_factory=list)
    inner: CountedLoop | None = None


@rule("Loop", later=[ORT], first=[TRACT, OPENVINO])
def duration_expansion(op: Builder, node: ir.Node) -> Replacement:
    """A Loop that repeats each row becomes a Gather.

    before: Loop(for each row i: append Expand(x[i], d[i]))
    after:  Gather(x, how many of CumSum(d) are at or below each frame)
    """
    op.require_opset(11)
    loop = CountedLoop(op, node)
    new = {}
    for piece, stack in loop.collected:  # below opset 13, PyTorch stacks the pieces and splits them
        splits = [reader for reader in stack.consumers() if _unstacks(reader)]
        if stack.is_graph_output() or len(splits) < len(stack.consumers()):
            raise Declined("it collects results of a fixed size")
        for join in (join for split in splits for join in joins(None, split.outputs[0])):
            new[join.outputs[0]] = _joined(op, loop, Growth(piece), join)
    for first, before, after, result in loop.carried:
        if not (result.uses() or result.is_graph_output()):
            continue
        if concat := made_by(after, "Concat"):  # result = torch.cat([result, piece])
            if len(concat.inputs) != 2 or concat.inputs[0] is not before:
                raise Declined("each step changes a state, and does not only append to it")
            axis = attribute(concat, "axis")
            frames = _expand(op, loop, Growth(concat.inputs[1]), axis, False)
            new[result] = frames if 0 in op.shape(first) else op.Concat(first, frames, axis=axis)
            continue
        growth = _growth(op, before, after)
        new |= {join.outputs[0]: _joined(op, loop, growth, join) for join in joins(first, result)}
    return new or None


def _unstacks(node: ir.Node) -> bool:
    options = attribute(node, "axis", 0), attribute(node, "keepdims", 1), len(node.inputs)
    return operator(node) == "SplitToSequence" and options == (0, 0, 1)


def _joined(op: Builder, loop: CountedLoop, growth: Growth, join: ir.Node) -> ir.Value:
    return _expand(op, loop, growth, attribute(join, "axis"), attribute(join, "new_axis", 0))


def _growth(op: Builder, before: ir.Value, after: ir.Value) -> Growth:
    if (insert := made_by(after, "SequenceInsert")) and insert.inputs[0] is before:
        if not any(insert.inputs[2:]):
            return Growth(insert.inputs[1])
    elif branch := made_by(after, "If"):
        ends = [attribute(branch, name).outputs[0] for name in ("else_branch", "then_branch")]
        for taken in (True, False):
            skip = ends[not taken].producer()
            if (
                len(branch.outputs) == 1
                and operator(skip) == "Identity"
                and skip.inputs[0] is before
            ):
                growth = _growth(op, before, ends[taken])
                growth.guards.append((branch.inputs[0], taken))
                return growth
    elif (nested := made_by(after, "Loop")) and list(nested.inputs[2:]) == [before]:
        body = bodies_of(nested)[0]
        if piece := appended(body.inputs[2], body.outputs[1]):
            return Growth(piece, inner=CountedLoop(op, nested))
    raise Declined("each step changes a state, and does not only append to it")


def _expand(op: Builder, loop: CountedLoop, growth: Growth, axis: int, stacked: bool) -> ir.Value:
    steps = op.count_to(loop.steps, INT64)
    durations = _durations(op, Vectoriser(op, loop, steps, op.zeros_like(steps)), growth, steps)
    # Frame t belongs to the step whose number is the count of steps that have ended by t.
    # tract sums only floats, which are exact up to 16 million frames.
    ends = op.CumSum(durations, 0)
    frames = op.Range(0, op.ReduceSum(durations, [0], keepdims=0), 1)
    ended = op.cast(op.Not(op.Less(op.Unsqueeze(frames, [1]), ends)), FLOAT)
    sources = op.cast(op.ReduceSum(ended, [1], keepdims=0), INT64)
    starts = op.Gather(op.Sub(ends, durations), sources)
    by_frame = Vectoriser(op, loop, sources, op.cast(op.Sub(frames, starts), INT64))
    rows = _piece(by_frame, growth)
    if stacked:
        if rows.time is not None:
            raise Declined("it stacks its pieces, so they are all of one size")
        return op.move_axis(rows.value, 0, axis)
    axis %= op.rank(rows.value) - 1
    if rows.time not in (None, axis) or op.shape(rows.value)[axis + 1] != 1:
        raise Declined("its pieces are not single rows repeated along the axis that joins them")
    return op.move_axis(op.Squeeze(rows.value, [axis + 1]), 0, axis)


def _piece(rows: Vectoriser, growth: Growth) -> Rows:
    if growth.inner:
        rows.known[growth.inner.step] = Rows(rows.offsets)
    return rows.rows(growth.piece)


def _durations(op: Builder, by_step: Vectoriser, growth: Growth, steps: ir.Value) -> ir.Value:
    """How many frames each step adds, as floats."""
    repeated = _piece(by_step, growth).time is not None
    if repeated and growth.inner:
        raise Declined("its inner Loop repeats rows too")
    count = growth.inner.steps if growth.inner else by_step.repeats if repeated else None
    if count is None and not growth.guards:
        raise Declined("it repeats nothing: every step adds a piece of the same size")
    ones = op.Add(op.zeros_like(op.cast(steps, FLOAT)), 1)
    durations = op.Relu(op.Mul(ones, op.cast(by_step.size(1 if count is None else count), FLOAT)))
    for guard, wanted in growth.guards:
        passed = by_step.rows(guard).value
        passed = op.Reshape(passed if wanted else op.Not(passed), [-1])
        durations = op.Mul(durations, op.cast(passed, FLOAT))
    return durations
