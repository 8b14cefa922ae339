"""Regenerate the table in docs/runtimes.md: the course's models in each runtime.

python benchmarks/runtime_table.py
"""

import importlib.metadata
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

import audionnx as ax
from audionnx.core.files import atomic_write
from audionnx.core.signature import Arrays
from audionnx.tools.compare.runtimes import Row

PAGE = Path(__file__).resolve().parents[1] / "docs" / "runtimes.md"
START, END = "<!-- table -->", "<!-- end of table -->"
Entry = tuple[str, onnx.ModelProto, list[Arrays], bool]


def entries() -> Iterator[Entry]:
    """Each model's title, the model, its calls, and whether fixing its inputs is the cure."""
    speech = ax.load_audio(ax.data_path("speech.flac"))[:160_000]
    frames = ax.split_chunks(speech, 256, 256)
    spectra = np.fft.rfft(frames * np.sin(np.pi * np.arange(512) / 512).astype(np.float32))
    windows, own = ax.split_chunks(speech, 512, 64), ax.data_path("denoiser")
    streams = {
        "Silero 6.2.3": ("silero_vad", windows),
        "Silero 6.2.3, if-less": ("silero_vad_op18_ifless", windows),
        "Silero 3.1": ("silero_vad_v3.1", ax.split_chunks(speech, 1536)),
        "GTCRN": ("gtcrn", spectra.view(np.float32).reshape(-1, 1, 257, 1, 2)),
        "DTLN 1": ("dtln_model_1", np.abs(spectra)[:, None]),
        "DTLN 2": ("dtln_model_2", frames[:, None]),
        "Our GRU": (own / "denoiser.onnx", np.abs(spectra)[:, None] ** 2),
        "Our GRU, with its DFTs": (own / "frame_denoiser.onnx", frames),
    }
    for title, (source, chunks) in streams.items():
        model = ax.load_model(ax.model_path(source) if isinstance(source, str) else source)
        names = [spec.name for spec in ax.describe(model).inputs]
        rate = {"sr": np.array(16000)} if "sr" in names else {}
        yield title, model, [{names[0]: chunk, **rate} for chunk in chunks], "Silero" in title
    ids = json.loads(ax.model_path("en_US-ljspeech-medium.onnx.json").read_bytes())
    phonemes = np.array(
        [[n for letter in "^helo wed$" for n in (*ids["phoneme_id_map"][letter], 0)]]
    )
    feeds = {"input": phonemes, "input_lengths": np.array([phonemes.size])}
    feeds["scales"] = np.array([0, 1, 0], np.float32)  # no noise, so that versions compare
    yield (
        "Piper, ljspeech",
        ax.load_model(ax.model_path("en_US-ljspeech-medium")),
        [feeds] * 4,
        False,
    )


def cell(row: Row) -> str:
    if not row.runs:
        return "does not run" if row.loads else "does not load"
    if not row.agree:
        return "**wrong, with no error**"
    error = max(output.max_error for output in row.outputs.values())
    return f"{(row.median_seconds or 0) * 1000:.3g} ms, {f'{error:.0e}' if error else 'exact'}"


def lines(title: str, model: onnx.ModelProto, calls: list[Arrays], by_facts: bool) -> Iterator[str]:
    shipped = ax.compare(model, calls)
    yield f"| {title} | as shipped | {' | '.join(map(cell, shipped.rows))} |"
    if shipped.agree:
        return
    original = shipped["onnxruntime"]
    reference = {name: [result[name] for result in original.results] for name in original.outputs}
    if by_facts:
        specs = ax.describe(model).inputs
        shapes = {s.name: [n if isinstance(n, int) else 1 for n in s.shape or ()] for s in specs}
        shapes["input"] = list(calls[0]["input"].shape)
        fixed = ax.fix_inputs(model, shapes, {n: v for n, v in calls[0].items() if n == "sr"})
        found = ax.compare(fixed, [{"input": call["input"]} for call in calls], reference=reference)
    else:
        setups = [ax.Setup(name, model=ax.rewrite(model, name).model) for name in ax.RUNTIMES]
        found = ax.compare(model, calls, setups, reference=reference)
    cure = "fix_inputs" if by_facts else "rewrite"
    yield f"| | after `{cure}` | {' | '.join(map(cell, found.rows))} |"


def main() -> None:
    names = " | ".join(f"{name} {importlib.metadata.version(name)}" for name in ax.RUNTIMES)
    table = [f"| Model | Version | {names} |", "| :-- " * 5 + "|"]
    for entry in entries():
        for line in lines(*entry):
            print(line, flush=True)
            table.append(line)
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(START)
    text = "\n".join([before + START, "", *table, "", END + rest.partition(END)[2]])
    with atomic_write(PAGE, overwrite=True) as file:
        file.write(text.encode())


if __name__ == "__main__":
    main()
