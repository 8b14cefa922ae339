"""Helpers for the audionnx course: load, stream, diagnose, rewrite and compare speech models."""

import os

import lazy_loader

__version__ = "0.3.0"

# Both runtimes read these when they are first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

# __init__.pyi lists the public names. Each is imported on first use, so that a program loads only
# what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
