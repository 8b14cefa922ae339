"""Small faulty models, with model-labelled answers. Each node is named after its first output."""

from dataclasses import dataclass, field

import numpy as np
import onnx

from helpers import parse


def noise(*shape):
    return np.random.default_rng(sum(shape)).uniform(-0.5, 0.5, shape).astype(np.float32)


def floats(*numbers):
    return np.array(numbers, np.float32)


def build(text, opset=17, **weights):
    """A model from text. Each keyword is a random weight of that shape, or an array."""
    model = parse(f"g {text}", opset)
    for name, content in weights.items():
        array = noise(*content) if isinstance(content, tuple) else content
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def named(model):
    """A copy in which the node that makes `a` is called `/a`."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    graphs = [copy.graph]
    for graph in graphs:
        for node in graph.node:
            node.name = f"/{node.output[0]}"
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return copy


def nested(model, rank=0):
    """A copy whose nodes all lie in the taken branch of an If. The other gives a zero of `rank`."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    graph, make = copy.graph, onnx.helper
    taken = make.make_graph(graph.node, "taken", [], graph.output)
    zero = make.make_tensor("", 1, [1] * rank, [0])
    zeros = [make.make_node("Constant", [], [f"no_{v.name}"], value=zero) for v in graph.output]
    ends = [make.make_tensor_value_info(node.output[0], 1, None) for node in zeros]
    other = make.make_graph(zeros, "other", [], ends)
    for value in graph.output:
        value.name = f"outer_{value.name}"
        value.type.tensor_type.ClearField("shape")
    names = [value.name for value in graph.output]
    graph.ClearField("node")
    graph.node.append(make.make_node("If", ["go"], names, then_branch=taken, else_branch=other))
    graph.input.append(make.make_tensor_value_info("go", onnx.TensorProto.BOOL, []))
    return copy


@dataclass
class Fault:
    kind: str
    failing: str | None
    origin: str
    model: onnx.ModelProto
    feeds: dict = field(repr=False)
    nearest: int | None = None


def audio(body, constants="", opset=17, **weights):
    """A model whose `f` is 8 channels of frames, one for each 8 samples after the first 16."""
    declared = f"<{constants}>" if constants else ""
    return build(
        f"(float[B, 1, N] x) => (float[] y) {declared} {{ f = Conv<strides=[8]>(x, w) {body} }}",
        opset,
        w=(8, 1, 16),
        **weights,
    )


def clip(samples, batch=1):
    return {"x": noise(batch, 1, samples)}


DURATIONS = """(float[1, N] d, float[2] knobs) => (float[] y)
    <int64 z = {0}, int64 one = {1}, int64[1] a0 = {0}, int64[1] a1 = {1}, float least = {1}> {
    k = Gather(knobs, one)  m = Mul(d, k)  c = Ceil(m)  s = ReduceSum<keepdims=0>(c)
    t = Clip(s, least)  n = Cast<to=7>(t)  r = Range(z, n, one)  rf = Cast<to=1>(r)
    sh = Shape(rf)  tg = Concat<axis=0>(a1, sh)  y = Reshape(rf, tg) }"""

FAULTS = {
    "three convolutions": Fault(
        "too_short", "y", "x",
        audio("g = Conv<strides=[2]>(f, v)  y = Conv(g, u)", v=(8, 8, 3), u=(4, 8, 5)),
        clip(60), 96,
    ),
    "dilated convolution": Fault(
        "too_short", "y", "x",
        audio("y = Conv<dilations=[9], pads=[1, 1]>(f, v)", v=(8, 8, 3)), clip(100), 144,
    ),
    "reflect padding": Fault(
        "too_short", "y", "x",
        audio('y = Pad<mode="reflect">(f, p)', "int64[6] p = {0, 0, 20, 0, 0, 20}"), clip(90), 176,
    ),
    "STFT": Fault(
        "too_short", "y", "x",
        build("(float[1, N, 1] x) => (float[] y) <int64 h = {16}> { y = STFT(x, h, v) }", v=(64,)),
        {"x": noise(1, 40, 1)}, 64,
    ),
    "no samples": Fault("too_short", "f", "x", audio("y = Relu(f)"), clip(0), 16),
    "top k": Fault(
        "too_short", "y", "x", audio("y, i = TopK(f, k)", "int64[1] k = {10}"), clip(64), 88
    ),
    "sliced position table": Fault(
        "too_long", "y", "table",
        audio(
            "n = Shape<start=2>(f)  p = Slice(table, z, n, two)  q = Tanh(p)  y = Add(f, q)",
            "int64[1] z = {0}, int64[1] two = {2}", table=(1, 8, 50),
        ),
        clip(640), 415,
    ),
    "gathered position table": Fault(
        "too_long", "p", "table",
        audio(
            "s = Shape(f)  n = Gather(s, two)  r = Range(z, n, one)  p = Gather<axis=1>(table, r)"
            "  y = Add(f, p)",
            "int64 z = {0}, int64 one = {1}, int64 two = {2}", table=(8, 30),
        ),
        clip(500), 255,
    ),
    "padding to a fixed length": Fault(
        "too_long", "z", "x",
        audio(
            "n = Shape<start=2>(f)  left = Sub(most, n)  s = Concat<axis=0>(front, left)"
            "  z = ConstantOfShape<value=float[1]{0}>(s)  y = Concat<axis=2>(f, z)",
            "int64[1] most = {40}, int64[2] front = {1, 8}",
        ),
        clip(500), 335,
    ),
    "whole position table": Fault(
        "baked_size", "y", "table", audio("y = Add(f, table)", table=(8, 150)), clip(300), 1208
    ),
    "baked frame count": Fault(
        "baked_size", "y", "c",
        audio(
            "t = Transpose<perm=[0, 2, 1]>(f)  b = Shape<end=1>(t)"
            "  c = Constant<value=int64[1]{49}>()  s = Concat<axis=0>(b, c, heads)"
            "  y = Reshape(t, s)",
            "int64[2] heads = {2, 4}",
        ),
        clip(640), 407,
    ),
    "baked beside minus one": Fault(
        "baked_size", "y", "s", audio("y = Reshape(f, s)", "int64[3] s = {-1, 2, 31}"),
        clip(100), 256,
    ),
    "baked flatten": Fault(
        "baked_size", "y", "s", audio("y = Reshape(f, s)", "int64[2] s = {-1, 392}"), clip(640), 407
    ),
    "baked batch": Fault(
        "baked_size", "y", "c",
        audio(
            "n = Shape<start=2>(f)  s = Concat<axis=0>(c, n)  y = Reshape(f, s)",
            "int64[3] c = {1, 2, 4}",
        ),
        clip(200, batch=3), 1,
    ),
    "baked mask": Fault(
        "baked_size", "y", "s",
        audio("m = ConstantOfShape<value=float[1]{1}>(s)  y = Mul(f, m)", "int64[2] s = {1, 24}"),
        clip(100), 200,
    ),
    "baked crop": Fault(
        "baked_size", "y", "end",
        audio(
            "c = Slice(f, z, end, two)  y = Add(c, f)",
            "int64[1] z = {0}, int64[1] end = {24}, int64[1] two = {2}",
        ),
        clip(400), 207,
    ),
    "baked last frame": Fault(
        "baked_size", "y", "last", audio("y = Gather<axis=2>(f, last)", "int64 last = {48}"),
        clip(200), 400,
    ),
    "baked split": Fault(
        "baked_size", "y", "parts",
        audio("y, rest = Split<axis=2>(f, parts)", "int64[2] parts = {20, 4}"), clip(400), 207,
    ),
    "framing": Fault(
        "wrong_length", "y", "x",
        build("(float[1, N] x) => (float[] y) <int64[2] s = {-1, 480}> { y = Reshape(x, s) }"),
        {"x": noise(1, 5000)}, 4800,
    ),
    "stacked frames": Fault(
        "wrong_length", "y", "x",
        audio("t = Transpose<perm=[0, 2, 1]>(f)  y = Reshape(t, s)", "int64[3] s = {1, -1, 32}"),
        clip(640), 648,
    ),
    "skip connection": Fault(
        "branches", "y", "down",
        audio(
            "down = Conv<pads=[1, 1], strides=[2]>(f, v)  r = Relu(down)"
            "  up = ConvTranspose<strides=[2]>(r, u)  y = Concat<axis=1>(up, f)",
            v=(8, 8, 3), u=(8, 8, 2),
        ),
        clip(400), 399,
    ),
    "two pools": Fault(
        "branches", "y", "second",
        audio(
            "first = MaxPool<kernel_shape=[2], strides=[2]>(f)"
            "  second = AveragePool<kernel_shape=[2], strides=[2]>(first)"
            '  up = Resize(second, "", scales)  y = Add(f, up)',
            "float[3] scales = {1, 1, 4}",
        ),
        clip(410), 399,
    ),
    "unpadded residual": Fault(
        "branches", "y", "g", audio("g = Conv(f, v)  r = Relu(g)  y = Add(f, r)", v=(8, 8, 3)),
        clip(400),
    ),
    "mask on the waveform": Fault(
        "branches", "y", "f", audio("m = ConvTranspose<strides=[8]>(f, w)  y = Mul(x, m)"),
        clip(403), 400,
    ),
    "lengths input": Fault(
        "wrong_length", "y", "lengths",
        build(
            "(float[1, N] x, int64[1] lengths) => (float[] y) <int64 z = {0}, int64 one = {1}> {"
            " n = ReduceMax<keepdims=0>(lengths)  r = Range(z, n, one)  m = Cast<to=1>(r)"
            "  y = Mul(m, x) }"
        ),
        {"x": noise(1, 90), "lengths": np.array([70])},
    ),
    "state of another batch": Fault(
        "wrong_length", "y", "h",
        build(
            '(float[T, B, 4] x, float[1, C, 3] h) => (float[] y)'
            ' { y = GRU<hidden_size=3>(x, w, r, "", "", h) }',
            w=(1, 9, 4), r=(1, 9, 3),
        ),
        {"x": noise(5, 2, 4), "h": noise(1, 1, 3)},
    ),
    "swapped axes": Fault(
        "wrong_feed", "y", "x",
        build("(float[B, C, T] x) => (float[] y) { y = Conv(x, w) }", w=(4, 80, 3)),
        {"x": noise(1, 100, 80)},
    ),
    "undeclared rank": Fault(
        "wrong_feed", "y", "x", build("(float[] x) => (float[] y) { y = Conv(x, w) }", w=(4, 1, 3)),
        {"x": noise(100)},
    ),
    "unknown phoneme": Fault(
        "index", "y", "ids",
        build(
            "(int32[1, N] ids) => (float[] y) { i = Cast<to=7>(ids)  y = Gather(table, i) }",
            table=(40, 8),
        ),
        {"ids": np.array([[1, 0, 57, 2]], np.int32)},
    ),
    "unknown speaker": Fault(
        "index", "s", "sid",
        build(
            "(int64[1, N] ids, int64[1] sid) => (float[] y)"
            " { e = Gather(table, ids)  s = Gather(voices, sid)  y = Add(e, s) }",
            table=(40, 8), voices=(4, 8),
        ),
        {"ids": np.array([[1, 9, 30]]), "sid": np.array([4])},
    ),
    "pitch bucket": Fault(
        "index", "e", "pitch",
        build(
            "(float[1, N] pitch, float[1] gain) => (float[] y) <float k = {0.1}> {"
            " g = Mul(pitch, gain)  m = Mul(g, k)  i = Cast<to=7>(m)  e = Gather(table, i)"
            "  y = Relu(e) }",
            table=(40, 8),
        ),
        {"pitch": floats([100, 120, 900, 80, 90]), "gain": floats(1)},
    ),
    "silence": Fault(
        "bad_size", "y", "x",
        audio(
            "a = Abs(f)  s = ReduceSum<keepdims=0>(a)  n = Cast<to=7>(s)  k = Sub(n, one)"
            "  y = ConstantOfShape<value=float[1]{1}>(k)",
            "int64[1] one = {1}",
        ),
        {"x": np.zeros((1, 1, 400), np.float32)},
    ),
    "negative count": Fault(
        "bad_size", "y", "n",
        build("(float[N] x, int64[1] n) => (float[] y) { y = Tile(x, n) }"),
        {"x": noise(9), "n": np.array([-2])},
    ),
    "enormous count": Fault(
        "bad_size", "r", "knobs", build(DURATIONS),
        {"d": floats([1, 2, 3, 1, 2]), "knobs": floats(1, 1e13)},
    ),
    "NaN scale": Fault(
        "not_finite", "y", "knobs", build(DURATIONS),
        {"d": floats([1, 2, 3]), "knobs": floats(1, np.nan)},
    ),
    "overflowing scale": Fault(
        "bad_size", "y", "knobs", build(DURATIONS),
        {"d": floats([1, 2, 3, 1, 2]), "knobs": floats(1, 1e20)},
    ),
    "zero speed": Fault(
        "not_finite", None, "speed",
        build("(float[N] x, float[1] speed) => (float[] y) { d = Div(x, speed)  y = Abs(d) }"),
        {"x": noise(9), "speed": floats(0)},
    ),
    "logarithm of silence": Fault(
        "not_finite", None, "l",
        audio("p = Mul(f, f)  l = Log(p)  m = ReduceMean(l)  y = Sub(l, m)"),
        {"x": np.zeros((1, 1, 400), np.float32)},
    ),
    "root behind a mask": Fault(
        "not_finite", None, "r",
        audio(
            "m = Add(f, mask)  s = Softmax<axis=1>(m)  r = Sqrt(f)  y = Mul(s, r)",
            mask=floats(*[[0]] * 7, [-np.inf]),
        ),
        clip(100),
    ),
    "NaN weight": Fault(
        "not_finite", None, "gain", audio("y = Mul(f, gain)", gain=floats(np.nan)), clip(100)
    ),
    "NaN behind a threshold": Fault(
        "not_finite", None, "r",
        audio("r = Sqrt(f)  g = Greater(r, t)  y = Cast<to=1>(g)", "float t = {0.5}"), clip(100),
    ),
}  # fmt: skip
