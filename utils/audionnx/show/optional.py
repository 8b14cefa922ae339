"""Let a notebook do without what this machine lacks: a download, a runtime or an old release."""

import os

from audionnx.core.assets import model_path
from audionnx.core.errors import DownloadError, MissingExtraError, RuntimeFailure, require
from audionnx.core.releases import install_release
from audionnx.core.runtimes import RELEASE, RUNTIMES, WEB
from audionnx.tools.ports.examples import install_node_port

SKIPPED = "Part of this cell is skipped:"


def available(*names: str) -> bool:
    """Whether these files and runtimes can be had. If not, print how to get the first.

    Code under `if show.available(...)` is skipped, and Run All carries on. Where
    `AUDIONNX_REQUIRE_ALL` is set, the error is raised instead.

    Args:
        names: Files as for `model_path`, runtimes such as `"tract"`, or releases such as
            `"onnxruntime==1.18.0"`.

    Example:
        >>> from audionnx import show
        >>> show.available("silero_vad", "onnxruntime")
        True
    """
    try:
        for name in names:
            if name in RUNTIMES:
                require(name, name)
            elif name == WEB:
                install_node_port()
            elif RELEASE.fullmatch(name):
                install_release(name)
            else:
                model_path(name)
    except (DownloadError, MissingExtraError) as error:
        skip(error)
        return False
    return True


def runtimes() -> list[str]:
    """The runtimes that are installed, ONNX Runtime first. It prints a line for each that is not.

    Example:
        >>> from audionnx import show
        >>> show.runtimes()
        ['onnxruntime', 'tract', 'openvino']
    """
    return [name for name in RUNTIMES if available(name)]


def is_not_installed(error: Exception) -> bool:
    """Whether a runtime was absent, in this process or in a child."""
    in_child = isinstance(error, RuntimeFailure) and error.kind == "missing"
    return in_child or isinstance(error, MissingExtraError)


def skip(error: Exception) -> None:
    if os.environ.get("AUDIONNX_REQUIRE_ALL"):
        raise error
    print(SKIPPED, error.message if isinstance(error, RuntimeFailure) else error)
