"""Made-up feeds, feeds from a file, noise as inputs, and other releases."""

import pickle

import numpy as np
import pytest

import audionnx as ax
from audionnx.core import releases
from audionnx.core.inputs import load_feeds, plausible_feeds
from audionnx.core.session import Session
from audionnx.graph.randomness import is_random, noise_as_inputs
from tools.diagnose.checks import release
from tools.diagnose.zoo import build, nested

ABS = build("(float[3] x) => (float[3] y) { y = Abs(x) }")


def test_made_up_feeds_follow_the_graph():
    model = build(
        "(float[batch, mels, frames] mel, int64[batch] mel_lengths, int64[batch, frames] mask,"
        " int64[batch, tokens] ids, float[2, batch, 4] state, float[1] speed, int64 mode)"
        " => (float[] y) <int64 k = {3}>"
        " { y = Conv(mel, w)  e = Gather(table, ids)  q = Equal(mode, k) }",
        w=(4, 80, 3),
        table=(5, 2),
    )
    feeds = plausible_feeds(model, length=50)
    assert feeds["mel"].shape == (1, 80, 50)
    assert feeds["mel_lengths"].tolist() == [50]
    assert feeds["mask"].tolist() == [[1] * 50]
    assert set(feeds["ids"].ravel()) == set(range(5))
    np.testing.assert_array_equal(feeds["state"], np.zeros((2, 1, 4), np.float32), strict=True)
    assert (feeds["speed"].tolist(), feeds["mode"].tolist()) == ([1], 3)


def test_a_sequence_cannot_be_made_up():
    with pytest.raises(ax.InputError, match="Pass feeds"):
        plausible_feeds(build("(seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }"))


def test_feeds_are_never_unpickled(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}], object))
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps({}))
    np.savez(tmp_path / "good.npz", x=np.arange(300))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "good.npz").read_bytes()[:900])
    for name, words in {
        "objects": "Python objects",
        "pickle": "not an .npz",
        "cut": "trunc",
    }.items():
        with pytest.raises(ax.InputError, match=words):
            load_feeds(tmp_path / f"{name}.npz")
    assert load_feeds(tmp_path / "good.npz")["x"].tolist() == list(range(300))


def test_noise_in_a_subgraph_becomes_an_input():
    model = nested(build("(float[2] x) => (float[] y) { n = Bernoulli(x)  y = Add(x, n) }"))
    fixed, noise = noise_as_inputs(model)
    assert noise == {"noise_0": "n"}
    assert is_random(model)
    assert not is_random(fixed)
    feeds = {"x": [0.5, 0.25], "go": np.array(True), "noise_0": [1, 0]}
    assert ax.run(fixed, feeds)["outer_y"].tolist() == [1.5, 0.25]


def test_a_child_runs_the_release_that_was_asked_for():
    with Session(ABS, release("onnxruntime==1.18.0")) as child:
        assert child.load().version == "1.18.0"
        assert child.run({"x": -np.ones(3, np.float32)})["y"].tolist() == [1, 1, 1]
    with pytest.raises(ax.InputError, match="only in a child process"):
        Session(ABS, "onnxruntime==1.18.0", in_process=True)


@pytest.mark.parametrize(
    "text", ["onnxruntime", "onnxruntime>=1.18.0", "onnxruntime==1.18.0 -U", "numpy==1.0.0", "../x"]
)
def test_only_an_exact_release_is_installed(text):
    with pytest.raises(ax.InputError, match="names no release"):
        releases.install_release(text)


def test_a_failed_install_leaves_nothing_and_a_good_one_happens_once(tmp_path, monkeypatch):
    monkeypatch.setenv("AUDIONNX_CACHE", str(tmp_path))
    monkeypatch.setenv("AUDIONNX_OFFLINE", "1")
    with pytest.raises(ax.DownloadError, match="AUDIONNX_OFFLINE"):
        releases.install_release("onnxruntime==1.20.0")
    monkeypatch.delenv("AUDIONNX_OFFLINE")
    python = releases.pip_command()[0]
    script = (
        "import os, sys; info = sys.argv[sys.argv.index('--target') + 1] + '/a.dist-info'; "
        "os.makedirs(info); open(info + '/RECORD', 'w').close(); sys.exit({})"
    )
    monkeypatch.setattr(releases, "pip_command", lambda: [python, "-c", script.format(1)])
    with pytest.raises(ax.DownloadError, match="offline"):
        releases.install_release("onnxruntime==1.20.0")
    assert not list((tmp_path / "runtimes").iterdir())
    monkeypatch.setattr(releases, "pip_command", lambda: [python, "-c", script.format(0)])
    folder = releases.install_release("onnxruntime==1.20.0")
    monkeypatch.setattr(releases, "pip_command", None)
    assert releases.install_release("onnxruntime==1.20.0") == folder
    assert list((tmp_path / "runtimes").iterdir()) == [folder]
