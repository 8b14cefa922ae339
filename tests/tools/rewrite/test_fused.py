"""A file that ONNX Runtime has optimised and saved gives what the file before it gave."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import audionnx as ax
from helpers import parse

random = np.random.default_rng(0)
WEIGHTS = {"w": (4, 4, 3), "b": (4,), "m": (4, 4), "s": (4,)}
NUMBERS = "float half = {0.5}, float one = {1}, float root = {1.4142135}, int64[2] flat = {-1, 4}"
CONV = "t = Transpose <perm = [0, 2, 1]> (x) c = Conv <pads = [2, 0]> (t, w, b) "
GELU = "d = Div(a, root) e = Erf(d) f = Add(e, one) g = Mul(a, f) y = Mul(g, half)"
OPTIMISED = [
    ("FusedConv", CONV + "y = Relu(c)"),
    ("FusedConv", CONV + "y = Clip(c, half, one)"),
    ("FusedConv", CONV + "y = HardSigmoid <alpha = 0.3, beta = 0.4> (c)"),
    ("FusedGemm", "r = Reshape(x, flat) g = Gemm(r, m, b) y = LeakyRelu <alpha = 0.2> (g)"),
    ("FusedMatMul", "t = Transpose <perm = [0, 2, 1]> (x) p = MatMul(x, t) y = Mul(p, half)"),
    ("Gelu", "a = Neg(x) " + GELU),
    ("BiasGelu", "p = MatMul(x, m) a = Add(p, b) " + GELU),
    ("QuickGelu", "g = Sigmoid(x) y = Mul(x, g)"),
]
WRITTEN = [  # as its optimiser for transformers writes them
    "y = com.microsoft.FastGelu(x, b)",
    "t = Transpose <perm = [1, 0, 2]> (x) "
    "y = com.microsoft.FusedMatMul <transBatchA = 1, transBatchB = 1, transA = 1> (t, t)",
    "n = Sin(x) y = com.microsoft.SkipLayerNormalization <epsilon = 0.1> (x, n, s)",
    'n = Sin(x) a, "", "", sum = com.microsoft.SkipLayerNormalization(x, n, s, b, s) '
    "y = Add(a, sum)",
]


def layer(nodes):
    model = parse(f"g (float[2, T, 4] x) => (float[] y) <{NUMBERS}> {{ {nodes} }}", 17)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    for name, shape in WEIGHTS.items():
        weights = random.normal(size=shape).astype("f")
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    return model


def check(evaluate, fused, source):
    rules = ["fused_activation", "fused_matmul", "fused_gelu", "fused_normalization"]
    plain = ax.apply_rules(fused, rules).model
    assert not any(node.domain for node in plain.graph.node)
    x = random.normal(size=(2, 7, 4)).astype("f")
    assert ax.snr(evaluate(source, x=x), evaluate(plain, "tract", x=x)) > 100


def optimised(model, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(path)


@pytest.mark.parametrize(("operator", "nodes"), OPTIMISED, ids=[name for name, _ in OPTIMISED])
def test_what_onnx_runtime_fuses_is_taken_apart(evaluate, tmp_path, operator, nodes):
    source = layer(nodes)
    fused = optimised(source, tmp_path / "fused.onnx")
    assert operator in [node.op_type for node in fused.graph.node]
    check(evaluate, fused, source)


@pytest.mark.parametrize("nodes", WRITTEN)
def test_the_other_forms_give_what_onnx_runtime_gives(evaluate, nodes):
    model = layer(nodes)
    model.opset_import.add(domain="com.microsoft", version=1)
    check(evaluate, model, model)


def test_an_optimised_file_is_repaired_for_tract(tmp_path):
    fused = optimised(layer(CONV + "y = Relu(c)"), tmp_path / "fused.onnx")
    assert ax.repair(fused, "tract", {"x": random.normal(size=(2, 30, 4)).astype("f")}).verified
