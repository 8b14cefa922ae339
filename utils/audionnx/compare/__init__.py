"""Differences between runtimes, loops and ports. See notebooks 05, 11 and 12."""

from audionnx.compare.inventory import inventory
from audionnx.compare.locate import first_difference
from audionnx.compare.loops import check_loop
from audionnx.compare.ports import check_port
from audionnx.compare.runtimes import Setup, compare
from audionnx.compare.vectors import load_vectors, record_vectors

__all__ = [
    "Setup",
    "check_loop",
    "check_port",
    "compare",
    "first_difference",
    "inventory",
    "load_vectors",
    "record_vectors",
]
