"""Put a front end before a model that takes features, so that it takes samples. Notebook 17."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_ir as ir

from audionnx.core.errors import InputError
from audionnx.core.inputs import is_count, is_feature_axis, plausible_feeds, resized
from audionnx.core.model import editable
from audionnx.core.report import shape_text
from audionnx.core.session import attempt
from audionnx.core.signature import TensorSpec
from audionnx.core.state import Trial
from audionnx.graph.builder import NEWEST, Builder
from audionnx.graph.edit import serialised
from audionnx.tools.features.graphs import OLDEST_OPSET, front_end
from audionnx.tools.features.recipe import WHISPER_SAMPLES, Recipe, recipe_for

BINS = range(8, 161)  # a wider axis holds a spectrum, stacked frames or an embedding
USUAL_BINS = (23, 24, 26, 32, 40, 60, 64, 80, 96, 128)
# What stands beside "len" in a name that plainly counts the input's frames.
_INPUT_WORDS = re.compile(
    r"(i|in|input|x|src|source|seq|sequence|chunk|frame|feat|feature|mel|fbank|speech|audio|signal)s?"
)
_GIVE_IT = "give it in values= (--value) or feeds= (--inputs)"


@dataclass(frozen=True)
class Attached:
    """`model` takes `audio`, and computes what the inputs in `replaced` were given.

    `frames` is how many the model insists on, and `guesses` what its graph left open.
    """

    model: onnx.ModelProto = field(repr=False)
    audio: str
    replaced: list[str]
    recipe: Recipe
    frames: int | None
    guesses: list[str]


@dataclass(frozen=True)
class _Layout:
    spec: TensorSpec
    shape: tuple[int | None, ...]
    bins: int  # an axis, as `time` is
    time: int


def attach_features(
    model: onnx.ModelProto, kind: str, specs: Mapping[str, TensorSpec], sample_rate: int
) -> Attached:
    """`specs` are the inputs that may be the features, or their length or mask."""
    recipe_for(kind, 80, sample_rate)  # a wrong name is refused before anything else
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    if opset < OLDEST_OPSET:
        raise InputError(
            f"A front end needs opset {OLDEST_OPSET} or later, and this model has {opset}.",
            advice="Raise it first, with onnx.version_converter.convert_version.",
        )
    layout, guess = _chosen(model, specs, bins_first=kind == "whisper")
    recipe = recipe_for(kind, layout.shape[layout.bins] or 0, sample_rate)
    frames = layout.shape[layout.time]
    if frames is None and kind == "whisper" and _needs_30_seconds(model, layout, recipe):
        frames = WHISPER_SAMPLES // recipe.hop
    samples = frames and frames * recipe.hop + (recipe.frame - recipe.hop) * (kind == "kaldi")

    joined, build = editable(model), Builder(NEWEST)
    graph = joined.graph
    taken = {value.name for body in joined.graphs() for value in _values(body)}
    taken |= {node.name for node in graph.all_nodes()}
    audio = ir.val(_unused("audio", taken), ir.DataType.FLOAT, [1, samples or "samples"])
    features = front_end(build, audio, recipe)
    made = {layout.spec.name: _arranged(build, features, layout)}
    followers, guesses = _followers(build, features, layout, specs)
    made |= followers
    given = {str(value.name): value for value in graph.inputs}
    results = {n: build.op("Cast", value, to=int(given[n].dtype or 0)) for n, value in made.items()}
    for index, node in enumerate(build.nodes):
        node.name = _unused(f"features/{node.op_type}_{index}", taken)
        node.outputs[0].name = _unused(f"{node.name}_output", taken)
    graph.insert_before(graph[0], build.nodes)
    graph.inputs.insert(0, audio)
    for name, result in results.items():
        given[name].replace_all_uses_with(result, replace_graph_outputs=True)
        graph.inputs.remove(given[name])
        result.name = name
    guesses = [guess, *guesses] if guess else guesses
    return Attached(serialised(joined), str(audio.name), [*made], recipe, frames, guesses)


def takes_features(model: onnx.ModelProto, specs: Mapping[str, TensorSpec]) -> bool:
    return bool(_layouts(model, specs))


def _chosen(
    model: onnx.ModelProto, specs: Mapping[str, TensorSpec], bins_first: bool
) -> tuple[_Layout, str | None]:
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
            "waveform, leave features= (--features) out. For all else, pass feeds= (--inputs).",
        )
    # With two fixed axes, the first layer's weights may tell which counts the bins.
    known = {one: is_feature_axis(model, _fixed_spec(one), one.bins) for one in layouts}
    layouts = [one for one in layouts if known[one]] or layouts
    layouts = [one for one in layouts if one.shape[one.bins] in USUAL_BINS] or layouts
    best = max(layouts, key=lambda one: (one.bins < one.time) == bins_first)
    guess = (
        f"Axis {best.bins} of {best.spec.name!r} {shape_text(best.shape)} counts mel bins, and "
        f"axis {best.time} frames. The graph does not say. If it is the other way round, join the "
        "front end by hand, as notebook 17 does."
    )
    return best, guess if len(layouts) > 1 else None


def _fixed_spec(layout: _Layout) -> TensorSpec:
    return dataclasses.replace(layout.spec, shape=layout.shape)


def _layouts(model: onnx.ModelProto, specs: Mapping[str, TensorSpec]) -> list[_Layout]:
    """Each way to read an input as bins and frames, with every other axis of size 1."""
    found = []
    for spec in specs.values():
        if spec.dtype is None or spec.dtype.kind != "f" or not 2 <= len(spec.shape or ()) <= 4:
            continue
        shape = _known_shape(model, spec)
        for bins, time in itertools.permutations(range(len(shape)), 2):
            rest = [size for axis, size in enumerate(shape) if axis not in (bins, time)]
            is_batch = time == 0 and shape[0] is not None and None in rest
            if shape[bins] in BINS and all(size in (1, None) for size in rest) and not is_batch:
                found.append(_Layout(spec, shape, bins, time))

    def rank(one: _Layout) -> tuple[bool, bool, int]:
        name = str((one.spec.shape or ())[one.time]).lower()
        is_named = bool(re.search("time|frame|seq|len|^t$", name))
        size = one.shape[one.time]
        return is_named, size != 1 and (one.time > 0 or size is not None), one.time

    by_bins = itertools.groupby(found, key=lambda one: (one.spec.name, one.bins))
    return [max(group, key=rank) for _, group in by_bins]


def _known_shape(model: onnx.ModelProto, spec: TensorSpec) -> tuple[int | None, ...]:
    """The fixed sizes, and the bins if only the first layer's weights give them."""
    shape = tuple(size if isinstance(size, int) else None for size in spec.shape or ())
    if any(size in BINS for size in shape):
        return shape
    one, other = (plausible_feeds(model, length)[spec.name].shape for length in (2, 3))
    return tuple(
        size or (a if a == b != 1 else None) for size, a, b in zip(shape, one, other, strict=True)
    )


def _needs_30_seconds(model: onnx.ModelProto, layout: _Layout, recipe: Recipe) -> bool:
    """Whisper's encoder declares any length, but adds a table of 1500 positions to its frames."""

    def runs(frames: int) -> bool:
        shape = [size or 1 for size in layout.shape]
        feeds = plausible_feeds(model) | {layout.spec.name: np.zeros(shape, layout.spec.dtype)}
        feeds = resized(model, feeds, (layout.spec.name, layout.time), frames)
        return attempt(model, Trial("zeros", [feeds])).failure is None

    return not runs(600) and runs(WHISPER_SAMPLES // recipe.hop)


def _arranged(build: Builder, features: ir.Value, layout: _Layout) -> ir.Value:
    """From `[1, bins, frames]` to the model's own axes."""
    if layout.time < layout.bins:
        features = build.op("Transpose", features, perm=[0, 2, 1])
    if len(layout.shape) == 3 and 0 not in (layout.bins, layout.time):
        return features
    sizes = {layout.bins: layout.shape[layout.bins], layout.time: -1}
    return build.op("Reshape", features, [sizes.get(at, 1) for at in range(len(layout.shape))])


def _followers(
    build: Builder, features: ir.Value, layout: _Layout, specs: Mapping[str, TensorSpec]
) -> tuple[dict[str, ir.Value], list[str]]:
    """The input that counts the frames, the one that masks them, and what is guessed about them.

    The joined model is the check's reference, so no run would show a wrong choice here.
    """
    shapes = {n: s.shape for n, s in specs.items() if s.shape is not None and s.dtype}
    del shapes[layout.spec.name]
    counts = [n for n in shapes if is_count(n, np.zeros([1] * len(shapes[n]), specs[n].dtype))]
    masks = [name for name in shapes if "mask" in name.lower() and "pad" not in name.lower()]
    time = (layout.spec.shape or ())[layout.time]
    fitting = [n for n in masks if time is not None and shapes[n][1:] in ((time,), (1, time))]
    plain = [name for name in counts if _counts_frames(name, layout.spec.name)]

    made, guesses = {}, []
    for name in (chosen := plain or counts)[: len(chosen) == 1]:
        made[name] = build.op("Gather", build.op("Shape", features), [2] if shapes[name] else 2)
        if not plain:
            guesses.append(f"{name!r} is the number of frames. If it is not, {_GIVE_IT}.")
    for name in fitting[: len(fitting) == 1]:
        axes = [0] * (len(shapes[name]) - 1) + [2]
        shape = build.op("Gather", build.op("Shape", features), axes)
        made[name] = build.op("Expand", np.float32(1), shape)
        if "attention_mask" not in name.lower():
            guesses.append(f"{name!r} is 1 for a frame to keep. If 1 hides a frame, {_GIVE_IT}.")
    # Left alone, these would be taken for the length or the mask of the samples.
    for name in (name for name in (*counts, *masks) if name not in made):
        problem = f"Besides the features, the model needs {name!r}, which only you can know."
        raise InputError(problem, name, advice=f"If it never changes, {_GIVE_IT}.")
    return made, guesses


def _counts_frames(name: str, features: str) -> bool:
    """`x_lens` does. `processed_lens`, `cache_len` and `max_length` count something else."""
    words = re.findall("[a-z]+", re.sub("len(gth)?s?", " ", name.lower()))
    own = re.findall("[a-z]+", features.lower())
    return all(word in own or _INPUT_WORDS.fullmatch(word) for word in words)


def _values(graph: ir.Graph) -> list[ir.Value]:
    made = [value for node in graph for value in node.outputs]
    return [*graph.inputs, *graph.initializers.values(), *made]


def _unused(name: str, taken: Collection[str | None]) -> str:
    return next(n for n in (name + "_" * extra for extra in itertools.count()) if n not in taken)
