"""Train the separator and write weights.npz. Run it as: python data/separator/train.py"""

import mixtures
import numpy as np
import separator
import tensorflow as tf
from separator import BINS, FRAMES, HOP, N_FFT, STEMS

import audionnx as ax

STEPS, BATCH = 2400, 2
TRAINING_SECONDS = 20  # the rest of the clip is kept for testing


def new_weights(rng: np.random.Generator) -> dict[str, tf.Variable]:
    shapes = {"out": (1, 1, 6, 2)}
    for level, (narrow, wide) in enumerate([(2, 8), (8, 12), (12, 16)]):
        shapes |= {f"down{level}": (5, 5, narrow, wide), f"down{level}_bias": (wide,)}
    for level, (narrow, wide) in enumerate([(4, 16), (8, 24), (12, 16)]):
        shapes |= {f"up{level}": (5, 5, narrow, wide), f"up{level}_bias": (narrow,)}
    return {
        f"{stem}/{name}": tf.Variable(
            rng.normal(0, 0.05 * (len(shape) > 1), shape), dtype="float32"
        )
        for stem in STEMS
        for name, shape in shapes.items()
    }


def spectra(audio: np.ndarray) -> np.ndarray:
    return tf.signal.stft(audio.T, N_FFT, HOP).numpy().transpose(1, 2, 0)[:, :BINS]


def main() -> None:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    rng = np.random.default_rng(0)
    speech = ax.load_audio(ax.data_path("speech.flac"), mixtures.RATE)
    pairs = [mixtures.stems(speech[: TRAINING_SECONDS * mixtures.RATE], seed) for seed in range(6)]
    voices, backings = (
        spectra(pairs[0]["voice"]),
        np.concatenate([spectra(p["music"]) for p in pairs]),
    )
    weights = new_weights(rng)
    rate = tf.keras.optimizers.schedules.CosineDecay(5e-3, STEPS)
    optimiser = tf.keras.optimizers.Adam(rate, global_clipnorm=1.0)

    @tf.function
    def step(voice: tf.Tensor, mixture: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            mask = separator.masks(tf.abs(mixture), weights)["voice"]
            error = mixture * tf.cast(mask, tf.complex64) - voice
            loss = tf.reduce_mean(tf.math.real(error) ** 2 + tf.math.imag(error) ** 2)
        optimiser.apply(tape.gradient(loss, list(weights.values())), list(weights.values()))
        return loss

    def patches(source: np.ndarray) -> np.ndarray:
        starts = rng.integers(len(source) - FRAMES, size=BATCH)
        return np.stack([source[i : i + FRAMES] * rng.uniform(0.6, 1.5) for i in starts])

    for count in range(STEPS):
        voice = patches(voices)
        loss = step(voice, voice + patches(backings))
        if count % 200 == 0:
            print(f"step {count}: loss {float(loss):.3f}", flush=True)
    halves = {name: value.numpy().astype(np.float16) for name, value in weights.items()}
    np.savez_compressed(separator.WEIGHTS_FILE, **halves)


if __name__ == "__main__":
    main()
