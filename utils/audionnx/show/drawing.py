"""Static drawings of small graphs, and of the neighbourhood of one node in a large one."""

import graphlib
import itertools
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass

import matplotlib.pyplot as plt
import onnx_ir as ir

from audionnx.core.errors import InputError
from audionnx.core.model import ModelLike, editable
from audionnx.core.report import printable, shape_text

MAX_BOXES = 60
FILLS = {"node": "#dcebf5", "end": "#d9f0e7", "constant": "#eeeeee", "marked": "#f9d3b8"}


@dataclass(frozen=True)
class Box:
    """One box of a drawing. `kind` is a key of `FILLS`."""

    heading: str
    detail: str = ""
    kind: str = "node"


def graph(
    model: ModelLike,
    title: str = "",
    *,
    mark: Collection[str] = (),
    branches: bool = False,
    notes: Mapping[str, str] | None = None,
) -> None:
    """Draw a small model's top level, left to right. `mark` holds node names or operators.

    With `branches`, each branch of an If has a box, with the shape that it gives. `notes` has
    text to write under a tensor, or under the node that gives it, by the tensor's name.
    """
    _draw_nodes(list(editable(model).graph), title, mark, branches=branches, notes=notes)


def neighbourhood(
    model: ModelLike, node: str, hops: int = 2, title: str = "", *, constants: bool = True
) -> None:
    """Draw what lies within `hops` steps before and after a node, in whichever subgraph it is.

    `node` is the name of the node, or of one of its outputs. `constants` can be left out.
    """
    nodes = list(editable(model).graph.all_nodes())
    centre = next((n for n in nodes if node in (n.name, *(v.name for v in n.outputs))), None)
    if centre is None:
        examples = ", ".join(repr(n.name or n.outputs[0].name) for n in nodes[:5])
        raise InputError(f"The model has no node called {node!r}. Its first are {examples}.")
    near = {centre}
    for step in (ir.Node.predecessors, ir.Node.successors):
        frontier = {centre}
        for _ in range(hops):
            frontier = {other for current in frontier for other in step(current)}
            near |= frontier
    _draw_nodes([n for n in nodes if n in near], title, [centre], constants)


def draw_boxes(
    boxes: Mapping[Hashable, Box], arrows: Iterable[tuple[Hashable, Hashable]], title: str = ""
) -> None:
    """Lay boxes out in layers along their arrows: across the page if they fit, else down it."""
    if len(boxes) > MAX_BOXES:
        raise InputError(
            f"{len(boxes)} boxes are too many to read. Draw a smaller neighbourhood, or use Netron."
        )
    layers, paths = _layout(list(boxes), list(dict.fromkeys(arrows)))
    across = len(layers) <= 7
    widest = max(map(len, layers))
    step = (1.6, 0.56) if across else (min(2.6, 11 / widest), 0.6)
    letters = int(step[0] * 11)
    place = {}
    for depth, layer in enumerate(layers):
        for index, key in enumerate(layer):
            side = index - (len(layer) - 1) / 2
            x, y = (depth, side) if across else (side, depth)
            place[key] = (x * step[0], -y * step[1])
    xs, ys = zip(*place.values(), strict=True)
    limits = (min(xs) - step[0] / 2, max(xs) + step[0] / 2, min(ys) - 0.3, max(ys) + 0.3)
    figure = plt.figure(figsize=(limits[1] - limits[0], limits[3] - limits[2]), layout="none")
    axes = figure.add_axes((0, 0, 1, 1))
    axes.axis(limits)
    axes.set_axis_off()
    axes.set_title(title, parse_math=False)
    patches = {}
    for key, box in boxes.items():
        text = "\n".join(_shorten(line, letters) for line in (box.heading, box.detail) if line)
        frame = {"boxstyle": "round,pad=0.3", "fc": FILLS[box.kind], "ec": "#777777", "lw": 0.6}
        patches[key] = axes.text(
            *place[key], text, ha="center", va="center", size=8, bbox=frame, parse_math=False
        )
    # Arrows are drawn after the boxes, which know their outlines only by then.
    for start, end in (pair for path in paths for pair in itertools.pairwise(path)):
        style = {"arrowstyle": "-|>" if end in boxes else "-", "color": "#666666", "lw": 0.8}
        ends = {"patchA": patches.get(start), "patchB": patches.get(end)}
        gaps = {"shrinkA": 0, "shrinkB": 3 if end in boxes else 0}
        axes.annotate("", place[end], place[start], arrowprops=style | ends | gaps, zorder=4)


def _layout(
    keys: list[Hashable], arrows: list[tuple[Hashable, Hashable]]
) -> tuple[list[list[Hashable]], list[list[Hashable]]]:
    """Layers of keys, and each arrow's path, which keeps a gap in every layer that it crosses."""
    sources = {key: [a for a, b in arrows if b == key] for key in keys}
    depth: dict[Hashable, int] = {}
    for key in graphlib.TopologicalSorter(sources).static_order():
        depth[key] = max((depth[source] + 1 for source in sources[key]), default=0)
    for key in (key for key in keys if not sources[key]):  # inputs sit just before their first use
        depth[key] = min((depth[b] - 1 for a, b in arrows if a == key), default=0)
    paths: list[list[Hashable]] = []
    for a, b in arrows:
        gaps: dict[Hashable, int] = {(a, level): level for level in range(depth[a] + 1, depth[b])}
        depth |= gaps
        paths.append([a, *gaps, b])
    links = [pair for path in paths for pair in itertools.pairwise(path)]
    layers = [[k for k in depth if depth[k] == level] for level in range(max(depth.values()) + 1)]
    # Sorting each layer by where its neighbours are removes most crossings.
    for order in (layers, layers[::-1], layers):
        for fixed, layer in itertools.pairwise(order):
            pull = {}
            for key in layer:
                near = [i for i, k in enumerate(fixed) if (k, key) in links or (key, k) in links]
                own = layer.index(key) * len(fixed) / len(layer)
                pull[key] = sum(near) / len(near) if near else own
            layer.sort(key=pull.__getitem__)
    return layers, paths


def _draw_nodes(
    nodes: list[ir.Node],
    title: str,
    mark: Collection[object],
    constants: bool = True,
    *,
    branches: bool = False,
    notes: Mapping[str, str] | None = None,
) -> None:
    boxes: dict[Hashable, Box] = {}
    arrows: list[tuple[Hashable, Hashable]] = []

    def note(value: ir.Value, otherwise: str) -> str:
        return (notes or {}).get(str(value.name), otherwise)

    def connect(values: Iterable[ir.Value], reader: Hashable) -> None:
        for value in values:
            if (producer := value.producer()) is None:
                kind = "constant" if value.is_initializer() else "end"
                boxes[value] = Box(str(value.name), note(value, _contents(value)), kind)
                arrows.append((value, reader))
            elif producer in nodes:
                arrows.append((producer, reader))

    for node in nodes:
        is_marked = any(name in mark for name in (node, node.name, node.op_type))
        detail = note(node.outputs[0], (node.name or "").strip("_"))
        boxes[node] = Box(node.op_type, detail, "marked" if is_marked else "node")
        if node.op_type == "Constant" and not is_marked:
            boxes[node] = Box("Constant", _contents(node.outputs[0]), "constant")
        if branches and node.op_type == "If":
            connect(filter(None, node.inputs), node)
            for side in ("then", "else"):
                body = node.attributes[f"{side}_branch"].as_graph()
                heading = f"{side}: {', '.join(inner.op_type for inner in body)}"
                boxes[node, side] = Box(heading, _contents(body.outputs[0]), "marked")
                used = (value for inner in body for value in _used_values(inner))
                connect((value for value in used if value.graph is not body), (node, side))
                arrows.append(((node, side), node))
        else:
            connect(_used_values(node), node)
        for value in (value for value in node.outputs if value.is_graph_output()):
            boxes[value] = Box(str(value.name), note(value, _contents(value)), "end")
            arrows.append((node, value))
    boxes = {key: box for key, box in boxes.items() if constants or box.kind != "constant"}
    draw_boxes(boxes, [(a, b) for a, b in arrows if a in boxes], title)


def _used_values(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and what its subgraphs read from the graph around them."""
    inside = list(ir.traversal.RecursiveGraphIterator([node]))  # type: ignore[arg-type]
    used = [(n, value) for n in inside for value in n.inputs if value is not None]
    return [value for n, value in used if n is node or value.graph is node.graph]


def _contents(value: ir.Value) -> str:
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is not None and tensor.size <= 4 and tensor.dtype != ir.DataType.STRING:
        numbers = ", ".join(f"{number:g}" for number in tensor.numpy().ravel().tolist())
        return f"= [{numbers}]" if tensor.shape.rank() else f"= {numbers}"
    shape = value.shape if tensor is None else tensor.shape
    return "" if shape is None else shape_text(getattr(size, "value", size) for size in shape)


def _shorten(text: str, letters: int) -> str:
    text = printable(text)
    return text if len(text) <= letters else "…" + text[1 - letters :]
