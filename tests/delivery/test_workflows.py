import shutil
import subprocess

from helpers import ROOT, unavailable


def test_workflows_pass_actionlint():
    program = shutil.which("actionlint") or unavailable("actionlint comes only with conda.")
    workflows = sorted(ROOT.glob(".github/workflows/*.yml"))
    done = subprocess.run([program, *workflows], cwd=ROOT, capture_output=True, text=True)
    assert workflows and done.returncode == 0, done.stdout


def test_ci_uses_the_readmes_test_command():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert "python utils/launch.py test" in readme
    for name in (".ci/run", ".github/workflows/test.yml"):
        assert "utils/launch.py test" in (ROOT / name).read_text(encoding="utf-8")
