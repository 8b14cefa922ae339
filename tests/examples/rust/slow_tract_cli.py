"""What docs/formats.md says of tract's command line. It runs only when named, and needs `tract`.

pytest tests/rust/slow_tract_cli.py
"""

import shutil
import subprocess

import numpy as np
import pytest

import audionnx as ax
from helpers import unavailable


@pytest.fixture(scope="module")
def bundle(fixed_silero, speech, tmp_path_factory):
    chunks = ax.split_chunks(speech[13_312:][: 12 * 512], 512, 64)
    vectors = ax.record_vectors(fixed_silero, {"speech": chunks})
    return dict(np.load(vectors.save_npz(tmp_path_factory.mktemp("bundle"))[0]))


@pytest.fixture
def tract(fixed_silero, tmp_path):
    program = shutil.which("tract") or unavailable("Run `cargo install tract-cli`.")

    def succeeds(arrays, *options):
        np.savez(tmp_path / "in.npz", **arrays)
        command = [program, fixed_silero, "-O", "run", "--input-from-npz", "in.npz", *options]
        return subprocess.run(command, cwd=tmp_path, check=False).returncode == 0

    return succeeds


ASSERT = ("--assert-output-bundle", "in.npz", "--approx", "approximate")


def test_one_turn_can_be_asserted(tract, bundle):
    turn = {key: array for key, array in bundle.items() if key.startswith("turn_5/")}
    assert tract(turn, *ASSERT)
    assert not tract(turn, *ASSERT[:2])
    assert not tract(turn | {"turn_5/output": 0.9 * turn["turn_5/output"]}, *ASSERT)


def test_several_turns_can_be_saved_but_not_asserted(tract, bundle, tmp_path):
    assert not tract(bundle, *ASSERT)
    assert tract(bundle, "--save-outputs-npz", "out.npz")
    found = np.load(tmp_path / "out.npz")
    assert len(found) == 2 * 12
    for key in found:
        np.testing.assert_allclose(found[key], bundle[key], atol=1e-4)


def test_stored_turn_by_turn_only_the_first_is_read(tract, bundle):
    keys = sorted(bundle, key=lambda key: int(key.split("/")[0].removeprefix("turn_")))
    assert tract({key: bundle[key] * key.startswith("turn_0/") for key in keys}, *ASSERT)
