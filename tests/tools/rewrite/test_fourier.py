"""Fourier transforms, overlap-add and complex tensors, against NumPy."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import audionnx as ax
from helpers import parse

# One matrix, then two stages: even, odd, square, and a prime that has no two stages.
SIZES = st.sampled_from([2, 7, 16, 400, 513, 600, 1024, 521])
RUNTIMES = st.sampled_from(ax.RUNTIMES)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def pairs(z):
    return np.stack([z.real, z.imag], axis=-1)


def as_complex(x):
    return x[..., 0] + (1j * x[..., 1] if x.shape[-1] == 2 else 0)


@given(SIZES, st.integers(1, 300), st.sampled_from(["", ", 1", ", 2"]), st.data(), RUNTIMES)
def test_stft(evaluate, applied, size, hop, parts, data, runtime):
    onesided = parts != ", 2" and data.draw(st.booleans())
    kind = data.draw(st.sampled_from(["none", "constant", "input"]))
    window = np.ones(size, np.float32) if kind == "none" else noise(size)
    extra = f", float[{size}] w" if kind == "input" else ""
    model = parse(f"""g (float[B, N{parts}] x{extra}) => (float[] y)
        <int64 hop = {{{hop}}}, int64 size = {{{size}}}> {{
        y = STFT <onesided = {onesided:d}> (x, hop, {", size" if kind == "none" else "w"}) }}""")
    if kind == "constant":
        model.graph.initializer.append(onnx.numpy_helper.from_array(window, "w"))
    x = noise(2, size + data.draw(st.integers(0, 700)), int(parts[-1:] or 1))
    spectra = np.fft.fft(sliding_window_view(as_complex(x), size, 1)[:, ::hop] * window)
    found = evaluate(applied("stft", model), runtime, x=x if parts else x[..., 0], w=window)
    assert ax.snr(pairs(spectra[..., : size // 2 + 1 if onesided else size]), found) > 110


@settings(max_examples=40)
@given(SIZES, st.sampled_from(["fft", "ifft", "rfft", "irfft"]), st.data(), RUNTIMES)
def test_dft(evaluate, applied, size, kind, data, runtime):
    opset, axis = data.draw(st.sampled_from([(17, None), (20, None), (17, 2), (20, 0), (20, -3)]))
    place = {17: 1, 20: 2}[opset] if axis is None else axis % 4
    shape = [2, 3, 2, {"rfft": 1, "irfft": 2}.get(kind) or data.draw(st.integers(1, 2))]
    shape[place] = max(2, size + data.draw(st.sampled_from([0, 0, -3, 5])))
    length = data.draw(st.sampled_from([None, size]))
    declared = ["N" if length and i == place else n for i, n in enumerate(shape)]
    flags = f"inverse = {kind[0] == 'i':d}, onesided = {'r' in kind:d}"
    flags += f", axis = {axis}" if opset == 17 and axis else ""
    last = ", axis" if opset == 20 and axis is not None else ""
    model = parse(
        f"""g (float[{", ".join(map(str, declared))}] x) => (float[] y)
        <int64 n = {{{size}}}, int64 axis = {{{axis or 0}}}> {{
        y = DFT <{flags}> (x, {"n" if length else '""'}{last}) }}""",
        opset,
    )
    x = noise(*shape)
    expected = getattr(np.fft, kind)(as_complex(x), length, place)
    expected = expected[..., None] if kind == "irfft" else pairs(expected)
    assert ax.snr(expected, evaluate(applied("dft", model), runtime, x=x)) > 110


def test_long_stft_stays_small(applied):
    model = parse("""g (float[1, N, 1] x) => (float[] y) <int64 h = {1024}, int64 n = {4096}> {
        y = STFT(x, h, , n) }""")
    assert applied("stft", model).ByteSize() < 200_000


@pytest.mark.parametrize(
    ("signature", "node", "reason"),
    [
        ("float[1, N, 1] x", "DFT(x)", "dynamic axis"),
        ("float[1, 4099, 1] x", "DFT(x)", "prime"),
        ("float[1, 8, P] x", "DFT(x)", "real or complex"),
        ("float[1, 64, 1] x, int64 n", "STFT(x, n, , n)", "not a constant"),
    ],
)
def test_transforms_that_cannot_be_rewritten_say_why(signature, node, reason):
    model = parse(f"g ({signature}) => (float[] y) {{ y = {node} }}")
    result = ax.apply_rules(model, ["dft", "stft"])
    assert not result.applied and reason in result.remaining[0].reason


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 2), st.data(), RUNTIMES)
def test_col2im(evaluate, applied, size, hop, pad, data, runtime):
    count, channels = data.draw(st.integers(6, 9)), data.draw(st.integers(1, 2))
    length = (count - 1) * hop + size - 2 * pad + data.draw(st.integers(0, hop - 1))
    layout = data.draw(st.sampled_from(["{0}", "{1}, {0}", "{0}, {1}"]))
    rank, pads = layout.count("{"), layout.format(pad, 0)
    model = parse(
        f"""g (float[B, {channels * size}, {count}] x) => (float[] y)
        <int64[{rank}] image = {{{layout.format(length, 1)}}},
         int64[{rank}] block = {{{layout.format(size, 1)}}}> {{
        y = Col2Im <strides = [{layout.format(hop, 1)}], pads = [{pads}, {pads}]> (x, image, block)
        }}""",
        18,
    )
    x = noise(2, channels * size, count)
    assert ax.snr(evaluate(model, x=x), evaluate(applied("col2im", model), runtime, x=x)) > 120


def with_spectrum(nodes, size=16):
    model = parse(f"""g (float[F, {size}] x) => (float[] y)
        <int32[1] n = {{{size}}}, int64[4] pads = {{1, 0, 0, 0}}, int64[1] zero = {{0}}> {{
        s = tf.RFFT(x, n)
        {nodes} }}""")
    model.opset_import.add(domain="tf", version=1)
    return model


# Each step makes `out` from `in`, beside the same in NumPy.
STEPS = [
    ("out = Mul(in, in)", lambda z: z * z),
    ("c = tf.Conj(in) out = Add(c, c)", lambda z: 2 * z.conj()),
    ("m = tf.ComplexAbs(in) c = Cast <to = 14> (m) out = Sub(in, c)", lambda z: z - abs(z)),
    ("a = tf.Real(in) b = tf.Imag(in) out = tf.Complex(b, a)", lambda z: z.imag + 1j * z.real),
    ("out = Concat <axis = 0> (in, s)", None),
    ("out = ReduceSum(in, zero)", lambda z: z.sum(0, keepdims=True)),
    (
        "a = Cast <to = 1> (in) b = Pad(a, pads) out = Cast <to = 14> (b)",
        lambda z: np.pad(z, [(1, 0), (0, 0)]),
    ),
]


@given(st.lists(st.sampled_from(STEPS), max_size=3), st.sampled_from([16, 15, 600]), RUNTIMES)
def test_complex_pairs(evaluate, applied, steps, size, runtime):
    x = noise(3, size)
    z, nodes = np.fft.rfft(x.astype(float)), ["z0 = Identity(s)"]
    for i, (text, function) in enumerate(steps):
        names = {"in": f"z{i}", "out": f"z{i + 1}"} | {name: f"{name}{i}" for name in "abcm"}
        words = text.replace("(", " ( ").replace(")", " ) ").replace(",", " , ").split()
        nodes.append(" ".join(names.get(word, word) for word in words))
        z = function(z) if function else np.concatenate([z, np.fft.rfft(x)])
    model = with_spectrum("\n".join([*nodes, f"y = tf.IRFFT(z{len(steps)}, n)"]), size)
    found = evaluate(applied("complex_pairs", model), runtime, x=x)
    assert ax.snr(np.fft.irfft(z, size), found) > 100


def test_transforms_keep_an_old_opset(evaluate, applied):
    model = with_spectrum(
        "low = Slice <axes = [1], starts = [0], ends = [100]> (s) y = tf.IRFFT(low, n)", 1024
    )
    model.opset_import[0].version = 9
    rewritten, x = applied("complex_pairs", model), noise(3, 1024)
    assert ax.describe(rewritten).opsets == {"ai.onnx": 9}
    assert ax.snr(np.fft.irfft(np.fft.rfft(x)[:, :100], 1024), evaluate(rewritten, x=x)) > 110


def test_phase_and_division(evaluate, applied):
    model = with_spectrum("""angle = tf.Angle(s)
        none = Sub(angle, angle)
        turn = tf.Complex(none, angle)
        unit = Exp(turn)
        magnitude = Div(s, unit)
        y = tf.Real(magnitude)""")
    x = np.concatenate([noise(3, 16), np.zeros((1, 16), np.float32)])  # silence has no phase
    assert ax.snr(abs(np.fft.rfft(x)), evaluate(applied("complex_pairs", model), x=x)) > 110


def test_a_true_cast_to_float_takes_the_real_part(evaluate, applied):
    model = with_spectrum("real = Cast <to = 1> (s) y = Pad(real, pads)")
    x = noise(3, 16)
    found = evaluate(applied("complex_pairs", model), x=x)
    assert ax.snr(np.fft.rfft(x).real, found[1:]) > 110


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [("root = Sqrt(s) y = tf.IRFFT(root, n)", "complex Sqrt"), ("y = Neg(s)", "output is complex")],
)
def test_complex_operators_with_no_real_form_are_blockers(nodes, reason):
    blockers = ax.apply_rules(with_spectrum(nodes), "complex_pairs").remaining
    assert any(reason in blocker.reason for blocker in blockers)
