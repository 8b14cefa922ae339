"""Odd paths, options and inputs give the right result, or an error that names the cause."""

import json
import os
import subprocess
import sys
import time
import zipfile

import numpy as np
import psutil
import pytest

import audionnx as ax
from helpers import parse

NEGATE = "g (float[4] x) => (float[4] y) { h = Relu(x)  y = Neg(h) }"
JOIN = "g (seq(float[N]) x) => (float[M] y) { y = ConcatFromSequence <axis = 0> (x) }"
SPLIT = "g (float[4] x) => (seq(float[N]) y) <int64[2] n = {1, 3}> { y = SplitToSequence(x, n) }"
MAYBE = """g (float[4] x, optional(float[4]) bias) => (float[4] y, bool given) {
    given = OptionalHasElement(bias)  y = Neg(x) }"""
X = np.float32([1, -2, 3, -4])


def test_every_path_may_start_with_a_tilde(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.chdir(tmp_path)
    ax.save_model(parse(NEGATE), "~/x.onnx")
    vectors = ax.record_vectors("~/x.onnx", {"a": [X]}, state={})
    vectors.save("~/v.json")
    vectors.save_npz("~/bundles")
    assert ax.load_vectors("~/v.json", "~/x.onnx").checksum() == vectors.checksum()
    ax.StreamingStft().save("~/state.npz")
    ax.StreamingStft().load("~/state.npz")
    (home / "a.flac").write_bytes(ax.data_path("speech.flac").read_bytes())
    assert len(ax.load_audio("~/a.flac"))
    assert [*tmp_path.iterdir()] == [home] and (home / "bundles" / "a.npz").is_file()


def checked_port(folder, outputs, spell=str):
    vectors = ax.record_vectors(parse(NEGATE), {"speech": [X]}, state={})
    tensors = [{"dtype": "float32", "shape": [4], "data": data} for data in outputs]
    cases = [{"name": "speech", "chunks": [{"outputs": {"y": y}}]} for y in tensors]
    header = {"format": "audionnx-port-results", "version": 1}
    content = header | {"model_sha256": spell(vectors.model_sha256), "cases": cases}
    (folder / "results.json").write_text(json.dumps(content))
    return ax.check_port(vectors, folder / "results.json")


def test_a_hash_may_be_in_capitals_and_a_case_may_not_repeat(tmp_path):
    assert checked_port(tmp_path, [[-1, 0, -3, 0]], str.upper).ok
    with pytest.raises(ax.InputError, match="another model"):
        checked_port(tmp_path, [[-1, 0, -3, 0]], lambda text: text[::-1])
    with pytest.raises(ax.InputError, match="twice"):
        checked_port(tmp_path, [[9, 9, 9, 9], [-1, 0, -3, 0]])


def test_run_and_compare_take_sequences_and_optionals():
    assert not ax.run(parse(MAYBE), {"x": X})["given"]
    assert ax.run(parse(MAYBE), {"x": X, "bias": X})["given"]
    assert ax.compare(parse(JOIN), {"x": (X, X[:2])}, ["onnxruntime"], repeats=0).rows[0].results
    with pytest.raises(ax.InputError, match="'x' is a sequence"):
        ax.run(parse(JOIN), {"x": X})


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda: ax.Stream(parse(JOIN), state={}), "sequence"),
        (lambda: ax.Stream(parse(MAYBE), state={}), "optional"),
        (lambda: ax.StreamPool(parse(SPLIT), state={}), "sequence"),
        (lambda: ax.record_vectors(parse(SPLIT), {"a": [X]}), "sequence"),
    ],
)
def test_what_holds_only_tensors_says_so(call, kind):
    with pytest.raises(ax.InputError, match=f"only tensors.*{kind}"):
        call()


def test_an_option_given_as_true_takes_effect():
    model = parse("g (float[2] x) => (float[2] y) { y = Mul(x, x) }")

    def square(value):
        options = {"threads": 1, "session.set_denormal_as_zero": value}
        return ax.run(model, {"x": [1e-20, 1e-20]}, options=options)["y"].tolist()

    assert square(True) == square("1") and square(False) == square("0")


def test_openvino_does_not_narrow_int64_silently():
    model = parse("g (int64[1] x) => (int64[1] y) <int64 one = {1}> { y = Add(x, one) }")
    assert ax.run(model, {"x": [2**30]}, "openvino")["y"] == 2**30 + 1
    with pytest.raises(ax.RuntimeFailure, match="32 bits"):
        ax.run(model, {"x": [2**40]}, "openvino")
    wide = parse("g (int64[1] x) => (int64[1] y) <int64 far = {8589934592}> { y = Add(x, far) }")
    assert ax.run(wide, {"x": [1]}, "openvino")["y"] != 2**33 + 1
    with pytest.raises(ax.InputError, match="32 bits"):
        ax.Stream(wide, "openvino", state={})


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_child_that_was_killed_is_not_blamed_on_the_model(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, pathlib, signal\n"
        "if not (mark := pathlib.Path(__file__).with_name('killed')).exists():\n"
        "    mark.touch()\n"
        "    os.kill(os.getpid(), signal.SIGKILL)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert ax.diagnose(parse(NEGATE), {"x": X}).ok and (tmp_path / "killed").exists()


def test_a_busy_child_ends_with_its_parent():
    """Its input stays open, so only the watch on the parent can end it."""
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as parent:
        code = f"from audionnx.core.worker import serve; serve({parent.pid})"
        with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as child:
            time.sleep(2)
            assert child.poll() is None
            psutil.Process(parent.pid).kill()
            assert child.wait(60) == 1


def test_a_release_with_files_missing_is_installed_again(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "onnxruntime-1.19.2-py3-none-any.whl", "w") as wheel:
        info = "onnxruntime-1.19.2.dist-info"
        wheel.writestr("onnxruntime/__init__.py", "raise RuntimeError('the stand-in release')")
        wheel.writestr(
            f"{info}/METADATA", "Metadata-Version: 2.1\nName: onnxruntime\nVersion: 1.19.2"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    monkeypatch.delenv("AUDIONNX_OFFLINE", raising=False)
    monkeypatch.setenv("AUDIONNX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    for _ in range(2):
        with pytest.raises(ax.RuntimeFailure, match="stand-in"):
            ax.run(parse(NEGATE), {"x": X}, "onnxruntime==1.19.2")
        next(tmp_path.glob("cache/runtimes/*/onnxruntime/__init__.py")).unlink()


def test_a_python_without_ensurepip_can_import_the_runtimes():
    code = "import sys; sys.modules['ensurepip'] = None; import audionnx; audionnx.run"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_state_that_was_saved_under_other_constants_is_refused(tmp_path):
    model = parse("""g (float[2] x, float[2] h, float gain) => (float[2] y, float[2] h_next) {
        step = Mul(x, gain)  h_next = Add(h, step)  y = Neg(h_next) }""")
    first, same, other = (ax.Stream(model, constants={"gain": gain}) for gain in (1.0, 1.0, 2.0))
    first.step({"x": np.float32([1, 2])})
    first.save(tmp_path / "state.npz")
    same.load(tmp_path / "state.npz")
    assert same.snapshot()["h"].tolist() == [1, 2]
    with pytest.raises(ax.InputError, match="another value of the constant 'gain'"):
        other.load(tmp_path / "state.npz")


def test_a_port_must_give_something_and_give_it_once(tmp_path):
    model = parse("g (float[1] x, float[1] h) => (float[1] h_next) { h_next = Add(x, h) }")
    vectors = ax.record_vectors(model, {"a": np.float32([[1]])}, state={"h": "h_next"})
    assert not ax.check_port(vectors, {"a": [{}]}).ok
    assert not ax.check_port(vectors, {"a": [{"h_next": ["NaN"]}]}).ok
    assert "another input" in str(ax.check_port(vectors, {"a": [{"x": [2.0], "h_next": [1.0]}]}))
    assert "['typo']" in str(ax.check_port(vectors, {"a": [{"h_next": [1.0], "typo": [9.0]}]}))
    (tmp_path / "r.json").write_text('{"format": "audionnx-port-results", "cases": 1, "cases": 2}')
    with pytest.raises(ax.InputError, match="'cases' twice"):
        ax.check_port(vectors, tmp_path / "r.json")


def test_run_warns_of_a_constant_that_openvino_narrows():
    model = parse("g (int64[1] x) => (int64[1] y) <int64 k = {5000000000}> { y = Add(x, k) }")
    with pytest.warns(UserWarning, match="'k' does not fit"):
        ax.run(model, {"x": [1]}, "openvino")


def test_a_length_that_does_not_suit_the_probabilities_is_pointed_out():
    with pytest.raises(ax.InputError, match="do not make a length"):
        ax.find_segments([0.9] * 100, 3 * 100 * 512)


def test_a_bound_rate_is_recorded_and_a_dropped_state_is_noticed():
    model = parse("""g (float[2] x, float[2] h, float sr) => (float[2] y, float[2] h_next) {
        step = Div(x, sr)  h_next = Add(h, step)  y = Neg(h_next) }""")
    fixed = ax.fix_inputs(model, None, {"sr": 8000})
    assert {entry.key: entry.value for entry in fixed.metadata_props}["sample_rate"] == "8000"
    calls = [{"x": [1.0, n], "h": [0.0, 0.0]} for n in (2.0, 3.0)]
    assert "does not carry it" in str(ax.diagnose(fixed, calls))


def test_state_that_was_saved_under_other_pairs_is_refused(tmp_path):
    model = parse("""g (float[1] x, float[1] h, float[1] c) => (float[1] y, float[1] a, float[1] b)
        { a = Add(x, h)  b = Sub(x, c)  y = Mul(a, b) }""")
    first, crossed = (ax.Stream(model, state=dict(zip("hc", o, strict=True))) for o in ("ab", "ba"))
    first.step({"x": [1.0]})
    first.save(tmp_path / "state.npz")
    with pytest.raises(ax.InputError, match="pairs its state otherwise"):
        crossed.load(tmp_path / "state.npz")
