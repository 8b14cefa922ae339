"""One computing node, rewritten to work on many independent chunks at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.errors import InputError
from audionnx.core.nodes import ELEMENTWISE, RECURRENT
from audionnx.graph.builder import Builder
from audionnx.tools.batching.numbering import Trace
from audionnx.tools.batching.store import Rows, Store

# These already treat their first axis as a batch.
BATCHED = frozenset(
    """
    AveragePool BatchNormalization Conv ConvTranspose GlobalAveragePool GlobalMaxPool
    InstanceNormalization MaxPool STFT
    """.split()
)
DEFAULT_AXIS = {
    "ArgMax": 0,
    "ArgMin": 0,
    "LayerNormalization": -1,
    "LogSoftmax": -1,
    "Softmax": -1,
}


class _NewGraph(Builder):
    """The old graph is left behind, so each weight that a new node reads is copied out of it."""

    def value(self, content: Any, dtype: ir.DataType | None = None) -> Any:
        if isinstance(content, ir.Value) and content.const_value is not None:
            return super().value(content.const_value.numpy())
        return super().value(content, dtype)


class Lifter:
    """Emits the many-chunk form of nodes whose inputs are all in `store`."""

    def __init__(self, trace: Trace, is_long: bool) -> None:
        self.trace, self.ids = trace, trace.ids
        self.op = _NewGraph(trace.model.opset_imports[""])
        self.store = Store(self.op, trace.count, is_long=is_long)

    def lift(self, node: ir.Node) -> None:
        if not self._lift_directly(node):
            self.scan([node], self.trace.varying(node), [v for v in node.outputs if v in self.ids])

    def scan(
        self,
        nodes: Sequence[ir.Node],
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        carried: Sequence[tuple[ir.Value, ir.Value, ir.Value]] = (),
    ) -> Sequence[ir.Value]:
        """Run `nodes` as they are, chunk by chunk. This suits any operator, but gains no speed.

        `carried` holds (state input, its next value, its first value). Returns the last states.
        """
        body = _NewGraph(self.op.opset)
        entering = [given for given, _, _ in carried] + list(inputs)
        inner = {value: ir.Value(type=value.type, shape=value.shape) for value in entering}
        body_inputs = list(inner.values())
        for node in nodes:
            arguments = [inner.get(value, value) for value in node.inputs]  # type: ignore[arg-type]
            inner.update(zip(node.outputs, body.copy(node, arguments), strict=True))
        body_outputs = []
        for value in [following for _, following, _ in carried] + list(outputs):
            body_outputs.append(body.Identity(inner.get(value, value)))
            body_outputs[-1].type, body_outputs[-1].shape = value.type, value.shape
        graph = ir.Graph(body_inputs, body_outputs, nodes=body.nodes, name="one_chunk")
        firsts = [first for *_, first in carried]
        scanned = [self.store.take(self.ids[v]) for v in inputs]
        settings = {"body": graph, "num_scan_inputs": len(inputs)}
        results = self.op.multi("Scan", firsts + scanned, settings, len(body_outputs))
        for value, result in zip(outputs, results[len(carried) :], strict=True):
            self._place(value, result)
        return results[: len(carried)]

    def _lift_directly(self, node: ir.Node) -> bool:
        varying, kind = self.trace.varying(node), node.op_type
        if kind in RECURRENT:
            return self._recurrent(node)
        if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
            return False
        only_first = varying == [node.inputs[0]]
        if kind in ELEMENTWISE and (only_first or kind not in ("Clip", "PRelu")):
            return self._elementwise(node, varying)
        if kind == "MatMul" and not only_first:
            matrices = all(v is not None and v.shape and len(v.shape) > 1 for v in node.inputs)
            return matrices and self._broadcast(node)
        if not only_first:
            return False
        ids, settings = self.ids[varying[0]], dict[str, Any](node.attributes)
        rest: list[Any] = list(node.inputs[1:])
        if kind in ("Gemm", "MatMul"):
            return self._linear(node, ids)
        if kind == "Pad" and not any(rest[2:]):
            before, after = np.split(_array(rest[0]), 2)
            rest, has_batch = [np.r_[0, before, 0, after], *rest[1:2]], False
        elif kind.startswith("Reduce") and not node.attributes.get_int("noop_with_empty_axes", 0):
            axes = _array(rest[0]) if rest and rest[0] else np.arange(0)
            rest, has_batch = [(axes % ids.ndim if axes.size else np.arange(ids.ndim)) + 1], False
        elif kind in DEFAULT_AXIS:
            settings["axis"] = node.attributes.get_int("axis", DEFAULT_AXIS[kind]) % ids.ndim + 1
            has_batch = False
        elif not (has_batch := kind in BATCHED):
            return False
        if not ids.ndim:
            return False
        x = self.store.take(ids, (-1, *ids.shape[has_batch:]))
        self._place(node.outputs[0], self.op.op(kind, x, *rest, **settings), merged=has_batch)
        return True

    def _place(self, value: ir.Value, result: ir.Value, merged: bool = False) -> None:
        self.store.place(self.ids[value], Rows(result, (-1, *self.ids[value].shape[merged:])))

    def _elementwise(self, node: ir.Node, varying: list[ir.Value]) -> bool:
        """Order means nothing to these, so the numbers stay in the order that they are stored."""
        made = self.ids[node.outputs[0]]
        if any(self.ids[value].size != made.size for value in varying):
            return self._broadcast(node)
        order = self.store.stored_order(self.ids[varying[0]])
        rows = {value: self.store.rows(self.ids[value].ravel()[order]) for value in varying}
        constants = {v: _array(v) for v in node.inputs if v is not None and v not in rows}
        shape = rows[varying[0]].shape
        # Kernels work along the last axis, so it should be long.
        if shape is None or shape[-1] < 16 or any(array.size > 1 for array in constants.values()):
            shape = (-1, made.size)
        inputs: dict[ir.Value | None, Any] = {None: None}
        inputs |= {value: found.reshaped(self.op, shape) for value, found in rows.items()}
        for value, array in constants.items():
            spread = np.broadcast_to(array, made.shape).ravel()[order]
            inputs[value] = spread if array.size > 1 else array.reshape(())
        result = self.op.op(node.op_type, *map(inputs.get, node.inputs), **node.attributes)
        self.store.place(made.ravel()[order], Rows(result, shape))
        return True

    def _broadcast(self, node: ir.Node) -> bool:
        rank = self.ids[node.outputs[0]].ndim
        inputs = [
            self.store.take(np.array(self.ids[v], ndmin=rank)) if v in self.ids else v
            for v in node.inputs
        ]
        self._place(node.outputs[0], self.op.op(node.op_type, *inputs, **node.attributes))
        return True

    def _linear(self, node: ir.Node, ids: np.ndarray) -> bool:
        """Constant weights: the rows of every chunk go through one matrix product."""
        weights, *bias = (_array(value) for value in node.inputs[1:] if value is not None)
        if weights.ndim != 2 or any(array.ndim > 1 and len(array) > 1 for array in bias):
            return False
        settings = dict[str, Any](node.attributes)
        if settings.pop("transA", None) and node.attributes.get_int("transA"):
            ids = ids.T
        rows = self.store.take(ids, (-1, ids.shape[-1]))
        made = self.ids[node.outputs[0]]
        if bias or settings or not self._mirrored(rows, weights, made):
            result = self.op.op(node.op_type, rows, weights, *bias, **settings)
            self.store.place(made, Rows(result, (-1, made.shape[-1])))
        return True

    def _mirrored(self, rows: ir.Value, weights: np.ndarray, made: np.ndarray) -> bool:
        """Halve a product with a windowed Fourier basis. Cosines are even about the middle row and
        sines are odd, so the two halves of each row can be added, or subtracted, first."""
        half = len(weights) // 2
        if half < 32 or len(weights) % 2 or weights.shape[1] % 2 or weights.dtype != np.float32:
            return False
        cosines, sines = np.split(weights, 2, axis=1)
        asymmetry = [weights[0], cosines[1:] - cosines[:0:-1], sines[1:] + sines[:0:-1]]
        rounding = np.abs(weights).max() * 2**-23
        if not all(np.abs(error).max() <= rounding for error in asymmetry):
            return False
        left = self.op.Slice(rows, [1], [half + 1], [1])
        right = self.op.Slice(rows, [-1], [half - 1], [1], [-1])
        for join, basis, ids in zip(
            ("Add", "Sub"), (cosines, sines), np.split(made, 2, axis=-1), strict=True
        ):
            folded = np.vstack([basis[1:half], basis[half] / 2])  # the middle is its own mirror
            part = self.op.MatMul(self.op.op(join, left, right), folded)
            self.store.place(ids, Rows(part, (-1, ids.shape[-1])))
        return True

    def is_plain_recurrent(self, node: ir.Node) -> bool:
        """Constant weights, time first, and every sequence at its full length."""
        if node.op_type not in RECURRENT or node.attributes.get_int("layout", 0) == 1:
            return False
        x, *others = node.inputs
        if x not in self.ids or any(v in self.ids for v in others[:4] + others[6:]):
            return False
        lengths = others[3] if len(others) > 3 else None
        return lengths is None or bool((_array(lengths) == len(self.ids[x])).all())

    def _recurrent(self, node: ir.Node) -> bool:
        """A layer that carries nothing between chunks: they join its batch, which is axis 1."""
        inputs: list[Any] = [*node.inputs, None, None]
        if not self.is_plain_recurrent(node):
            return False
        if any(v is not None and v not in self.ids and _array(v).any() for v in inputs[5:7]):
            return False
        for slot in (0, 4, 5, 6):
            value = inputs[slot] if slot < len(inputs) else None
            if value in self.ids:
                ids = self.ids[value].swapaxes(0, 1)
                if ids.shape[1] == 1:
                    inputs[slot] = self.store.take(ids, (1, -1, ids.shape[2]))
                else:
                    chunks = self.store.take(ids, (-1, *ids.shape[1:]))
                    inputs[slot] = self.op.Transpose(chunks, perm=[1, 0, 2])
            elif value is not None:
                inputs[slot] = None  # zeros and full lengths are the defaults
        results = self.op.copy(node, inputs[: len(node.inputs)])
        for value, result in zip(node.outputs, results, strict=True):
            if value in self.ids:
                ids = self.ids[value]
                order = [2, 0, 1, 3] if ids.ndim == 4 else [1, 0, 2]  # the batch comes first again
                if ids.size != ids.shape[-2] * ids.shape[-1]:
                    result = self.op.Transpose(result, perm=order)
                self.store.place(ids.transpose(order), Rows(result))
        return True


def _array(value: ir.Value | None) -> np.ndarray:
    if value is None or value.const_value is None:
        raise InputError("An input that never changes could not be folded. Store it as a weight.")
    return value.const_value.numpy()
