"""Turn an offline model into one that takes a chunk a call, with explicit state.

Exits with 0 if the result matches the offline model and is written, 1 if the model cannot stream,
and 2 if something is missing or wrong in the arguments.
"""

import argparse

import audionnx as ax
from audionnx.core.errors import InputError
from audionnx.core.files import as_path, check_writable
from audionnx.core.report import print_anywhere, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="an .onnx file that takes a whole recording")
    add("--chunk", required=True, type=int, metavar="N", help="steps a call, of the first input")
    add("--out", required=True, metavar="FILE", help="the .onnx to write; nothing is overwritten")
    add(
        "--time-axis",
        action="append",
        default=[],
        metavar="[NAME=]AXIS",
        help="if it is not found. Repeatable, with a name for each input.",
    )
    add("--inputs", metavar="FILE", help="an .npz with a whole recording's feeds, to check on")


def execute(options: argparse.Namespace) -> int:
    from audionnx.core.inputs import load_feeds

    if as_path(options.out).exists():
        raise InputError(f"{options.out} exists already. Choose another name, or delete it.")
    check_writable(as_path(options.out).parent)
    feeds = load_feeds(options.inputs) if options.inputs else None
    try:
        result = ax.make_streaming(
            options.model, options.chunk, _axes(options.time_axis), feeds=feeds
        )
    except ax.NotStreamable as refusal:
        print_anywhere(f"{printable(refusal)}\nNothing was written.")
        return 1
    ax.save_model(result.model, options.out)
    print_anywhere(f"{result}\nSaved as {options.out}")
    return 0


def _axes(arguments: list[str]) -> int | dict[str, int] | None:
    try:
        axes = {text.rpartition("=")[0]: int(text.rpartition("=")[2]) for text in arguments}
    except ValueError:
        raise InputError(f"--time-axis takes a number, or NAME=number: {arguments}.") from None
    if "" in axes and len(arguments) > 1:
        raise InputError(f"To repeat --time-axis, give each as NAME=number: {arguments}.")
    return axes[""] if [*axes] == [""] else axes or None
