"""Cut a model down while it still fails: to find the node at fault, or for a bug report."""

import bisect
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from audionnx.diagnose.capture import Tracer, ancestry, declaration, kept_arrays
from audionnx.diagnose.case import Case
from audionnx.diagnose.result import gist
from audionnx.errors import InputError
from audionnx.files import PathLike, atomic_write
from audionnx.graph.load import ModelLike, as_model, save_model
from audionnx.graph.signature import Feeds, model_feeds
from audionnx.graph.walk import all_nodes, bodies, subgraphs
from audionnx.report import Block, Field, Report
from audionnx.runtimes.child import Options
from audionnx.runtimes.trace import Step, reads


def excerpt(case: Case, nodes: Sequence[onnx.NodeProto]) -> Case | None:
    """These nodes alone, fed what they got in the whole model. None if that is not known."""
    whole = case.tracer.model
    graphs = [body for body, _ in bodies(whole) if isinstance(body, onnx.GraphProto)]
    stored = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    declared = {value.name: value for value in whole.graph.input if value.name in case.feeds}
    made = [name for node in nodes for name in node.output if name]
    needed = dict.fromkeys(name for node in nodes for name in reads(node))
    outside = sorted(needed.keys() - set(made))
    inner = [name for name in outside if name not in stored and name not in declared]
    arrays = case.feeds | (kept_arrays(case.tracer.trace(case.feeds, inner)) if inner else {})
    if not all(isinstance(arrays.get(name), np.ndarray) for name in inner):
        return None
    graph, feeds = helper.make_graph(nodes, "excerpt", [], []), {}
    for name in outside:
        if name in stored and name not in declared:
            graph.initializer.append(stored[name])
        elif name in case.values and case.values[name].constant:
            graph.initializer.append(numpy_helper.from_array(arrays[name], name))
        else:
            graph.input.append(declared.get(name) or declaration(name, arrays[name]))
            if name not in declared and case.outcome.loaded and case.runtime != "tract":
                for size in graph.input[-1].type.tensor_type.shape.dim:
                    size.Clear()  # with every size known, a fault would show early, in other words
            feeds[name] = arrays[name]
    results = {value.name: value for value in whole.graph.output}
    for name in (name for name in made if name not in needed or name in results):
        value = case.values.get(name)
        if case.runtime == "tract" and value and value.dtype == "int64" and name not in results:
            # tract may hold a size as a symbol, which it cannot hand out.
            graph.node.append(helper.make_node("Cast", [name], [name := f"{name}.float"], to=11))
        graph.output.append(results.get(name) or onnx.ValueInfoProto(name=name))
    graph.value_info.extend(
        v for g in graphs for v in g.value_info if v.name in needed and v.name not in outside
    )
    model = helper.make_model(
        graph, ir_version=max(4, whole.ir_version), opset_imports=whole.opset_import
    )
    return case.but(model=model, feeds=feeds)


def locate(case: Case) -> Step | None:
    """The first node with which the model shows its fault, by halving, inside subgraphs too."""
    symptom = case.symptom(case)

    def shows(nodes: Sequence[onnx.NodeProto]) -> bool:
        part = excerpt(case, nodes)
        return part is not None and part.symptom(case) == symptom

    found, lists = None, [list(case.tracer.model.graph.node)]
    while nodes := next((nodes for nodes in lists if nodes and shows(nodes)), None):
        last = bisect.bisect_left(range(len(nodes) - 1), True, key=lambda i: shows(nodes[: i + 1]))
        before = excerpt(case, nodes[:last]) if last else None
        if before and before.outcome.failure and case.runtime.startswith("onnxruntime"):
            return None  # corrupt memory fails in another way each time, which misleads halving
        found = nodes[last]
        lists = [list(graph.node) for _, graph in subgraphs(found)]
    return next(
        (case.step_at(i) for i, node in enumerate(case.tracer.nodes) if node is found), None
    )


@dataclass(frozen=True)
class Reproducer(Report):
    """Two files that were seen to fail in the same way as the whole model."""

    model: Path
    inputs: Path
    nodes: int
    original_nodes: int
    symptom: str

    def blocks(self) -> Iterator[Block]:
        yield Field("Files", f"{self.model.name} and {self.inputs.name}")
        yield Field("Nodes", f"{self.nodes:,} of {self.original_nodes:,}")
        yield Field("Symptom", self.symptom)


def reproducer(
    model: ModelLike,
    feeds: Feeds,
    folder: PathLike,
    runtime: str = "onnxruntime",
    *,
    options: Options | None = None,
    timeout: float = 60.0,
) -> Reproducer:
    """Write model.onnx and inputs.npz into `folder`: a small part that fails as the whole does.

    They hold weights, and values computed from the feeds, so look before you publish them.
    Existing files are never replaced. See notebook 07.
    """
    model_file, inputs_file = Path(folder) / "model.onnx", Path(folder) / "inputs.npz"
    for path in (path for path in (model_file, inputs_file) if path.exists()):
        raise FileExistsError(f"{path} exists. Choose another folder.")
    model = as_model(model)
    with Tracer(model) as tracer:
        case = Case(model, model_feeds(model, feeds), runtime, options or {}, timeout, tracer)
        if (symptom := case.symptom(case)) is None:
            raise InputError(
                f"With these feeds the model works in {runtime}: nothing to reproduce."
            )
        parts = (excerpt(case, nodes) for nodes in _growing_parts(case))
        small = next((part for part in parts if part and part.symptom(case) == symptom), case)
    with atomic_write(inputs_file) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in small.feeds.items():  # numpy.savez cannot take an input called "file"
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array)
        save_model(small.model, model_file)
    counts = [sum(1 for _ in all_nodes(one)) for one in (small.model, model)]
    return Reproducer(model_file, inputs_file, counts[0], counts[1], gist(small.message) or symptom)


def _growing_parts(case: Case) -> Iterator[list[onnx.NodeProto]]:
    """The failing node alone, then with more and more of what leads to it."""
    step = case.failing_step or next(iter(case.named[::-1]), None) or locate(case)
    if step is None:
        return
    yield [step.node]
    graph = next(
        body for body, _ in bodies(case.tracer.model) if any(n is step.node for n in body.node)
    )
    order = {id(node): position for position, node in enumerate(graph.node)}
    earlier = (value.step.node for value in ancestry(step.inputs) if value.step)
    nearest = list({id(n): n for n in (step.node, *earlier) if id(n) in order}.values())
    count = 1
    while count < len(nearest):
        count *= 3
        yield sorted(nearest[:count], key=lambda node: order[id(node)])
