"""Everything that a port or a new runtime must implement for a model. See notebook 22."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import onnx

from audionnx.core.describe import describe
from audionnx.core.errors import InputError
from audionnx.core.files import PathLike
from audionnx.core.model import ModelLike, is_external, load_model
from audionnx.core.nodes import Body, operator, subgraphs
from audionnx.core.report import Block, Field, Report
from audionnx.tools.ports.json_files import encode_number, write_json

MAX_LISTED_VALUES = 16


@dataclass(frozen=True)
class Inventory(Report):
    """`missing` counts the operators that are not in the supplied list; None without a list."""

    ir_version: int
    opsets: dict[str, int]
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    operators: dict[str, int]
    missing: dict[str, int] | None
    external_files: list[str]
    nodes: list[dict[str, Any]] = dataclasses.field(repr=False)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write it as JSON. An existing file is replaced only on request."""
        write_json(path, "audionnx-inventory", dataclasses.asdict(self), overwrite)

    def blocks(self) -> Iterator[Block]:
        def listed(counts: dict[str, int]) -> str:
            return ", ".join(f"{name} {count}" for name, count in counts.items()) or "none"

        yield Field("Opsets", listed(self.opsets))
        yield Field(f"{len(self.nodes)} nodes", listed(self.operators))
        yield Field("External data", ", ".join(self.external_files) or "none")
        if self.missing is not None:
            yield Field("Missing from your list", listed(self.missing))


def inventory(model: ModelLike, supported: Iterable[str] | None = None) -> Inventory:
    """Every node with its attributes, through subgraphs and local functions. See notebook 22.

    Args:
        model: A path or an `onnx.ModelProto`.
        supported: The operators that you have, such as `["Conv", "com.microsoft::Gelu"]`.

    Example:
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[N] x) => (float[N] y) { [minus] y = Neg(x) }")
        >>> list(ax.inventory(model, supported=["Add"]).missing)
        ['Neg']
    """
    if isinstance(supported, str):
        raise InputError("supported must be a list of operator names. Use text.split() for text.")
    summary = describe(model)
    if not isinstance(model, onnx.ModelProto):
        model = load_model(model, external_data=False)
    nodes = list(_nodes(model.graph, []))
    for function in model.functions:
        nodes += _nodes(function, [f"{function.domain}::{function.name}"])
    missing = None
    if supported is not None:
        have = {*supported, *(f"{f.domain}::{f.name}" for f in model.functions)}
        missing = {name: count for name, count in summary.operators.items() if name not in have}
    inputs, outputs = (
        [{"name": spec.name, "dtype": str(spec.dtype), "shape": spec.shape} for spec in specs]
        for specs in (summary.inputs, summary.outputs)
    )
    return Inventory(
        summary.ir_version,
        summary.opsets,
        inputs,
        outputs,
        summary.operators,
        missing,
        summary.external_files,
        nodes,
    )


def _nodes(body: Body, inside: list[str]) -> Iterator[dict[str, Any]]:
    for index, node in enumerate(body.node):
        yield {
            "name": node.name,
            "operator": operator(node),
            "inside": inside,
            "inputs": list(node.input),
            "outputs": list(node.output),
            "attributes": {
                a.name: {"from_caller": a.ref_attr_name}
                if a.ref_attr_name
                else _plain(onnx.helper.get_attribute_value(a))
                for a in node.attribute
            },
        }
        for attribute, graph in subgraphs(node):
            yield from _nodes(graph, [*inside, f"{node.name or f'#{index}'}:{attribute}"])


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, onnx.GraphProto):
        return {"graph": value.name, "nodes": len(value.node)}
    if isinstance(value, onnx.TensorProto):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.data_type).name
        entry: dict[str, Any] = {"dtype": dtype, "shape": list(value.dims)}
        if math.prod(value.dims) <= MAX_LISTED_VALUES and not is_external(value):
            entry["data"] = _plain(onnx.numpy_helper.to_array(value).ravel().tolist())
        return entry
    return encode_number(value) if isinstance(value, int | float | str | None) else str(value)
