import os
import subprocess
import sys

import numpy as np
import pytest

import audionnx as ax
from helpers import parse

SUBTRACT = parse("g (float[n] a, float[n] b) => (float[n] y) { y = Sub(a, b) }")
ONES = np.ones(3, np.float32)


@pytest.mark.parametrize("runtime", ax.RUNTIMES)
def test_feeds_go_by_name_whatever_their_layout(runtime):
    feeds = {"b": np.arange(6, dtype=np.float32)[::2], "a": ONES.astype(">f4")}
    assert ax.run(SUBTRACT, feeds, runtime)["y"].tolist() == [1, -1, -3]


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"a": ONES}, r"'b' is missing: expected float32 \[n\]"),
        ({"a": ONES, "c": ONES}, "no input 'c'. Expected: 'a'"),
        ({"a": ONES, "b": ONES[None]}, "'b' must have rank 1"),
        ({"a": ONES, "b": np.ones(3)}, "'b' must be float32, not float64"),
        ({"a": ONES, "b": np.ones(3, np.int16)}, "divide by 32768"),
        ([ONES, ONES], "must be a dict"),
    ],
)
def test_a_wrong_feed_names_its_input(feeds, message):
    with pytest.raises(ax.InputError, match=message):
        ax.run(SUBTRACT, feeds, "openvino")


def test_nan_is_not_passed_over_in_silence():
    with pytest.warns(UserWarning, match="'a' holds NaN"):
        ax.run(SUBTRACT, {"a": ONES * np.nan, "b": ONES})


def test_a_crash_is_an_error():
    model = parse("g (float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
    with pytest.raises(ax.RuntimeFailure) as raised:
        ax.run(model, {"x": ONES, "i": np.array([7])}, "tract")
    assert (raised.value.kind, raised.value.stage) == ("crash", "run")


def test_a_hang_is_an_error():
    model = parse("""g (int64 n, bool go, float x) => (float y) {
        y = Loop(n, go, x) <body = b (int64 i, bool c, float v) => (bool c2, float v2) {
            c2 = Identity(c)
            v2 = Neg(v) }> }""")
    with pytest.raises(ax.RuntimeFailure, match="no answer within 2 s"):
        ax.run(model, {"n": 2**60, "go": True, "x": 1.0}, timeout=2)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_huge_allocation_is_an_error():
    model = parse("g (int64[1] n) => (float y) { z = ConstantOfShape(n) y = ReduceSum(z) }", 11)
    with pytest.raises(ax.RuntimeFailure, match="alloc"):
        ax.run(model, {"n": [2**29]}, memory_limit=2**30)


def test_importing_is_light_and_turns_telemetry_off():
    program = (
        "import os, sys, audionnx as ax; [getattr(ax, name) for name in ax.__all__];"
        "assert not {'torch', 'tract', 'openvino', 'matplotlib', 'IPython'} & set(sys.modules);"
        "assert all(map(callable, [ax.rewrite, ax.diagnose, ax.compare]));"
        "assert os.environ['ORT_DISABLE_TELEMETRY'] == os.environ['OPENVINO_TELEMETRY_OPTOUT']"
    )
    env = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    assert subprocess.run([sys.executable, "-c", program], env=env).returncode == 0


def test_feeds_in_place_of_a_runtime_are_not_printed_whole():
    with pytest.raises(ax.InputError, match="There is no runtime") as refusal:
        ax.run(
            ax.parse_model("g (float[N] x) => (float[N] y) { y = Neg(x) }"),
            {"x": [1.0]},
            {"x": np.ones(900)},
        )
    assert len(str(refusal.value)) < 300
