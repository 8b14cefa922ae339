"""Trace a failure back to its cause. See notebooks 06 and 07."""

from audionnx.diagnose.capture import Breakpoint, break_at, replay
from audionnx.diagnose.procedure import diagnose
from audionnx.diagnose.reduce import Reproducer, reproducer
from audionnx.diagnose.result import Diagnosis, Hop

__all__ = [
    "Breakpoint",
    "Diagnosis",
    "Hop",
    "Reproducer",
    "break_at",
    "diagnose",
    "replay",
    "reproducer",
]
