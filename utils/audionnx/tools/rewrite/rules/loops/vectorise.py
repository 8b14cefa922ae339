"""Compute a value of a Loop's body for many steps at once, along a new first axis.

A value that a step repeats along one axis is computed for one repeat only: that axis, its `time`,
keeps length 1, and `repeats` records how long it would have been.
"""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from audionnx.core.nodes import ELEMENTWISE, attribute, inputs, operator
from audionnx.graph.builder import END, INT64, Builder, Declined
from audionnx.graph.sizes import Axis, Element, Size, formula, leaves
from audionnx.tools.rewrite.rules.loops.counted import CountedLoop


@dataclass(frozen=True)
class Rows:
    """A value with one row a step. `time` counts the axes of a single row."""

    value: ir.Value
    time: int | None = None


class Vectoriser:
    """`steps` holds each row's step, and `offsets` which of that step's repeats the row is."""

    def __init__(self, op: Builder, loop: CountedLoop, steps: ir.Value, offsets: ir.Value) -> None:
        self.op, self.loop, self.offsets = op, loop, offsets
        self.repeats: Size | None = None
        self.known = {
            step: Rows(op.cast(op.Unsqueeze(steps, [1]) if step.shape else steps, step.dtype))
            for step in (loop.step, *loop.counters)
        }

    def rows(self, value: ir.Value) -> Rows:
        if value not in self.known:
            node = value.producer()
            if value not in self.loop.varying:
                once = self.op.Unsqueeze(self.loop.lift(value), [0])
                return Rows(self.op.Gather(once, self.op.zeros_like(self.offsets)))
            if node is None:
                raise Declined("each step uses the result of the step before")
            kind = "elementwise" if operator(node) in ELEMENTWISE else operator(node).lower()
            if not (method := getattr(self, f"_{kind}", None)):
                raise Declined(f"each step holds a {node.op_type}, which is more than a repeat")
            self.known[value] = method(node)
        return self.known[value]

    def size(self, size: Size) -> ir.Value:
        """A size for every row, or one scalar if they all share it."""

        def leaf(unknown: Axis | Element) -> ir.Value:
            if unknown.value not in self.loop.varying:
                return self.op.scalar(self.loop.lift_size(unknown))
            if isinstance(unknown, Axis):
                raise Declined("its number of repeats comes from the shape of a step's own result")
            x = self.rows(unknown.value).value
            if self.op.rank(x) > 1:
                x = self.op.Gather(self.op.Flatten(x), unknown.index, axis=1)
            return self.op.cast(x, INT64)

        return self.op.scalar(size, leaf)

    def _elementwise(self, node: ir.Node) -> Rows:
        rank = max(self.op.rank(value) for value in node.inputs if value)
        parts = {v: self._with_rank(v, rank) for v in node.inputs if v in self.loop.varying and v}
        time = next((rows.time for rows in parts.values() if rows.time is not None), None)
        operands = [
            v and (parts[v].value if v in parts else self.loop.lift(v)) for v in node.inputs
        ]
        for operand in filter(None, operands if time is not None else ()):
            if ([1] * rank + self.op.shape(operand))[(time or 0) - rank] != 1:
                raise Declined("a step combines its repeats with a tensor of another length")
        if len({rows.time for rows in parts.values()} - {None}) > 1:
            raise Declined("a step repeats along two axes")
        return Rows(self.op.copy(node, operands)[0], time)

    def _gather(self, node: ir.Node) -> Rows:
        data, index = inputs(node, 2)
        axis = attribute(node, "axis", 0) % self.op.rank(data)
        if data not in self.loop.varying:
            rows = self.rows(index)
            picked = self.op.Gather(self.loop.lift(data), rows.value, axis=axis)
            time = None if rows.time is None else rows.time + axis
            return Rows(self.op.move_axis(picked, axis, 0), time)
        if index in self.loop.varying or self.rows(data).time is not None:
            raise Declined("a step indexes its own result")
        return Rows(self.op.Gather(self.rows(data).value, self.loop.lift(index), axis=axis + 1))

    def _slice(self, node: ir.Node) -> Rows:
        data, *bounds = inputs(node, 5)
        lists = [[n] if v is None else self.op.sizes(v, "slice") for n, v in enumerate(bounds, -2)]
        (start, *others), (end, *_), (axis, *_), (stride, *_) = lists
        if others or stride != 1 or not isinstance(axis, int):
            raise Declined("a step slices with a stride, or along several axes")
        if (start, end) == (0, END):
            return self.rows(data)
        axis, time = axis % self.op.rank(data), None
        if data not in self.loop.varying and start == 0 and self._varies(end):
            # A slice stops at the end of its axis, and counts a negative end from there.
            length = self.op.shape(data)[axis]
            end = formula("Where", formula("Less", end, 0), formula("Add", end, length), end)
            index, time = self.offsets, self._repeat(formula("Min", end, length), axis)
        elif data not in self.loop.varying and self._is_next(start, end):
            index = self.size(start)
        else:
            raise Declined("a step takes a slice that is neither one row nor the first few")
        picked = self.op.Gather(self.loop.lift(data), self.op.Unsqueeze(index, [1]), axis=axis)
        return Rows(self.op.move_axis(picked, axis, 0), time)

    def _range(self, node: ir.Node) -> Rows:
        start, limit, stride = (self.op.sizes(v, "range")[0] for v in inputs(node, 3))
        if (start, stride) != (0, 1):
            raise Declined("a step counts from other than 0, or by other than 1")
        offsets = self.op.cast(self.offsets, node.outputs[0].dtype)
        return Rows(self.op.Unsqueeze(offsets, [1]), self._repeat(limit, 0))

    def _expand(self, node: ir.Node) -> Rows:
        wanted = self.op.sizes(inputs(node, 2)[1], "shape")
        rank = max(len(wanted), self.op.rank(inputs(node, 1)[0]))
        rows = self._with_rank(inputs(node, 1)[0], rank)
        time, lengths = rows.time, self.op.shape(rows.value)[1:]
        for axis, size in enumerate([1] * (rank - len(wanted)) + wanted):
            if size == 1 or (node.op_type == "Expand" and size == lengths[axis] and axis != time):
                continue
            if lengths[axis] != 1 or time is not None:
                raise Declined("a step repeats more than one row, or along two axes")
            time = self._repeat(size, axis)
        return Rows(rows.value, time)

    _tile = _expand

    def _reshape(self, node: ir.Node) -> Rows:
        """Only axes of length 1 may come and go, so no element changes its place."""
        rows = self.rows(inputs(node, 1)[0])
        lengths: list[Any] = self.op.shape(rows.value)[1:]
        if rows.time is not None:
            lengths[rows.time] = self.repeats
        if node.op_type == "Reshape":
            wanted = self.op.sizes(inputs(node, 2)[1], "shape")
            wanted = [lengths[axis] if size == 0 else size for axis, size in enumerate(wanted)]
        else:
            axes = attribute(node, "axes") or self.op.constant(inputs(node, 2)[1], "axes").tolist()
            wanted = [n for i, n in enumerate(lengths) if {i, i - len(lengths)}.isdisjoint(axes)]
            if node.op_type == "Unsqueeze":
                wanted = list(lengths)
                for axis in sorted(axis % (len(lengths) + len(axes)) for axis in axes):
                    wanted.insert(axis, 1)
        kept = [axis for axis, size in enumerate(lengths) if size != 1]
        places = [axis for axis, size in enumerate(wanted) if size != 1]
        if len(places) == len(kept) + 1 and -1 in wanted:
            places.remove(wanted.index(-1))
        if len(kept) != len(places) or any(
            wanted[place] not in (-1, lengths[axis])
            for axis, place in zip(kept, places, strict=True)
        ):
            raise Declined("a step reshapes its rows into other rows")
        x = rows.value
        if dropped := [axis + 1 for axis in range(len(lengths)) if axis not in kept]:
            x = self.op.Squeeze(x, dropped)
        if added := [axis + 1 for axis in range(len(wanted)) if axis not in places]:
            x = self.op.Unsqueeze(x, added)
        return Rows(x, None if rows.time is None else places[kept.index(rows.time)])

    _squeeze = _unsqueeze = _reshape

    def _with_rank(self, value: ir.Value, rank: int) -> Rows:
        rows = self.rows(value)
        if not (missing := rank + 1 - self.op.rank(rows.value)):
            return rows
        widened = self.op.Unsqueeze(rows.value, list(range(1, missing + 1)))
        return Rows(widened, None if rows.time is None else rows.time + missing)

    def _repeat(self, count: Size, axis: int) -> int:
        if self.repeats not in (None, count):
            raise Declined("a step repeats by two different counts")
        self.repeats = count
        return axis

    def _varies(self, size: Size) -> bool:
        return any(leaf.value in self.loop.varying for leaf in leaves(size))

    def _is_next(self, start: Size, end: Size) -> bool:
        is_step = isinstance(start, Element) and start.value in (
            self.loop.step,
            *self.loop.counters,
        )
        return is_step and end in (formula("Add", start, 1), formula("Add", 1, start))
