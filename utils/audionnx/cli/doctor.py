"""Say why a model fails in a runtime, where the fault starts, and how to fix it.

Exits with 0 if the model works, 1 if a fault was found, 2 if it could not be examined, and 3 if it
ran but its results could not be checked.
"""

import argparse
import json
import sys

import audionnx as ax
from audionnx.core.errors import InputError
from audionnx.core.report import print_anywhere


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an .onnx file")
    parser.add_argument("--inputs", metavar="FILE", help="feeds as .npz or .json; else made up")
    parser.add_argument(
        "--runtime",
        default="onnxruntime",
        help="onnxruntime (the default), tract, openvino, onnxruntime-web or onnxruntime==1.18.0",
    )
    parser.add_argument("--json", action="store_true", help="print the diagnosis as JSON")
    parser.add_argument(
        "--timeout", type=float, default=60.0, help="seconds for each load and run (default 60)"
    )
    parser.add_argument(
        "--reproducer", metavar="FOLDER", help="also write a small failing model and its inputs"
    )


def execute(options: argparse.Namespace) -> int:
    if options.reproducer and not options.inputs:
        raise InputError("--reproducer needs the feeds that fail. Give them with --inputs.")
    feeds = ax.load_calls(options.inputs) if options.inputs else None
    if options.reproducer and isinstance(feeds, list):
        raise InputError("--reproducer takes one call. Give --inputs only the one that fails.")
    found = ax.diagnose(options.model, feeds, options.runtime, timeout=options.timeout)
    text = json.dumps(found.as_dict(), indent=2) if options.json else str(found)
    print_anywhere(text)
    if (
        options.reproducer
        and isinstance(feeds, dict)
        and found.stage not in (None, "file", "feed")
        and not found.undecided
    ):
        written = ax.reproducer(
            options.model, feeds, options.reproducer, options.runtime, timeout=options.timeout
        )
        print(written, file=sys.stderr if options.json else sys.stdout)
    return 3 if found.undecided else int(not found.ok)
