"""What audionnx records in the metadata of a model that it writes. docs/formats.md lists it."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import onnx

from audionnx.core.errors import logged
from audionnx.core.model import fingerprint

VERSION = 1
STATE, SOURCE = "audionnx.state", "audionnx.source"
RATE = "sample_rate"  # a plain number, under the key that other tools use
STREAMING = "audionnx.streaming"


def write_mark(model: onnx.ModelProto, key: str, **content: Any) -> None:
    others = [entry for entry in model.metadata_props if entry.key != key]
    model.ClearField("metadata_props")
    model.metadata_props.extend(others)
    model.metadata_props.add(key=key, value=json.dumps({"version": VERSION, **content}))


def read_mark(model: onnx.ModelProto, key: str) -> dict[str, Any]:
    """Empty if the mark is absent, damaged or of a newer version."""
    for entry in model.metadata_props:
        if entry.key == key:
            with logged(f"The metadata {key} is ignored", ValueError, KeyError, TypeError):
                content = json.loads(entry.value)
                return content if content["version"] <= VERSION else {}
    return {}


def mark_state(model: onnx.ModelProto, state: Mapping[str, str]) -> None:
    """Record which output refills which input, so that `find_state` need not work it out."""
    write_mark(model, STATE, state=dict(state))


def mark_rate(model: onnx.ModelProto, hertz: int) -> None:
    """Once its rate input is a constant, nothing else in a file says which rate it needs."""
    others = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, others | {RATE: str(hertz)})


def mark_source(result: onnx.ModelProto, source: onnx.ModelProto, recipe: object) -> None:
    """Record what `result` was prepared from, and how, in terms that no release changes."""
    origin = hashlib.sha256(f"{identity(source)} {recipe}".encode()).hexdigest()
    write_mark(result, SOURCE, origin=origin, graph=_graph_hash(result))


def origin_of(model: onnx.ModelProto) -> str | None:
    """What `mark_source` recorded, unless the graph has been edited since."""
    mark = read_mark(model, SOURCE)
    return str(mark.get("origin")) if mark and mark.get("graph") == _graph_hash(model) else None


def identity(model: onnx.ModelProto) -> str:
    """The same for one model, however a release of audionnx prepares it."""
    return origin_of(model) or fingerprint(model)


def _graph_hash(model: onnx.ModelProto) -> str:
    return hashlib.sha256(model.graph.SerializeToString(deterministic=True)).hexdigest()
