"""Read, write and copy ONNX models, and say what a file is when it is not one. See notebook 02."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from audionnx.core.errors import InputError, ModelFileError
from audionnx.core.files import PathLike, as_path, atomic_write
from audionnx.core.nodes import all_nodes, all_tensors, bodies, graphs, operator

ModelLike = PathLike | onnx.ModelProto

MAX_MODEL_BYTES = 2**31 - 1  # protobuf's own limit; external weights count towards it
MAX_NESTING = 24  # Silero nests 4 deep, and protobuf gives up near 32

_UNPACK = "Unpack it and load the .onnx file inside"
_SIGNATURES = {
    b"version https://git-lfs": (
        "a Git LFS pointer, not the model itself",
        "Run `git lfs pull`, or download the file directly",
    ),
    b"<": ("an HTML page, not a model", "Download the raw file, not the page that shows it"),
    b"{": ("JSON text, such as a configuration or a server's error", "Load the .onnx file instead"),
    b"PK\x03\x04": (
        "a zip archive or a PyTorch checkpoint",
        "Unpack it, or export the checkpoint to ONNX",
    ),
    b"\x1f\x8b": ("gzip data, an archive", _UNPACK),
    b"BZh": ("bzip2 data, an archive", _UNPACK),
    b"\xfd7zXZ": ("xz data, an archive", _UNPACK),
    b"7z\xbc\xaf": ("7-Zip data, an archive", _UNPACK),
    b"\x28\xb5\x2f\xfd": ("Zstandard data, an archive", _UNPACK),
    b"\x80": ("a Python pickle, such as a PyTorch checkpoint", "Export the model to ONNX"),
    b"\x89HDF": ("an HDF5 file, such as a Keras model", "Convert it to ONNX"),
    b"RIFF": ("audio or video, not a model", "Check the order of your arguments"),
}
_TAGS_AT_OFFSET = {
    (257, b"ustar"): ("tar data, an archive", _UNPACK),
    (4, b"TFL3"): ("a TensorFlow Lite model", "Convert it to ONNX"),
    (4, b"ORTM"): (
        "in ONNX Runtime's own .ort format",
        "Load the .onnx file that it was made from",
    ),
}


def load_model(path: PathLike, *, external_data: bool = True) -> onnx.ModelProto:
    """Read a model, or say why the file is not one. See notebook 02.

    Refuses models over 2 GiB, weights included, and subgraphs nested over 24 deep.

    Args:
        path: An .onnx file.
        external_data: Read its external weights too. They must lie inside the model's folder.

    Example:
        >>> import audionnx as ax
        >>> len(ax.load_model(ax.model_path("silero_vad")).graph.input)
        3
    """
    path = as_path(path)
    if not path.exists():
        raise FileNotFoundError(f"There is no model file at {path}. Check the path.")
    if not path.is_file():
        raise ModelFileError(
            f"{path} is a folder or a device.", advice="Name the .onnx file itself."
        )
    size = path.stat().st_size
    _check_size(size, path.name)
    model = _parse(path.read_bytes(), path.name)
    _check_nesting(model, path.name)
    if external_data:
        _read_external_data(model, path, size)
    return model


def as_model(model: ModelLike) -> onnx.ModelProto:
    """The model behind a helper's `model` argument. It may be the caller's own: never edit it."""
    if not isinstance(model, onnx.ModelProto):
        if not isinstance(model, str) and not hasattr(model, "__fspath__"):
            is_result = isinstance(getattr(model, "model", None), onnx.ModelProto)
            hint = " Pass its .model." if is_result else ""
            kind = type(model).__name__
            raise TypeError(f"model must be a path or onnx.ModelProto, not {kind}.{hint}")
        return load_model(model)
    if not model.HasField("graph"):
        raise ModelFileError(
            "This ModelProto has no graph.", advice="Read the file with load_model(path)."
        )
    _check_nesting(model, "The model")
    if tensor := next(filter(is_external, all_tensors(model)), None):
        raise ModelFileError(
            f"The weight {tensor.name!r} is stored outside this ModelProto.",
            tensor.name,
            advice="Pass the model's path instead, so that its external data can be found.",
        )
    return model


def save_model(model: onnx.ModelProto, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a model as one file, atomically.

    Args:
        model: The model.
        path: Where to write it.
        overwrite: Replace an existing file.

    Example:
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[N] x) => (float[N] y) { [minus] y = Neg(x) }")
        >>> _ = ax.save_model(model, "neg.onnx")
        >>> ax.load_model("neg.onnx") == model
        True
    """
    with atomic_write(path, overwrite=overwrite) as file:
        file.write(as_model(model).SerializeToString())


def fingerprint(model: onnx.ModelProto) -> str:
    """The SHA-256 of a model's graph and weights."""
    return hashlib.sha256(model.SerializeToString(deterministic=True)).hexdigest()


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def external_location(tensor: onnx.TensorProto) -> str:
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), "")


def _parse(data: bytes, name: str) -> onnx.ModelProto:
    if not data:
        raise ModelFileError(f"{name} is empty (0 bytes).", advice="Download or export it again.")
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise _too_deep(name) from error
    else:
        if model.graph.output and model.opset_import:
            return model
        if model.graph.node and model.opset_import:  # writers put the opsets after the graph
            raise ModelFileError(f"{name} declares no outputs.", advice="Add one to graph.output.")
    what, advice = _what_it_is(data)
    raise ModelFileError(f"{name} is {what}.", advice=f"{advice}.")


def _what_it_is(data: bytes) -> tuple[str, str]:
    start = data[:512].removeprefix(b"\xef\xbb\xbf").lstrip()
    for (offset, tag), meaning in _TAGS_AT_OFFSET.items():
        if data.startswith(tag, offset):
            return meaning
    for signature, meaning in _SIGNATURES.items():
        if start.startswith(signature):
            return meaning
    if data.startswith(b"\x08"):  # the IR version, which writers put first
        return (
            f"truncated or corrupt: it starts like an ONNX model, but its {len(data):,} bytes "
            "do not hold a whole one"
        ), "Download or export it again"
    return "not an ONNX model", "Check the path, or download it again"


def _check_size(size: int, name: str) -> None:
    if size > MAX_MODEL_BYTES:
        raise ModelFileError(
            f"{name} takes {size / 2**30:.1f} GiB, over the limit of 2 GiB with its weights.",
            advice="Work on one part of it, such as the encoder, or use the runtime directly.",
        )


def _too_deep(name: str) -> ModelFileError:
    return ModelFileError(
        f"{name} nests subgraphs over the limit of {MAX_NESTING} deep.",
        advice="Export it again with less control flow.",
    )


def _check_nesting(model: onnx.ModelProto, name: str) -> None:
    if any(depth > MAX_NESTING for _, depth in bodies(model)):
        raise _too_deep(name)


def _read_external_data(model: onnx.ModelProto, path: Path, size: int) -> None:
    spans = [(t, *_external_span(t, path)) for t in all_tensors(model) if is_external(t)]
    _check_size(size + sum(length for *_, length in spans), path.name)
    for tensor, source, offset, length in spans:
        with source.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def _external_span(tensor: onnx.TensorProto, path: Path) -> tuple[Path, int, int]:
    """The file, offset and length of one external weight."""
    location = external_location(tensor)

    def refuse(problem: str, advice: str) -> ModelFileError:
        return ModelFileError(
            f"{path.name} keeps the weight {tensor.name!r} as external data in {location!r}, "
            f"which {problem}.",
            tensor.name,
            advice=f"{advice}.",
        )

    source = (path.parent / location.replace("\0", "")).resolve()
    # Hugging Face's cache links a model and its weights to one other folder.
    linked_together = source.parent == path.resolve().parent and Path(location).name == location
    if not source.is_relative_to(path.parent.resolve()) and not linked_together:
        raise refuse(
            "is outside the model's folder", "Save the model again with its data beside it"
        )
    if not source.is_file():
        raise refuse("is missing", "Put that file in the same folder as the model")
    with source.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise refuse("is a Git LFS pointer", "Run `git lfs pull`, or download it directly")
    entries = {entry.key: entry.value for entry in tensor.external_data}
    available = source.stat().st_size
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", available - offset))
    except ValueError:
        raise refuse("it addresses with an unreadable offset", "Export the model again") from None
    if offset < 0 or length < 0 or offset + length > available:
        raise refuse("is truncated", "Download it again")
    return source, offset, length


def parse_model(graph_text: str, opset: int = 17) -> onnx.ModelProto:
    """A small model from ONNX's text syntax, for examples and experiments.

    Args:
        graph_text: The graph: its name, inputs, outputs and nodes.
        opset: The version of the standard operators.

    Example:
        >>> import audionnx as ax
        >>> ax.describe(ax.parse_model("g (float[N] x) => (float[N] y) { y = Neg(x) }")).nodes
        1
    """
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]>\n{graph_text}')


LARGE_WEIGHT = 1 << 13  # in elements


def copy_of(model: ModelLike) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(as_model(model))
    return copy


def editable(model: ModelLike) -> ir.Model:
    """A private copy. onnx-ir tensors write through to their proto, so that is copied first."""
    copy = copy_of(model)
    _make_dense(copy)
    try:
        with quiet_libraries():
            return ir.from_proto(copy)
    except (ir.serde.SerdeError, NotImplementedError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(
            f"This model can be run, but not edited: {cause}. Export it again with plain tensors "
            "as its inputs and outputs."
        ) from error


def without_recorded_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that says nothing about its inner tensors, nor about its outputs' shapes."""
    copy = copy_of(model)
    for graph in graphs(copy):
        graph.ClearField("value_info")
        for output in graph.output:
            if output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
    return copy


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide the warnings that the graph libraries log for each node that they pass over."""
    loggers = map(logging.getLogger, ("onnxscript", "onnx_ir", "onnx_shape_inference"))
    levels = {library: library.level for library in loggers}
    for library in levels:
        library.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for library, level in levels.items():
            library.setLevel(level)


def _make_dense(model: onnx.ModelProto) -> None:
    """onnx-ir drops sparse weights without a word."""
    for graph in graphs(model):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for node in all_nodes(model):
        if operator(node) == "Constant" and node.attribute[0].HasField("sparse_tensor"):
            tensor = _dense(node.attribute[0].sparse_tensor)
            node.attribute[0].CopyFrom(onnx.helper.make_attribute("value", tensor))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, places = map(numpy_helper.to_array, (sparse.values, sparse.indices))
    array = np.zeros(sparse.dims, values.dtype)
    flat = places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), array.shape)
    array.flat[flat] = values
    return numpy_helper.from_array(array, sparse.values.name)


def without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Copying a decoder's weights takes longer than all the rest, so they become inputs."""
    graph = model.graph
    large = {t.name: t for t in graph.initializer if np.prod(t.dims) > LARGE_WEIGHT}
    given = [value for value in graph.input if value.name not in large]
    given += [onnx.helper.make_tensor_value_info(n, t.data_type, t.dims) for n, t in large.items()]
    small = [tensor for tensor in graph.initializer if tensor.name not in large]
    light = onnx.helper.make_graph(
        graph.node, graph.name, given, graph.output, small, None, None, graph.sparse_initializer
    )
    fields = {field.name: content for field, content in model.ListFields()}
    return onnx.ModelProto(**(fields | {"graph": light}))
