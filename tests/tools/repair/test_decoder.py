"""A merged decoder's folder, held to PyTorch with no cache."""

import json

import numpy as np
import onnx
import pytest

import audionnx as ax
from decoders import exported, memory_of
from helpers import parse
from tools.repair.test_folder import repair, script

TOKENS = [7, 3, 41, 8, 8, 20, 1]


@pytest.mark.parametrize(
    ("runtime", "layout"),
    [("onnxruntime", "plain"), ("tract", "keys transposed"), ("openvino", "time first")],
)
def test_the_folder_decodes_other_lengths_alone(runtime, layout, tmp_path):
    decoder, out = exported(layout), tmp_path / "out"
    onnx.save(decoder.merged, tmp_path / "merged.onnx")
    np.savez(tmp_path / "feeds.npz", tokens=[[1, 2, 3]], memory=memory_of(6))
    assert repair(tmp_path / "merged.onnx", runtime, out, "--inputs", tmp_path / "feeds.npz") == 0
    if runtime != "openvino":  # which takes some merged files
        assert (out / "first_step.onnx").exists() == (runtime == "tract")
    assert "gives the original model's outputs" in script(out).stdout

    pieces = [TOKENS[:2], *([token] for token in TOKENS[2:])]
    steps = {f"{index}/tokens": [piece] for index, piece in enumerate(pieces)}
    np.savez(tmp_path / "steps.npz", memory=memory_of(9, seed=1), **steps)
    done = script(out, tmp_path / "steps.npz", tmp_path / "results.npz")
    assert done.returncode == 0, done.stderr
    got = np.concatenate([*np.load(tmp_path / "results.npz").values()], axis=1)
    assert ax.snr(decoder.logits(TOKENS, memory_of(9, seed=1)), got) > 100


def test_the_script_notices_swapped_caches_and_nothing_is_overwritten(tmp_path):
    result = ax.repair(exported().merged, "tract")
    assert result.check.verdict == "matches" and "made-up feeds" in str(result)
    settings = json.loads((result.save(tmp_path) / "settings.json").read_text())
    state, (one, other) = settings["state"], settings["kept"][:2]
    state[one], state[other] = state[other], state[one]
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    assert "Not equal" in script(tmp_path).stderr
    with pytest.raises(FileExistsError):
        result.save(tmp_path)


def test_a_mask_grows_with_the_steps_that_are_added():
    model = parse("""g (int64[1, t] ids, int64[1, n] attention_mask, float[1, p] past, bool[1] old)
        => (float[1, n] y, float[1, n] present) {
        new = Cast <to = 1> (ids)  mask = Cast <to = 1> (attention_mask)
        present = If(old) <
            then_branch = a () => (float[1, n] both) { both = Concat <axis = 1> (past, new) },
            else_branch = b () => (float[1, t] same) { same = Identity(new) }>
        y = Mul(present, mask) }""")
    result = ax.repair(model, "tract", {"ids": [[4, 5]], "attention_mask": [[0, 1]]})
    assert result.verified, result
    assert result.script.expected[-1]["y"].tolist() == [[0, 5, 5, 5, 5]]


def test_feeds_that_the_original_refuses_are_the_users_to_change():
    with pytest.raises(ax.InputError, match="original fails on step 1"):
        ax.repair(exported().merged, "tract", {"tokens": [[999]], "memory": memory_of(6)})


@pytest.mark.parametrize("is_given", [True, False])
def test_a_decoder_with_no_flag_gets_new_tokens_and_not_its_prompt_again(is_given):
    model = parse("""g (int64[1, t] ids, int64[1, n] attention_mask, int64[1, t] position_ids,
        float[1, p] past) => (float[1, n] y, float[1, n] present) {
        both = Add(ids, position_ids)  new = Cast <to = 1> (both)
        present = Concat <axis = 1> (past, new)
        mask = Cast <to = 1> (attention_mask)  y = Mul(present, mask) }""")
    prompt = {"ids": [[4, 5]], "attention_mask": [[1, 1]], "position_ids": [[0, 1]]}
    result = ax.repair(model, "tract", prompt if is_given else None)
    assert result.check.verdict == "matches", result
    stream = ax.Stream(result.model, "tract")
    stream.step(prompt)
    step = {"ids": [[9]], "attention_mask": [[1, 1, 1]], "position_ids": [[2]]}
    assert stream.step(step)["y"].tolist() == [[4, 6, 11]]


def test_tract_gets_a_tied_embedding_transposed_once():
    model = parse("""g (int64[t] ids, float[p, 16] past, bool[1] old)
        => (float[n, 600] y, float[n, 16] present) {
        new = Gather(words, ids)
        present = If(old) <
            then_branch = a () => (float[n, 16] both) { both = Concat <axis = 0> (past, new) },
            else_branch = b () => (float[t, 16] same) { same = Identity(new) }>
        head = Transpose(words)  y = MatMul(present, head) }""")
    words = np.random.default_rng(0).standard_normal((600, 16)).astype("f")
    model.graph.initializer.append(onnx.numpy_helper.from_array(words, "words"))
    result = ax.repair(model, "tract", {"ids": [4, 5]})
    assert result.verified and "untie_weights" in str(result), result
    assert "Transpose" not in {node.op_type for node in result.model.graph.node}

    stream = ax.Stream(model, "tract")
    stream.step({"ids": [4, 5], "old": [False]})
    assert ax.snr(words[4:7] @ words.T, stream.step({"ids": [6], "old": [True]})["y"]) > 100
    assert "Transpose" not in {node.op_type for node in stream._runners[1].session.model.graph.node}


@pytest.mark.parametrize("empty", ["float[0]", "float[0, 0]"])
def test_a_cache_that_only_the_first_step_fills_is_kept(empty):
    model = parse(f"""g (float[1, 1] x, float[1, s] memory, float[1, p] past,
        float[1, s] past_cross,
        bool[1] old) => (float[1, 1] y, float[1, n] present, float[] present_cross) {{
        y, present, present_cross = If(old) <
            then_branch = a () => (float[1, 1] y1, float[1, n] both, {empty} none) {{
                both = Concat <axis = 1> (past, x)  none = Constant <value = {empty} {{}}> ()
                all1 = Concat <axis = 1> (both, past_cross)  y1 = ReduceSum(all1) }},
            else_branch = b () => (float[1, 1] y0, float[1, 1] same, float[1, s] made) {{
                same = Identity(x)  made = Neg(memory)
                all0 = Concat <axis = 1> (same, made)  y0 = ReduceSum(all0) }}> }}""")
    state = {"past": "present", "past_cross": "present_cross"}
    result = ax.repair(model, "tract", {"x": [[1.0]], "memory": [[10.0, 20.0]]}, state=state)
    assert result.verified, result
    assert [step["y"].item() for step in result.script.expected] == [-29, -28, -27, -26]
