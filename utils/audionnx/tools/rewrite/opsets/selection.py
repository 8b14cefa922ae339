"""Which rules take a model from one opset down to another.

They write at the model's own opset, so they compose with every other rule. `spelling` then moves
the result to the older one.
"""

import onnx_ir as ir

from audionnx.graph.builder import Builder
from audionnx.tools.rewrite.opsets import arithmetic, indexing, integers
from audionnx.tools.rewrite.opsets.bodies import function_nodes
from audionnx.tools.rewrite.opsets.spelling import schema_at
from audionnx.tools.rewrite.rule import Replacement, Rule, rule, table

# Each rule, with the opset below which it is needed. A node is offered to them in this order.
_RULES: list[tuple[int, Rule]] = [
    (20, table()["dft"]),
    (18, table()["col2im"]),
    (18, table()["scatter_reduction"]),
    (17, table()["stft"]),
    (14, table()["batch_first"]),
    (12, table()["mixed_power"]),
    (11, table()["dynamic_pad"]),
    (10, table()["ceil_mode"]),
    (19, indexing.wrapping_pad),
    (18, indexing.pad_axes),
    (18, indexing.split_sizes),
    (17, arithmetic.layer_normalization),
    (15, arithmetic.cast_like),
    (15, indexing.part_of_shape),
    (14, indexing.allow_zero),
    (14, arithmetic.triangle),
    (13, indexing.softmax_axis),
    (12, integers.integer_bounds),
    (11, arithmetic.computed_clip),
    (11, integers.counting),
    (11, arithmetic.equal_floats),
    (11, arithmetic.gemm_bias),
    (11, indexing.index_from_end),
    (10, indexing.slice_as_gather),
    (10, integers.remainder),
    (11, indexing.axes_from_end),
    (11, indexing.axis_from_end),
]
_FOR_EARLY_RUNTIMES = [
    arithmetic.matmul_ranks,
    integers.integer_order,
    integers.integer_where,
    indexing.empty_split,
]
# Before these opsets, the first took a scale for each group, and the second had no epsilon.
_REDEFINED = {"GroupNormalization": 21, "MeanVarianceNormalization": 29}


def rules_for(source: int, target: int) -> list[Rule]:
    chosen = [found for since, found in _RULES if target < since <= source]
    chosen += _FOR_EARLY_RUNTIMES if target < 12 else []

    def function_body(op: Builder, node: ir.Node) -> Replacement:
        """An operator that the opset lacks becomes the body that ONNX defines it by."""
        has_changed = target < _REDEFINED.get(node.op_type, 0) <= source
        is_lacking = not node.domain and (has_changed or not schema_at(node.op_type, target))
        return function_nodes(op, node) if is_lacking else None

    return [*chosen, rule()(function_body)]
