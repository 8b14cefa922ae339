"""With nodes in the vectors, `check_port` names the first one that a port gets wrong."""

import json

import numpy as np
import pytest

import audionnx as ax
from helpers import fetched, parse

CELL = parse("""g (float[2] x, float[2] h) => (float[2] y, float[2] h_out) <float k = {0.5}> {
    [decay] kept = Mul(h, k)  [mix] sum = Add(x, kept)  [squash] h_out = Tanh(sum)
    [flip] y = Neg(h_out) }""")
CHUNKS = np.float32([[1, -2], [0.5, 0.25], [3, 1]])


def port(decay=0.5, squash=np.tanh, hidden=()):
    h, results = np.zeros(2), []
    for x in CHUNKS:
        made = {"kept": decay * h, "sum": x + decay * h, "h_out": (h := squash(x + decay * h))}
        results.append({n: a for n, a in made.items() if n not in hidden} | {"y": -h})
    return {"case": results}


@pytest.fixture
def saved(tmp_path):
    ax.record_vectors(CELL, {"case": CHUNKS}, nodes=True).save(tmp_path / "vectors.json")
    return tmp_path / "vectors.json"


def test_the_first_wrong_node_is_named(saved):
    assert ax.check_port(saved, port()).ok
    found = ax.check_port(saved, port(squash=np.sin))
    assert (found.node, found.chunk) == ("squash", 0)
    found = ax.check_port(saved, port(decay=0.4))  # zero state hides it at first
    assert (found.node, found.chunk, found.tensor) == ("decay", 1, "kept")
    found = ax.check_port(saved, port(decay=0.4, hidden=["kept"]))
    assert found.node == "mix" and "may lie earlier" in found.detail


def test_a_changed_value_is_damage(saved):
    content = json.loads(saved.read_text())
    content["cases"][0]["chunks"][1]["values"]["kept"]["data"][0] += 1
    saved.write_text(json.dumps(content))
    with pytest.raises(ax.InputError, match="checksum"):
        ax.load_vectors(saved)


def test_nodes_inside_branches_come_before_their_readers(speech):
    chunks = {"speech": ax.split_chunks(speech[24_000:25_024], 512, 64)}
    vectors = ax.record_vectors(fetched("silero_vad"), chunks, constants={"sr": 16000}, nodes=1)
    first, turn = vectors.cases["speech"].chunks
    assert not first.nodes and "LSTM" in [node.operator for node in turn.nodes]
    places = {name: index for index, node in enumerate(turn.nodes) for name in node.outputs}
    for index, node in enumerate(turn.nodes):
        assert all(places.get(name, -1) < index for name in node.inputs if name)
    last_if = max(index for index, node in enumerate(turn.nodes) if node.operator == "If")
    assert last_if > [node.operator for node in turn.nodes].index("Sigmoid")
    np.testing.assert_allclose(turn.values["output"], turn.outputs["output"], atol=1e-5)
