"""Attention whose mask lets each step see only nearby ones. Its keys and values become caches.

Scores, masks and biases have two time axes. The walk only notes how each is made, as `Pairs`.
Where the weights meet the values, bounds.py proves how far the mask reaches. The noted nodes are
then written for one tile of the whole table: this call's queries, against the cached and new keys.

    keys:    cached | this call
    query 0  # # # # # . . .
    query 1  . # # # # # . .
    query 2  . . # # # # # .
    query 3  . . . # # # # #
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from audionnx.core.nodes import ELEMENTWISE, attribute, is_used, node_name
from audionnx.graph.builder import Builder
from audionnx.tools.streaming.bounds import HIDDEN, Bounds
from audionnx.tools.streaming.framewise import equation, new_shape
from audionnx.tools.streaming.signals import (
    ATTENTION,
    FIXED_LENGTH,
    KEY,
    QUERY,
    Blocked,
    Pairs,
    Signal,
    Size,
    Sizes,
    UnevenChunk,
    axes_of,
    dtype_of,
    entries,
    offline_shape,
    on_own_axis,
    shape_of,
    varies,
)
from audionnx.tools.streaming.timeline import NO_LIMIT, Timeline
from audionnx.tools.streaming.windows import with_edges

WIDEST = 4096  # steps that a mask may reach, each way

_PRODUCTS = ("Einsum", "Gemm", "MatMul")
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_SPREADS = ("ConstantOfShape", "Expand", "Tile")
_BROADCASTS = {*ELEMENTWISE, *_SPREADS, "EyeLike", "GatherElements", "Softmax", "Trilu"}
_NO_RULE = "changes a table of every step against every other in a way for which there is no rule"
_PLAIN = (
    "Between q @ k and the values, use a mask, a bias by distance and a Softmax. For relative "
    "positions, use rotary ones or such a bias in place of a shift of the scores."
)


def takes(node: ir.Node, given: Sequence[Any]) -> bool:
    """Whether a node reads a tensor with two time axes, or makes one."""
    if any(isinstance(known, Pairs) for known in given):
        return True
    if node.op_type not in _BROADCASTS and node.op_type not in _PRODUCTS:
        return False
    return len(set().union(*_places(node, given))) > 1


def follow(line: Timeline, node: ir.Node, *given: Any) -> Pairs | Signal:
    """Note the node for later, unless it is the one that sums over the keys."""
    kind = node.op_type
    given = tuple(with_edges(line, k) if isinstance(k, Signal) else k for k in given)
    if kind == "Slice" and _keeps_all(node, *given):
        return given[0]
    if kind not in (*_SPREADS, *_RESHAPES) and any(isinstance(known, Sizes) for known in given):
        raise Blocked("makes attention depend on the recording's total length", ATTENTION)
    places = _places(node, given)
    axes, length = sorted(set().union(*places)), _common_length(line, node, given)
    if len(axes) != 2:
        raise Blocked(_NO_RULE, _PLAIN)
    if axes[1] == 0:
        return _attend(line, node, given, places)
    picks = [tuple(map(axes.index, own)) for own in places]
    # With one step on each time axis, the node tells its result's type and other sizes.
    ones = [_stand_in(line, known) for known in given]
    value = _written(line, node, given, ones, [1, 1], axes)
    shape = shape_of(value)
    if shape[axes[0]] * shape[axes[1]] != 1:
        raise Blocked("has a mask or a bias of one fixed length", FIXED_LENGTH)
    return Pairs(value, (axes[0] + len(shape), axes[1] + len(shape)), length, node, given, picks)


def _timed(shape: Sequence[Size]) -> list[int]:
    """The time axes of a shape, counted from its end."""
    return [axis - len(shape) for axis, size in enumerate(shape) if varies(size)]


def _places(node: ir.Node, given: Sequence[Any]) -> list[list[int]]:
    """Where each input's time axes lie in the result, from its end. 0 is one that is summed."""
    kind = node.op_type
    shapes = [[] if known is None else offline_shape(known) for known in given]
    places = list(map(_timed, shapes))
    if kind in _SPREADS and isinstance(given[-1], Sizes):
        places[-1] = _timed(entries(given[-1], "a shape"))
    if kind in _BROADCASTS:
        return places
    if kind in _PRODUCTS:
        terms, result = equation(node, list(map(len, shapes)))
        moved = {letter: place - len(result) for place, letter in enumerate(result)}
        return [[moved.get(t[a], 0) for a in own] for t, own in zip(terms, places, strict=True)]
    if kind == "Transpose":
        order = list(attribute(node, "perm", range(len(shapes[0]))[::-1]))
        return [[order.index(axis) - len(order) for axis in given[0].axes]]
    if kind == "Gather" and not places[0]:  # a bias or an embedding for each distance
        after = len(shapes[0]) - 1 - attribute(node, "axis", 0) % len(shapes[0])
        return [[], [axis - after for axis in places[1]]]
    if kind in _RESHAPES:
        old, new = shapes[0], _new_shape(node, given)
        if len(_timed(new)) == 2 and _sizes_between(old) == _sizes_between(new):
            return [_timed(new), *places[1:]]
    raise Blocked(_NO_RULE, _PLAIN)


def _new_shape(node: ir.Node, given: Sequence[Any]) -> list[Size]:
    sizes = new_shape(node, *given)
    return [int(size[0]) if varies(size) and not np.ptp(size) else size for size in sizes]


def _sizes_between(shape: list[Size]) -> list[int]:
    first, second = (axis + len(shape) for axis in _timed(shape))
    parts = shape[:first], shape[first + 1 : second], shape[second + 1 :]
    return [*map(math.prod, parts), int(shape[first][0]), int(shape[second][0])]


def _keeps_all(node: ir.Node, source: Any, starts: Any, ends: Any, *rest: Any) -> bool:
    """A Slice such as `mask[:, :, :length]`."""
    axes, strides = [*rest, None, None][:2]
    shape, stops = offline_shape(source), entries(ends, "an end")
    places = axes_of(node, axes, len(shape)) or range(len(stops))
    return (
        not any(map(np.any, entries(starts, "a start")))
        and all(stride == 1 for stride in entries(strides, "a step"))
        and all(
            np.all(stop == shape[axis]) or np.all(stop >= NO_LIMIT)
            for axis, stop in zip(places, stops, strict=True)
        )
    )


def _common_length(line: Timeline, node: ir.Node, given: Sequence[Any]) -> np.ndarray:
    lengths = [known.length for known in given if isinstance(known, Signal | Pairs)]
    if node.op_type in _SPREADS:
        lengths += filter(varies, entries(given[-1], "a shape"))
    for signal in (known for known in given if isinstance(known, Signal)):
        on_own_axis(signal)
    for length in lengths:
        problem = "sets every step against every step of another length"
        line.require(length == lengths[0], problem, ATTENTION)
    return lengths[0]


def _stand_in(line: Timeline, known: Any) -> Any:
    if isinstance(known, Signal):
        shape = [1 if varies(size) else size for size in offline_shape(known)]
        value = line.build.input(shape, dtype_of(known.value))
        if known.value in line.build.fed:
            line.build.fed.add(value)
        return value
    return known.value if isinstance(known, Pairs) else known


def _written(
    line: Timeline, node: ir.Node, given: Any, inputs: list[Any], sizes: list[int], axes: Any
) -> ir.Value:
    """The node on `inputs`, with these `sizes` on the two time axes of its result."""
    kind, op = node.op_type, line.build
    if kind not in (*_SPREADS, *_RESHAPES):
        return op.copy(node, inputs)[0]
    shape = _new_shape(node, given) if kind in _RESHAPES else entries(given[-1], "a shape")
    for axis, size in zip(axes, sizes, strict=True):
        if -axis <= len(shape) and varies(shape[axis]):
            shape[axis] = size
    if kind in _RESHAPES:
        return op.reshape(inputs[0], shape)
    return op.copy(node, [*inputs[:-1], shape])[0]


def _attend(line: Timeline, node: ir.Node, given: Any, places: list[list[int]]) -> Signal:
    """The product of the weights and the values."""
    operands = [
        (known, tuple(QUERY if axis else KEY for axis in own))
        for known, own in zip(given, places, strict=True)
    ]
    weights = next((pair for pair in operands if isinstance(pair[0], Pairs)), None)
    if weights is None or weights[1] == (KEY, KEY):
        raise Blocked(_NO_RULE, _PLAIN)
    parts = list(dict.fromkeys(part for operand in operands for part in _parts(*operand)))
    signals = [(known, roles[0]) for known, roles in parts if isinstance(known, Signal)]
    steps = line.steps_in(weights[0].length)
    behind, ahead = _reach(line, weights, steps)

    # The queries wait until the last key that any of them sees has come.
    key_delay = max([0, *(line.in_time(s).delay for s, role in signals if role == KEY)])
    delay, rows = max([key_delay, *(signal.delay for signal, _ in signals)]), np.arange(steps)
    while (rows + np.roll(ahead, delay)).max() - delay >= steps - key_delay:
        delay += 1
    past = int((np.roll(behind, delay) - rows).max()) + delay - key_delay

    ones = line.build.value(np.ones(steps, np.float32))
    keys = Signal(ones, 0, weights[0].length, key_delay, finite=True, steady=True)
    tile = _Tile(line, keys, past, delay, looks_ahead=bool(ahead.any()))
    value = line.build.copy(node, [tile.operand(*pair) for pair in operands])[0]
    line.attended = max(line.attended, steps)
    sources = frozenset().union(*(signal.sources for signal, _ in signals))
    axis = min(map(min, filter(None, places))) + len(shape_of(value))
    return Signal(value, axis, weights[0].length, delay, sources=sources)


def _parts(known: Any, roles: tuple[str, ...]) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """A tensor and, if it has two time axes, all that it is made from."""
    yield known, roles
    if isinstance(known, Pairs):
        yield from dict.fromkeys(p for operand in known.operands(roles) for p in _parts(*operand))


def _reach(line: Timeline, weights: Any, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """How many steps behind and ahead each query of a call can see, in any call."""
    pairs = [part for part in _parts(*weights) if isinstance(part[0], Pairs)]
    softmaxes = [part for part in pairs if part[0].is_softmax_over_time]
    for known, roles in softmaxes:
        if roles[known.axes.index(known.softmax_axis)] == QUERY:
            raise Blocked("takes a Softmax over the queries", _PLAIN, known.node)

    def is_seen(bounds: Bounds) -> np.ndarray:
        """A key counts in a Softmax's total even if its weight is wiped afterwards."""
        found = [bounds.of(*part) for part in (weights, *softmaxes)]
        return np.any(np.broadcast_arrays(*((b.least != 0) | (b.most != 0) for b in found)), 0)

    reaches, none = 2 ** np.arange(WIDEST.bit_length()) + 1, np.zeros(WIDEST.bit_length(), int)
    far = [
        Bounds(line, queries, keys, 1, rough=True, apart=True)
        for queries, keys in ((reaches, none), (none, reaches))
    ]
    past, future = (np.broadcast_to(is_seen(bounds), reaches.shape) for bounds in far)
    blamed = next((k.node for k, _ in pairs if k.node.op_type in _PRODUCTS), None)
    if past[-1] or future[-1]:
        problem = "sets every step against every other, as full attention does"
        if opaque := far[0].opaque:
            problem = f"is attention whose reach cannot be followed through {node_name(opaque)!r}"
        elif not (past[-1] and future[-1]):
            side = "earlier" if past[-1] else "later"
            problem = f"is attention that may reach {side} steps more than {WIDEST:,} away"
        raise Blocked(problem, ATTENTION, blamed)
    distances = np.arange(-reaches[past.argmin()], reaches[future.argmin()] + 1)
    rows = np.arange(steps)[:, None]
    bounds = Bounds(line, rows, rows + distances, steps, rough=True)
    seen = np.broadcast_to(is_seen(bounds), (steps, distances.size)) * distances
    # With a finite mask, a query that sees no key gives the mean of the whole recording.
    exact = Bounds(line, reaches[-1], 0, 1, rough=False, apart=True)
    may_be_blind = any(
        np.any(exact.of(*scores).most > -np.inf)
        and not np.atleast_1d(bounds.of(*scores).least > HIDDEN).any(-1).all()
        for scores in (known.operands(roles)[0] for known, roles in softmaxes)
    )
    if may_be_blind and bounds.reads_data:  # only a run can tell, so the check hides a long stretch
        line.blind, may_be_blind = blamed, False
    if (seen.max() > 0 or may_be_blind) and 1 < bounds.period <= distances.size:
        raise UnevenChunk(bounds.period)  # or each layer would wait for a block of its own
    if may_be_blind:
        problem = (
            "is attention whose mask may hide every key from a query, which then sees them all"
        )
        raise Blocked(problem, "Train with a mask that lets each step see itself.", blamed)
    return -seen.min(1), seen.max(1)


@dataclass
class _Tile:
    """This call's queries, against its `keys` and the `past` ones before them."""

    line: Timeline
    keys: Signal
    past: int
    delay: int  # of the queries
    looks_ahead: bool
    written: dict[object, ir.Value] = field(default_factory=dict)

    def __post_init__(self) -> None:
        steps = self.keys.steps
        self.places = {
            QUERY: np.arange(steps) - self.delay,
            KEY: self.line.places(self.keys, self.past),
        }
        self.bounds = Bounds(
            self.line, self.places[QUERY][:, None], self.places[KEY], steps, rough=False
        )

    def operand(self, known: Any, roles: tuple[str, ...]) -> Any:
        """Values outside the recording are zero, as even a weight of zero would pass NaN on."""
        if isinstance(known, Signal) and roles == (KEY,):
            late = self.line.delayed(known, self.keys.delay)
            return self.line.buffer(self.line.masked(late, 0, True, True), self.past)
        return self.of(known, roles)

    def of(self, known: Any, roles: tuple[str, ...]) -> Any:
        line = self.line
        if isinstance(known, Signal) and roles == (QUERY,):
            return line.delayed(known, self.delay).value
        if isinstance(known, Signal):
            return line.buffer(line.delayed(known, self.keys.delay), self.past)
        if not isinstance(known, Pairs):
            return known
        if (known, roles) not in self.written:
            self.written[known, roles] = self._table(known, roles) or self._node(known, roles)
        return self.written[known, roles]

    def _table(self, pairs: Pairs, roles: tuple[str, ...]) -> ir.Value | None:
        """A mask or a distance that is the same in every call is a constant."""
        bound = self.bounds.of(pairs, roles)
        table = np.broadcast_to(bound.least, (self.keys.steps, self.places[KEY].size))
        if not np.all((table == bound.most) & (table == table.round())):
            return None
        table = table if roles[0] == QUERY else table.T
        shape, flat = shape_of(pairs.value), [1] * len(shape_of(pairs.value))
        for axis, size in zip(pairs.axes, table.shape, strict=True):
            shape[axis] = flat[axis] = size
        table = np.broadcast_to(table.reshape(flat), shape)
        return self.line.build.value(table.astype(dtype_of(pairs.value)))

    def _node(self, pairs: Pairs, roles: tuple[str, ...]) -> ir.Value:
        line, op, rank = self.line, self.line.build, len(shape_of(pairs.value))
        inputs = [self.of(*operand) for operand in pairs.operands(roles)]
        if pairs.node.op_type == "Trilu":  # the tile's corner is not on the table's diagonal
            corner = self.places[roles[1]][0] - self.places[roles[0]][0]
            inputs[1:] = [op.Sub(op.value([*inputs, None][1] or 0), corner)]
        if pairs.is_softmax_over_time:
            keys = self.places[KEY].reshape(
                [-1 if a == pairs.softmax_axis else 1 for a in range(rank)]
            )
            is_real = op.GreaterOrEqual(keys, line.start(self.keys))
            if self.looks_ahead:
                is_real = op.And(is_real, op.Less(keys, line.end(self.keys)))
            dtype = dtype_of(pairs.value)
            inputs[0] = op.Where(is_real, inputs[0], np.array(np.finfo(dtype).min, dtype))
        sizes, axes = [self.places[role].size for role in roles], [a - rank for a in pairs.axes]
        return _written(line, pairs.node, pairs.given, inputs, sizes, axes)


def written_out(node: ir.Node, given: Sequence[Any], opset: int) -> ir.Graph:
    """The fused Attention operator as plain nodes, which all go by its name."""
    if any(known is not None for known in given[4:]) or any(map(is_used, node.outputs[1:])):
        raise Blocked("has a cache or lengths of its own", "Drive such a model with Stream.")
    ports = [ir.Value(name=f"input_{index}") for index in range(len(given))]
    op, dtype = Builder(opset), dtype_of(getattr(given[0], "value", given[0]))
    shapes, (q, k, v) = [offline_shape(known) for known in given[:3]], ports[:3]
    heads, shared, size = shapes[0][1], shapes[1][1], shapes[0][-1]
    if is_flat := len(shapes[0]) == 3:
        heads, shared = attribute(node, "q_num_heads"), attribute(node, "kv_num_heads")
        size //= heads
        q, k, v = (
            op.Transpose(op.Reshape(x, [0, 0, count, -1]), perm=[0, 2, 1, 3])
            for x, count in ((q, heads), (k, shared), (v, shared))
        )
    if shared != heads:
        k, v = (op.Gather(x, np.arange(heads) // (heads // shared), axis=1) for x in (k, v))
    q = op.Mul(q, np.array(attribute(node, "scale", size**-0.5), dtype))
    scores, hidden = op.MatMul(q, op.Transpose(k, perm=[0, 1, 3, 2])), np.array(-np.inf, dtype)
    if cap := attribute(node, "softcap", 0):
        scores = op.Mul(op.Tanh(op.Div(scores, np.array(cap, dtype))), np.array(cap, dtype))
    if given[3:] and given[3] is not None:
        is_bool = dtype_of(getattr(given[3], "value", given[3])).kind == "b"
        scores = op.Where(ports[3], scores, hidden) if is_bool else op.Add(scores, ports[3])
    behind, ahead = (attribute(node, f"{side}_window_size", -1) for side in ("left", "right"))
    for upper, reach in ((1, behind), (0, 0 if attribute(node, "is_causal", 0) else ahead)):
        if reach >= 0:
            everywhere = op.Expand(True, op.Shape(scores, start=2))
            scores = op.Where(
                op.Trilu(everywhere, -reach if upper else reach, upper=upper), scores, hidden
            )
    weights = op.Softmax(scores)  # a query that sees no key gives zeros
    result = op.MatMul(op.Where(op.IsNaN(weights), np.array(0, dtype), weights), v)
    if is_flat:
        result = op.Reshape(op.Transpose(result, perm=[0, 2, 1, 3]), [0, 0, -1])
    graph = ir.Graph(ports, [result], nodes=op.nodes)
    for part in graph:
        part.name, part.meta["operator"] = node_name(node), node.op_type
    return graph
