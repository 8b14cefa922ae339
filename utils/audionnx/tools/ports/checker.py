"""Hold a port's results against reference vectors. See notebook 22."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from audionnx.core.errors import InputError
from audionnx.core.files import PathLike
from audionnx.core.report import Block, Field, Report
from audionnx.tools.ports.json_files import (
    MALFORMED,
    decode_tensor,
    decode_tensors,
    is_same_hash,
    reading_json,
)
from audionnx.tools.ports.vectors import Turn, Vectors, load_vectors
from audionnx.verify.agreement import Tolerance, difference

FORMAT = "audionnx-port-results"
USAGE = "check_port takes the vectors, then {case: [{output name: array} for each chunk]}."
Results = Mapping[str, Sequence[Mapping[str, Any]]]


@dataclass(frozen=True)
class PortCheck(Report):
    """The first case, chunk and tensor that differs; all None if the port passes.

    `node` made that tensor. It is known only for a chunk whose nodes were recorded.
    """

    detail: str
    case: str | None = None
    chunk: int | None = None
    tensor: str | None = None
    node: str | None = None

    @property
    def ok(self) -> bool:
        return self.case is None and self.chunk is None

    def blocks(self) -> Iterator[Block]:
        if not self.ok:
            tensor = f", tensor {self.tensor!r}" if self.tensor else ""
            yield Field("First difference", f"case {self.case!r}, chunk {self.chunk}{tensor}")
        if self.node:
            yield Field("First wrong node", self.node)
        yield Field("Passes" if self.ok else "Fails", self.detail)


def check_port(
    vectors: Vectors | PathLike,
    results: Results | PathLike,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> PortCheck:
    """Hold a port's results against reference vectors. See notebook 22.

    Every case, chunk and non-state output must be there. State outputs are checked where given.
    If the vectors hold nodes, so are the values inside the graph that the port gives by name, and
    the first wrong node is named.

    Args:
        vectors: What `record_vectors` gave, or the path that it was saved to.
        results: `{case: [outputs by name, for each chunk]}`, or a JSON file of the same.
        rtol, atol: Replace the tolerances in the vectors.

    Example:
        >>> import numpy as np
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[N] x) => (float[N] y) { [minus] y = Neg(x) }")
        >>> vectors = ax.record_vectors(model, {"ramp": [np.float32([1, 2])]})
        >>> ax.check_port(vectors, {"ramp": [{"y": [-1.0, 2.0]}]}).tensor
        'y'
    """
    for argument, kind in ((vectors, Vectors), (results, Mapping)):
        if not isinstance(argument, kind | str | os.PathLike):
            raise InputError(USAGE)
    if not isinstance(vectors, Vectors):
        vectors = load_vectors(vectors)
    if not isinstance(results, Mapping):
        results = _read_results(results, vectors)
    rtol = vectors.rtol if rtol is None else rtol
    tensors, unchecked, ignored = 0, 0, set[str]()
    if not results.keys() & vectors.cases.keys():
        detail = f"the port gave the cases {[*results][:6]}, and so 0 chunks of this one"
        return PortCheck(detail, next(iter(vectors.cases)), 0)
    for name, case in vectors.cases.items():
        chunks = results.get(name, [])
        for index, (turn, got) in enumerate(zip(case.chunks, chunks, strict=False)):
            if not isinstance(got, Mapping):
                raise InputError(USAGE)
            if wrong := _first_wrong_node(turn, got, rtol, atol):
                return replace(wrong, case=name, chunk=index)
            known = {*turn.values, *turn.inputs, *turn.outputs, *turn.state_after}
            ignored |= got.keys() - known - {*vectors.state.values()}
            tensors += len(
                turn.values.keys() & got.keys() - {*turn.outputs, *vectors.state.values()}
            )
            for key, wanted in (turn.outputs | turn.state_after).items():
                tensor = vectors.state.get(key, key)
                if tensor not in got and key in got:  # state under its input's name
                    tensor = key
                if tensor not in got and key in vectors.state and turn.outputs:
                    unchecked += 1
                    continue
                allowed = case.atol[key] if atol is None else atol
                if problem := _problem(wanted, got.get(tensor), rtol, allowed):
                    if not turn.nodes and any(other.nodes for other in case.chunks):
                        problem += f". To name the node, record the vectors with nodes={index}"
                    return PortCheck(problem, name, index, tensor)
                tensors += 1
        if len(chunks) != len(case.chunks):
            problem = f"the port gave {len(chunks)} chunks, expected {len(case.chunks)}"
            return PortCheck(problem, name, min(len(chunks), len(case.chunks)))
    cases = f"{len(vectors.cases)} cases" if len(vectors.cases) > 1 else "1 case"
    detail = f"{tensors} tensors in {cases} are within tolerance"
    if unchecked:
        detail += "; the port gave no state for some chunks, so that was not checked"
    if ignored:
        detail += f"; these names are unknown, and were ignored: {sorted(ignored)[:6]}"
    return PortCheck(detail)


def _first_wrong_node(
    turn: Turn, got: Mapping[str, Any], rtol: float, atol: float | None
) -> PortCheck | None:
    # A state's input name may stand for its new value, so only the other inputs can be judged.
    unseen = {*turn.inputs, *turn.state_before} - (got.keys() & turn.inputs.keys())
    for name in (name for name in turn.inputs if name in got and name not in turn.outputs):
        if problem := _problem(turn.inputs[name], got[name], rtol, atol or 1e-6):
            return PortCheck(f"the port was fed another input: {problem}", tensor=name)
    for node in turn.nodes:
        for name in (name for name in node.outputs if name in turn.values):
            if name not in got:
                unseen.add(name)
                continue
            allowed = turn.values_atol[name] if atol is None else atol
            if problem := _problem(turn.values[name], got[name], rtol, allowed):
                detail = f"{problem}, after the {node.operator} node"
                if missing := sorted(unseen.intersection(node.inputs)):
                    is_fed = {*missing} <= {*turn.inputs, *turn.state_before}
                    detail += (
                        f". It reads {missing}, so check first what the port feeds there"
                        if is_fed
                        else f". The port did not give {missing}, so the fault may lie earlier"
                    )
                return PortCheck(detail, tensor=name, node=node.name)
    return None


def _problem(wanted: np.ndarray, given: Any, rtol: float, atol: float) -> str | None:
    if given is None:
        return "the port did not give this output"
    try:
        given = decode_tensor(given) if isinstance(given, Mapping) else given
        if isinstance(given, list) and np.asarray(given).dtype.kind in "OU":
            given = np.array(given, float)  # "NaN", or None
    except MALFORMED as error:
        return f"it is not an array of numbers ({error})"
    found = difference([wanted], [given], Tolerance(rtol, atol, stored=True), equal_nan=True)
    return found.example or found.problem


def _read_results(path: PathLike, vectors: Vectors) -> Results:
    with reading_json(path, FORMAT) as content:
        stated = content.get("model_sha256") or vectors.model_sha256
        if not is_same_hash(stated, vectors.model_sha256):
            raise InputError(
                f"{Path(path).name} came from another model than the vectors did. "
                f"Give the port the file with SHA-256 {vectors.model_sha256}."
            )
        names = [case["name"] for case in content["cases"]]
        if name := next((repr(name) for name in names if names.count(name) > 1), None):
            raise InputError(f"{Path(path).name} holds the case {name} twice. Write each once.")
        return {
            case["name"]: [decode_tensors(chunk["outputs"]) for chunk in case["chunks"]]
            for case in content["cases"]
        }
