"""ESLint, tsc on the JSDoc types, and Prettier, over the project's JavaScript."""

import shutil
import subprocess

from helpers import ROOT, unavailable

TOOLS = ROOT / "utils" / "javascript"


def npm(*words):
    program = shutil.which("npm") or unavailable("Node.js and npm are not installed.")
    return subprocess.run([program, *words], cwd=TOOLS, capture_output=True, text=True)


def test_lint_types_and_format():
    if npm("ls").returncode and (done := npm("ci", "--ignore-scripts", "--no-audit")).returncode:
        unavailable(f"npm could not install the checkers. {done.stderr}")
    done = npm("run", "check")
    assert done.returncode == 0, done.stdout + done.stderr


def test_lock_files_name_no_registry():
    for folder in (TOOLS, ROOT / "examples" / "node"):
        assert '"resolved"' not in (folder / "package-lock.json").read_text(encoding="utf-8")
