"""Read a Loop as a counted `for`, and lift out of its body what no step changes."""

from collections.abc import Iterator

import onnx_ir as ir

from audionnx.rewrite.analysis import subgraphs
from audionnx.rewrite.builder import Builder, Declined, attribute, inputs, made_by
from audionnx.rewrite.sizes import Size, formula


class CountedLoop:
    """A Loop that never stops early. `carried` holds each state's four values, in order of use."""

    def __init__(self, op: Builder, node: ir.Node) -> None:
        self.op, self.body = op, subgraphs(node)[0]
        limit, condition = inputs(node, 2)
        self.step, still_going = self.body.inputs[:2]
        conditions = {_source(value) for value in (condition, self.body.outputs[0]) if value}
        if limit is None or not all(op.analysis.constant(c) for c in conditions - {still_going}):
            raise Declined("it is a while loop, whose number of steps depends on what it computes")
        self.steps: Size = op.sizes(limit, "number of steps")[0]
        self.carried: list[tuple[ir.Value, ir.Value, ir.Value, ir.Value]] = list(
            zip(node.inputs[2:], self.body.inputs[2:], self.body.outputs[1:], node.outputs)  # type: ignore[arg-type]  # noqa: B905
        )
        self.collected = list(zip(self.body.outputs[1:], node.outputs, strict=True))
        del self.collected[: len(self.carried)]
        self.inside = set(self.body.all_nodes())
        self.varying = {v for graph in (self.body, *self.body.subgraphs()) for v in graph.inputs}
        for inner in self.body.all_nodes():
            is_random = inner.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
            if is_random or subgraphs(inner) or not self.varying.isdisjoint(inner.inputs):
                self.varying.update(inner.outputs)
        self._lifted: dict[ir.Value, ir.Value] = {}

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
    if result.is_graph_output() or any(node.op_type != "ConcatFromSequence" for node in readers):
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


def _source(value: ir.Value) -> ir.Value:
    node = value.producer()
    return _source(inputs(node, 1)[0]) if node and node.op_type in ("Identity", "Cast") else value
