"""Two edits that make a one-chunk model cheaper to batch. See notebook 19.

    A Conv over a few frames              becomes     one matrix product
    An LSTM cell spelled gate by gate     becomes     one LSTM node

Convolution kernels are tuned for long signals. Over four frames most of their time goes on
setting up, and some taps never see anything but padding.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import attribute, constant, inputs, made_by, operator
from audionnx.graph.builder import Builder
from audionnx.graph.compact import builder_for, hand_over
from audionnx.graph.window import windows_of

MAX_FRAMES = 32


def convs_to_gemms(graph: ir.Graph) -> int:
    """Gather each output frame's window into a row, and multiply once. Returns how many."""
    return sum(_to_gemm(node) for node in list(graph) if operator(node) == "Conv")


def _to_gemm(conv: ir.Node) -> bool:
    x, weight, bias = inputs(conv, 3)
    kernel = constant(weight)
    if kernel is None or kernel.ndim != 3 or x.shape is None or x.shape.is_dynamic(2):
        return False
    (window,) = windows_of(conv, kernel.shape[2:])
    if attribute(conv, "group", 1) != 1 or window.is_same:
        return False
    length = x.shape[2]
    starts = np.arange(-window.before, length + window.after - window.span + 1, window.stride)
    positions = starts[:, None] + np.arange(window.taps) * window.dilation
    inside = (positions >= 0) & (positions < length)
    if len(positions) > MAX_FRAMES or not inside.any():
        return False
    useful = inside.any(axis=0)
    matrix = kernel[:, :, useful].T.reshape(-1, len(kernel))  # [taps * channels, outputs]

    op = builder_for(conv)
    frames = op.Transpose(x, perm=[0, 2, 1])
    if not inside[:, useful].all():  # one frame of zeros stands for all the padding
        frames = op.Pad(frames, [0, 0, 0, 0, 1, 0])
    windows = op.Gather(frames, np.where(inside, positions, length)[:, useful], axis=1)
    rows = op.Reshape(windows, [-1, len(matrix)])
    product = op.Gemm(rows, matrix, *filter(None, [bias]))
    frames = op.Reshape(product, [-1, len(positions), len(kernel)])
    _replace(conv.outputs, [op.Transpose(frames, perm=[0, 2, 1])], op)
    return True


def fuse_lstm_cells(graph: ir.Graph) -> None:
    """Replace each `c' = f * c + i * g; h' = o * tanh(c')` whose gates are `x W + h R + b`."""
    for hidden in [node.outputs[0] for node in graph]:
        for gates, old_cell, cell in _cells(hidden):
            if all(gates) and _to_lstm(gates, old_cell, hidden, cell):
                break


def _cells(hidden: ir.Value) -> Iterator[tuple[list[Any], ir.Value, ir.Value]]:
    """Each way to read the products as a cell, with its gates in the order that ONNX has them."""
    for output, squashed in _either_order(hidden, "Mul"):
        cell = _argument(squashed, "Tanh")
        for kept, added in _either_order(cell, "Add"):
            for forget, old_cell in _either_order(kept, "Mul"):
                for admit, candidate in _either_order(added, "Mul"):
                    gates = [_argument(gate, "Sigmoid") for gate in (admit, output, forget)]
                    yield [*gates, _argument(candidate, "Tanh")], old_cell, cell


def _to_lstm(gates: list[ir.Value], old_cell: ir.Value, hidden: ir.Value, cell: ir.Value) -> bool:
    split, shape = made_by(gates[0], "Split"), hidden.shape
    if not split or set(gates) != set(split.outputs) or hidden.dtype != ir.DataType.FLOAT:
        return False
    if shape is None or len(shape) != 2 or any(v.shape != shape for v in [*gates, old_cell]):
        return False
    batch, size = shape.numpy()
    order = np.concatenate([np.arange(size) + size * split.outputs.index(g) for g in gates])
    terms, bias = [], np.zeros(4 * size, np.float32)
    for term in _summands(split.inputs[0]):
        if (array := constant(term)) is not None and array.shape[-1:] == (array.size,):
            bias += array.ravel()
        elif term.shape == (batch, 4 * size) and (product := _linear(term)):
            terms.append(product[:2])
            bias += product[2]
        else:
            return False
    # The sum is symmetric. The recurrent term is the one that is read straight from an input.
    terms.sort(key=lambda term: (term[0].shape != shape, _depth(term[0])))
    if len(terms) != 2 or terms[0][0].shape != shape:
        return False
    (old_hidden, recurrent), (x, forward) = terms
    op = builder_for(split)
    steps, *state = (op.Unsqueeze(value, [0]) for value in (x, old_hidden, old_cell))
    weights = forward[None, order], recurrent[None, order], np.pad(bias[order], (0, 4 * size))[None]
    _, *last = op.multi("LSTM", [steps, *weights, None, *state], {"hidden_size": size}, 3)
    _replace([hidden, cell], [op.Squeeze(value, [0]) for value in last], op)
    return True


def _replace(olds: Sequence[ir.Value], news: Sequence[ir.Value], op: Builder) -> None:
    graph: Any = olds[0].graph
    graph.extend(op.nodes)
    for old, new in zip(olds, news, strict=True):
        hand_over(old, new)
    graph.sort()


def _summands(value: ir.Value) -> list[ir.Value]:
    node = made_by(value, "Add")
    return [term for side in node.inputs for term in _summands(side)] if node else [value]


def _linear(value: ir.Value) -> tuple[ir.Value, np.ndarray, Any] | None:
    """`(x, weights [outputs, inputs], bias)` if `value` is x times a constant matrix."""
    node = made_by(value, "Gemm", "MatMul")
    if not node or attribute(node, "transA"):
        return None
    x, matrix, offset = inputs(node, 3)
    weights, bias = constant(matrix), constant(offset) if offset else np.zeros(1, np.float32)
    if weights is None or bias is None or weights.ndim != 2 or bias.ndim > 1:
        return None
    weights = weights if attribute(node, "transB") else weights.T
    return x, weights * attribute(node, "alpha", 1.0), bias * attribute(node, "beta", 1.0)


def _depth(value: ir.Value | None) -> int:
    """How many nodes lie between a value and an input, along first inputs."""
    depth = 0
    while value is not None and (node := value.producer()) and node.inputs:
        value, depth = node.inputs[0], depth + 1
    return depth


def _argument(value: ir.Value, op_type: str) -> Any:
    node = made_by(value, op_type)
    return node.inputs[0] if node else None


def _either_order(value: ir.Value | None, op_type: str) -> list[Sequence[ir.Value]]:
    node = made_by(value, op_type)
    return [node.inputs, node.inputs[::-1]] if node else []
