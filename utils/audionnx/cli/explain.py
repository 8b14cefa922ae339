"""Give the causes, fixes and notebooks for a pasted error message.

Exits with 1 if the message is not in the index.
"""

import argparse
import sys

import audionnx as ax
from audionnx.core.report import print_anywhere

PASSES_OPTIONS_ON = True  # a message that is pasted without quotes may hold words such as -1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", nargs="*", help="the whole message. Without it, stdin is read")


def execute(options: argparse.Namespace) -> int:
    message = " ".join([*options.text, *options.passed_on])
    if not message:
        if sys.stdin.isatty():
            print("Paste the message. Then press Ctrl-D, or Ctrl-Z and Enter on Windows.")
        message = sys.stdin.read()
    found = ax.explain(message)
    print_anywhere(str(found))
    return 0 if found.causes else 1
