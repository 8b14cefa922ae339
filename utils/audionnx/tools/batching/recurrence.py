"""Carry state across the chunks of one call: by one recurrent layer, by a shift, or by a Scan."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.errors import InputError
from audionnx.graph.builder import END
from audionnx.tools.batching.lift import Lifter
from audionnx.tools.batching.numbering import Trace, in_the_way
from audionnx.tools.batching.store import ZERO, Rows, Store


class OverTime(Lifter):
    """A `Lifter` for chunks that follow one another.

    `store` holds a row for each chunk, `first` the state before the call and `last` the state
    after it. Nodes are lifted as their inputs become known for every chunk.
    """

    def __init__(self, trace: Trace, state: Mapping[ir.Value, ir.Value], is_long: bool) -> None:
        super().__init__(trace, is_long)
        self.state = state
        self.first, self.last = Store(self.op, trace.count), Store(self.op, trace.count)
        self.pending = list(trace.computing)
        self._following = np.full(trace.count, -1)  # for a state id, the id that replaces it
        for given, made in state.items():
            if made not in self.ids or self.ids[made].shape != self.ids[given].shape:
                raise InputError(
                    f"Cannot batch the state {given.name!r}: {made.name!r} must be computed, "
                    "and have the same shape.",
                    given.name,
                )
            self._following[self.ids[given]] = self.ids[made]

    def unroll(self) -> list[ir.Value] | None:
        """Lift every node with no Scan over the state, and return the last state if that works."""
        while self.lift_ready() or any(map(self._across_chunks, self.pending)) or self._shift():
            pass
        ends = [self.ids[made] for made in self.state.values()]
        results = [self.ids[v] for v in self.trace.model.graph.outputs if v in self.ids]
        needed = [ids for ids in results if not any(ids is end for end in ends)]
        if self.pending or not all(self.store.holds(ids).all() for ids in needed):
            return None
        for ids in ends:
            rest = np.unique(ids[~self.last.holds(ids)])
            if not self.store.holds(rest).all():
                return None
            if rest.size:
                rest = rest[self.store.stored_order(rest)]
                row = self.op.Slice(self.store.take(rest), [-1], [END], [0])
                self.last.place(rest, Rows(row, (-1, rest.size)))
        return [self.last.take(ids, ids.shape) for ids in ends]

    def scan_core(self) -> list[ir.Value]:
        """Run what both reads and shapes the state in one Scan, with the rest batched around it."""
        graph = self.trace.model.graph
        stateful = set(self.state)
        for node in graph:
            if stateful.intersection(node.inputs):
                stateful.update(node.outputs)
        wanted = set(self.state.values())
        core: list[ir.Node] = []
        for node in reversed(graph):
            if wanted.intersection(node.outputs) and stateful.intersection(node.outputs):
                core.insert(0, node)
                wanted.update(filter(None, node.inputs))
        made = [*self.state, *(value for node in core for value in node.outputs)]
        after = [node for node in graph if node not in set(core)]
        used_after = {value for node in after for value in node.inputs}
        used_after |= set(graph.outputs) - set(self.state.values())
        inputs = [value for value in self.ids if value in wanted and value not in stateful]
        self.pending = [node for node in self.pending if not stateful.intersection(node.outputs)]
        self.lift_ready()
        # A Scan counts its steps by its inputs, so it needs one even if the state ignores them.
        inputs = inputs or [next(value for value in graph.inputs if value not in stateful)]
        carried = [
            (given, following, self.first.take(self.ids[given], self.ids[given].shape))
            for given, following in self.state.items()
        ]
        last = self.scan(core, inputs, [value for value in made if value in used_after], carried)
        self.pending = [n for n in self.trace.computing if n in after and n.outputs[0] in stateful]
        self.lift_ready()
        return list(last)

    def lift_ready(self) -> bool:
        """Lift the nodes whose inputs are known. True if there were any."""
        waiting = []
        for node in self.pending:
            if all(self.store.holds(self.ids[value]).all() for value in self.trace.varying(node)):
                try:
                    self.lift(node)
                except ValueError as error:
                    raise in_the_way(node, str(error).rstrip(".")) from error
            else:
                waiting.append(node)
        progressed, self.pending = len(waiting) < len(self.pending), waiting
        return progressed

    def _across_chunks(self, node: ir.Node) -> bool:
        """If this layer's last state is its next first state, the chunks are one long sequence."""
        if not self.is_plain_recurrent(node):
            return False
        count = 2 if node.op_type == "LSTM" else 1
        starts = [self.ids.get(value) for value in node.inputs[5 : 5 + count]]  # type: ignore[arg-type]
        made = [*map(self.ids.get, node.outputs), None, None][: 1 + count]
        x = self.ids[node.inputs[0]]  # type: ignore[index]
        if node.attributes.get_string("direction", "forward") != "forward":
            return False
        if len(starts) < count or not self.store.holds(x).all():
            return False
        for slot, start in enumerate(starts):
            ends = [made[1 + slot], made[0][-1] if slot == 0 and made[0] is not None else None]
            if start is None or not any(np.array_equal(self._following[start], e) for e in ends):  # type: ignore[arg-type]
                return False
        inputs: list[Any] = [self.store.take(x, (-1, *x.shape[1:])), *node.inputs[1:4], None]
        inputs += [self.first.take(ids, ids.shape) for ids in starts if ids is not None]
        inputs += node.inputs[7:]
        sequence, *last = self.op.multi(node.op_type, inputs, node.attributes, 1 + count)
        assert starts[0] is not None
        steps = np.full((len(x), *starts[0].shape), ZERO)
        if made[0] is not None:
            self.store.place(made[0], Rows(sequence))
        if made[1] is not None:  # each chunk's last step is its hidden state
            self.store.place(np.concatenate([steps[1:], made[1][None]]), Rows(sequence))
        for ids, value in zip(made[1:], last, strict=True):
            if ids is not None:
                self.last.place(ids, Rows(value))
        self.pending.remove(node)
        return True

    def _shift(self) -> bool:
        """State whose next value is known for every chunk, like a cache, is that value delayed."""
        progressed = False
        for given in self.state:
            ids = self.ids[given].ravel()
            following = self._following[ids]
            ids = ids[~self.store.holds(ids) & self.store.holds(following) & (following != ZERO)]
            if ids.size:
                known = [self.first.take(ids), self.store.take(self._following[ids])]
                delayed = self.op.Slice(self.op.Concat(*known, axis=0), [0], [-1])
                self.store.place(ids, Rows(delayed, (-1, ids.size)))
                progressed = True
        return progressed
