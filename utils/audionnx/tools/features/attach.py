"""Put a front end before a model that takes features, so that it takes samples. Notebook 16."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_ir as ir

from audionnx.core.errors import InputError
from audionnx.core.files import PathLike, as_path
from audionnx.core.inputs import (
    Inputs,
    is_count,
    is_feature_axis,
    is_time_name,
    known_shape,
    role_of,
)
from audionnx.core.model import editable
from audionnx.core.nodes import default_opset, stored_tensors
from audionnx.core.report import shape_text
from audionnx.core.session import attempt
from audionnx.core.signature import TensorSpec
from audionnx.core.state import Trial
from audionnx.graph.builder import Builder
from audionnx.graph.edit import serialised
from audionnx.tools.features.cmvn import load_cmvn
from audionnx.tools.features.graphs import OLDEST_OPSET, front_end
from audionnx.tools.features.recipe import OWNERS, WHISPER, WHISPER_SAMPLES, Recipe, recipe_for

BINS = range(8, 161)  # a wider axis holds a spectrum, stacked frames or an embedding
USUAL_BINS = (23, 24, 26, 32, 40, 60, 64, 80, 96, 128)
# What stands beside "len" in a name that plainly counts the input's frames.
_INPUT_WORDS = re.compile(
    r"(i|in|input|x|src|source|seq|sequence|chunk|frame|feat|feature|mel|fbank|speech|audio|signal)s?"
)
_GIVE_IT = "give it in values= (--value) or feeds= (--inputs)"


@dataclass(frozen=True)
class Attached:
    """`model` takes samples, and computes what the inputs in `replaced` were given.

    `frames` is how many the model insists on, and `guesses` what its graph left open.
    """

    model: onnx.ModelProto = field(repr=False)
    replaced: list[str]
    recipe: Recipe
    frames: int | None
    guesses: list[str]
    summary: str
    caution: str


@dataclass(frozen=True)
class _Layout:
    spec: TensorSpec
    shape: tuple[int | None, ...]
    bins: int  # an axis, as `time` is
    time: int


def attach_features(
    model: onnx.ModelProto,
    kind: str,
    specs: Mapping[str, TensorSpec],
    sample_rate: int,
    cmvn: PathLike | None,
    streams: bool,
) -> Attached:
    """`specs` are the inputs that may be the features, or their length or mask."""
    recipe_for(kind, 80, sample_rate)  # a wrong name is refused before anything else
    if (opset := default_opset(model)) < OLDEST_OPSET:
        raise InputError(
            f"A front end needs opset {OLDEST_OPSET} or later, and this model has {opset}.",
            advice="Raise it first, with onnx.version_converter.convert_version.",
        )
    layout, guesses = _chosen(model, specs, bins_first=kind == "whisper")
    recipe = recipe_for(kind, layout.shape[layout.bins] or 0, sample_rate)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if kind == "sherpa-onnx" and metadata.get("normalize_samples") == "0":  # as it reads that too
        recipe = dataclasses.replace(recipe, gain=32768.0)
    if streams:  # a chunk's edges are not the recording's, so nothing is mirrored there
        recipe = dataclasses.replace(recipe, edges="snip")
    if cmvn is not None:
        _refuse_twice(model, load_cmvn(cmvn, recipe.n_mels)[0])
    frames = layout.shape[layout.time]
    if frames is None and kind == "whisper":
        frames = _whisper_frames(model, layout)
    overlap = recipe.frame - recipe.hop if recipe.edges == "snip" else 0
    samples = frames * recipe.hop + overlap if frames else "samples"

    op, audio = Builder(opset), ir.val("audio", ir.DataType.FLOAT, [1, samples])
    features = front_end(op, audio, recipe, cmvn)
    made = {layout.spec.name: _arranged(op, features, layout)}
    made |= _followers(op, features, layout, specs, guesses)
    joined = _joined(model, op, audio, made)
    statistics = "no CMVN" if cmvn is None else f"the CMVN in {as_path(cmvn).name}"
    summary = (
        f"Computes {', '.join(map(repr, made))} from {audio.name!r}: {OWNERS[kind]} features with "
        f"{recipe.n_mels} bins, at {sample_rate} Hz."
    )
    caution = (
        "The check's original is your model behind this front end. That it was trained on "
        f"{OWNERS[kind]} default features, with {statistics} outside its graph, is your word: no "
        "run can show it. audionnx.check_features compares them with its authors' own."
    )
    return Attached(joined, [*made], recipe, frames, guesses, summary, caution)


def _joined(
    model: onnx.ModelProto, op: Builder, audio: ir.Value, made: Mapping[str, ir.Value]
) -> onnx.ModelProto:
    """The model behind the builder's nodes, whose values in `made` replace those inputs."""
    joined = editable(model)
    graph, given = joined.graph, {value.name: value for value in joined.graph.inputs}
    results = {name: op.Cast(value, to=int(given[name].dtype or 0)) for name, value in made.items()}
    taken = {*ir.convenience.create_value_mapping(graph), *(n.name for n in graph.all_nodes())}
    audio.name = _unused("audio", taken)
    for index, node in enumerate(op.nodes):
        node.name = _unused(f"features/{node.op_type}_{index}", taken)
        node.outputs[0].name = _unused(f"{node.name}_output", taken)
    graph.insert_before(graph[0], op.nodes)
    graph.inputs.insert(0, audio)
    for name, result in results.items():
        given[name].replace_all_uses_with(result, replace_graph_outputs=True)
        graph.inputs.remove(given[name])
        result.name = name
    return serialised(joined)


def _refuse_twice(model: onnx.ModelProto, mean: np.ndarray) -> None:
    """WeNet's exports hold their CMVN, and the file still lies beside them."""
    for name, tensor in stored_tensors(model).items():
        if np.prod(tensor.dims) == len(mean) and tensor.data_type == tensor.FLOAT and mean.any():
            stored = onnx.numpy_helper.to_array(tensor).ravel()
            if np.allclose(np.abs(stored), np.abs(mean), rtol=1e-4):
                problem = f"The model already holds these means, as {name!r}."
                raise InputError(problem, advice="Leave cmvn= (--cmvn) out, or they count twice.")


def _chosen(
    model: onnx.ModelProto, specs: Mapping[str, TensorSpec], bins_first: bool
) -> tuple[_Layout, list[str]]:
    layouts = _layouts(model, specs)
    names = list(dict.fromkeys(layout.spec.name for layout in layouts))
    if len(names) > 1:
        raise InputError(
            f"Any of {names[:6]} could take the features.",
            advice="Name the others in state= (--state), or give them in feeds= (--inputs).",
        )
    if not names:
        wanted = ", ".join(f"{name!r} ({spec})" for name, spec in [*specs.items()][:6])
        raise InputError(
            f"No input takes one recording's frames of {BINS[0]} to {BINS[-1]} mel bins: the model "
            f"wants {wanted or 'nothing else'}.",
            advice="If the file leaves the bins open, give them: --shape NAME=1,frames,80. For a "
            "waveform, leave features= (--features) out. For all else, such as stacked frames, "
            "pass feeds= (--inputs).",
        )
    # With two fixed axes, the first layer's weights may tell which counts the bins.
    layouts = [one for one in layouts if is_feature_axis(model, one.spec, one.bins)] or layouts
    layouts = [one for one in layouts if one.shape[one.bins] in USUAL_BINS] or layouts
    best = max(layouts, key=lambda one: (one.bins < one.time) == bins_first)
    guess = (
        f"Axis {best.bins} of {best.spec.name!r} {shape_text(best.shape)} counts mel bins, and "
        f"axis {best.time} frames. The graph does not say. If it is the other way round, join the "
        "front end by hand, as chapter 16 does."
    )
    return best, [guess] if len(layouts) > 1 else []


def _layouts(model: onnx.ModelProto, specs: Mapping[str, TensorSpec]) -> list[_Layout]:
    """Each way to read an input as bins and frames, with every other axis of size 1."""
    found = []
    for spec in specs.values():
        if spec.dtype is None or spec.dtype.kind != "f" or not 2 <= len(spec.shape or ()) <= 4:
            continue
        known = dataclasses.replace(spec, shape=tuple(known_shape(model, spec)))
        shape = tuple(size if isinstance(size, int) else None for size in known.shape or ())
        for bins, time in itertools.permutations(range(len(shape)), 2):
            rest = [size for axis, size in enumerate(shape) if axis not in (bins, time)]
            is_batch = time == 0 and shape[0] is not None and None in rest
            if shape[bins] in BINS and all(size in (1, None) for size in rest) and not is_batch:
                found.append(_Layout(known, shape, bins, time))

    def rank(one: _Layout) -> tuple[bool, bool, int]:
        is_named, size = is_time_name((one.spec.shape or ())[one.time]), one.shape[one.time]
        return is_named, size != 1 and (one.time > 0 or size is not None), one.time

    by_bins = itertools.groupby(found, key=lambda one: (one.spec.name, one.bins))
    return [max(group, key=rank) for _, group in by_bins]


def _whisper_frames(model: onnx.ModelProto, layout: _Layout) -> int | None:
    """Whisper's encoder declares any length, but adds a table of 1500 positions to its frames."""

    def runs(frames: int) -> bool:
        shape = [frames if at == layout.time else n or 1 for at, n in enumerate(layout.shape)]
        given = {layout.spec.name: np.zeros(shape, layout.spec.dtype)}
        return not attempt(model, Trial("zeros", [Inputs(model, given).made_up | given])).failure

    whole = WHISPER_SAMPLES // WHISPER.hop
    return whole if not runs(600) and runs(whole) else None


def _arranged(op: Builder, features: ir.Value, layout: _Layout) -> ir.Value:
    """From `[1, bins, frames]` to the model's own axes."""
    if layout.time < layout.bins:
        features = op.Transpose(features, perm=[0, 2, 1])
    if len(layout.shape) == 3 and 0 not in (layout.bins, layout.time):
        return features
    sizes = {layout.bins: layout.shape[layout.bins], layout.time: -1}
    return op.Reshape(features, [sizes.get(at, 1) for at in range(len(layout.shape))])


def _followers(
    op: Builder,
    features: ir.Value,
    layout: _Layout,
    specs: Mapping[str, TensorSpec],
    guesses: list[str],
) -> dict[str, ir.Value]:
    """The input that counts the frames, and the one that masks them. Adds to `guesses`.

    The joined model is the check's reference, so no run would show a wrong choice here.
    """
    shapes = {n: s.shape for n, s in specs.items() if s.shape is not None and s.dtype}
    del shapes[layout.spec.name]
    counts = [name for name in shapes if is_count(name, specs[name])]
    masks = [name for name in shapes if role_of(name, specs[name]) == "mask"]
    time = (layout.spec.shape or ())[layout.time]
    fitting = [n for n in masks if time is not None and shapes[n][1:] in ((time,), (1, time))]
    plain = [name for name in counts if _counts_frames(name, layout.spec.name)]

    made = {}
    if len(plain or counts) == 1:
        (name,) = plain or counts
        made[name] = op.Gather(op.Shape(features), [2] if shapes[name] else 2)
        if not plain:
            guesses.append(f"{name!r} is the number of frames. If it is not, {_GIVE_IT}.")
    if len(fitting) == 1:
        (name,) = fitting
        axes = [0] * (len(shapes[name]) - 1) + [2]
        made[name] = op.Expand(1.0, op.Gather(op.Shape(features), axes))
        if "attention_mask" not in name.lower():
            guesses.append(f"{name!r} is 1 for a frame to keep. If 1 hides a frame, {_GIVE_IT}.")
    for name in (*counts, *masks):
        if name not in made:  # it would be taken for the length or the mask of the samples
            problem = f"Besides the features, the model needs {name!r}, which only you can know."
            raise InputError(problem, name, advice=f"If it never changes, {_GIVE_IT}.")
    return made


def _counts_frames(name: str, features: str) -> bool:
    """`x_lens` does. `processed_lens`, `cache_len` and `max_length` count something else."""
    words = re.findall("[a-z]+", re.sub("len(gth)?s?", " ", name.lower()))
    own = re.findall("[a-z]+", features.lower())
    return all(word in own or _INPUT_WORDS.fullmatch(word) for word in words)


def _unused(name: str, taken: Collection[str | None]) -> str:
    return next(n for n in (name + "_" * extra for extra in itertools.count()) if n not in taken)
