"""Convert a TensorFlow separator with its STFT, and check it against tf.signal."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
import numpy as np
import onnxruntime
import tensorflow as tf
import tf2onnx


def convert_separator(masks, size, hop, clips, path):
    """`masks` maps [channels, frames, bins] to {stem: mask}. `clips` are [channels, samples]."""
    synthesis, unit = tf.signal.inverse_stft_window_fn(hop), np.eye(size // 2 + 1)
    waves = np.fft.rfft(np.diag(tf.signal.hann_window(size)))
    to_a, to_b = np.float32([waves.real, waves.imag])
    back = np.fft.irfft([unit, 1j * unit], size) * synthesis(size, tf.float32).numpy()
    from_a, from_b = np.float32(np.pad(back, [(0, 0), (0, 0), (0, -size % hop)]))

    def with_pairs(x):  # constant padding, here and above, spares tf2onnx any rounding up
        frames = tf.signal.frame(tf.pad(x, [[0, 0], [size, size]]), size, hop)
        a, b = frames @ to_a, frames @ to_b
        stems = masks(tf.sqrt(a * a + b * b)).items()
        pieces = {stem: (a * mask) @ from_a + (b * mask) @ from_b for stem, mask in stems}
        inside = slice(size, size + tf.shape(x)[1])
        return {stem: tf.signal.overlap_and_add(p, hop)[:, inside] for stem, p in pieces.items()}

    signature = [tf.TensorSpec([len(clips[0]), None], name="waveform")]
    function = tf.function(with_pairs, autograph=False)
    model, _ = tf2onnx.convert.from_function(function, signature, opset=17)
    session = onnxruntime.InferenceSession(model.SerializeToString())  # raises if tf2onnx failed
    for clip in clips:
        spectrum = tf.signal.stft(np.pad(clip, [[0, 0], [size, size]]), size, hop, size)
        for stem, mask in masks(tf.abs(spectrum)).items():
            masked = spectrum * tf.cast(mask, tf.complex64)
            wanted = tf.signal.inverse_stft(masked, size, hop, size, synthesis)[:, size:]
            found, limit = session.run([stem], {"waveform": clip})[0], 1e-4 * np.abs(clip).max()
            np.testing.assert_allclose(found, wanted[:, : clip.shape[1]], 0, limit, False, stem)
    with open(path, "xb") as file:
        file.write(model.SerializeToString())
