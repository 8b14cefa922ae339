"""`compact` removes nodes, and changes no number."""

import numpy as np
import onnx
import onnxruntime
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import audionnx as ax
from audionnx.graph.compact import compact
from audionnx.tools.batching.transform import streamline


def factors(size, rng):
    shape = []
    for _ in range(rng.integers(0, 3)):
        shape.append(int(rng.choice([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return [*shape, size]


def random_moves(rng):
    """A chain of Reshapes and movers, and the result that NumPy gives for it."""
    x = value = np.arange(1, 25, dtype=np.float32).reshape(factors(24, rng))
    nodes, stored = [], []

    def add(operator, *others, **attributes):
        names = [f"v{len(nodes)}"]
        for other in others:
            names.append(other if isinstance(other, str) else f"c{len(stored)}")
            stored.append(numpy_helper.from_array(np.array(other), f"c{len(stored)}"))
        nodes.append(helper.make_node(operator, names, [f"v{len(nodes) + 1}"], **attributes))

    for kind in rng.integers(0, 4, 5):
        add("Reshape", shape := factors(value.size, rng))
        value = value.reshape(shape)
        axis = int(rng.integers(-value.ndim, value.ndim))
        size = value.shape[axis]
        if kind == 0:
            add("Slice", [start := int(rng.integers(-size, size))], [10**9], [axis])
            value = value.take(range(size)[start:], axis)
        elif kind == 1:
            pads, mode = np.zeros((2, value.ndim), int), rng.choice(["constant", "edge", "reflect"])
            pads[:, axis] = rng.integers(0, min(size, 3), 2)
            add("Pad", pads.ravel(), mode=str(mode))
            value = np.pad(value, pads.T, mode)
        elif kind == 2:
            add("Gather", indices := rng.integers(-size, size, 3), axis=axis)
            value = value.take(indices, axis)
        else:
            add("Concat", f"v{len(nodes)}", axis=axis)
            value = np.concatenate([value, value], axis)
    ends = (("v0", x), (f"v{len(nodes)}", value))
    first, last = ([helper.make_tensor_value_info(n, 1, a.shape)] for n, a in ends)
    graph = helper.make_graph(nodes, "g", first, last, stored)
    opsets = [helper.make_opsetid("", 18)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), x, value


@settings(max_examples=200)
@given(st.integers(0, 10**6))
def test_random_moves_give_what_numpy_gives(seed):
    model, x, wanted = random_moves(np.random.default_rng(seed))
    result = compact(model)
    onnx.checker.check_model(result, full_check=True)
    assert len(result.graph.node) <= len(model.graph.node)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(result.SerializeToString(), options)
    (got,) = session.run([model.graph.output[0].name], {"v0": x})
    np.testing.assert_array_equal(got, wanted, strict=True)


def test_silero_keeps_under_half_of_its_reshapes():
    operators = [node.op_type for node in streamline(ax.SileroVad().model).graph.node]
    assert operators.count("Reshape") < 8
