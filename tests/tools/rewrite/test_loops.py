"""Loops and Sequences, as PyTorch exports them, against PyTorch."""

import functools
import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import audionnx as ax
from audionnx.core.session import Session
from audionnx.tools.rewrite.rule import rules_for
from helpers import parse

LOOP_RULES = ["sequences", "duration_expansion"]
DURATIONS = st.lists(st.integers(0, 5), min_size=1, max_size=9).filter(any)


def interleave_rows(x, d):
    return x.repeat_interleave(d, 0)


def interleave_last_axis(x, d):
    return x.t()[None].repeat_interleave(d, -1)


def interleave_then_count(x, d):
    frames = x.repeat_interleave(d, 0)
    return frames + torch.arange(frames.size(0)).float()[:, None]


def append_repeat(x, d):
    pieces = []
    for i in range(x.size(0)):
        pieces.append(x[i].unsqueeze(0).repeat(d[i], 1))
    return torch.cat(pieces)


def append_expand_clamped(x, d):
    pieces = []
    for i, row in enumerate(x):
        pieces.append((row * 2).expand(max(int(d[i]) - 1, 1), -1))
    return torch.cat(pieces)


def append_slices(x, d):
    columns, pieces = x.t(), []
    for i in range(x.size(0)):
        pieces.append(columns[:, i : i + 1].repeat(1, int(d[i])))
    return torch.cat(pieces, 1)


def skip_zeros(x, d):
    pieces = []
    for i in range(x.size(0)):
        if d[i] > 0:
            pieces.append(x[i].repeat(int(d[i]), 1))
    return torch.cat(pieces)


def grow_a_tensor(x, d):
    frames = x[:1]
    for i in range(x.size(0)):
        frames = torch.cat([frames, x[i].repeat(int(d[i]), 1)])
    return frames


def nested(x, d):
    pieces = []
    for i in range(x.size(0)):
        for j in range(int(d[i])):
            pieces.append(x[i] + j)
    return torch.stack(pieces)


def restart_positions(x, d):
    table, pieces = torch.arange(16.0).view(4, 4), []
    for i in range(x.size(0)):
        pieces.append(table[: int(d[i])] + x[i])
    return torch.cat(pieces)


def count_within(x, d):
    pieces = []
    for i in range(x.size(0)):
        pieces.append(torch.arange(int(d[i])).float() * x[i, 0])
    return torch.cat(pieces)


def counted_while(x, d):
    i, pieces = 0, []
    while i < x.size(0):
        pieces.append(x[i].repeat(int(d[i]), 1))
        i += 1
    return torch.cat(pieces)


def every_other_step(x, d):
    i, pieces = 0, []
    while i < x.size(0):
        pieces.append(x[i].repeat(int(d[i]), 1))
        i += 2
    return torch.cat(pieces)


def recurrence(x, d):
    state, pieces = torch.zeros(4), []
    for i in range(x.size(0)):
        state = torch.tanh(state * 0.5 + x[i] * d[i])
        pieces.append(state)
    return torch.stack(pieces, 1) + state[:, None]


def fixed_blocks(x, d):
    pieces = []
    for i in range(x.size(0)):
        pieces.append(torch.stack([x[i] * i, x[i] + d[i]]))
    return torch.cat(pieces, 1)


def list_with_a_head(x, d):
    pieces = [x[0] * 3, x[0]]
    for i in range(x.size(0)):
        pieces.append(x[i] * d[i])
    return torch.stack(pieces, -1)


def repeat_two_rows(x, d):
    pieces = []
    for i in range(x.size(0)):
        pieces.append(torch.stack([x[i], -x[i]]).repeat(int(d[i]), 1))
    return torch.cat(pieces)


def repeat_across_the_join(x, d):
    pieces = []
    for i in range(x.size(0)):
        pieces.append(x[i].repeat(int(d[i]), 1).view(-1))
    return torch.cat(pieces)


def repeat_a_state(x, d):
    state, pieces = torch.zeros(4), []
    for i in range(x.size(0)):
        state = state + x[i]
        pieces.append(state.repeat(int(d[i]), 1))
    return torch.cat(pieces)


def sum_the_repeats(x, d):
    pieces = []
    for i in range(x.size(0)):
        pieces.append(x[i].repeat(int(d[i]), 1).cumsum(0))
    return torch.cat(pieces)


class Traced(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, d):
        return self.function(x, d)


@functools.cache
def export(function, opset=17, dynamic=True):
    file, example = io.BytesIO(), (torch.ones(3, 4), torch.tensor([1, 0, 2]))
    axes = {"x": {0: "N"}, "d": {0: "N"}} if dynamic else None
    options = {"input_names": ["x", "d"], "dynamic_axes": axes, "opset_version": opset}
    with warnings.catch_warnings(action="ignore"):
        is_traced = function.__name__.startswith("interleave")
        module = Traced(function) if is_traced else torch.jit.script(function)
        torch.onnx.export(module, example, file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def assert_matches(function, session, durations):
    x = np.random.default_rng(len(durations)).standard_normal((len(durations), 4), np.float32)
    (found,) = session.run({"x": x, "d": np.int64(durations)}).values()
    expected = function(torch.tensor(x), torch.tensor(durations)).numpy()
    assert ax.snr(expected, found) > 110


def for_target(model, target):
    always, if_needed = rules_for(target, "first"), rules_for(target, "later")
    model = ax.apply_rules(model, always).model
    return ax.apply_rules(model, if_needed).model if target == "tract" else model


@pytest.mark.parametrize(
    ("function", "opset"),
    [
        *[(interleave_rows, 13), (interleave_last_axis, 17), (interleave_then_count, 15)],
        *[(append_repeat, 11), (append_repeat, 18), (append_expand_clamped, 17)],
        *[(append_slices, 14), (skip_zeros, 17), (grow_a_tensor, 17), (nested, 17)],
        *[(restart_positions, 17), (count_within, 17), (counted_while, 17)],
    ],
)
def test_duration_expansion_is_exact_in_every_runtime(function, opset):
    alone = ax.apply_rules(export(function, opset), LOOP_RULES).model
    assert not [name for name in ax.describe(alone).operators if "Loop" in name or "Seq" in name]
    onnx.checker.check_model(alone)
    sessions = [Session(alone, "onnxruntime", in_process=True)]
    sessions += [Session(for_target(alone, t), t, in_process=True) for t in ("tract", "openvino")]

    @settings(max_examples=10)
    @given(DURATIONS)
    def check(durations):
        for session in sessions:
            assert_matches(function, session, durations)

    check()


def test_expansion_unrolled_at_a_fixed_length_runs_in_tract():
    session = Session(for_target(export(interleave_rows, 13, False), "tract"), "tract")
    for durations in ([1, 0, 2], [4, 3, 0]):
        assert_matches(interleave_rows, session, durations)


@pytest.mark.parametrize("opset", [12, 17])
@pytest.mark.parametrize("function", [recurrence, fixed_blocks])
def test_fixed_size_loop_runs_in_every_runtime(function, opset):
    model = export(function, opset)
    scanned = ax.apply_rules(model, ["sequences", "loop_to_scan"]).model
    assert "Loop" not in ax.describe(scanned).operators
    sessions = [Session(scanned, "onnxruntime", in_process=True)]
    sessions += [Session(for_target(model, t), t, in_process=True) for t in ("tract", "openvino")]

    @settings(max_examples=6)
    @given(DURATIONS)
    def check(durations):
        for session in sessions:
            assert_matches(function, session, durations)

    check()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (repeat_two_rows, "Concat"),
        (repeat_across_the_join, "reshapes its rows"),
        (repeat_a_state, "the step before"),
        (sum_the_repeats, "CumSum"),
    ],
)
def test_near_misses_are_left_alone_with_a_reason(function, reason):
    result = ax.apply_rules(export(function), [*LOOP_RULES, "loop_to_scan"])
    assert not result.applied
    (blocker,) = [blocker for blocker in result.remaining if blocker.operator == "Loop"]
    assert reason in blocker.reason and "may change from step to step" in blocker.reason


@pytest.mark.parametrize("target", ["tract", "openvino"])
def test_the_first_items_of_a_list_are_kept_even_with_no_feeds_to_check(target):
    session = Session(ax.rewrite(export(list_with_a_head), target).model, target)
    for durations in ([2], [1, 0, 3, 2]):
        assert_matches(list_with_a_head, session, durations)


def test_while_loop_that_does_not_count_its_steps_is_declined():
    result = ax.apply_rules(export(every_other_step), "duration_expansion")
    assert not result.applied and "while loop" in result.remaining[0].reason


def test_tensorflow_style_loop_becomes_a_scan(evaluate, applied):
    model = parse("""g (float[N] x) => (float[] y)
        <int32 zero = {0}, int32 one = {1}, float nothing = {0}> {
        size = Size(x)
        n = Cast <to = 6> (size)
        starts = Less(zero, n)
        count, bound, last, y = Loop(size, starts, zero, n, nothing) <body = step
            (int64 i, bool go, int32 time, int32 end, float before)
            => (bool go_on, int32 next, int32 end, float after, float row) {
            sample = Gather(x, time)
            after = Add(before, sample)
            row = Identity(after)
            next = Add(time, one)
            in_time = Less(next, end)
            in_limit = Less(i, size)
            go_on = And(in_time, in_limit) }> }""")
    x = np.float32([1, 2, 4, 8])
    assert evaluate(applied("loop_to_scan", model), x=x).tolist() == [1, 3, 7, 15]


def test_ragged_loop_blocks_openvino_although_it_loads():
    result = ax.rewrite(export(sum_the_repeats), "openvino")
    assert [blocker.operator for blocker in result.remaining] == ["Loop"]


@given(st.integers(-3, 2), st.integers(-3, 2), st.booleans(), st.booleans())
def test_split_and_join(evaluate, applied, split, join, keep, stack):
    rank = 2 + keep + stack
    model = parse(f"""g (float[2, N, 3] x) => (float[] y) {{
        rows = SplitToSequence <axis = {split}, keepdims = {keep:d}> (x)
        y = ConcatFromSequence <axis = {join % rank}, new_axis = {stack:d}> (rows) }}""")
    x = np.arange(24, dtype=np.float32).reshape(2, 4, 3)
    assert np.array_equal(evaluate(applied("sequences", model), x=x), evaluate(model, x=x))


@given(st.integers(-3, 3), st.integers(-4, 3), st.integers(-3, 2))
def test_list_operations(evaluate, applied, insert, erase, read):
    model = parse(f"""g (float[7] x) => (float[] y)
        <int64 i = {{{insert}}}, int64 e = {{{erase}}}, int64 r = {{{read}}},
         int64 three = {{3}}> {{
        pieces = SplitToSequence(x, three)
        more = SequenceInsert(pieces, x, i)
        fewer = SequenceErase(more, e)
        one = SequenceAt(fewer, r)
        all = ConcatFromSequence <axis = 0> (fewer)
        y = Concat <axis = 0> (one, all) }}""")
    x = np.arange(7, dtype=np.float32)
    assert np.array_equal(evaluate(applied("sequences", model), x=x), evaluate(model, x=x))


def test_sequence_of_unknown_length_is_declined():
    model = parse("""g (float[N] x) => (float[] y) <int64 zero = {0}, int64 three = {3}> {
        pieces = SplitToSequence(x, three)
        y = SequenceAt(pieces, zero) }""")
    assert "fix_inputs" in ax.apply_rules(model, "sequences").remaining[0].reason
