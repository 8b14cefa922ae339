"""The one reading of what a model's inputs are for."""

import numpy as np
import pytest

from audionnx.core.inputs import Inputs, is_count, is_rate, time_axes
from helpers import parse

MODEL = parse("""g (float[frames, batch, 80] x, int64[batch] x_lens, bool[batch, frames] mask,
    bool[batch, frames] padding_mask, int64 sr, int64[batch, n] ids, int64[batch, n] position_ids,
    float[batch, 8] h0) => (float[] y) { y = Neg(x) }""")


def test_roles_and_time():
    inputs = Inputs(MODEL)
    roles = ["signal", "length", "mask", "padding", "rate", "tokens", "position", "state"]
    assert list(inputs.roles.values()) == roles
    assert [time_axes(MODEL, inputs.specs[name]) for name in ("x", "x_lens")] == [[0], []]


def test_what_is_made_up_fits_what_was_given():
    made_up = Inputs(MODEL, {"x": np.zeros((7, 2, 80), np.float32)}).made_up
    assert "x" not in made_up and made_up["x_lens"].tolist() == [7, 7]
    assert made_up["mask"].shape == (2, 7) and made_up["h0"].shape == (2, 8)


@pytest.mark.parametrize("name", ["bitrate", "bit_rate", "frame_rate", "silence", "offset"])
def test_a_word_inside_another_does_not_count(name):
    assert not is_rate(name, np.array(6000)) and not is_count(name, np.array(6000))
    assert is_rate("sampleRate", np.array(6000)) and is_count("seqlen", np.array(6000))
