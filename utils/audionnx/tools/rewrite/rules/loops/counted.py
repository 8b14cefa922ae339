"""Read a Loop as a counted `for`, and lift out of its body what no step changes."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import RANDOM, attribute, bodies_of, inputs, made_by, operator
from audionnx.graph.builder import Builder, Declined
from audionnx.graph.sizes import Element, Formula, Size, formula, leaves


class CountedLoop:
    """A Loop that never stops early. `carried` holds each state's four values, in order of use."""

    def __init__(self, op: Builder, node: ir.Node) -> None:
        self.op, self.body = op, bodies_of(node)[0]
        self.step = self.body.inputs[0]
        self.carried: list[tuple[ir.Value, ir.Value, ir.Value, ir.Value]] = list(
            zip(node.inputs[2:], self.body.inputs[2:], self.body.outputs[1:], node.outputs)  # type: ignore[arg-type]  # noqa: B905
        )
        self.collected = list(zip(self.body.outputs[1:], node.outputs, strict=True))
        del self.collected[: len(self.carried)]
        self.inside = set(self.body.all_nodes())
        self.varying = {v for graph in (self.body, *self.body.subgraphs()) for v in graph.inputs}
        for inner in self.body.all_nodes():
            is_random = operator(inner) in (*RANDOM, "Dropout") or bool(inner.domain)
            if is_random or bodies_of(inner) or not self.varying.isdisjoint(inner.inputs):
                self.varying.update(inner.outputs)
        self._lifted: dict[ir.Value, ir.Value] = {}
        # A state that counts 0, 1, 2... is the step number under another name.
        self.counters = [
            before
            for first, before, after, result in self.carried
            if self._size(first) == 0
            and self._size(after) in _after(before)
            and not result.uses()
            and not result.is_graph_output()
        ]
        self.carried = [state for state in self.carried if state[1] not in self.counters]
        self.steps = self._count_steps(*inputs(node, 2))

    def _count_steps(self, limit: ir.Value | None, condition: ir.Value | None) -> Size:
        """The least of the Loop's limit, and of each bound in `while i < bound and ...`."""
        limits = self.op.sizes(limit, "number of steps") if limit else []
        is_passed_on = _source(self.body.outputs[0]) is self.body.inputs[1]
        tests = _conjuncts(1 if is_passed_on else self._size(self.body.outputs[0]))
        tests -= {formula("Less", Element(self.step, 0), size) for size in limits}  # always true
        nexts = [size for counter in self.counters for size in _after(counter)]
        bounds = [
            test.operands[1]
            for test in tests
            if isinstance(test, Formula) and test.operator == "Less" and test.operands[0] in nexts
        ]
        at_first = {test for bound in bounds for test in _conjuncts(formula("Less", 0, bound))}
        starts = _conjuncts(1 if condition is None else self._size(condition))
        varies = any(leaf.value in self.varying for bound in bounds for leaf in leaves(bound))
        if len(bounds) < len(tests) or starts != at_first or varies or not bounds + limits:
            raise Declined("it is a while loop, whose number of steps depends on what it computes")
        bounds = sorted(map(self.lift_size, bounds + limits), key=str)
        return functools.reduce(functools.partial(formula, "Min"), bounds)

    def lift_size(self, size: Size) -> Size:
        """The same size computed before the Loop."""
        if isinstance(size, Formula):
            return Formula(size.operator, tuple(map(self.lift_size, size.operands)))
        return size if isinstance(size, int) else replace(size, value=self.lift(size.value))

    def _size(self, value: ir.Value) -> Size | None:
        sizes = self.op.analysis.sizes(value)
        return sizes.item() if sizes is not None and sizes.size == 1 else None

    def lift(self, value: ir.Value) -> ir.Value:
        """The same value computed before the Loop. It must not vary from step to step."""
        if value not in self._lifted:
            node = value.producer()
            if node is not None and node in self.inside:
                copies = self.op.copy(node, [v and self.lift(v) for v in node.inputs])
                self._lifted.update(zip(node.outputs, copies, strict=True))
            elif value.const_value is not None and value.is_initializer() and self._holds(value):
                self._lifted[value] = self.op.Constant(value=ir.tensor(value.const_value.numpy()))
        return self._lifted.get(value, value)

    def _holds(self, value: ir.Value) -> bool:
        return value.graph in (self.body, *self.body.subgraphs())


def appended(before: ir.Value, after: ir.Value) -> ir.Value | None:
    """What a step adds to the end of a Sequence, if that is all that it does with it."""
    insert = made_by(after, "SequenceInsert")
    if insert and insert.inputs[0] is before and not inputs(insert, 3)[2]:
        return insert.inputs[1] if len(before.uses()) == len(after.uses()) + 1 == 1 else None
    return None


def joins(first: ir.Value | None, result: ir.Value) -> Iterator[ir.Node]:
    """The ConcatFromSequence nodes that are the only readers of a Sequence that began empty."""
    readers = result.consumers()
    if first and not made_by(first, "SequenceEmpty"):
        raise Declined("its Sequence does not start empty")
    if result.is_graph_output() or any(operator(node) != "ConcatFromSequence" for node in readers):
        raise Declined("its Sequence is used as a list, not only joined into a tensor")
    return iter(readers)


def join_rows(op: Builder, stack: ir.Value, join: ir.Node) -> ir.Value:
    """What the ConcatFromSequence `join` makes of the rows of `stack`."""
    axis = attribute(join, "axis")
    if attribute(join, "new_axis", 0):
        return op.move_axis(stack, 0, axis)
    axis %= op.rank(stack) - 1
    moved = op.move_axis(stack, 0, axis)
    shape = op.shape(moved)
    shape[axis : axis + 2] = [formula("Mul", *shape[axis : axis + 2])]
    return op.Reshape(moved, op.vector(shape))


def join_items(op: Builder, items: list[ir.Value], join: ir.Node, *joined: ir.Value) -> ir.Value:
    """What the ConcatFromSequence `join` makes of `items`, followed by what it already `joined`."""
    axis = attribute(join, "axis")
    if attribute(join, "new_axis", 0):
        items = [op.Unsqueeze(item, [axis]) for item in items]
    return op.Concat(*items, *joined, axis=axis)


def items_of(op: Builder, sequence: ir.Value) -> list[ir.Value]:
    """The tensors in a Sequence whose length is known."""
    kinds = ("SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceErase")
    node = made_by(sequence, "SplitToSequence", *kinds)
    if node is None:
        raise Declined("its Sequence is an input, or is built by a Loop or an If")
    if node.op_type in ("SequenceEmpty", "SequenceConstruct"):
        return list(node.inputs)
    first, second, third = inputs(node, 3)
    if node.op_type == "SplitToSequence":
        axis = attribute(node, "axis", 0) % op.rank(first)
        lengths = np.array(1) if second is None else op.constant(second, "list of lengths")
        if lengths.ndim == 0:
            if not isinstance(total := op.shape(first)[axis], int):
                raise Declined("its number of pieces depends on a length: fix it with fix_inputs")
            lengths = np.full(-(-total // lengths), lengths)
        ends = np.cumsum(lengths)
        cuts = zip((ends - lengths).tolist(), ends.tolist(), strict=True)
        pieces = [op.Slice(first, [start], [end], [axis]) for start, end in cuts]
        return pieces if keeps_axis(op, node) else [op.Squeeze(piece, [axis]) for piece in pieces]
    items = items_of(op, first)
    if node.op_type == "SequenceErase":
        del items[op.constant(second, "position").item() if second else -1]
    else:
        items.insert(op.constant(third, "position").item() if third else len(items), second)
    return items


def keeps_axis(op: Builder, split: ir.Node) -> bool:
    """By the standard, keepdims counts only when no lengths are given. ONNX Runtime, and so
    PyTorch's unbind, also honour it when the length is a scalar."""
    lengths = inputs(split, 2)[1]
    return bool(attribute(split, "keepdims", 1) or (lengths is not None and op.rank(lengths)))


def _after(counter: ir.Value) -> list[Size]:
    return [formula("Add", Element(counter, 0), 1), formula("Add", 1, Element(counter, 0))]


def _conjuncts(size: Size | None) -> set[Size | None]:
    if isinstance(size, Formula) and size.operator == "And":
        return {part for operand in size.operands for part in _conjuncts(operand)}
    return set() if size == 1 else {size}


def _source(value: ir.Value) -> ir.Value:
    node = value.producer()
    return _source(inputs(node, 1)[0]) if node and operator(node) in ("Identity", "Cast") else value
