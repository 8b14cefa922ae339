"""Attention with a bounded mask streams, and a mask that only looks bounded does not."""

import io

import numpy as np
import onnx
import pytest

import audionnx as ax
from audionnx.core.runtimes import RUNTIMES
from helpers import parse

random = np.random.default_rng(0)
NUMBERS = ", ".join(f"int64 n{n} = {{{n}}}" for n in (0, 1, 2, 4, 8, 300, 999, 1000, 50_000))
CAUSAL = "past = GreaterOrEqual(d, n0) "
BAND = CAUSAL + "near = Less(d, n8) band = And(past, near) "
BLOCKS = "bt = Div(t, n4) bs = Div(s, n4) back = Sub(bt, bs) a = GreaterOrEqual(back, n0) "
HIDE = "masked = Where(seen, scores, never) weights = Softmax(masked) "
ATTEND = "[here] scores = MatMul(q, kt) {} y = MatMul(weights, x)"


def layer(mask, weigh=HIDE, attend=ATTEND, more_inputs="", opset=18):
    """`t` counts queries and `s` keys, and `d` is how far back a key lies."""
    return parse(
        f"""g (float[1, T, 4] x {more_inputs}) => (float[1, T, 4] y)
        <{NUMBERS}, int64[1] at0 = {{0}}, int64[1] at1 = {{1}}, float never = {{-inf}},
         float low = {{-10000}}, float one = {{1}}, float slope = {{0.01}}> {{
            shape = Shape(x) n = Gather(shape, n1) i = Range(n0, n, n1)
            t = Unsqueeze(i, at1) s = Unsqueeze(i, at0) d = Sub(t, s)
            q = Sin(x) kt = Transpose <perm = [0, 2, 1]> (x)
            {mask} {attend.format(weigh)}
        }}""",
        opset,
    )


def noise(length, width=4):
    return random.normal(size=(1, length, width)).astype("f")


def streamed(stream, x, **settings):
    parts = [stream.push({"x": piece, **settings}) for piece in np.array_split(x, 5, axis=1)]
    return np.concatenate([part["y"] for part in (*parts, stream.flush())], axis=1)


BOUNDED = {  # each model, and the delay that it needs
    "band": (layer(BAND + "seen = Identity(band)"), 0),
    "both sides": (layer("far = Abs(d) seen = LessOrEqual(far, n2)"), 2),
    "with the diagonal": (
        layer("a = Equal(d, n2) e = EyeLike(d) b = Equal(e, n1) seen = Or(a, b)"),
        0,
    ),
    "wide": (layer(CAUSAL + "near = Less(d, n300) seen = And(past, near)"), 0),
    "blocks": (layer(BLOCKS + "b = LessOrEqual(back, n2) seen = And(a, b)"), 0),
    "blocks with a clamped start": (
        layer(
            BLOCKS + "block = Sub(bt, n2) step = Mul(block, n4) start = Max(step, n0) "
            "b = GreaterOrEqual(s, start) seen = And(a, b)"
        ),
        0,
    ),
    "triangles": (
        layer(
            "size = Shape(d) all = Expand(one, size) lower = Trilu <upper = 0> (all, n1) "
            "k = Neg(n4) both = Trilu(lower, k) seen = Cast <to = 9> (both)"
        ),
        1,
    ),
    "a gap every 1000": (
        layer(BAND + "r = Mod(s, n1000) kept = Less(r, n999) seen = And(band, kept)"),
        0,
    ),
    "a finite mask and a bias": (
        layer(
            BAND + "f = Cast <to = 1> (band) off = Sub(one, f) mask = Mul(off, low) "
            "far = Cast <to = 1> (d) size = Abs(far) bias = Mul(size, slope)",
            "biased = Sub(scores, bias) masked = Add(biased, mask) weights = Softmax(masked)",
        ),
        0,
    ),
    "fused": (
        layer(
            "seen = Less(d, n8)",
            attend="y = Attention <q_num_heads = 2, kv_num_heads = 2, is_causal = 1, "
            "softcap = 2.0> (q, x, x, seen)",
            opset=23,
        ),
        0,
    ),
}


@pytest.mark.parametrize("name", BOUNDED)
def test_a_bounded_mask_streams_with_the_least_delay(name):
    model, delay = BOUNDED[name]
    result = ax.make_streaming(model, 16)
    assert result.delay == {"y": delay}
    stream = result.stream()
    for x in map(noise, (1, 7, 2003)):
        np.testing.assert_allclose(streamed(stream, x), ax.run(model, {"x": x})["y"], atol=1e-5)


UNBOUNDED = {
    "causal": layer(CAUSAL + "seen = Identity(past)"),
    "all of the future": layer("seen = Less(d, n8)"),
    "a sink": layer(BAND + "first = Less(s, n1) seen = Or(band, first)"),
    "a global key": layer(BAND + "r = Mod(s, n1000) g = Equal(r, n999) seen = Or(band, g)"),
    "a late global query": layer(BAND + "g = Equal(t, n50000) seen = Or(band, g)"),
    "a far echo": layer(BAND + "echo = Equal(d, n50000) seen = Or(band, echo)"),
    "a band that grows": layer(
        CAUSAL + "more = Div(t, n50000) w = Add(more, n8) near = Less(d, w) seen = And(past, near)"
    ),
    "a distance that wraps": layer(
        CAUSAL + "r = Mod(d, n50000) near = Less(r, n8) seen = And(past, near)"
    ),
    "loud keys": layer(
        BAND + "peak = ReduceMax(kt, at1) most = Neg(low) loud = Greater(peak, most) "
        "seen = Or(band, loud)"
    ),
    "a mask after the Softmax": layer(
        BAND + "f = Cast <to = 1> (band)", "all = Softmax(scores) weights = Mul(all, f)"
    ),
    "a rare query that sees nothing": layer(
        BAND + "r = Mod(t, n50000) other = Less(r, n999) seen = And(band, other)",
        HIDE.replace("never", "low"),
    ),
    "a mask that is too weak": layer(
        BAND + "f = Cast <to = 1> (band)", "raised = Add(scores, f) weights = Softmax(raised)"
    ),
    "fused": layer(
        "",
        attend="[here] y = Attention <q_num_heads = 1, kv_num_heads = 1, is_causal = 1> (q, x, x)",
        opset=23,
    ),
}


@pytest.mark.parametrize("name", UNBOUNDED)
def test_unbounded_attention_is_refused_at_its_node(name):
    with pytest.raises(ax.NotStreamable, match=r"attention.*Train with a mask") as refusal:
        ax.make_streaming(UNBOUNDED[name], 4)
    assert refusal.value.node == "here"
    assert str(refusal.value).count("Cannot stream") == 1
    assert "cannot be followed" not in str(refusal.value)


def test_a_band_that_follows_the_length_is_refused():
    mask = CAUSAL + "w = Div(n, n2) [width] near = Less(d, w) seen = And(past, near)"
    with pytest.raises(ax.NotStreamable, match="'width' makes attention depend on"):
        ax.make_streaming(layer(mask), 4)


def test_a_mask_that_cannot_be_followed_names_the_node_in_the_way():
    with pytest.raises(ax.NotStreamable, match="cannot be followed through 'square'"):
        ax.make_streaming(layer("[square] far = Pow(d, n2) seen = Less(far, n8)"), 4)


def test_a_chunk_must_hold_whole_blocks():
    with pytest.raises(ax.InputError, match="Use 4 or 8"):
        ax.make_streaming(BOUNDED["blocks"][0], 6)


def test_lengths_may_be_left_out_but_not_given_for_a_piece():
    mask = (
        "longest = ReduceMax <keepdims = 0> (lengths) j = Range(n0, longest, n1) "
        "real = Less(j, lengths) far = Abs(d) near = Less(far, n4) seen = And(near, real)"
    )
    model, x = layer(mask, more_inputs=", int64[1] lengths"), noise(30)
    stream = ax.StreamingModel(ax.make_streaming(model, 4).model).stream()
    for length, settings in ((20, {"lengths": [20]}), (30, {})):
        wanted = ax.run(model, {"x": x[:, :length], "lengths": [length]})["y"]
        np.testing.assert_allclose(streamed(stream, x[:, :length], **settings), wanted, atol=1e-5)
    with pytest.raises(ax.InputError, match="not this piece's"):
        streamed(stream, x, lengths=[6])


FINITE = HIDE.replace("never", "low")
WIPED = FINITE.replace("weights", "w") + "zero = Sub(one, one) weights = Where(seen, w, zero)"


def test_padding_is_refused_only_where_a_query_would_see_everything():
    mask, x = BAND + "real = Less(s, lengths) seen = And(band, real)", noise(60)
    blind, wiped = (layer(mask, w, more_inputs=", int64[1] lengths") for w in (FINITE, WIPED))
    got = streamed(ax.make_streaming(wiped, 4).stream(), x, lengths=[20])
    np.testing.assert_allclose(got, ax.run(wiped, {"x": x, "lengths": [20]})["y"], atol=1e-5)
    stream = ax.StreamingModel(ax.make_streaming(blind, 4).model).stream()
    got = streamed(stream, x, lengths=[60])
    np.testing.assert_allclose(got, ax.run(blind, {"x": x, "lengths": [60]})["y"], atol=1e-5)
    with pytest.raises(ax.InputError, match="only the real steps"):
        streamed(stream, x, lengths=[20])


@pytest.mark.parametrize(("name", "sense"), [("mask", "Identity"), ("padding_mask", "Not")])
def test_a_mask_input_that_can_hide_every_key_is_refused(name, sense):
    mask = BAND + f"real = {sense}({name}) seen = And(band, real)"
    model = layer(mask, FINITE, more_inputs=f", bool[1, T] {name}")
    with pytest.raises(ax.NotStreamable, match="hide every key from a query of 'here'"):
        ax.make_streaming(model, 4, {"x": 1, name: 1})


def test_a_length_that_does_more_than_mask_has_to_be_given():
    weigh = HIDE.replace("weights", "w") + "f = Cast <to = 1> (lengths) weights = Div(w, f)"
    model = layer(BAND + "seen = Identity(band)", weigh, more_inputs=", int64[1] lengths")
    with pytest.raises(ax.InputError, match="lengths"):
        ax.make_streaming(model, 4).stream().push({"x": noise(8)})


@pytest.mark.filterwarnings("ignore")  # the exporters' own
@pytest.mark.parametrize(("dynamo", "opset"), [(False, 17), (True, 23)])
def test_a_conformer_streams_as_pytorch_runs_it(dynamo, opset):
    torch = pytest.importorskip("torch")
    nn, functional = torch.nn, torch.nn.functional

    class Conformer(nn.Module):
        """Subsampling, rotary attention in blocks with lookahead, and a causal convolution."""

        def __init__(self):
            super().__init__()
            self.subsample, self.qkv = nn.Conv1d(4, 8, 3, stride=2), nn.Linear(8, 24)
            self.norm, self.depthwise = nn.LayerNorm(8), nn.Conv1d(8, 8, 3, groups=8)

        def forward(self, x, lengths):
            x, lengths = self.subsample(x.transpose(1, 2)).transpose(1, 2), (lengths - 1) // 2
            steps = torch.arange(x.shape[1])
            start = (steps // 4 * 4)[:, None]
            seen = (steps >= start - 6) & (steps < start + 5) & (steps < lengths[:, None])
            q, k, v = self.qkv(self.norm(x)).reshape(1, -1, 3, 2, 4).permute(2, 0, 3, 1, 4)
            angle = steps[:, None] * torch.tensor([1, 0.1, 1, 0.1])
            q, k = (
                p * angle.cos() + torch.cat([-p[..., 2:], p[..., :2]], -1) * angle.sin()
                for p in (q, k)
            )
            heard = functional.scaled_dot_product_attention(q, k, v, seen)
            x = x + heard.transpose(1, 2).flatten(2)
            mixed = self.depthwise(functional.pad(x.transpose(1, 2), (2, 0)))
            return x + functional.silu(mixed).transpose(1, 2), lengths

    torch.manual_seed(0)
    module, file = Conformer().eval(), io.BytesIO()
    example = torch.zeros(1, 40, 4), torch.tensor([40])
    names = {"input_names": ["x", "lengths"], "output_names": ["y", "n"], "opset_version": opset}
    if dynamo:
        shapes = {1: torch.export.Dim.DYNAMIC}, None
        model = torch.onnx.export(module, example, dynamic_shapes=shapes, **names).model_proto
    else:
        torch.onnx.export(module, example, file, dynamo=False, dynamic_axes={"x": [1]}, **names)
        model = onnx.load_from_string(file.getvalue())
    result, x = ax.make_streaming(model, 8, time_axis=1), noise(203)
    wanted = module(torch.tensor(x), torch.tensor([203]))[0].detach().numpy()
    for runtime in RUNTIMES:
        stream = result.stream(runtime)
        np.testing.assert_allclose(streamed(stream, x), wanted, atol=1e-4)
    assert "n" not in stream.push({"x": x})
    assert stream.flush()["n"].tolist() == [101]
