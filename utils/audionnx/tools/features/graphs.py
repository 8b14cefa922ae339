"""Whisper's and Kaldi's front ends as ONNX graphs. See notebook 17.

One strided Conv cuts the frames and transforms them, because the STFT and DFT operators are
inexact in ONNX Runtime and unsafe in OpenVINO. Every node means the same from opset 11 on, so the
graphs can join a model of any later opset.
"""

import numpy as np
import onnx
import onnx_ir as ir

from audionnx.graph.builder import NEWEST, Builder
from audionnx.graph.edit import serialised
from audionnx.tools.features.recipe import (
    LOG_FACTORS,
    Recipe,
    check_whole,
    kaldi_recipe,
    mel_filters,
    shaped,
    whisper_recipe,
)

OPSET, IR_VERSION, OLDEST_OPSET = 17, 8, 11


def whisper_features(n_mels: int = 80, *, pad_to: int | None = None) -> onnx.ModelProto:
    """Whisper's log-mel spectrogram, from `audio` `[1, samples]` to `[1, n_mels, frames]`.

    The audio is at 16 kHz, between -1 and 1, and longer than 200 samples. It gives a frame for
    every 160. See notebook 17.

    Args:
        n_mels: 128 for large-v3 and turbo, and 80 for the earlier models.
        pad_to: Fill the audio up with zeros to this many samples, or cut it there, as Whisper's
            `pad_or_trim` does. Its encoder wants 480000, which is 30 s.

    Example:
        >>> import numpy as np
        >>> import audionnx as ax
        >>> second = np.zeros((1, 16000), np.float32)
        >>> ax.run(ax.whisper_features(), {"audio": second})["features"].shape
        (1, 80, 100)
    """
    recipe = whisper_recipe(n_mels)
    if pad_to is not None:
        check_whole("pad_to", pad_to, recipe.frame, 1 << 31)
    build, audio = Builder(NEWEST), _audio_input()
    features = front_end(build, audio, recipe, pad_to)
    return _model("whisper_features", build, audio, features, [1, recipe.n_mels, None], recipe)


def kaldi_fbank(n_mels: int = 80, sample_rate: int = 16000) -> onnx.ModelProto:
    """Kaldi's log-mel filterbank, from `audio` `[1, samples]` to `[1, frames, n_mels]`.

    The audio lies between -1 and 1, and the graph brings it to the int16 scale. There is no
    dither. All else is Kaldi's default: whole frames of 25 ms, every 10 ms. See notebook 17.

    Args:
        n_mels: The number of mel bins.
        sample_rate: The audio's rate in hertz.

    Example:
        >>> import numpy as np
        >>> import audionnx as ax
        >>> second = np.zeros((1, 16000), np.float32)
        >>> ax.run(ax.kaldi_fbank(), {"audio": second})["features"].shape
        (1, 98, 80)
    """
    recipe = kaldi_recipe(n_mels, sample_rate)
    build, audio = Builder(NEWEST), _audio_input()
    features = build.op("Transpose", front_end(build, audio, recipe), perm=[0, 2, 1])
    return _model("kaldi_fbank", build, audio, features, [1, None, recipe.n_mels], recipe)


def front_end(
    build: Builder, audio: ir.Value, recipe: Recipe, pad_to: int | None = None
) -> ir.Value:
    """Add the nodes for Whisper's or Kaldi's recipe. The result is `[1, n_mels, frames]`."""
    if pad_to:
        audio = build.op("Slice", build.op("Pad", audio, [0, 0, 0, pad_to]), [0], [pad_to], [1])
    signal = build.op("Reshape", audio, [1, 1, -1])
    if recipe.edges == "reflect":
        # A hop less at the end leaves out the last frame, as Whisper does.
        half = recipe.frame // 2
        signal = build.op("Pad", signal, [0, 0, half, 0, 0, half - recipe.hop], mode="reflect")

    # The steps up to the spectrum are linear, so what they do to each lone sample is the kernel.
    response = np.fft.rfft(shaped(np.eye(recipe.frame), recipe), recipe.n_fft).T
    kernel = np.concatenate([response.real, response.imag])[:, None]
    if recipe.removes_dc:
        # The same sum over differences. A constant then gives exactly 0, and not rounding noise.
        signal = build.op("Conv", signal, np.array([[[1, -1]]], np.float32), kernel_shape=[2])
        kernel = kernel.cumsum(axis=2)[..., :-1]
    layout = {"strides": [recipe.hop], "kernel_shape": [kernel.shape[2]]}
    parts = build.op("Conv", signal, kernel.astype(np.float32), **layout)
    # Each filter stands twice, to add the squared real and imaginary parts as well.
    filters = np.tile(mel_filters(recipe), 2).astype(np.float32)
    energies = build.op("MatMul", filters, build.op("Mul", parts, parts))
    features = build.op("Log", build.op("Max", energies, np.float32(recipe.floor[1])))
    if recipe.log != "ln":
        features = build.op("Mul", features, np.float32(LOG_FACTORS[recipe.log]))
    if recipe.clamp == "recording":
        lowest = build.op("Sub", build.op("ReduceMax", features), np.float32(8))
        features = build.op("Max", features, lowest)
    if recipe.rescales:
        features = build.op("Div", build.op("Add", features, np.float32(4)), np.float32(4))
    return features


def _audio_input() -> ir.Value:
    return ir.val("audio", ir.DataType.FLOAT, [1, "samples"])


def _model(
    name: str,
    build: Builder,
    audio: ir.Value,
    features: ir.Value,
    shape: list[int | None],
    recipe: Recipe,
) -> onnx.ModelProto:
    features.name, features.dtype, features.shape = "features", ir.DataType.FLOAT, ir.Shape(shape)
    graph = ir.Graph([audio], [features], nodes=build.nodes, opset_imports={"": OPSET}, name=name)
    about = {"sample_rate": str(recipe.sample_rate)}
    return serialised(
        ir.Model(graph, ir_version=IR_VERSION, producer_name="audionnx", metadata_props=about)
    )
