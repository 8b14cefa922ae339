"""Audio players that keep the true level."""

import base64
import html
import io
from collections.abc import Mapping

import numpy as np
import soundfile
import soxr
from IPython.display import HTML, display

from audionnx.core.audio import as_audio

MP3_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)


def players(signals: Mapping[str, np.ndarray], sample_rate: int = 16000) -> None:
    """A labelled player for each mono signal, side by side.

    `IPython.display.Audio` turns every clip up to full scale, which hides what a denoiser did.
    These play at true level, as MP3 so that the notebook stays small.
    """
    figures = "".join(_player(label, audio, sample_rate) for label, audio in signals.items())
    page = HTML(f'<div style="display:flex;flex-wrap:wrap;gap:0.5em 1.5em">{figures}</div>')
    fallback = f"Players: {', '.join(signals)}"
    display({"text/html": page.data, "text/plain": fallback}, raw=True)


def _player(label: str, audio: np.ndarray, sample_rate: int) -> str:
    audio = as_audio(audio, label)
    caption = html.escape(label).replace("$", "<span>$</span>")
    if not len(audio):
        return f"<div>{caption} (no samples)</div>"
    if sample_rate not in MP3_RATES:
        audio, sample_rate = soxr.resample(audio, sample_rate, 48000), 48000
    encoded = io.BytesIO()
    soundfile.write(encoded, np.clip(audio, -1, 1), sample_rate, format="MP3")
    source = f"data:audio/mpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
    return f'<div><div>{caption}</div><audio controls src="{source}"></audio></div>'
