"""The rules, one a file. docs/rewrites.md says what each does and which target needs it."""

from audionnx.rewrite.rules.auto_pad import auto_pad
from audionnx.rewrite.rules.ceil_division import ceil_division
from audionnx.rewrite.rules.col2im import col2im
from audionnx.rewrite.rules.complex_pairs import complex_pairs
from audionnx.rewrite.rules.defaults import defaults
from audionnx.rewrite.rules.dft import dft
from audionnx.rewrite.rules.duration_expansion import duration_expansion
from audionnx.rewrite.rules.dynamic_expand import dynamic_expand
from audionnx.rewrite.rules.dynamic_pad import dynamic_pad
from audionnx.rewrite.rules.dynamic_reshape import dynamic_reshape
from audionnx.rewrite.rules.dynamic_slice import dynamic_slice
from audionnx.rewrite.rules.float64 import float64
from audionnx.rewrite.rules.index_types import index_types
from audionnx.rewrite.rules.integer_data import integer_data
from audionnx.rewrite.rules.integer_outputs import integer_outputs
from audionnx.rewrite.rules.loop_to_scan import loop_to_scan
from audionnx.rewrite.rules.mixed_power import mixed_power
from audionnx.rewrite.rules.random_like import random_like
from audionnx.rewrite.rules.ranks import ranks
from audionnx.rewrite.rules.repeated_axes import repeated_axes
from audionnx.rewrite.rules.scatter_reduction import scatter_reduction
from audionnx.rewrite.rules.sequences import sequences
from audionnx.rewrite.rules.shape_arithmetic import shape_arithmetic
from audionnx.rewrite.rules.shared_range import shared_range
from audionnx.rewrite.rules.slice_from_end import slice_from_end
from audionnx.rewrite.rules.squeeze_axes import squeeze_axes
from audionnx.rewrite.rules.stft import stft
from audionnx.rewrite.rules.transposed_padding import transposed_padding

__all__ = [
    "auto_pad",
    "ceil_division",
    "col2im",
    "complex_pairs",
    "defaults",
    "dft",
    "duration_expansion",
    "dynamic_expand",
    "dynamic_pad",
    "dynamic_reshape",
    "dynamic_slice",
    "float64",
    "index_types",
    "integer_data",
    "integer_outputs",
    "loop_to_scan",
    "mixed_power",
    "random_like",
    "ranks",
    "repeated_axes",
    "scatter_reduction",
    "sequences",
    "shape_arithmetic",
    "shared_range",
    "slice_from_end",
    "squeeze_axes",
    "stft",
    "transposed_padding",
]
