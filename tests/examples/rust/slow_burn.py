"""The Burn port. Its build is long, so this file runs only when named, as the weekly workflow does.

pytest tests/rust/slow_burn.py
"""

import os
import subprocess

import numpy as np

import audionnx as ax
from helpers import ROOT, fetched, rust_programs


def test_silero_in_burn_passes_the_stock_files_vectors(fixed_silero, speech, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, 5120).astype("f")
    clips = {"speech": speech[:64_000], "noise": noise, "silence": 0 * noise}
    cases = {name: ax.split_chunks(clip, 512, 64) for name, clip in clips.items()}
    options = {"constants": {"sr": 16_000}, "context": {"input": 64}}
    files = tmp_path / "vectors.json", tmp_path / "results.json"
    ax.record_vectors(fetched("silero_vad"), cases, **options).save(files[0])

    variables = {
        "SILERO_ONNX": str(fixed_silero),
        "CARGO_TARGET_DIR": str(rust_programs().parent / "burn"),
        "CARGO_PROFILE_DEV_DEBUG": "0",
        "RUSTC_WORKSPACE_WRAPPER": "clippy-driver",
        "CLIPPY_ARGS": "-Dwarnings",
    }
    command = ["cargo", "run", "--locked", "--features", "burn", "--bin", "replay_burn", "--"]
    project = ROOT / "examples" / "rust"
    subprocess.run([*command, *files], cwd=project, env=os.environ | variables, check=True)
    verdict = ax.check_port(*files)
    assert verdict.ok, verdict
