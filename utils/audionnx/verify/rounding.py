"""Measure how far rounding alone moves a model's outputs.

Two correct runtimes add in different orders and approximate `tanh` differently. So a copy of the
model gets a small random error after every node that rounds, and is run a few times. A model that
magnifies those errors, through a logarithm or a long recurrence, magnifies real ones as much.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import ModelProto
from onnx_ir.passes.common import NameFixPass

from audionnx.core.errors import logged
from audionnx.core.model import editable, quiet_libraries
from audionnx.core.nodes import MOVES, RECURRENT, bodies_of, constant, is_used, operator
from audionnx.core.session import Outcome, Session
from audionnx.core.state import Trial
from audionnx.graph.analysis import Analysis
from audionnx.graph.builder import FLOAT, Builder
from audionnx.graph.edit import forget_shapes, inlined, serialised
from audionnx.verify.agreement import column, distances, same_layout
from audionnx.verify.reference import CAREFUL, Implementation, as_reference

DRAWS = (0, 1, 2, 8)  # runs with errors; later ones are made only if a result seems too far off


class Rounding:
    """One model's rounding, measured when it is first asked for. `plain` runs it undisturbed."""

    def __init__(
        self, model: onnx.ModelProto, timeout: float, plain: Implementation | None = None
    ) -> None:
        self._source, self._timeout, self._given = model, timeout, plain
        self._draws: dict[Trial, list[Outcome]] = {}
        self._opened: list[Session] = []

    def spread(
        self,
        trial: Trial,
        output: str,
        count: int,
        calls: slice = slice(None),
        like: Sequence[Any] | None = None,
    ) -> np.ndarray | None:
        """The furthest that each value moved in `count` runs. None if it is not shaped `like`."""
        outcome = self._plain.answer(trial)
        plain = column(outcome.runs[calls], output)
        if outcome.failure or not self._disturbed:
            return None
        draws = self._draws.setdefault(trial, [])
        while len(draws) < count:
            draws.append(self._disturbed.play(trial))
        moved = [column(draw.runs[calls], output) for draw in draws]
        usable = [values for values in moved if same_layout(values, plain)]
        if not usable or not same_layout(plain, like or plain):
            return None
        return functools.reduce(np.maximum, (distances(plain, values) for values in usable))

    def moves_shapes(self, trial: Trial) -> bool:
        """Whether rounding was seen to change an output's shape, as a predicted duration can."""
        for draw in self._draws.get(trial, []):
            for plain, moved in zip(self._plain.answer(trial).runs, draw.runs, strict=False):
                if not same_layout(list(plain.values()), list(moved.values())):
                    return True
        return False

    def close(self) -> None:
        for session in self._opened:
            session.close()

    @functools.cached_property
    def _plain(self) -> Implementation:
        return self._given or Implementation("", "", self._open(as_reference(self._source)))

    @functools.cached_property
    def _disturbed(self) -> Session | None:
        with logged("The model's rounding cannot be measured", Exception):
            return self._open(with_rounding_errors(self._plain.session.model))
        return None

    def _open(self, model: onnx.ModelProto) -> Session:
        self._opened.append(Session(model, options=CAREFUL, timeout=self._timeout))
        return self._opened[-1]


# The largest relative error that one node is given: a few units in the last place.
_ERROR = {FLOAT: 2.0**-22, ir.DataType.DOUBLE: 2.0**-22, ir.DataType.FLOAT16: 2.0**-10}
# These pass numbers on as they are, or make numbers that no rounding touches.
_EXACT = MOVES | {"Abs", "Clip", "Constant", "ConstantOfShape", "Max", "MaxPool", "Min", "Neg"}
_EXACT |= {"ReduceMax", "ReduceMin", "Relu", "SequenceAt", "TopK", "Trilu", "Where"}
_WHOLE = {"Ceil", "Floor", "Round", "Sign"}
# Each runtime has a polynomial of its own for these, whose error does not shrink near zero.
_APPROXIMATED = {"Cos", "Elu", "Erf", "Gelu", "Log", "Mish", "Selu", "Sigmoid", "Sin", "Softplus"}
_APPROXIMATED |= {"Tanh", *RECURRENT}
# A polynomial stops just short of 0 and of 1, every time. In a gate, that adds up over calls.
_SATURATING = {"Sigmoid", "Tanh", *RECURRENT}
# Within a recurrent layer it adds up over steps. Sigmoid(14.5) is 1 - 5e-7, where tract's stops.
_GATE_LIMIT = 14.5
_PRODUCTS = {"Conv", "ConvTranspose", "DFT", "Einsum", "Gemm", "MatMul", "STFT", *RECURRENT}
_LONG_SUMS = {"CumSum", "GlobalAveragePool", "GroupNormalization", "InstanceNormalization"}
_LONG_SUMS |= {"ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare"}


def with_rounding_errors(model: ModelProto) -> ModelProto:
    """A copy that gives slightly other outputs on each run, and the same series in each session."""
    edited = editable(inlined(model))
    with quiet_libraries():
        edited.graph.sort()
        Analysis(edited, symbolic=False).infer_all()
        _Disturber(edited.opset_imports.get("", 0)).visit(edited.graph)
        forget_shapes(edited)
        NameFixPass()(edited)
    return serialised(edited)


class _Disturber:
    def __init__(self, opset: int) -> None:
        self._opset, self._seeds = opset, itertools.count(1)
        # Sizes are often worked out in floats, and 119.99999 would round down to another size.
        self._exact: set[ir.Value] = set()

    def visit(self, graph: ir.Graph) -> None:
        for node in list(graph):
            for body in bodies_of(node):
                self.visit(body)
            name = operator(node)
            is_exact = all(map(self._is_exact, node.inputs)) and not bodies_of(node)
            if name in _WHOLE or (is_exact and name not in _APPROXIMATED | {"DequantizeLinear"}):
                self._exact.update(node.outputs)
            elif name == "QuantizeLinear" or node.op_type.startswith("DynamicQuantize"):
                self._dither(graph, node)
            elif name not in _EXACT and not bodies_of(node):
                if name in _PRODUCTS | _LONG_SUMS and not self._is_exact(node.inputs[0]):
                    self._disturb_input(graph, node)
                if name in ("GRU", "LSTM") and not {"activations", "clip"} & {*node.attributes}:
                    node.attributes["clip"] = ir.AttrFloat32("clip", _GATE_LIMIT)
                for value in node.outputs:
                    if value.dtype in _ERROR and is_used(value):
                        self._disturb_output(graph, node, value)

    def _is_exact(self, value: ir.Value | None) -> bool:
        if value is None or value in self._exact:
            return True
        if value.dtype is not None and not value.dtype.is_floating_point():
            return value.dtype.itemsize > 1 or value.dtype == ir.DataType.BOOL  # not quantized
        stored = constant(value)
        return stored is not None and stored.size <= 8

    def _disturb_input(self, graph: ir.Graph, node: ir.Node) -> None:
        """A sum's error follows the size of its terms, however small the total."""
        x, op = node.inputs[0], Builder(self._opset)
        if x is not None and x.dtype in _ERROR:
            error = self._noise(op, x, 2 * _ERROR[FLOAT])
            node.replace_input_with(0, self._plus(op, x, error, relative=True))
            graph.insert_before(node, op.nodes)

    def _disturb_output(self, graph: ir.Graph, node: ir.Node, value: ir.Value) -> None:
        assert value.dtype is not None
        op, users, name = Builder(self._opset), list(value.uses()), operator(node)
        error = self._noise(op, value, _ERROR[value.dtype])
        if name in _LONG_SUMS and value.dtype != ir.DataType.FLOAT16:
            error = op.Mul(error, _root_of_terms(op, node))
        if name in _SATURATING:
            error = op.Sub(error, np.float32(2 * _ERROR[FLOAT]))
        new = self._plus(op, value, error, relative=True)
        if name in _APPROXIMATED:
            error = self._noise(op, value, _ERROR[value.dtype])
            if name in _SATURATING:
                error = op.Add(error, np.float32(_ERROR[FLOAT]))
            new = self._plus(op, new, error, relative=False, dtype=value.dtype)
        new.type = value.type
        for user, slot in users:
            user.replace_input_with(slot, new)
        for position, output in enumerate(graph.outputs):
            if output is value:
                graph.outputs[position] = new
        new.name, value.name = value.name, None
        graph.insert_after(node, op.nodes)

    def _dither(self, graph: ir.Graph, node: ir.Node) -> None:
        """A runtime that works in integers may round the other way when it is near half a step."""
        x, op = node.inputs[0], Builder(self._opset)
        if x is None or x.dtype not in _ERROR or constant(x) is not None:
            return
        if node.op_type == "QuantizeLinear":
            step = op.ReduceMax(op.Cast(node.inputs[1], to=FLOAT), keepdims=0)
        else:
            step = op.multi("DynamicQuantizeLinear", [x], {}, 3)[1]
        error = op.Mul(self._noise(op, x, 1 / 16), step)
        node.replace_input_with(0, self._plus(op, x, error, relative=False))
        graph.insert_before(node, op.nodes)

    def _noise(self, op: Builder, like: ir.Value, size: float) -> ir.Value:
        like = like if like.dtype == FLOAT else op.Cast(like, to=FLOAT)
        seed = float(next(self._seeds) * 7919)
        return op.RandomUniformLike(like, low=-size, high=size, seed=seed)

    def _plus(
        self,
        op: Builder,
        x: ir.Value,
        error: ir.Value,
        *,
        relative: bool,
        dtype: ir.DataType | None = None,
    ) -> ir.Value:
        dtype = dtype or x.dtype
        wide = x if dtype == FLOAT else op.Cast(x, to=FLOAT)
        result = op.Mul(wide, op.Add(error, np.float32(1))) if relative else op.Add(wide, error)
        return result if dtype == FLOAT else op.Cast(result, to=dtype)


def _root_of_terms(op: Builder, node: ir.Node) -> ir.Value:
    """A plain loop over n terms errs about sqrt(n) times as much as one addition."""
    x = node.inputs[0]
    if node.op_type == "CumSum":
        terms = op.Cast(op.Gather(op.Shape(x), node.inputs[1]), to=FLOAT)
    elif node.op_type.endswith("Normalization"):
        sums = op.Size(node.inputs[1])
        terms = op.Cast(op.Div(op.Size(x), sums), to=FLOAT)
    else:
        sizes = [op.Cast(op.Size(v), to=FLOAT) for v in (x, node.outputs[0])]
        terms = op.Div(*sizes)
    return op.Sqrt(op.Add(op.Div(terms, np.float32(16)), np.float32(1)))
