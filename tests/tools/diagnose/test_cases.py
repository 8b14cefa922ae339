"""The failing models in cases/. Their answers are model-labelled; null means not applicable."""

import json

import pytest

import audionnx as ax
from audionnx.core.inputs import load_feeds
from helpers import case_file
from tools.diagnose.checks import CASES, assert_indexed, release

# The stage, the kind, and words that only a true cause or fix would hold.
EXPECTED = {
    "external_data": ("file", "bad_file", "model.onnx.data"),
    "fixed_length": ("feed", "wrong_feed", "1024"),
    "gather_range": ("run", "index", "index 57 on an axis of size 40"),
    "if_rank": ("optimise", "if_ranks", "rank 2 and rank 3"),
    "input_dtype": ("feed", "wrong_feed", "float32, not int32"),
    "input_rank": ("feed", "wrong_feed", "rank 2, not 3"),
    "lfs_pointer": ("file", "bad_file", "Git LFS pointer"),
    "nan_reshape_zero": ("run", "not_finite", "holds NaN, and the Cast"),
    "negative_size": ("run", "bad_size", "size of -1"),
    "opset_too_new": ("load", "version", "opset 30"),
    "ort118_second_run_crash": ("run", "second_run", "enable_mem_pattern=False"),
    "phase_nan": ("result", "not_finite", "divides by zero"),
    "position_table": ("run", "too_long", "work is 415"),
    "short_conv": ("run", "too_short", "work is 96"),
    "skip_off_by_one": ("run", "branches", "49 into 25"),
    "stale_value_info": ("optimise", "stale_shapes", "[1, 1, 400]"),
    "state_renamed": ("feed", "wrong_state", "[2, 1, 8]"),
    "traced_reshape": ("run", "baked_size", "49 is baked"),
    "tract_abort": ("optimise", "crash", "Pow"),
    "unknown_op": ("load", "missing_operator", "TFL_RFFT2D"),
}


@pytest.mark.parametrize("name", sorted(path.name for path in CASES.iterdir()))
def test_the_failing_node_the_origin_and_the_cause_are_right(name):
    label = json.loads((CASES / name / "case.json").read_text())
    feeds = load_feeds(CASES / name / "inputs.npz")
    found = ax.diagnose(case_file(CASES / name / "model.onnx"), feeds, release(label["runtime"]))
    stage, kind, words = EXPECTED[name]
    assert (found.ok, found.stage, found.kind) == (False, stage, kind)
    assert found.certain == (name != "unknown_op")  # no fix for that one can be tried
    assert words in f"{found.cause} {found.fix}"
    assert found.origin == label["origin"]
    assert label["failing_node"] in (None, found.failing_node)
    assert_indexed(found)
