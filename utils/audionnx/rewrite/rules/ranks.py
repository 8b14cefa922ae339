"""ONNX Runtime forgives some wrong ranks. The other runtimes hold to the standard."""

import onnx_ir as ir

from audionnx.rewrite.builder import Builder
from audionnx.rewrite.rule import Replacement, rule

# The rank that the standard gives each input, by position.
_RANKS = {
    "CumSum": {1: 0},
    "DFT": {1: 0, 2: 0},
    "Pad": {2: 0},
    "Range": {0: 0, 1: 0, 2: 0},
    "STFT": {0: 3, 1: 0, 3: 0},
    "Trilu": {1: 0},
    "Squeeze": {1: 1},
    "Unsqueeze": {1: 1},
}


@rule(*_RANKS)
def ranks(op: Builder, node: ir.Node) -> Replacement:
    """Axes, counts and signals get the rank that the standard gives them."""
    given = list(node.inputs)
    for position, value in enumerate(node.inputs):
        rank = _RANKS[node.op_type].get(position)
        if value is None or value.shape is None or rank is None:
            continue
        if rank == 0 and value.shape == (1,):
            given[position] = op.Squeeze(value, [0])
        elif len(value.shape) == rank - 1:
            given[position] = op.Unsqueeze(value, [rank - 1])
    return op.copy(node, given) if op.nodes else None
