"""Run a graph on ONNX's reference implementation: plain NumPy, written beside the standard.

Where that is known to be wrong or very slow, the formulas below stand in, in float64.
A node that would take minutes is declined.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from audionnx.core.nodes import RECURRENT, attribute, operator
from audionnx.graph.fold import evaluator_of
from audionnx.graph.window import windows_of
from audionnx.verify.stepper import Kernel, Stepper
from audionnx.verify.trace import Value

# These loop over their elements in Python.
_SLOW = {
    "ConvTranspose",
    "LpPool",
    "MaxPool",
    "Col2Im",
    "GatherND",
    "GridSample",
    "Resize",
    "ScatterElements",
    "ScatterND",
}
_SLOW_LIMIT = 60_000


class Specification(Stepper):
    """An operator of ONNX Runtime's own domain has no other definition, and runs there."""

    version: str = onnx.__version__

    def make_kernel(self, node: onnx.NodeProto, inputs: dict[str, Value]) -> Kernel:
        if operator(node).startswith("com.microsoft"):
            return super().make_kernel(node, inputs)
        opsets = {opset.domain: opset.version for opset in self.model.opset_import}
        if operator(node) == "BatchNormalization" and len(list(filter(None, node.output))) == 1:
            opsets[""] = max(opsets[""], 15)  # its older versions mix in the batch's statistics
        evaluator = evaluator_of(node, opsets)

        def kernel(arrays: list[Any]) -> list[Any]:
            feeds = dict(zip(inputs, arrays, strict=True))
            given: list[Any] = [feeds.get(name) for name in node.input]
            with np.errstate(all="ignore"):
                if own := _own_kernel(node):
                    results = own(node, *given)
                    return [
                        result for name, result in zip(node.output, results, strict=False) if name
                    ]
            if operator(node) in _SLOW and given[0].size > _SLOW_LIMIT:
                raise NotImplementedError(f"The reference {node.op_type} is too slow at this size.")
            with np.errstate(all="ignore"):
                made = evaluator.run([name for name in node.output if name], feeds)
            return [_as_typed(result, node, given) for result in made]

        return kernel


def _as_typed(result: Any, node: onnx.NodeProto, given: list[Any]) -> Any:
    """NumPy promotes to float64 where ONNX keeps the input's type, and unwraps scalars."""
    if isinstance(result, list) or result is None:
        return result
    result = np.asarray(result)
    floats = [a.dtype for a in given if isinstance(a, np.ndarray) and a.dtype.kind == "f"]
    is_chosen = attribute(node, "to") or attribute(node, "dtype") or node.op_type == "CastLike"
    if result.dtype == np.float64 and floats and not is_chosen:
        return result.astype(floats[0])
    return result


def _own_kernel(node: onnx.NodeProto) -> Callable[..., list[Any]] | None:
    if operator(node) in RECURRENT:
        return recurrent
    if operator(node) in ("AveragePool", "MaxPool") and not any(node.output[1:]):
        return pool
    is_automatic = attribute(node, "output_shape") or "SAME" in attribute(node, "auto_pad", "")
    return conv_transpose if operator(node) == "ConvTranspose" and not is_automatic else None


# Each activation's defaults for the parameters that it takes, and its formula.
_ACTIVATIONS: dict[str, tuple[dict[str, float], Callable[..., Any]]] = {
    "sigmoid": ({}, lambda x: 1 / (1 + np.exp(-x))),
    "tanh": ({}, np.tanh),
    "relu": ({}, lambda x: np.maximum(x, 0)),
    "softsign": ({}, lambda x: x / (1 + np.abs(x))),
    "softplus": ({}, lambda x: np.logaddexp(x, 0)),
    "hardsigmoid": (
        {"alpha": 0.2, "beta": 0.5},
        lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    ),
    "leakyrelu": ({"alpha": 0.01}, lambda x, alpha: np.where(x < 0, alpha * x, x)),
    "elu": ({"alpha": 1.0}, lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x)),
}


def recurrent(node: onnx.NodeProto, *given: Any) -> list[np.ndarray]:
    """The reference ignores sequence_lens, activations, clip and input_forget."""
    padded: list[Any] = [*given, *[None] * 8]
    x, w, r, bias, lengths, *firsts, peepholes = padded[:8]
    is_batch_first, size = attribute(node, "layout"), r.shape[2]
    if is_batch_first:
        x, firsts = x.swapaxes(0, 1), [a if a is None else a.swapaxes(0, 1) for a in firsts]
    zeros = np.zeros((len(w), x.shape[1], size))
    hidden, cell = (zeros.copy() if first is None else first.astype(np.float64) for first in firsts)
    bias = np.zeros((len(w), 2 * w.shape[1])) if bias is None else bias
    peepholes = np.zeros((len(w), 3 * size)) if peepholes is None else peepholes
    lengths = np.full(x.shape[1], len(x)) if lengths is None else lengths
    steps = np.zeros((len(x), *zeros.shape))
    for side, activations in enumerate(_activations(node, len(w))):
        forward_bias, recurrent_bias = np.split(bias[side], 2)
        terms = x.astype(np.float64) @ w[side].T + forward_bias
        weights = r[side].T.astype(np.float64), recurrent_bias, np.split(peepholes[side], 3)
        is_backwards = side == 1 or attribute(node, "direction") == "reverse"
        for time in range(len(x))[:: -1 if is_backwards else 1]:
            live = time < lengths
            new = _step(node, activations, weights, terms[time], hidden[side], cell[side])
            hidden[side, live], cell[side, live] = (state[live] for state in new)
            steps[time, side, live] = hidden[side, live]
    results = [steps, hidden, cell]
    if is_batch_first:
        results = [steps.transpose(2, 0, 1, 3), hidden.swapaxes(0, 1), cell.swapaxes(0, 1)]
    return [np.ascontiguousarray(result, x.dtype) for result in results]


def _activations(node: onnx.NodeProto, directions: int) -> list[list[Callable[[Any], Any]]]:
    usual = {"LSTM": [b"sigmoid", b"tanh", b"tanh"], "GRU": [b"sigmoid", b"tanh"], "RNN": [b"tanh"]}
    count = len(usual[node.op_type])
    left = {key: list(attribute(node, f"activation_{key}", [])) for key in ("alpha", "beta")}
    found: list[Callable[[Any], Any]] = []
    for name in attribute(node, "activations", usual[node.op_type] * directions):
        defaults, formula = _ACTIVATIONS[name.decode().lower()]
        settings = {
            key: left[key].pop(0) if left[key] else value for key, value in defaults.items()
        }
        found.append(functools.partial(formula, **settings))
    return [found[side * count :][:count] for side in range(directions)]


def _step(
    node: onnx.NodeProto, activations: list[Any], weights: Any, terms: Any, hidden: Any, cell: Any
) -> tuple[Any, Any]:
    (r, bias, peepholes), limit = weights, attribute(node, "clip") or np.inf
    present, past = (np.split(a, r.shape[1] // len(r), axis=1) for a in (terms, hidden @ r + bias))

    def gate(index: int, extra: Any = 0, activation: int = 0) -> Any:
        return activations[activation](np.clip(present[index] + past[index] + extra, -limit, limit))

    if node.op_type == "RNN":
        return gate(0), cell
    if node.op_type == "GRU":
        update, reset, last = gate(0), gate(1), slice(2 * len(r), None)
        is_linear_first = attribute(node, "linear_before_reset")
        past[2] = reset * past[2] if is_linear_first else (reset * hidden) @ r[:, last] + bias[last]
        return (1 - update) * gate(2, activation=1) + update * hidden, cell
    admit = gate(0, peepholes[0] * cell)
    keep = 1 - admit if attribute(node, "input_forget") else gate(2, peepholes[2] * cell)
    cell = keep * cell + admit * gate(3, activation=1)
    return gate(1, peepholes[1] * cell) * activations[2](cell), cell


def conv_transpose(
    node: onnx.NodeProto, x: Any, weights: Any, bias: Any = None
) -> list[np.ndarray]:
    """Each tap adds a scaled copy of the input, spread out by the stride."""
    groups, windows = attribute(node, "group", 1), windows_of(node, weights.shape[2:])
    extra = attribute(node, "output_padding", [0] * len(windows))
    spans = [(n - 1) * window.stride + 1 for n, window in zip(x.shape[2:], windows, strict=True)]
    sizes = [
        n + window.span - 1 + more for n, window, more in zip(spans, windows, extra, strict=True)
    ]
    columns = x.reshape(len(x), groups, x.shape[1] // groups, -1).astype(np.float64)
    result: Any = np.zeros((len(x), groups * weights.shape[1], *sizes))
    for tap in itertools.product(*map(range, weights.shape[2:])):
        matrix = weights[..., *tap].reshape(groups, -1, weights.shape[1]).swapaxes(1, 2)
        places = [
            slice(at * window.dilation, at * window.dilation + span, window.stride)
            for at, window, span in zip(tap, windows, spans, strict=True)
        ]
        result[..., *places] += (matrix @ columns).reshape(*result.shape[:2], *x.shape[2:])
    result = result[
        ..., *(slice(w.before, n - w.after) for n, w in zip(sizes, windows, strict=True))
    ]
    if bias is not None:
        result += bias.reshape(-1, *[1] * len(windows))
    return [result.astype(x.dtype)]


def pool(node: onnx.NodeProto, x: Any) -> list[np.ndarray]:
    """One axis at a time. The reference misplaces its windows under ceil_mode."""
    result = x.astype(np.float64)
    for axis, (length, declared) in enumerate(zip(x.shape[2:], windows_of(node), strict=True)):
        window = declared.padded(length)
        end = length + window.after
        overhang = window.stride - 1 if window.rounds_up else 0
        starts = np.arange(-window.before, end + overhang - window.span + 1, window.stride)
        starts = starts[starts < length] if overhang else starts
        places = starts[:, None] + np.arange(window.taps) * window.dilation
        inside = (places >= 0) & (places < length)
        windows = np.moveaxis(result, 2 + axis, -1)[..., places.clip(0, length - 1)]
        if node.op_type == "MaxPool":
            pooled = np.where(inside, windows, -np.inf).max(-1)
        else:
            counted = places < end if attribute(node, "count_include_pad") else inside
            pooled = np.where(inside, windows, 0).sum(-1) / counted.sum(-1)
        result = np.moveaxis(pooled, -1, 2 + axis)
    return [result.astype(x.dtype)]
