"""Stereo mixtures of the course's speech with synthesised music. NumPy only."""

import numpy as np

RATE = 44100


def music(samples: int, rng: np.random.Generator) -> np.ndarray:
    """Plucked chords over a bass and a hi-hat, each note at its own place in the stereo image."""
    track = np.zeros((samples + 2 * RATE, 2))
    beat, key = int(RATE * rng.uniform(0.22, 0.34)), rng.integers(-4, 5)
    time = np.arange(RATE) / RATE
    for count, start in enumerate(range(0, samples, beat)):
        if count % 4 == 0:
            chord = (
                key + np.array([(0, 4, 7), (5, 9, 12), (7, 11, 14), (-3, 0, 4)])[rng.integers(4)]
            )
        notes = [rng.choice(chord) + 12, *([*chord, chord[0] - 24] if count % 2 == 0 else [])]
        sounds = [0.3 * np.diff(rng.standard_normal(RATE + 1)) * np.exp(-70 * time)]
        for note in notes:
            phase = 2 * np.pi * 262 * 2 ** (note / 12) * time
            tone = sum(np.sin(k * phase) * np.exp(-(4 + k) * time) / k for k in range(1, 6))
            sounds.append(tone * np.minimum(time * 300, 1))
        for sound in sounds:
            angle = rng.uniform(0.1, 0.9) * np.pi / 2
            track[start : start + RATE] += np.outer(sound, [np.cos(angle), np.sin(angle)])
    return track[:samples]


def stems(speech: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """Mono speech at 44.1 kHz in the centre, and music that is as loud. Add them to mix."""
    voice = np.stack([speech, speech], axis=1)
    backing = music(len(speech), np.random.default_rng(seed))
    backing *= voice.std() / backing.std()
    return {"voice": voice.astype(np.float32), "music": backing.astype(np.float32)}
