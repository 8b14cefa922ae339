"""Make the course's environment if it is missing or out of date, then work in it.

    python utils/launch.py lab          open JupyterLab on the notebook index
    python utils/launch.py test         run every check
    python utils/launch.py notebooks    re-execute the notebooks and clean their metadata
    python utils/launch.py run CMD ...  run any command, such as `audionnx fetch`

This file uses only the standard library, because it runs before anything is installed.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import os
import platform
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PREFIX = ROOT / ".environment"
PREVIOUS = ROOT / ".environment.previous"  # kept until a new one is whole
WINDOWS = os.name == "nt"
# Elsewhere pip has CPU builds of PyTorch, and conda-forge lacks some, as for Windows' torchaudio.
CONDA_HAS_TORCH = (platform.system(), platform.machine()) == ("Linux", "x86_64")
# These would make pip install, or Python import, somewhere else.
ELSEWHERE = ("PYTHONHOME", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_PYTHON")

CHECKS = [
    "ruff check .",
    "ruff format --check .",
    "mypy",
    "lint-imports",
    "audionnx fetch --allow-missing",
    "pytest -n 2 --dist loadfile --nbval --nbval-current-env "
    "--nbval-sanitize-with tests/nbval.cfg notebooks tests",
]


def variables() -> dict[str, str]:
    """The process environment with ours activated."""
    folders = [".", "Scripts", "Library/bin"] if WINDOWS else ["bin"]
    path = os.pathsep.join([*(str(PREFIX / name) for name in folders), os.environ.get("PATH", "")])
    return {
        **{name: value for name, value in os.environ.items() if name not in ELSEWHERE},
        "PIP_USER": "0",
        "PIP_PREFER_BINARY": "1",  # an older wheel is better than a build that needs a compiler
        "PATH": path,
        "PYTHONNOUSERSITE": "1",
        "PYTHONUTF8": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "OPENVINO_TELEMETRY_OPTOUT": "1",
    }


def own_python() -> Path | None:
    """The environment's Python. The next one on the PATH is not ours to install into."""
    places = ["python.exe", "Scripts/python.exe"] if WINDOWS else ["bin/python"]
    return next((PREFIX / place for place in places if (PREFIX / place).is_file()), None)


def call(*words: str | Path, cwd: Path = ROOT) -> None:
    """Run a command in the environment, and stop if it fails."""
    print("+", *words, flush=True, file=sys.stderr)
    env = variables()
    is_python = words[0] == "python"
    program = own_python() if is_python else shutil.which(str(words[0]), path=env["PATH"])
    if program is None:
        sys.exit(f"There is no command called {words[0]}.")
    if code := subprocess.call([program, *map(str, words[1:])], cwd=cwd, env=env):
        sys.exit(code)


def find_conda() -> str | None:
    found = [shutil.which(name) for name in ("micromamba", "mamba", "conda")]
    # An activated shell has these as functions, which only their variables reveal.
    found += [os.environ.get(name) for name in ("MAMBA_EXE", "CONDA_EXE")]
    return next(filter(None, found), None)


def pip_requirements() -> list[str]:
    """The pinned packages in the pip list of environment.yml."""
    section = (ROOT / "environment.yml").read_text(encoding="utf-8").split("- pip:\n")[1]
    entries = [line.split("#")[0].strip()[2:] for line in section.splitlines()]
    return [entry for entry in entries if entry and not entry.startswith("-")]


def fingerprint(part: str) -> str:
    """Changes when the requirements of "base" or of an extra change, or the checkout moves."""
    names = ["environment.yml"] if part == "base" else ["environment.yml", "pyproject.toml"]
    files = [(ROOT / name).read_bytes() for name in names]
    return hashlib.sha256(b"".join([*files, os.fsencode(ROOT)])).hexdigest()


def is_current(part: str) -> bool:
    stamp = PREFIX / f"{part}.stamp"
    return bool(own_python()) and stamp.is_file() and stamp.read_text() == fingerprint(part)


def mark_current(part: str) -> None:
    (PREFIX / f"{part}.stamp").write_text(fingerprint(part))


def install_extra(extra: str) -> None:
    if not is_current(extra):
        call("python", "-m", "pip", "install", "-q", *pip_requirements(), "-e", f".[{extra}]")
        mark_current(extra)


def create_environment(use_conda: bool) -> None:
    conda = find_conda() if use_conda else None
    if not conda and sys.version_info < (3, 11):
        sys.exit("Without conda this needs Python 3.11 or later. Install that, or micromamba.")
    if PREFIX.is_symlink():
        sys.exit(f"{PREFIX.name} is a link, so it is not ours to replace. Try --no-update.")
    print(f"Building {PREFIX.name} with {conda or 'venv and pip'}. This takes a few minutes, once.")
    # The classic conda has no --yes for an environment file, but reads this variable.
    os.environ["CONDA_ALWAYS_YES"] = os.environ["MAMBA_ALWAYS_YES"] = "true"
    with keeping_the_old_environment():
        if conda and CONDA_HAS_TORCH:
            call(conda, "env", "create", "--quiet", "--prefix", PREFIX, "--file", "environment.yml")
            mark_current("course")
        elif conda:
            channel = ["--override-channels", "--channel", "conda-forge"]
            call(conda, "create", "--quiet", "--prefix", PREFIX, *channel, "python=3.12", "pip")
        else:
            call(sys.executable, "-m", "venv", PREFIX)
        install_extra("course")
        mark_current("base")


def undo_a_killed_build() -> None:
    if PREVIOUS.exists() and not (PREFIX / "base.stamp").exists():
        shutil.rmtree(PREFIX, ignore_errors=True)
        PREVIOUS.rename(PREFIX)


@contextlib.contextmanager
def keeping_the_old_environment() -> Iterator[None]:
    """Put it back if the block fails. An environment works only where it was built, so the new
    one cannot be made beside it."""
    undo_a_killed_build()
    if PREFIX.exists():
        shutil.rmtree(PREVIOUS, ignore_errors=True)
        PREFIX.rename(PREVIOUS)
    try:
        yield
    except BaseException:
        shutil.rmtree(PREFIX, ignore_errors=True)
        if PREVIOUS.exists():
            PREVIOUS.rename(PREFIX)
            advice = "To use it as it is, put --no-update before the command."
            print(f"The build failed, so the old environment is kept. {advice}", file=sys.stderr)
        raise
    shutil.rmtree(PREVIOUS, ignore_errors=True)


@contextlib.contextmanager
def compiling_rust() -> Iterator[None]:
    """Build examples/rust meanwhile. `audionnx fetch` waits for that, and reports any error."""
    if not (cargo := shutil.which("cargo")):
        yield
        return
    command = [cargo, "build", "--release", "--locked", "--bins", "--examples"]
    quiet = subprocess.DEVNULL
    build = subprocess.Popen(command, cwd=ROOT / "examples" / "rust", stdout=quiet, stderr=quiet)
    try:
        yield
    finally:
        build.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["lab", "test", "notebooks", "run"])
    parser.add_argument("--tensorflow", action="store_true", help="install it, for notebook 15")
    parser.add_argument("--no-conda", action="store_true", help="build with venv and pip")
    parser.add_argument("--no-update", action="store_true", help="install nothing, as when offline")
    words = sys.argv[1:]
    split = words.index("run") + 1 if "run" in words else len(words)
    options, rest = parser.parse_known_args(words[:split])
    rest += words[split:]
    if options.command == "run" and not rest:
        parser.error("run needs a command, such as: run audionnx fetch")
    with compiling_rust() if options.command == "test" else contextlib.nullcontext():
        prepare(options)
        run(options, rest)


def prepare(options: argparse.Namespace) -> None:
    if options.no_update:
        undo_a_killed_build()
        if not own_python():
            sys.exit(f"There is no {PREFIX.name} yet. Run this once without --no-update.")
        return
    if not is_current("base"):
        create_environment(use_conda=not options.no_conda)
    install_extra("course")
    if options.command in ("test", "notebooks"):
        install_extra("test")
    elif options.tensorflow:
        install_extra("tensorflow")


def run(options: argparse.Namespace, rest: list[str]) -> None:
    if options.command == "lab":
        signal.signal(signal.SIGINT, lambda *_: None)  # JupyterLab asks before it stops
        call("audionnx", "lab", *rest)
    elif options.command == "notebooks":
        call("python", "utils/execute_notebooks.py", *rest)
    elif options.command == "run":
        call(*rest, cwd=Path.cwd())
    else:
        for check in CHECKS[:-1]:
            call(*check.split())
        call(*CHECKS[-1].split(), *rest)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
