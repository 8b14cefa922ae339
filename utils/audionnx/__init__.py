"""Helpers for the audionnx course: load, stream, diagnose, rewrite and compare speech models."""

import importlib
import os
import sys
from types import ModuleType
from typing import Any

__version__ = "0.1.0"

# Both runtimes read these when they are first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

# Each module is imported on first use, so that a child process loads only its runtime.
_PUBLIC = {
    "assets": ["data_path", "model_path"],
    "audio": ["load_audio", "split_chunks"],
    "compare": [
        "Setup",
        "check_loop",
        "check_port",
        "compare",
        "first_difference",
        "inventory",
        "load_vectors",
        "record_vectors",
    ],
    "diagnose": ["break_at", "diagnose", "replay", "reproducer"],
    "errors": [
        "AudionnxError",
        "AudioError",
        "DownloadError",
        "InputError",
        "MissingExtraError",
        "ModelFileError",
        "RuntimeFailure",
    ],
    "graph.describe": ["describe"],
    "graph.facts": ["fix_inputs"],
    "graph.load": ["load_model", "save_model"],
    "graph.state": ["find_state"],
    "metrics": ["si_sdr", "snr"],
    "rewrite": ["rewrite"],
    "rewrite.batching": ["batch_over_time"],
    "runtimes.protocol": ["RUNTIMES"],
    "runtimes.run": ["run"],
    "stream.pool": ["StreamPool"],
    "stream.segments": ["find_segments"],
    "stream.stateful": ["Stream"],
    "stream.stft": ["StreamingStft"],
    "stream.vad": ["SileroVad"],
}
_HOME = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'audionnx' has no attribute {name!r}")
    return getattr(importlib.import_module(f"audionnx.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return __all__


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage audionnx.rewrite must not hide the function audionnx.rewrite.
        if not (name in _HOME and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
