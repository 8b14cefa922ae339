"""Download and verify everything that the notebooks use, so that they run offline."""

import argparse
import sys

from audionnx.assets import manifest, model_path
from audionnx.errors import DownloadError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", help="only these files of the manifest")
    parser.add_argument(
        "--allow-missing", action="store_true", help="exit with 0 even if some cannot be had"
    )


def execute(options: argparse.Namespace) -> int:
    missing = 0
    for name in options.names or manifest():
        try:
            print(model_path(name))
        except DownloadError as error:
            print(error, file=sys.stderr)
            missing += 1
    return int(missing > 0 and not options.allow_missing)
