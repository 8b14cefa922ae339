import onnx
import pytest

import audionnx as ax
from audionnx.core.nodes import all_nodes
from helpers import fetched, parse
from recurrent_models import SHAPES, exported

REAL = {
    "silero_vad": [1],
    "silero_vad_op18_ifless": [2],
    "silero_vad_v3.1": [1, 2],
    "gtcrn": [1, 2, 3],
    "dtln_model_1": [1],
    "dtln_model_2": [1],
    "en_US-ljspeech-medium": [],
}


def renamed(model, names):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for value in [*copy.graph.input, *copy.graph.output]:
        value.name = names.get(value.name, value.name)
    for node in all_nodes(copy):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    return copy


@pytest.mark.parametrize("name", REAL)
def test_real_models_without_their_names(name):
    model = ax.load_model(fetched(name))
    found = ax.describe(model)
    names = {spec.name: f"given {index}" for index, spec in enumerate(found.inputs)}
    names |= {spec.name: f"made {index}" for index, spec in enumerate(found.outputs)}
    wanted = {f"given {given}": f"made {made}" for made, given in enumerate(REAL[name], 1)}
    assert ax.find_state(renamed(model, names)) == wanted


@pytest.mark.parametrize("kind", SHAPES)
def test_data_flow_decides_among_equal_shapes(kind):
    _, model, state = exported(kind)
    assert ax.find_state(model) == state


@pytest.mark.parametrize("kind", ["lstm", "two_grus", "lstm_cell"])
def test_misleading_names_lose_to_data_flow(kind):
    names = {"q": "h_in", "r": "c_in", "v": "c_out", "w": "h_out"}
    assert ax.find_state(renamed(exported(kind)[1], names)) == {"h_in": "c_out", "c_in": "h_out"}


SYMMETRIC = parse("""g (float[4] a, float[4] b) => (float[4] y, float[4] z) {
    sum = Add(a, b) z = Tanh(sum) y = Neg(z) }""")


def test_a_tie_lists_the_candidates():
    with pytest.raises(ax.InputError, match=r"Cannot decide.*'a' from 'z'.*'b' from 'z'"):
        ax.find_state(SYMMETRIC)


def test_names_break_a_tie():
    assert ax.find_state(renamed(SYMMETRIC, {"b": "h0", "z": "hn"})) == {"h0": "hn"}


@pytest.mark.parametrize(
    "graph",
    [
        "g (float[4] x) => (float[4] y, float[4] z) { y = Relu(x) z = Neg(y) }",
        "g (float[4] near, float[4] far) => (float[4] y) { y = Sub(near, far) }",
        """g (float[4] x, float[1] gain) => (float[4] y, int64[1] n) {
            y = Mul(x, gain) n = ArgMax(x) }""",
    ],
)
def test_a_stateless_model_gets_no_state(graph):
    assert ax.find_state(parse(graph)) == {}


def with_number(dtype, nodes):
    """A model whose result uses the number `n`, and which hands back another, `m`."""
    return parse(f"""g (float[4] x, {dtype}[1] n) => (float[4] y, {dtype}[1] m)
        <{dtype}[1] two = {{2}}, {dtype}[1] most = {{9}}> {{ {nodes}
        scale = Cast <to = 1> (m) y = Mul(x, scale) }}""")


@pytest.mark.parametrize(
    ("dtype", "nodes"),
    [
        ("int64", "s = Add(n, two) m = Div(s, two)"),
        ("int64", "s = Add(n, two) m = Sub(s, most)"),
        ("int32", "m = Identity(n)"),
        ("float", "m = Mul(n, two)"),
        ("int64", "a = ArgMax(x) b = Less(a, n) c = Cast <to = 7> (b) m = Add(c, a)"),
    ],
)
def test_a_length_that_is_handed_on_is_not_state(dtype, nodes):
    assert ax.find_state(with_number(dtype, nodes)) == {}


@pytest.mark.parametrize(
    ("dtype", "nodes"),
    [
        ("int64", "s = Shape(x) m = Add(n, s)"),
        ("int64", "s = Add(n, two) m = Min(s, most)"),
        ("int32", "s = Add(n, two) m = Mod(s, most)"),
        ("float", "s = Mul(n, two) m = Add(s, most)"),
    ],
)
def test_a_counter_is_state(dtype, nodes):
    assert ax.find_state(with_number(dtype, nodes)) == {"n": "m"}


def test_feeding_what_was_taken_for_state_says_how_to_undo_that():
    model, feeds = with_number("int64", "m = Add(n, two)"), {"x": [1, 2, 3, 4], "n": [4]}
    with pytest.raises(ax.InputError, match="pass state= without it"):
        ax.Stream(model).step(feeds)
    with pytest.raises(ax.InputError, match="pass state= without it"):
        ax.Stream(model, constants={"n": [4]})


@pytest.mark.parametrize("state", [None, {"h": "next"}])
def test_a_stale_output_shape_does_not_hide_state(state):
    model = parse("""g (float[2] x, float[3] h) => (float[1] y, float[3, 1] next)
        <int64[1] from = {2}, int64[1] to = {5}> {
        both = Concat <axis = 0> (h, x) next = Slice(both, from, to) y = ReduceSum(both) }""")
    stream = ax.Stream(model, state=state)
    assert [stream.step({"x": [1, 2]})["y"].item() for _ in range(4)] == [3, 6, 8, 8]
