"""Our two-stem separator in TensorFlow, shaped like Spleeter but far smaller. See notebook 15."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

N_FFT, HOP = 4096, 1024
FRAMES, BINS = 32, 1024  # the patch of the spectrogram that a U-Net sees
STEMS = ("voice", "music")
WEIGHTS_FILE = Path(__file__).with_name("weights.npz")
Weights = Mapping[str, tf.Tensor]


def load_weights() -> Weights:
    with np.load(WEIGHTS_FILE) as stored:
        return {name: stored[name].astype(np.float32) for name in stored}


def unet(magnitude: tf.Tensor, weights: Weights, stem: str) -> tf.Tensor:
    """One stem's share of patches of shape [patches, FRAMES, BINS, 2]."""
    x, skips = tf.math.log(1 + magnitude), []
    for level in range(3):
        skips.append(x)
        x = tf.nn.conv2d(x, weights[f"{stem}/down{level}"], 2, "SAME")
        x = tf.nn.leaky_relu(x + weights[f"{stem}/down{level}_bias"])
    for level in reversed(range(3)):
        kernel = weights[f"{stem}/up{level}"]
        shape = [tf.shape(x)[0], FRAMES >> level, BINS >> level, kernel.shape[2]]
        x = tf.nn.conv2d_transpose(x, kernel, tf.stack(shape), 2, "SAME")
        x = tf.concat([tf.nn.leaky_relu(x + weights[f"{stem}/up{level}_bias"]), skips[level]], 3)
    return tf.sigmoid(tf.nn.conv2d(x, weights[f"{stem}/out"], 1, "SAME"))


def masks(patches: tf.Tensor, weights: Weights) -> dict[str, tf.Tensor]:
    """The real core: a ratio mask for each stem. The masks add up to 1."""
    power = {stem: tf.square(unet(patches, weights, stem)) + 1e-10 for stem in STEMS}
    return {stem: power[stem] / (power["voice"] + power["music"]) for stem in STEMS}


def separate(waveform: tf.Tensor, weights: Weights) -> dict[str, tf.Tensor]:
    """Stereo of shape [samples, 2] in, and the same for each stem out."""
    padded = tf.concat([tf.zeros((N_FFT, 2)), waveform], 0)
    spectrum = tf.signal.stft(tf.transpose(padded), N_FFT, HOP, pad_end=True)
    spectrum = tf.transpose(spectrum, [1, 2, 0])  # [frames, 2049, 2], complex
    frames = tf.shape(spectrum)[0]
    magnitude = tf.abs(spectrum[:, :BINS])
    magnitude = tf.pad(magnitude, [[0, FRAMES - 1 - (frames - 1) % FRAMES], [0, 0], [0, 0]])
    stems = {}
    for stem, mask in masks(tf.reshape(magnitude, [-1, FRAMES, BINS, 2]), weights).items():
        mask = tf.reshape(mask, [-1, BINS, 2])[:frames]
        mask = tf.pad(mask, [[0, 0], [0, N_FFT // 2 + 1 - BINS], [0, 0]])
        masked = tf.transpose(spectrum * tf.cast(mask, tf.complex64), [2, 0, 1])
        signal = tf.signal.inverse_stft(masked, N_FFT, HOP) * (2 / 3)  # Hann squared sums to 1.5
        stems[stem] = tf.transpose(signal)[N_FFT : N_FFT + tf.shape(waveform)[0]]
    return stems
