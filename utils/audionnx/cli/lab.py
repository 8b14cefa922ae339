"""Open JupyterLab on the notebook index.

In a clone, this opens the clone's notebooks. An installed package first copies them to
./audionnx-course, keeping any work that is there. Other options go to JupyterLab.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from audionnx.cli.copy import copy_course
from audionnx.core.errors import require
from audionnx.core.files import as_path, course_dir

PASSES_OPTIONS_ON = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--folder", type=as_path, help="work on a copy of the course in this folder"
    )


def execute(options: argparse.Namespace) -> int:
    require("jupyterlab", "course")
    folder = options.folder or course_dir()
    if options.folder or not (folder / "pyproject.toml").exists():
        here = Path.cwd()
        is_a_copy = any(here.glob("notebooks/*_load_and_inspect.ipynb"))
        folder = options.folder or (here if is_a_copy else here / "audionnx-course")
        copy_course(folder)
    command = [
        *(sys.executable, "-m", "jupyterlab"),
        f"--ServerApp.root_dir={folder.resolve()}",
        "--LabApp.default_url=/lab/tree/notebooks/README.md",
        # Shows the index as a page with links, and keeps JupyterLab from asking about news.
        f"--LabApp.app_settings_dir={Path(__file__).with_name('lab_settings')}",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # as in most containers
        command.append("--allow-root")
    if sys.platform == "win32":
        return subprocess.call([*command, *options.passed_on])
    sys.stdout.flush()
    os.execv(sys.executable, [*command, *options.passed_on])  # so that Ctrl-C reaches JupyterLab
