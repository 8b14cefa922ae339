"""What the tests of `diagnose` share."""

import audionnx as ax
from audionnx.core.releases import install_release
from audionnx.tools.explain import known_errors
from helpers import ROOT, unavailable

CASES = ROOT / "tests" / "tools" / "diagnose" / "cases"


def release(runtime):
    """`runtime`, once it is installed."""
    if "==" in runtime:
        try:
            install_release(runtime)
        except ax.DownloadError as error:
            unavailable(str(error))
    return runtime


def assert_indexed(found):
    """Any entry of the error table that has this error's text also has its kind."""
    for error in known_errors():
        if error.kinds and error.says[0] in found.message:
            assert found.kind in error.kinds, error.says[0]
