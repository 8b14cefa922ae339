"""The `audionnx` command. Each subcommand is a module with `add_arguments` and `execute`."""

import argparse
import gc
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from audionnx import __version__
from audionnx.core.errors import AudionnxError
from audionnx.core.report import printable


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit code: 2 if it could not be carried out."""
    gc.set_threshold(100_000)  # a graph is many small objects, and few of them are garbage
    parser = argparse.ArgumentParser(prog="audionnx")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, title="commands")
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        summary = (module.__doc__ or "").splitlines()[0]
        command = commands.add_parser(found.name, help=summary, description=module.__doc__)
        command.set_defaults(module=module)
        module.add_arguments(command)
    options, unknown = parser.parse_known_args(arguments)
    if unknown and not getattr(options.module, "PASSES_OPTIONS_ON", False):
        parser.error(f"unrecognised arguments: {' '.join(unknown)}")
    options.passed_on = unknown
    try:
        return int(options.module.execute(options))
    except (AudionnxError, OSError) as error:
        print("audionnx:", *map(printable, str(error).splitlines()), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
