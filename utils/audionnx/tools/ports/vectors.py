"""Reference vectors: what a correct port must compute, chunk by chunk. See notebook 22."""

import collections
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from audionnx.core.describe import describe
from audionnx.core.errors import InputError
from audionnx.core.files import PathLike, as_path, save_arrays
from audionnx.core.marks import origin_of
from audionnx.core.model import ModelLike, as_model, fingerprint
from audionnx.core.report import Block, Field, Report, Table, progress
from audionnx.core.session import Session, attempt
from audionnx.core.signature import Arrays, Feeds, input_specs, require_tensors
from audionnx.core.state import Kept, Trial, Wiring, next_state
from audionnx.graph.randomness import is_random
from audionnx.tools.ports.json_files import (
    decode_tensors,
    encode_tensors,
    is_same_hash,
    reading_json,
    write_json,
)
from audionnx.verify.agreement import Tolerance, difference
from audionnx.verify.trace import SMALL
from audionnx.verify.tracer import Tracer

FORMAT = "audionnx-vectors"
GROUPS = ("inputs", "state_before", "outputs", "state_after")


@dataclass(frozen=True)
class NodeCall:
    """`inputs` and `outputs` are names, with "" for one that is left out."""

    name: str
    operator: str
    inputs: list[str]
    outputs: list[str]


def record_nodes(tracer: Tracer, feeds: Arrays) -> tuple[list[NodeCall], Arrays]:
    """The nodes in the order that they finish, and their values by name, without the weights.

    A node inside a loop has a value for each turn, so the loop is recorded as one node.
    """
    names = {name for node in tracer.nodes for name in (*node.input, *node.output)}
    trace = tracer.trace(feeds, names)
    if not trace.complete:
        raise InputError("The model cannot be run node by node. Record it without nodes=.")
    steps = [step for step in trace.steps if step.outputs]  # entering a subgraph makes nothing
    visits = collections.Counter(step.index for step in steps)
    nodes, values = [], {}
    for step in steps:
        if step.op == "Constant" or visits[step.index] > 1:
            continue
        nodes.append(NodeCall(step.name, step.op, [*step.node.input], [*step.node.output]))
        for value in filter(None, (*step.inputs, *step.outputs)):
            array = step.arrays.get(value.name)
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
                continue
            if not value.constant or array.size <= SMALL:
                values[value.name] = array
    return nodes, values


@dataclass(frozen=True)
class Turn:
    """One call. Both states go by input name, so `state_after` is the next `state_before`.

    Where nodes were recorded, `values` holds what they read and made, each within `values_atol`.
    """

    inputs: Arrays
    state_before: Arrays
    outputs: Arrays
    state_after: Arrays
    nodes: list[NodeCall] = field(default_factory=list)
    values: Arrays = field(default_factory=dict)
    values_atol: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(
        cls, feeds: Arrays, outputs: Arrays, state: Mapping[str, str], kept: Kept | None = None
    ) -> "Turn":
        return cls(
            inputs={name: value for name, value in feeds.items() if name not in state},
            state_before={name: feeds[name] for name in state},
            outputs={name: value for name, value in outputs.items() if name not in state.values()},
            state_after=next_state(state, feeds, outputs, kept),
        )


@dataclass(frozen=True)
class Case:
    """Consecutive chunks from fresh state, and the absolute tolerance of each tensor."""

    chunks: list[Turn]
    atol: dict[str, float]


@dataclass(frozen=True)
class Vectors(Report):
    """A value passes if it is within `atol + rtol * abs(expected)`."""

    model_sha256: str
    graph_sha256: str
    runtime: str
    runtime_version: str
    state: dict[str, str]
    context: dict[str, int]
    rtol: float
    cases: dict[str, Case] = field(repr=False)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write JSON that brings back every value exactly. Replaces a file only on request."""
        cases = [
            {"name": name, "atol": case.atol, "chunks": list(map(_encode_turn, case.chunks))}
            for name, case in self.cases.items()
        ]
        content = vars(self) | {"tensors_sha256": self.checksum(), "cases": cases}
        write_json(path, FORMAT, content, overwrite)

    def save_npz(self, folder: PathLike, *, overwrite: bool = False) -> list[Path]:
        """Write `<case>.npz` for each case, keyed `turn_N/<name>` as tract's command line reads."""
        paths = [as_path(folder) / f"{name}.npz" for name in _checked_names(self.cases)]
        if taken := [path for path in paths if path.exists() and not overwrite]:
            raise FileExistsError(
                f"{taken[0]} exists. Choose another folder, or pass overwrite=True."
            )
        for path, case in zip(paths, self.cases.values(), strict=True):
            arrays: Arrays = {}
            for index, turn in enumerate(case.chunks):
                after = {self.state[name]: value for name, value in turn.state_after.items()}
                named = turn.inputs | turn.state_before | turn.outputs | after
                arrays |= {f"turn_{index}/{name}": value for name, value in named.items()}
            # tract gathers a name's turns only while they are adjacent, and drops the rest.
            by_name = sorted(arrays, key=lambda key: key.split("/", 1)[1])
            save_arrays(path, {key: arrays[key] for key in by_name}, overwrite=overwrite)
        return paths

    def checksum(self) -> str:
        """The SHA-256 of every tensor's little-endian bytes, which shows a changed digit."""
        turns = (turn for case in self.cases.values() for turn in case.chunks)
        return _checksum(getattr(turn, group) for turn in turns for group in GROUPS)

    def blocks(self) -> Iterator[Block]:
        yield Field("Model SHA-256", self.model_sha256)
        yield Field("Recorded with", f"{self.runtime} {self.runtime_version}")
        rows = [
            (name, len(case.chunks), ", ".join(f"{t} {atol:g}" for t, atol in case.atol.items()))
            for name, case in self.cases.items()
        ]
        yield Table(["case", "chunks", f"atol (rtol is {self.rtol:g})"], rows)


def record_vectors(
    model: ModelLike,
    cases: Mapping[str, Sequence[Feeds] | np.ndarray],
    *,
    state: Mapping[str, str] | None = None,
    constants: Feeds | None = None,
    context: Mapping[str, int] | None = None,
    runtime: str = "onnxruntime",
    rtol: float = 1e-3,
    nodes: bool | int | Sequence[int] = False,
) -> Vectors:
    """Run each case's chunks in order from fresh state, and keep everything. See notebook 22.

    A tensor's `atol` is the power of ten at or below 1e-4 of its peak in the case, from 1e-6 up.

    Args:
        model: A path or an `onnx.ModelProto`.
        cases: `{name: chunks}`. A chunk is a dict of feeds, or an array for a lone input.
        state, constants: As for `Stream`.
        context: How many samples at the start of an input repeat the previous chunk, so that a
            port can rebuild them.
        runtime: The one that records.
        rtol: The relative tolerance to store.
        nodes: Also keep each node's inputs and outputs, for the chunks with these indices in each
            case. True is the first two: one from fresh state, and one from carried state.

    Example:
        >>> import numpy as np
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[1] x, float[1] h) => (float[1] y, float[1] h_out) {"
        ...               "h_out = Add(x, h)  y = Neg(h_out) }")
        >>> vectors = ax.record_vectors(model, {"ones": np.float32([[1], [1]])}, nodes=True)
        >>> [node.operator for node in vectors.cases["ones"].chunks[1].nodes]
        ['Add', 'Neg']
    """
    proto = as_model(model)
    if is_random(proto):
        raise InputError("A random model has no fixed vectors. Apply noise_as_inputs to it first.")
    require_tensors(proto, "Reference vectors")
    wiring = Wiring(proto, state, constants)
    if not isinstance(cases, Mapping) or not cases or not all(map(len, cases.values())):
        raise InputError("cases must be a dict of {name: chunks}, with at least one chunk in each.")
    if any(isinstance(chunks, Mapping) for chunks in cases.values()):
        raise InputError("Each case must be a list of chunks. For one call, pass [feeds].")
    if context is not None and not isinstance(context, Mapping):
        raise InputError(f"context must name its input: {{{next(iter(wiring.fed))!r}: {context}}}.")
    traced, recorded = _chunk_indices(nodes, max(map(len, cases.values()))), {}
    total = sum(map(len, cases.values()))
    with Session(proto, runtime) as child, progress("Recording", total, " chunks") as bar:
        for name in _checked_names(cases):
            calls = []
            for chunk in cases[name]:
                given = chunk if isinstance(chunk, Mapping) else {next(iter(wiring.fed)): chunk}
                calls.append(wiring.copied(wiring.check(given)))
            turns = []
            for feeds, made in wiring.trial(calls, name).play(child.run, proto):
                if bad := [tensor for tensor, value in made.items() if np.isnan(value).any()]:
                    raise InputError(f"{bad[0]!r} is NaN in case {name!r}. Try diagnose on it.")
                turns.append(Turn.of(feeds, made, wiring.state, wiring.kept))
                bar.update()
            turns = _with_nodes(proto, turns, traced) if traced else turns
            _check_context(name, turns, context or {})
            recorded[name] = Case(turns, tolerances(turns))
    hashes = (file_hash(model), fingerprint(proto))
    name = runtime.partition("==")[0]
    return Vectors(*hashes, name, child.version, wiring.state, dict(context or {}), rtol, recorded)


def load_vectors(path: PathLike, model: ModelLike | None = None) -> Vectors:
    """Read a file that `Vectors.save` wrote.

    Args:
        path: The JSON file.
        model: If given, vectors of any other model are refused.

    Example:
        >>> import audionnx as ax
        >>> ax.load_vectors(ax.data_path("silero_vectors.json")).context
        {'input': 64}
    """
    with reading_json(path, FORMAT) as content:
        cases = {}
        for case in content["cases"]:
            turns = list(map(_decode_turn, case["chunks"]))
            if not isinstance(case["name"], str) or not case["name"]:
                raise ValueError("one of its cases has no name")
            if case["name"] in cases:
                raise ValueError(f"it holds the case {case['name']!r} twice")
            tensors = turns[0].outputs | turns[0].state_after
            cases[case["name"]] = Case(turns, {n: float(case["atol"][n]) for n in tensors})
        names = ("model_sha256", "graph_sha256", "runtime", "runtime_version")
        vectors = Vectors(
            **{name: str(content[name]).lower() for name in names},
            state=dict(content["state"]),
            context=dict(content["context"]),
            rtol=float(content["rtol"]),
            cases=cases,
        )
        if not cases or not is_same_hash(vectors.checksum(), content["tensors_sha256"]):
            raise ValueError("its values do not match their checksum")
    if model is not None and fingerprint(as_model(model)) != vectors.graph_sha256:
        is_file = not isinstance(model, onnx.ModelProto) and not describe(model).external_files
        is_same_file = is_file and file_hash(model) == vectors.model_sha256
        # A later release may prepare the same source differently. Then the numbers must decide.
        if not is_same_file and not _replays(as_model(model), vectors):
            raise InputError(
                f"{Path(path).name} was recorded from another model (SHA-256 "
                f"{vectors.model_sha256}). Use that model, or record new vectors."
            )
    return vectors


def _replays(model: onnx.ModelProto, vectors: Vectors) -> bool:
    """Whether audionnx prepared this model, and it gives what the vectors hold."""
    for name, case in vectors.cases.items():
        calls = [turn.inputs | turn.state_before for turn in case.chunks]
        if not origin_of(model) or not input_specs(model).keys() <= calls[0].keys():
            return False
        outcome = attempt(model, Trial(name, calls))
        if outcome.failure:
            return False
        for turn, made in zip(case.chunks, outcome.runs, strict=True):
            for key, wanted in (turn.outputs | turn.state_after).items():
                got = made.get(vectors.state.get(key, key), np.zeros(0))
                tolerance = Tolerance(vectors.rtol, case.atol[key], stored=True)
                if not difference([wanted], [got], tolerance).agree:
                    return False
    return True


def file_hash(model: ModelLike) -> str:
    if isinstance(model, onnx.ModelProto):
        return fingerprint(model)  # what save_model would write
    with as_path(model).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checked_names(cases: Mapping[str, object]) -> list[str]:
    for name in cases:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w .+-]*", name):
            raise InputError(f"The case {name!r} becomes a file name. Use letters and digits.")
    return list(cases)


def _check_context(case: str, turns: list[Turn], context: Mapping[str, int]) -> None:
    for name, size in context.items():
        if name not in turns[0].inputs or not 0 < size < turns[0].inputs[name].shape[-1]:
            raise InputError(
                f"context must give an input fewer samples than it has: {name!r}.", name
            )
        tail = np.zeros_like(turns[0].inputs[name][..., :size])
        for index, array in enumerate(turn.inputs[name] for turn in turns):
            if not np.array_equal(array[..., :size], tail):
                raise InputError(
                    f"Chunk {index} of {case!r} does not start with the previous {size} samples "
                    f"of {name!r} (zeros at first). Cut the audio with split_chunks.",
                    name,
                )
            tail = array[..., -size:]


def tolerances(turns: list[Turn]) -> dict[str, float]:
    made = [turn.outputs | turn.state_after for turn in turns]
    return {name: _atol(np.concatenate([a[name].ravel() for a in made])) for name in made[0]}


def _atol(array: np.ndarray) -> float:
    if array.dtype.kind != "f":
        return 0.0
    peak = np.abs(array[np.isfinite(array)].astype(float)).max(initial=1e-2)
    return float(f"1e{int(np.floor(np.log10(peak))) - 4}")


def _chunk_indices(nodes: bool | int | Sequence[int], count: int) -> list[int]:
    if isinstance(nodes, bool):
        return [0, 1] if nodes else []
    indices = np.ravel(nodes).tolist()
    if not all(isinstance(index, int) and 0 <= index < count for index in indices):
        raise InputError(f"nodes must be True, or chunks from 0 to {count - 1}, not {nodes!r}.")
    return indices


def _with_nodes(model: onnx.ModelProto, turns: list[Turn], indices: list[int]) -> list[Turn]:
    turns = list(turns)
    with Tracer(model) as tracer:
        for index in (index for index in indices if index < len(turns)):
            nodes, values = record_nodes(tracer, turns[index].inputs | turns[index].state_before)
            atol = {name: _atol(array) for name, array in values.items()}
            turns[index] = replace(turns[index], nodes=nodes, values=values, values_atol=atol)
    return turns


def _encode_turn(turn: Turn) -> dict[str, object]:
    chunk: dict[str, object] = {group: encode_tensors(getattr(turn, group)) for group in GROUPS}
    if turn.nodes:
        chunk["nodes"] = list(map(vars, turn.nodes))
        chunk["values"] = encode_tensors(turn.values)
        chunk["values_atol"] = turn.values_atol
        chunk["values_sha256"] = _checksum([turn.values])
    return chunk


def _decode_turn(chunk: Any) -> Turn:
    groups = {group: decode_tensors(chunk[group]) for group in GROUPS}
    values = decode_tensors(chunk.get("values", {}))
    if "nodes" in chunk and _checksum([values]) != chunk["values_sha256"]:
        raise ValueError("its nodes' values do not match their checksum")
    nodes = [NodeCall(**node) for node in chunk.get("nodes", [])]
    atol = {name: float(chunk["values_atol"][name]) for name in values}
    return Turn(**groups, nodes=nodes, values=values, values_atol=atol)


def _checksum(groups: Iterable[Arrays]) -> str:
    digest = hashlib.sha256()
    for arrays in groups:
        for array in (arrays[name] for name in sorted(arrays)):
            digest.update(array.astype(array.dtype.newbyteorder("<")).tobytes())
    return digest.hexdigest()
