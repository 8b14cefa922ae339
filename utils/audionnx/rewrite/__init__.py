"""Rewrite what a runtime cannot run. See notebooks 08 to 10, and docs/rewrites.md."""

import importlib
from typing import Any

# Imported on first use: shape inference brings in SymPy, which a streaming model does not need.
_HOME = {"rewrite": "plan", "apply_rules": "rule", "Rewritten": "result"}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'audionnx.rewrite' has no attribute {name!r}")
    return getattr(importlib.import_module(f"audionnx.rewrite.{_HOME[name]}"), name)
