"""Rules for LSTM, GRU and RNN. Runtimes implement the forward, time-first layer, and no more."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import RECURRENT, attribute, constant, inputs
from audionnx.graph.builder import FLOAT, INT32, Builder, Declined
from audionnx.tools.rewrite.rule import EVERY, OPENVINO, TRACT, Replacement, cures, rule

_USUAL_ACTIVATIONS = {
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "RNN": ["Tanh"],
}
# The parameters that each activation takes from activation_alpha and activation_beta.
_PARAMETERS = {"Sigmoid": (), "Tanh": (), "Relu": (), "Softsign": (), "Softplus": ()}
_PARAMETERS_TAKEN = {"HardSigmoid": ("alpha", "beta"), "LeakyRelu": ("alpha",), "Elu": ("alpha",)}

Activation = Callable[[Builder, ir.Value], ir.Value]


def is_unusual(node: ir.Node) -> bool:
    return has_other_settings(node) or has_peepholes(node)


def has_other_settings(node: ir.Node) -> bool:
    usual = [name.lower() for name in _USUAL_ACTIVATIONS[node.op_type]]
    named = [name.lower() for name in attribute(node, "activations", [])]
    return named not in ([], usual, usual * 2) or any(
        attribute(node, n) for n in ("clip", "input_forget")
    )


def has_peepholes(node: ir.Node) -> bool:
    peepholes = inputs(node, 8)[7]
    stored = constant(peepholes)
    return peepholes is not None and (stored is None or bool(stored.any()))


def has_ragged_lengths(node: ir.Node) -> bool:
    """Whether `sequence_lens` may stop a sequence before the end of the input."""
    x, *_, lengths = inputs(node, 5)
    stored = constant(lengths)
    steps = x.shape[attribute(node, "layout", 0)] if x.shape else None
    return lengths is not None and (stored is None or bool(np.any(stored != steps)))


@rule(*RECURRENT, first=EVERY, early=True)
def batch_first(op: Builder, node: ir.Node) -> Replacement:
    """A batch-first recurrent layer becomes a time-first one between Transposes.

    before: LSTM<layout=1>(x)
    after:  Transpose(LSTM(Transpose(x)))
    """
    if not attribute(node, "layout"):
        return None
    given = [
        op.Transpose(value, perm=[1, 0, 2]) if value and slot in (0, 5, 6) else value
        for slot, value in enumerate(node.inputs)
    ]
    steps, *last = op.copy(node, given, layout=None)
    return [
        op.Transpose(steps, perm=[2, 0, 1, 3]),
        *(op.Transpose(v, perm=[1, 0, 2]) for v in last),
    ]


@cures(
    TRACT, "runs a reverse layer forwards", lambda node: attribute(node, "direction") == "reverse"
)
@rule(*RECURRENT, later=[TRACT, OPENVINO])
def reverse_direction(op: Builder, node: ir.Node) -> Replacement:
    """A reverse recurrent layer becomes a forward one on reversed time.

    tract runs it forwards, with no error.

        before: LSTM<direction="reverse">(x)
        after:  reversed(LSTM(reversed(x)))
    """
    if attribute(node, "direction") != "reverse" or attribute(node, "layout"):
        return None
    if has_ragged_lengths(node):
        raise Declined("its sequences may have different lengths")
    steps, *last = op.copy(node, [_reversed(op, node.inputs[0]), *node.inputs[1:]], direction=None)
    return [_reversed(op, steps), *last]


@rule(*RECURRENT, first=[TRACT])
def explicit_state(op: Builder, node: ir.Node) -> Replacement:
    """A recurrent layer with a dynamic batch is given its zero state.

    tract aborts when it has to make those zeros itself.

        before: GRU(x[T, batch, F])
        after:  GRU(x, , Expand(0, [1, batch, hidden]))
    """
    given = inputs(node, max(len(node.inputs), 7 if node.op_type == "LSTM" else 6))
    x, weights, recurrent = given[:3]
    if attribute(node, "layout") or all(given[5:7]) or isinstance(batch := op.shape(x)[1], int):
        return None
    shape = op.vector([op.shape(weights)[0], batch, op.shape(recurrent)[2]])
    zeros = op.Expand(op.value(0, x.dtype), shape)
    return op.copy(node, [*given[:5], *(state or zeros for state in given[5:7]), *given[7:]])


@cures(TRACT, "ignores a layer's clip, activations and input_forget", has_other_settings)
@cures(OPENVINO, "ignores sequence_lens when time is dynamic", has_ragged_lengths)
@cures(OPENVINO, "ignores input_forget", lambda node: attribute(node, "input_forget"))
@cures(OPENVINO, "ignores peepholes", has_peepholes)
@rule(*RECURRENT, later=[TRACT, OPENVINO])
def unusual_cell(op: Builder, node: ir.Node) -> Replacement:
    """A layer with peepholes, a clip, lengths or other activations becomes a Scan of its cell.

    tract and OpenVINO each ignore some of these, with no error.

        before: LSTM(x, w, r, b, , h, c, peepholes)
        after:  Scan<one step, gate by gate>(h, c, MatMul(x, w) + b)
    """
    if attribute(node, "layout") or not (is_unusual(node) or has_ragged_lengths(node)):
        return None
    op.require_opset(11)
    direction = attribute(node, "direction", "forward")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    activations = _activations(node, len(backwards))
    sides = [
        _one_direction(op, node, side, flag, activations) for side, flag in enumerate(backwards)
    ]
    joined = []
    for position, parts in enumerate(zip(*sides, strict=True)):
        axis = int(position == 0)
        joined.append(op.Concat(*(op.Unsqueeze(part, [axis]) for part in parts), axis=axis))
    return joined[: len(node.outputs)]


def _reversed(op: Builder, x: Any) -> ir.Value:
    op.require_opset(11)
    if isinstance(length := op.shape(x)[0], int):
        return op.Gather(x, np.arange(length)[::-1])
    # tract cannot step a Slice along a dynamic axis, and would give a Range a length of its own.
    ones = op.Expand(op.value(1, FLOAT), op.vector([length]))
    return op.Gather(x, op.cast(op.Sub(op.CumSum(ones, 0, reverse=1), 1), INT32))


def _activations(node: ir.Node, directions: int) -> list[Activation]:
    known = {
        name.lower(): (name, taken) for name, taken in (_PARAMETERS | _PARAMETERS_TAKEN).items()
    }
    left = {key: list(attribute(node, f"activation_{key}", [])) for key in ("alpha", "beta")}
    found: list[Activation] = []
    for named in attribute(node, "activations", _USUAL_ACTIVATIONS[node.op_type] * directions):
        if named.lower() not in known:
            raise Declined(f"its activation {named} has no operator of its own")
        name, taken = known[named.lower()]
        settings = {key: left[key].pop(0) for key in taken if left[key]}
        found.append(lambda op, x, name=name, settings=settings: getattr(op, name)(x, **settings))  # type: ignore[misc]
    return found


def _one_direction(
    op: Builder, node: ir.Node, side: int, backwards: bool, activations: list[Activation]
) -> list[ir.Value]:
    """The hidden state at every step, and each state after the last."""
    x, weights, recurrent, bias, lengths, *firsts, _ = inputs(node, 8)
    w, r = (op.constant(value, "weight")[side].T for value in (weights, recurrent))
    b = np.zeros(2 * r.shape[1]) if bias is None else op.constant(bias, "bias")[side]
    count = len(_USUAL_ACTIVATIONS[node.op_type])
    terms = op.Add(op.MatMul(x, w), b[: r.shape[1]])
    zeros = op.zeros_like(op.Slice(op.Gather(terms, 0), [0], [len(r)], [1]))
    firsts = [
        zeros if v is None else op.Gather(v, side) for v in firsts[: 1 + (node.op_type == "LSTM")]
    ]
    scanned = [terms]
    if has_ragged_lengths(node):  # 1 while a sequence lasts, and 0 after it
        times = op.CumSum(op.Add(op.zeros_like(op.Slice(terms, [0], [1], [2])), 1), 0)
        limits = op.Unsqueeze(op.cast(lengths, FLOAT), [1])
        scanned.append(op.cast(op.Not(op.Greater(op.cast(times, FLOAT), limits)), x.dtype))
    if backwards:
        scanned = [_reversed(op, value) for value in scanned]

    inner = Builder(op.opset, op.names, op.analysis)
    states = [_body_input(op, zeros, 0) for _ in firsts]
    rows = [_body_input(op, value, 1) for value in scanned]
    cell = _Cell(inner, node, side, r, b[r.shape[1] :], activations[side * count :][:count])
    following = cell.step(rows[0], *states)
    hidden = following[0]
    for is_live in rows[1:]:
        hidden = inner.Mul(hidden, is_live)
        pairs = zip(states, following, strict=True)
        following = [inner.Add(old, inner.Mul(inner.Sub(new, old), is_live)) for old, new in pairs]
    ends = [inner.Identity(value) for value in (*following, hidden)]
    body = ir.Graph(states + rows, ends, nodes=inner.nodes, name=op.new_name())
    settings: dict[str, Any] = {"body": body, "num_scan_inputs": len(rows)}
    *last, steps = op.add(ir.node("Scan", firsts + scanned, settings, num_outputs=len(ends)))
    for value in (*last, steps):
        value.type, value.shape = zeros.type, zeros.shape
    steps.shape = ir.Shape([terms.shape[0], *zeros.shape])  # type: ignore[index, misc]
    return [_reversed(op, steps) if backwards else steps, *last]


def _body_input(op: Builder, like: ir.Value, dropped_axes: int) -> ir.Value:
    op.shape(like)  # declines if the rank is unknown
    shape = ir.Shape(list(like.shape or ())[dropped_axes:])
    return ir.Value(name=op.new_name(), type=like.type, shape=shape)


class _Cell:
    """One step, by the standard's formulas. `terms` holds the input's share of each gate."""

    def __init__(
        self,
        op: Builder,
        node: ir.Node,
        side: int,
        r: Any,
        bias: Any,
        activations: list[Activation],
    ) -> None:
        self.op, self.node, self.side, self.size = op, node, side, len(r)
        self.r, self.bias, self.activations = r, bias, activations

    def step(
        self, terms: ir.Value, hidden: ir.Value, cell: ir.Value | None = None
    ) -> list[ir.Value]:
        op = self.op

        def gate(index: int, memory: ir.Value = hidden, gain: ir.Value | None = None) -> ir.Value:
            span = slice(index * self.size, (index + 1) * self.size)
            past = op.Add(op.MatMul(memory, self.r[:, span]), self.bias[span])
            present = op.Slice(terms, [span.start], [span.stop], [1])
            return op.Add(present, past if gain is None else op.Mul(gain, past))

        if self.node.op_type == "RNN":
            return [self._activate(0, gate(0))]
        if self.node.op_type == "GRU":
            update, reset = self._activate(0, gate(0)), self._activate(0, gate(1))
            is_linear_first = attribute(self.node, "linear_before_reset")
            new = self._activate(
                1, gate(2, gain=reset) if is_linear_first else gate(2, op.Mul(reset, hidden))
            )
            return [op.Add(new, op.Mul(update, op.Sub(hidden, new)))]
        stored = inputs(self.node, 8)[7]
        peepholes = (
            np.zeros(3 * self.size)
            if stored is None
            else op.constant(stored, "peephole")[self.side]
        )

        def peeping(index: int, memory: Any) -> ir.Value:
            return self._activate(
                0, op.Add(gate(index), op.Mul(memory, np.split(peepholes, 3)[index]))
            )

        admit = peeping(0, cell)
        is_coupled = attribute(self.node, "input_forget")
        keep = op.Sub(1, admit) if is_coupled else peeping(2, cell)
        cell = op.Add(op.Mul(keep, cell), op.Mul(admit, self._activate(1, gate(3))))
        return [op.Mul(peeping(1, cell), self.activations[2](op, cell)), cell]

    def _activate(self, which: int, x: ir.Value) -> ir.Value:
        if limit := attribute(self.node, "clip"):
            x = self.op.Clip(x, self.op.value(-limit, x.dtype), self.op.value(limit, x.dtype))
        return self.activations[which](self.op, x)
