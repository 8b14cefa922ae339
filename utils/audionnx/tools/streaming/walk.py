"""Go through the offline graph once, and hand each node to the rule for its operator."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.inputs import is_count
from audionnx.core.nodes import (
    ELEMENTWISE,
    POOLS,
    RANDOM,
    RECURRENT,
    attribute,
    bodies_of,
    is_used,
    node_name,
    operator,
)
from audionnx.tools.streaming import attention, cutting, framewise, indexing, sizes, traced, windows
from audionnx.tools.streaming.signals import (
    STATISTICS,
    Blocked,
    Known,
    NotStreamable,
    Signal,
    Sizes,
    UnevenChunk,
    array_of,
    dtype_of,
    shape_of,
)
from audionnx.tools.streaming.timeline import Timeline

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
_ALONG_AXES = """
    BatchNormalization DequantizeLinear DFT DynamicQuantizeLinear GlobalAveragePool GlobalLpPool
    GlobalMaxPool GroupNormalization Hardmax InstanceNormalization LayerNormalization LogSoftmax
    LpNormalization LRN MeanVarianceNormalization QuantizeLinear RMSNormalization Softmax TopK
    """.split()
_MORE_ELEMENTWISE = "Acosh Asinh Atanh Shrink Swish ThresholdedRelu".split()

RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*ELEMENTWISE, *_MORE_ELEMENTWISE], framewise.elementwise),
    **dict.fromkeys(_ALONG_AXES, framewise.along_axes),
    **dict.fromkeys(["ArgMax", "ArgMin", *(f"Reduce{r}" for r in _REDUCTIONS)], framewise.reduce),
    **dict.fromkeys(["MatMul", "Gemm", "Einsum"], framewise.product),
    **dict.fromkeys(_RESHAPES, framewise.reshape),
    **dict.fromkeys(["Conv", *POOLS], windows.convolve),
    **dict.fromkeys(RECURRENT, framewise.recur),
    "Col2Im": windows.col2im,
    "Concat": cutting.concat,
    "ConstantOfShape": sizes.filled,
    "ConvTranspose": windows.conv_transpose,
    "CumSum": framewise.running_sum,
    "DepthToSpace": framewise.depth_to_space,
    "Expand": sizes.expand,
    "Gather": indexing.gather,
    "GatherElements": indexing.by_element,
    "GatherND": indexing.gather_nd,
    "Pad": cutting.pad,
    "Range": indexing.count_steps,
    "Resize": windows.resize,
    "RotaryEmbedding": framewise.rotary,
    "ScatterElements": indexing.by_element,
    "ScatterND": indexing.scatter_nd,
    "Slice": cutting.take_slice,
    "Split": cutting.split,
    "STFT": windows.stft,
    "Tile": sizes.tile,
    "Transpose": framewise.transpose,
}
_KEEP_EDGES = {"Conv", "STFT", "Transpose", *POOLS, *_RESHAPES}
_TAKE_SIZES = {"ConstantOfShape": 0, "Expand": 1, "Range": 1, "Reshape": 1}  # from this input on
_MAKE_TIME = {"ConstantOfShape", "Expand", "Range", "Tile"}
_TIME_IN_ANY_INPUT = (
    framewise.elementwise,
    framewise.product,
    framewise.rotary,
    cutting.concat,
    indexing.gather,
    indexing.gather_nd,
    indexing.by_element,
    indexing.scatter_nd,
    framewise.recur,
)


class Walk:
    """`known` starts with the graph's inputs, and ends with every value."""

    def __init__(self, line: Timeline, known: dict[ir.Value, Known]) -> None:
        self.line, self.known = line, known

    def __getitem__(self, value: ir.Value | None) -> Any:
        if value is not None and value not in self.known:
            if value.const_value is None:
                raise Blocked(f"reads {value.name!r}, which nothing makes", "Ask diagnose why.")
            self.known[value] = self.line.build.value(value.const_value.numpy())
        return None if value is None else self.known[value]

    def through(self, graph: ir.Graph) -> list[Known]:
        for node in graph:
            self.line.build.scope = node_name(node)
            try:
                given = [self[value] for value in node.inputs]
                made = self._results(node, given)
                made = made if isinstance(made, list) else [made]
                if any(map(is_used, node.outputs[len(made) :])):
                    raise Blocked("has a second output, for which there is no rule")
                for signal in made:
                    if isinstance(signal, Signal):
                        self._check(signal)
                        self.line.origins.setdefault(signal, (node, given))
            except Blocked as refusal:
                raise refused(node, refusal) from None
            except NotStreamable:
                raise  # from inside a branch
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                odd = Blocked(f"has inputs or settings that its rule does not cover ({error})")
                raise refused(node, odd) from error
            except UnevenChunk as uneven:
                for known in map(self.known.get, filter(None, node.inputs)):
                    uneven.sources |= getattr(known, "sources", frozenset())
                raise
            self.known.update(zip(node.outputs, made, strict=False))
        return [self[value] for value in graph.outputs]

    def _results(self, node: ir.Node, given: list[Any]) -> Any:
        line, kind = self.line, operator(node)
        if kind == "Constant":
            return line.build.value(ir.convenience.get_const_tensor(node.outputs[0]).numpy())  # type: ignore[union-attr]
        if kind in ("Shape", "Size"):
            return sizes.shape(line, node, given[0])
        if kind in ("Identity", "Dropout"):
            return framewise.unchanged(line, node, *given)
        if kind == "CastLike":
            like = getattr(given[1], "value", given[1])
            dtype = like.table.dtype if isinstance(like, Sizes) else dtype_of(like)
            cast = ir.node("Cast", [None], {"to": ir.DataType.from_numpy(dtype)})
            return self._results(cast, given[:1])
        if kind == "If" and (condition := array_of(given[0])) is not None:
            return self.through(
                attribute(node, "then_branch" if condition.all() else "else_branch")
            )
        if kind in RANDOM:
            raise Blocked("draws random numbers", "Make the noise an input of the model.")
        if "::" in kind or bodies_of(node):
            raise _unknown(kind)
        if kind in _TAKE_SIZES or any(isinstance(known, Sizes) for known in given):
            first = _TAKE_SIZES.get(kind, 0)
            given[first:] = map(self._as_size, node.inputs[first:], given[first:])
        if kind == "Attention":
            graph = attention.written_out(node, given, line.build.opset)
            self.known.update(zip(graph.inputs, given, strict=True))
            return self.through(graph)
        if attention.takes(node, given):
            return attention.follow(line, node, *given)
        if any(isinstance(known, Signal) for known in given):
            return self._along_time(node, given)
        if not any(isinstance(known, Sizes) for known in given):
            if kind == "ConstantOfShape":
                return sizes.filled(line, node, *given)
            return line.build.copy(node, given)
        if kind in _MAKE_TIME or (kind == "Slice" and not isinstance(given[0], Sizes)):
            return RULES[kind](line, node, *given)
        return sizes.arithmetic(line, node, *given)

    def _as_size(self, value: Any, known: Any) -> Any:
        """A size made from a `lengths` input, as by `lengths.max()`, is the recording's own."""
        if value is None or not isinstance(known, ir.Value) or known not in self.line.build.fed:
            return known
        if node := value.producer():
            given = [self._as_size(source, self[source]) for source in node.inputs]
            if not any(isinstance(source, Sizes) for source in given):
                return known
            return sizes.arithmetic(self.line, node, *given)
        if shape_of(known) == [1] and is_count(value.name, np.zeros(1, dtype_of(known))):
            return self.line.sizes([self.line.lengths])
        return known

    def _along_time(self, node: ir.Node, given: list[Any]) -> Any:
        line, rule = self.line, RULES.get(node.op_type)
        if rule is None:
            raise _unknown(node.op_type)
        others = any(isinstance(known, Signal) for known in given[1:])
        if others and rule not in _TIME_IN_ANY_INPUT:
            raise Blocked("takes its weights or settings from the recording")
        if node.op_type not in _KEEP_EDGES:
            given = [windows.with_edges(line, k) if isinstance(k, Signal) else k for k in given]
        if line.traced:
            given = traced.opened(line, node, given)
        if positions := indexing.on_positions(line, node, given):
            return positions
        timeless = [k.value if isinstance(k, Signal) and k.steady else k for k in given]
        if any(isinstance(k, ir.Value) and k in line.build.fed for k in timeless):
            # Steps before the first call are worked out once, so they cannot hold what is fed.
            given = [
                line.delayed(windows.with_edges(line, k), 0) if isinstance(k, Signal) else k
                for k in given
            ]
        try:
            return rule(line, node, *given)
        except framewise.NeedsEdges:
            return rule(line, node, windows.with_edges(line, given[0]), *given[1:])

    def _check(self, signal: Signal) -> None:
        self.line.note(signal)
        if not signal.is_head and self.line.steps_in(signal.length) != signal.steps:
            raise Blocked("keeps a share of the recording, which only its total length decides")
        if not signal.is_head:
            enough = self.line.settled_from(signal.length, self.line.slope(signal.length))
            self.line.starved = max(self.line.starved, (enough, self.line.build.scope))
        if self.line.traced and not signal.is_head and self.line.as_traced(signal) < 2:
            raise Blocked("leaves one step of the whole fixed length", STATISTICS)


def refused(node: ir.Node, refusal: Blocked) -> NotStreamable:
    node = refusal.node or node
    name, kind = node_name(node), node.meta.get("operator", operator(node))
    message = f"Cannot stream: the {kind} node {name!r} {refusal.problem}."
    return NotStreamable(message, name, advice=refusal.advice)


def _unknown(kind: str) -> Blocked:
    if "Attention" in kind:
        return Blocked(
            "is a runtime's own attention", "Stream the model as it was before that fusion."
        )
    return Blocked(
        "is an operator whose effect along time make_streaming does not know",
        "See whether audionnx.rewrite replaces it. Or cut the model there with "
        "onnx.utils.extract_model, and stream the parts.",
    )
