"""Cut a model down while it still fails: to find the node at fault, or for a bug report."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx

from audionnx.core.errors import InputError
from audionnx.core.files import PathLike, as_path, save_arrays
from audionnx.core.model import ModelLike, as_model, save_model
from audionnx.core.nodes import all_nodes, bodies, in_order
from audionnx.core.report import Block, Field, Report
from audionnx.core.runtimes import Options
from audionnx.core.signature import Feeds, model_feeds
from audionnx.tools.diagnose.case import Case
from audionnx.verify.bisect import Cutter, Part
from audionnx.verify.trace import Step
from audionnx.verify.tracer import Tracer, ancestry


def cutter_for(case: Case) -> Cutter:
    # With every size known, a fault of the run would show on loading, in other words.
    is_tract = case.runtime == "tract"
    fixed = is_tract or not case.outcome.loaded
    return Cutter(case.tracer, case.feeds, fixed_shapes=fixed, sizes_as_floats=is_tract)


def as_case(part: Part, whole: Case) -> Case:
    return whole.but(model=part.model, feeds=part.feeds, earlier=())


def locate(case: Case) -> Step | None:
    """The first node with which the model shows its fault."""
    symptom, others = case.symptom(case), set()

    def shows(part: Part) -> bool:
        others.add(seen := as_case(part, case).symptom(case))
        return seen == symptom

    node = cutter_for(case).first_faulty(shows)
    is_erratic = any(seen and seen.kind == "failure" for seen in others - {symptom})
    if is_erratic and case.family == "onnxruntime" and case.outcome.failure:
        return None  # corrupt memory fails in another way each time, which misleads halving
    return next(
        (case.step_at(i) for i, other in enumerate(case.tracer.nodes) if other is node), None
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
    """Write model.onnx and inputs.npz: a small part that fails as the whole does. See notebook 10.

    They hold weights, and values computed from the feeds, so look before you publish them.

    Args:
        model: A path or an `onnx.ModelProto`.
        feeds: The feeds that it fails on.
        folder: Where to write. Existing files are never replaced.
        runtime, options, timeout: As for `diagnose`.

    Example:
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[N] x, float[M] z)"
        ...                        "=> (float[N] y) { a = Neg(x) y = Add(a, z) }")
        >>> ax.reproducer(model, {"x": [1.0, 2.0], "z": [1.0] * 3}, "report").nodes
        1
    """
    model_file, inputs_file = as_path(folder) / "model.onnx", as_path(folder) / "inputs.npz"
    if taken := [path for path in (model_file, inputs_file) if path.exists()]:
        raise FileExistsError(f"{taken[0]} exists. Choose another folder.")
    model = as_model(model)
    with Tracer(model) as tracer:
        case = Case(model, model_feeds(model, feeds), runtime, options or {}, timeout, tracer)
        if (symptom := case.symptom(case)) is None:
            raise InputError(
                f"With these feeds the model works in {runtime}: nothing to reproduce."
            )
        cuts = filter(None, map(cutter_for(case).cut, _growing_parts(case)))
        parts = (as_case(cut, case) for cut in cuts)
        small = next((part for part in parts if part.symptom(case) == symptom), case)
    save_arrays(inputs_file, small.feeds)
    save_model(small.model, model_file)
    counts = [sum(1 for _ in all_nodes(one)) for one in (small.model, model)]
    return Reproducer(
        model_file, inputs_file, counts[0], counts[1], small.complaint.gist or symptom.kind
    )


def _growing_parts(case: Case) -> Iterator[list[onnx.NodeProto]]:
    """The failing node alone, then with more and more of what leads to it."""
    step = case.failing_step or next(iter(case.named[::-1]), None) or locate(case)
    if step is None:
        return
    yield [step.node]
    graph = next(
        body for body, _ in bodies(case.tracer.model) if any(n is step.node for n in body.node)
    )
    order = {id(node): position for position, node in enumerate(in_order(graph.node))}
    earlier = (value.step.node for value in ancestry(step.inputs) if value.step)
    nearest = list({id(n): n for n in (step.node, *earlier) if id(n) in order}.values())
    count = 1
    while count < len(nearest):
        count *= 3
        yield sorted(nearest[:count], key=lambda node: order[id(node)])
