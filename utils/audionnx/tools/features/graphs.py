"""Whisper's and Kaldi's front ends as ONNX graphs. See notebook 16.

One strided Conv cuts the frames and transforms them, because the STFT and DFT operators are
inexact in ONNX Runtime and unsafe in OpenVINO. The nodes can be written for any opset from 11 on.
"""

import numpy as np
import onnx
import onnx_ir as ir

from audionnx.core.files import PathLike
from audionnx.graph.builder import Builder
from audionnx.graph.edit import serialised
from audionnx.tools.features.cmvn import load_cmvn
from audionnx.tools.features.recipe import (
    LOG_FACTORS,
    Recipe,
    check_whole,
    mel_filters,
    recipe_for,
    shaped,
)

OPSET, IR_VERSION, OLDEST_OPSET = 17, 8, 11


def whisper_features(n_mels: int = 80, *, pad_to: int | None = None) -> onnx.ModelProto:
    """Whisper's log-mel spectrogram, from `audio` `[1, samples]` to `[1, n_mels, frames]`.

    The audio is at 16 kHz, between -1 and 1, and longer than 200 samples. It gives a frame for
    every 160. See notebook 16.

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
    recipe = recipe_for("whisper", n_mels, 16000)
    if pad_to is not None:
        check_whole("pad_to", pad_to, recipe.frame, 1 << 31)
    op, audio = Builder(OPSET), ir.val("audio", ir.DataType.FLOAT, [1, "samples"])
    samples = op.Slice(op.Pad(audio, [0, 0, 0, pad_to]), [0], [pad_to], [1]) if pad_to else audio
    features = front_end(op, samples, recipe)
    features.shape = ir.Shape([1, recipe.n_mels, None])
    return _model("whisper_features", op, audio, features, recipe)


def kaldi_fbank(
    n_mels: int = 80,
    sample_rate: int = 16000,
    *,
    sherpa_onnx: bool = False,
    cmvn: PathLike | None = None,
) -> onnx.ModelProto:
    """Kaldi's log-mel filterbank, from `audio` `[1, samples]` to `[1, frames, n_mels]`.

    The audio lies between -1 and 1, and the graph brings it to the int16 scale. There is no
    dither. All else is Kaldi's default: whole frames of 25 ms, every 10 ms. See notebook 16.

    Args:
        n_mels: The number of mel bins.
        sample_rate: The audio's rate in hertz.
        sherpa_onnx: Use sherpa-onnx's settings: samples between -1 and 1, `snip_edges=false` and
            `high_freq=-400`. The audio must then be at least 13 ms long.
        cmvn: A file of means and variances to apply: Kaldi's, WeNet's or FunASR's.

    Example:
        >>> import numpy as np
        >>> import audionnx as ax
        >>> second = np.zeros((1, 16000), np.float32)
        >>> ax.run(ax.kaldi_fbank(), {"audio": second})["features"].shape
        (1, 98, 80)
    """
    recipe = recipe_for("sherpa-onnx" if sherpa_onnx else "kaldi", n_mels, sample_rate)
    op, audio = Builder(OPSET), ir.val("audio", ir.DataType.FLOAT, [1, "samples"])
    features = op.Transpose(front_end(op, audio, recipe, cmvn), perm=[0, 2, 1])
    features.shape = ir.Shape([1, None, recipe.n_mels])
    return _model("kaldi_fbank", op, audio, features, recipe)


def front_end(
    op: Builder, audio: ir.Value, recipe: Recipe, cmvn: PathLike | None = None
) -> ir.Value:
    """Add the nodes for a recipe that `recipe_for` gives. The result is `[1, n_mels, frames]`."""
    signal, frame, hop = op.Reshape(audio, [1, 1, -1]), recipe.frame, recipe.hop
    if recipe.edges == "reflect":
        # A hop less at the end leaves out the last frame, as Whisper does.
        signal = op.Pad(signal, [0, 0, frame // 2, 0, 0, frame // 2 - hop], mode="reflect")
    elif recipe.edges == "kaldi":
        # Kaldi's mirror repeats the sample at the edge, which no mode of Pad does.
        before = frame // 2 - hop // 2
        after = frame - before - hop + hop // 2
        head = op.Gather(signal, np.arange(before)[::-1], axis=2)
        tail = op.Gather(signal, -1 - np.arange(after), axis=2)
        signal = op.Concat(head, signal, tail, axis=2)

    # The steps up to the spectrum are linear, so what they do to each lone sample is the kernel.
    response = np.fft.rfft(shaped(np.eye(frame), recipe), recipe.n_fft).T
    kernel = np.concatenate([response.real, response.imag])[:, None]
    if recipe.removes_dc:
        # The same sum over differences. A constant then gives exactly 0, and not rounding noise.
        signal = op.Conv(signal, np.array([[[1, -1]]], np.float32), kernel_shape=[2])
        kernel = kernel.cumsum(axis=2)[..., :-1]
    parts = op.Conv(signal, kernel.astype(np.float32), strides=[hop], kernel_shape=kernel.shape[2:])
    # Each filter stands twice, to add the squared real and imaginary parts as well.
    filters = np.tile(mel_filters(recipe), 2).astype(np.float32)
    features = op.Log(op.Max(op.MatMul(filters, op.Mul(parts, parts)), recipe.floor[1]))
    if recipe.log != "ln":
        features = op.Mul(features, float(LOG_FACTORS[recipe.log]))
    if recipe.clamp == "recording":
        features = op.Max(features, op.Sub(op.ReduceMax(features), 8.0))
    if recipe.rescales:
        features = op.Div(op.Add(features, 4.0), 4.0)
    if cmvn is not None:
        mean, scale = load_cmvn(cmvn, recipe.n_mels)
        features = op.Mul(op.Sub(features, mean[:, None]), scale[:, None])
    return features


def _model(
    name: str, op: Builder, audio: ir.Value, features: ir.Value, recipe: Recipe
) -> onnx.ModelProto:
    features.name, features.dtype = "features", ir.DataType.FLOAT
    graph = ir.Graph([audio], [features], nodes=op.nodes, opset_imports={"": OPSET}, name=name)
    model = ir.Model(graph, ir_version=IR_VERSION, producer_name="audionnx")
    model.metadata_props["sample_rate"] = str(recipe.sample_rate)
    return serialised(model)
