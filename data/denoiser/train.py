"""Train the course's GRU denoiser, then write weights.npz and denoiser.onnx beside this file.

    python data/denoiser/train.py

It hears only two Piper voices babbling random syllables, in noise made here. The course's real
recording is never used, so it is a fair test. This takes about ten minutes on one core.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import soxr
import torch
import torchaudio

import audionnx as ax

HERE = Path(__file__).parent
SEED, STEPS, BATCH, SAMPLES = 0, 3000, 24, 32000
VOICES = ["en_US-ljspeech-medium", "en_US-john-medium"]
CONSONANTS, VOWELS = "pbtdkfvszmnlwjhðθʃŋɹ", "aeiouæɛɪʊʌəɔɑ"  # noqa: RUF001


class Denoiser(torch.nn.Module):
    """A power spectrum `[batch, frames, 257]` in, a mask between 0 and 1 out. Notebook 06."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mel", torchaudio.functional.melscale_fbanks(257, 0, 8000, 64, 16000))
        self.encode = torch.nn.Linear(64, 96)
        self.gru = torch.nn.GRU(96, 96, num_layers=2, batch_first=True)
        self.decode = torch.nn.Linear(96, 257)

    def forward(self, power: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        features = torch.log(power @ self.mel + 1e-6) / 5
        hidden, next_state = self.gru(torch.relu(self.encode(features)), state)
        return torch.sigmoid(self.decode(hidden)), next_state


def babble(rng: np.random.Generator, sentences: int = 45) -> np.ndarray:
    """Nonsense sentences from each voice, at various pitches. Both voices share one id map."""
    ids = json.loads(ax.model_path(f"{VOICES[0]}.onnx.json").read_bytes())["phoneme_id_map"]
    ort.set_seed(SEED)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    clips = []
    for voice in VOICES:
        session = ort.InferenceSession(ax.model_path(voice), options)
        for _ in range(sentences):
            text = "^"
            for _ in range(14):
                text += rng.choice([*CONSONANTS]) + rng.choice(["", "\u02c8"])
                text += rng.choice([*VOWELS]) + rng.choice([*CONSONANTS, *[""] * 12])
                text += rng.choice(["", " ", ", "], p=[0.45, 0.45, 0.1])
            phonemes = np.array([[n for letter in f"{text}.$" for n in (*ids[letter], 0)]])
            scales = np.array([0.667, rng.uniform(0.8, 1.3), 0.8], np.float32)
            lengths = np.array([phonemes.shape[1]])
            feeds = {"input": phonemes, "input_lengths": lengths, "scales": scales}
            audio = session.run(None, feeds)[0].ravel()
            for pitch in rng.uniform(0.75, 1.25, 3):
                clip = soxr.resample(audio, 22050 * pitch, 16000)
                clips += [clip / clip.std(), np.zeros(rng.integers(12000), np.float32)]
    return np.concatenate(clips)


def smooth_curves(points: int, length: int) -> torch.Tensor:
    knots = torch.randn(BATCH, 1, points)
    return torch.nn.functional.interpolate(knots, length, mode="linear")[:, 0]


def coloured(audio: torch.Tensor, tilts: tuple[float, float], ripple: float) -> torch.Tensor:
    """Each row through its own random filter, at unit power."""
    octaves = torch.log2(torch.arange(SAMPLES // 2 + 1) + 60.0)
    place = ((octaves - octaves[0]) / (octaves[-1] - octaves[0]) * 255).long()
    decibels = torch.empty(BATCH, 1).uniform_(*tilts) * octaves
    decibels += smooth_curves(10, 256)[:, place] * ripple * torch.rand(BATCH, 1)
    gains = 10 ** ((decibels - decibels.amax(1, keepdim=True)) / 20)
    audio = torch.fft.irfft(torch.fft.rfft(audio) * gains)
    return audio / (audio.std(1, keepdim=True) + 1e-6)


def batch(speech: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    starts = torch.randint(len(speech) - SAMPLES, (BATCH, 1))
    clean = coloured(speech[starts + torch.arange(SAMPLES)], (-2, 2), 8)
    swell = torch.exp(smooth_curves(8, SAMPLES) * torch.rand(BATCH, 1) ** 2)
    noise = coloured(torch.randn(BATCH, SAMPLES) * swell, (-6, 2), 10)
    noise *= 10 ** (-torch.empty(BATCH, 1).uniform_(-6, 14) / 20)
    level = 10 ** (torch.empty(BATCH, 1).uniform_(-42, -12) / 20)
    return clean * level, (clean + noise) * level


def train(model: Denoiser, speech: torch.Tensor) -> None:
    spectrogram = torchaudio.transforms.Spectrogram(
        512, hop_length=256, power=None, window_fn=lambda n: torch.hann_window(n).sqrt()
    )
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=STEPS)
    for step in range(STEPS):
        clean, noisy = (spectrogram(audio).mT for audio in batch(speech))
        mask, _ = model(noisy.abs() ** 2, torch.zeros(2, BATCH, 96))
        error, energy = (
            torch.view_as_real(x).square().sum((1, 2, 3)) for x in (mask * noisy - clean, clean)
        )
        loss = 10 * torch.log10(error / (energy + 1e-6) + 1e-3).mean()
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 3.0)
        optimiser.step()
        schedule.step()
        if step % 250 == 0:
            print(f"step {step}: {-loss.item():.1f} dB", flush=True)


def export(model: Denoiser, path: Path) -> None:
    torch.onnx.export(
        model.eval(),
        (torch.ones(1, 20, 257), torch.zeros(2, 1, 96)),
        path,
        input_names=["power", "state"],
        output_names=["mask", "next_state"],
        dynamic_axes={"power": {1: "frames"}, "mask": {1: "frames"}},
        opset_version=17,
        dynamo=False,
    )
    onnx.checker.check_model(path)


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(SEED)
    model = Denoiser()
    train(model, torch.from_numpy(babble(np.random.default_rng(SEED))))
    np.savez(HERE / "weights.npz", **{name: v.numpy() for name, v in model.state_dict().items()})
    export(model, HERE / "denoiser.onnx")


if __name__ == "__main__":
    main()
