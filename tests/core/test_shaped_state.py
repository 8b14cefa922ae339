"""A GRU whose last state is changed before it is handed back."""

import numpy as np
import pytest

import audionnx as ax
from tools.diagnose.zoo import build, noise


def decaying(frames):
    return build(
        f"""(float[{frames}, 1, 4] x, float[1, 1, 4] a)
        => (float[{frames}, 1, 4] y, float[1, 1, 4] b)
        <int64[1] one = {{1}}, float half = {{0.5}}> {{
        steps, last = GRU <hidden_size = 4> (x, w, r, , , a)
        y = Squeeze(steps, one)  b = Mul(last, half) }}""",
        w=(1, 12, 4),
        r=(1, 12, 4),
    )


def test_the_state_is_what_comes_from_the_last_state():
    assert ax.find_state(decaying(1)) == {"a": "b"}


def test_a_scan_that_tract_runs_wrongly_is_refused():
    model, chunks = decaying(3), noise(5, 3, 1, 4)
    loop, batched = ax.Stream(model), ax.batch_over_time(model)
    wanted = [loop.step({"x": chunk})["y"] for chunk in chunks]
    assert np.allclose(ax.Stream(batched).step({"x": chunks})["y"], wanted, atol=1e-5)
    with pytest.raises(ax.InputError, match="Scan wrongly"):
        ax.Stream(batched, "tract").step({"x": chunks})
