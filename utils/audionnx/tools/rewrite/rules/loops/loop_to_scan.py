"""A Loop whose steps all give results of one size is a Scan. See notebook 12."""

from typing import Any

import onnx_ir as ir

from audionnx.core.nodes import attribute, bodies_of, constant, inputs, made_by, operator
from audionnx.graph.builder import INT64, Builder, Declined
from audionnx.tools.rewrite.rule import OPENVINO, TRACT, Replacement, cures, rule
from audionnx.tools.rewrite.rules.loops.counted import (
    CountedLoop,
    appended,
    items_of,
    join_items,
    join_rows,
    joins,
)


def _appends_to_a_started_list(node: ir.Node) -> bool:
    return any(made_by(value, "SequenceConstruct", "SequenceInsert") for value in node.inputs)


@cures(OPENVINO, "drops the first items of a Loop's list", _appends_to_a_started_list)
@rule("Loop", first=[TRACT], later=[OPENVINO])
def loop_to_scan(op: Builder, node: ir.Node) -> Replacement:
    """A Loop with results of a fixed size becomes a Scan.

    before: Loop(for each i: state, y = f(state, x[i]); append y)
    after:  Scan<f>(state, x)
    """
    loop = CountedLoop(op, node)
    states, lists = [], []
    for first, before, after, result in loop.carried:
        if piece := appended(before, after):
            lists.append((piece, items_of(op, first), list(joins(None, result))))
        elif first.shape is None or not first.shape == before.shape == after.shape:
            raise Declined("it carries a state whose size may change from step to step")
        else:
            states.append((first, before, after, result))
    pieces = [piece for piece, _, _ in lists] + [piece for piece, _ in loop.collected]
    body = _Body(op, loop, [before for _, before, _, _ in states])
    outputs = [body.inner.Identity(body.copy(v)) for v in [s[2] for s in states] + pieces]
    outside = {size for value in body.outer_values for size in value.shape or ()}
    if any(not isinstance(n, int) and n not in outside for p in pieces for n in _dims(op, p)):
        raise Declined("the size of a step's result may change from step to step")
    graph = ir.Graph(body.inputs, outputs, nodes=body.inner.nodes, name=op.new_name())
    scanned = [first for first, *_ in states] + body.scanned
    options: dict[str, Any] = {"body": graph, "num_scan_inputs": len(body.scanned)}
    results = op.add(ir.node("Scan", scanned, options, num_outputs=len(outputs)))
    for result, output in zip(results, outputs, strict=True):
        result.type = output.type
    new = {state[3]: result for state, result in zip(states, results, strict=False)}
    stacks = iter(results[len(states) :])
    for (piece, head, readers), stack in zip(lists, stacks, strict=False):
        stack.shape = ir.Shape([body.scanned[0].shape[0], *_dims(op, piece)])  # type: ignore[index]
        for join in readers:
            rows = join_rows(op, stack, join)
            new[join.outputs[0]] = join_items(op, head, join, rows) if head else rows
    return new | {old: stack for (_, old), stack in zip(loop.collected, stacks, strict=True)}


class _Body:
    """A Scan's body. Each `x[step]` becomes one of its inputs, and so does the step itself."""

    def __init__(self, op: Builder, loop: CountedLoop, states: list[ir.Value]) -> None:
        self.op, self.loop, self.inner = op, loop, Builder(op.opset, op.names, op.analysis)
        self.inputs: list[ir.Value] = []
        self.scanned: list[ir.Value] = []
        self.outer_values = list(states)
        self.copies = {state: self._input(state) for state in states}
        self.steps = op.count_to(loop.steps, INT64)
        self.numbers = (loop.step, *loop.counters)
        for step in self.numbers:
            shaped = op.Unsqueeze(self.steps, [1]) if step.shape else self.steps
            self.copies[step] = self._input(step, op.cast(shaped, step.dtype))

    def copy(self, value: ir.Value) -> ir.Value:
        node = value.producer()
        if value not in self.loop.varying:
            self.outer_values.append(value)
            if (small := constant(value)) is not None and small.size <= 32:
                return self.inner.value(small, value.dtype)
            return self.loop.lift(value)
        if value in self.copies:
            return self.copies[value]
        if node is None or bodies_of(node):
            raise Declined("its body holds a Sequence, an If or a Loop of its own")
        data, index = inputs(node, 2)
        is_row = operator(node) == "Gather" and index in self.numbers and not index.shape
        if is_row and data not in self.loop.varying:
            axis = attribute(node, "axis", 0)
            rows = self.op.Gather(self.copy(data), self.steps, axis=axis)
            self.copies[value] = self._input(value, self.op.move_axis(rows, axis, 0))
        else:
            copies = self.inner.copy(node, [v and self.copy(v) for v in node.inputs])
            self.copies.update(zip(node.outputs, copies, strict=True))
        return self.copies[value]

    def _input(self, like: ir.Value, source: ir.Value | None = None) -> ir.Value:
        shape = ir.Shape([]) if like is self.loop.step and not like.shape else like.shape
        self.inputs.append(ir.Value(name=self.op.new_name(), type=like.type, shape=shape))
        self.scanned += [source] if source else []
        return self.inputs[-1]


def _dims(op: Builder, value: ir.Value) -> list[int | ir.SymbolicDim]:
    op.shape(value)  # declines if the rank is unknown
    return list(value.shape or ())
