"""Why a node needs float32, read from the values that it saw in a float32 run."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx

from audionnx.core.nodes import RECURRENT
from audionnx.core.signature import Arrays
from audionnx.tools.precision.source import Source
from audionnx.verify.tracer import Tracer

LARGEST = float(np.finfo(np.float16).max)
SMALLEST = float(np.finfo(np.float16).smallest_normal)  # below it, digits are lost one by one
Seen = Mapping[str, np.ndarray]


def reasons_for(source: Source, to: str, kept: list[str], feeds: Arrays) -> dict[str, str]:
    """`feeds` are those of the call that plain conversion harmed most."""
    if not kept:
        return {}
    nodes = [source.nodes[name] for name in kept]
    ends = [(*n.input, *n.output) if to == "float16" else n.input[:2] for n in nodes]
    names = {name for some in ends for name in some if source.is_float(name)}
    stored = {name: source.array(name) for name in names & source.weights.keys()}
    with Tracer(source.whole) as tracer:
        values = feeds | tracer.trace(feeds, names - stored.keys()).kept
    seen = {name: values[name] for name in names & values.keys() - stored.keys()}
    explain = _in_float16 if to == "float16" else _in_int8
    return {source.names[node.name]: next(explain(node, stored, seen)) for node in nodes}


def _in_float16(node: onnx.NodeProto, stored: Seen, seen: Seen) -> Iterator[str]:
    """What is out of float16's range here, with the gravest first."""
    roles = [(f"its constant {name!r}", stored[name]) for name in node.input if name in stored]
    constants = len(roles)
    roles += [("its output", seen[name]) for name in node.output if name in seen]
    roles += [("its input", seen[name]) for name in node.input if name in seen]
    sizes = [(role, _sizes(array)) for role, array in roles]
    for role, size in sizes:
        if size.max(initial=0) > LARGEST:
            yield f"overflow: {role} reaches {size.max():.2g}, and float16 ends at {LARGEST:.0f}"
    for role, size in sizes[:constants]:
        if 0 < size.max(initial=0) < SMALLEST and size.min() == size.max():
            rounded = max(float(np.float16(size.max())), 2**-24)  # the converter avoids zero
            if abs(rounded / size.max() - 1) > 0.01:
                yield f"vanished epsilon: {role} is {size.max():.2g}, and becomes {rounded:.2g}"
    for role, size in sizes:
        if size.size and (share := np.mean(size < SMALLEST)) > 0.05:
            yield f"underflow: {share:.0%} of {role} is below {SMALLEST:.0e}, where digits are lost"
    for role, array in roles[constants:]:
        if array.size > 1 and abs(array.mean()) > 30 * array.std() > 0:
            yield f"offset: {role} varies by {array.std():.2g} around {array.mean():.3g}"
    yield from _rounding(node)


def _in_int8(node: onnx.NodeProto, stored: Seen, seen: Seen) -> Iterator[str]:
    """What 256 even steps cannot hold here."""
    roles = [("its input", seen[name]) for name in node.input[:1] if name in seen]
    roles += [("its weight", stored[name]) for name in node.input[:2] if name in stored]
    for role, array in roles:
        if not (size := _sizes(array)).size:
            continue
        step = (max(array.max(), 0) - min(array.min(), 0)) / 255
        if size.max() > 30 * np.median(size):
            yield (
                f"outlier: {role} peaks at {size.max():.3g}, {size.max() / np.median(size):.0f} "
                f"times its median, so {np.mean(size < step / 2):.0%} of it is below half a step"
            )
    yield from _rounding(node)


def _rounding(node: onnx.NodeProto) -> Iterator[str]:
    carried = ", and carries it on in its state" if node.op_type in RECURRENT else ""
    yield f"rounding: no value stands out, but it adds more error than the target allows{carried}"


def _sizes(array: np.ndarray) -> np.ndarray:
    """The magnitudes that rounding can harm: zero and infinity stay as they are."""
    size = np.abs(array.astype(np.float64))
    return size[np.isfinite(size) & (size > 0)]
