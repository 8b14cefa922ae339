"""Optional packages are imported on first use, with the install command if they are absent."""

import importlib
from types import ModuleType

from audionnx.errors import MissingExtraError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, which the package extra called `extra` installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name or module} is not installed. In a clone of audionnx, run: "
            f'pip install ".[{extra}]"'
        ) from error
