"""The errors that audionnx raises. Each message names the cause and the next step."""

import contextlib
import importlib
import logging
from collections.abc import Iterator
from types import ModuleType
from typing import Literal

Stage = Literal["load", "optimise", "run"]
FailureKind = Literal["error", "crash", "timeout", "missing"]


@contextlib.contextmanager
def logged(consequence: str, *kinds: type[Exception]) -> Iterator[None]:
    """Carry on past these errors, and leave a line in the `audionnx` log at DEBUG level."""
    try:
        yield
    except kinds as error:
        logging.getLogger("audionnx").debug("%s: %r", consequence, error)


class AudionnxError(Exception):
    """Base class of every error below."""


class AudioError(AudionnxError, ValueError):
    """A file or an array is not usable audio."""


class ModelFileError(AudionnxError, ValueError):
    """A file is not a usable ONNX model. `tensor` names the weight at fault, if there is one."""

    def __init__(self, message: str, tensor: str | None = None, *, advice: str = "") -> None:
        super().__init__(f"{message} {advice}".strip())
        self.problem, self.advice, self.tensor = message, advice, tensor


class InputError(AudionnxError, ValueError):
    """A feed, a fact or an argument does not suit the model. `name` is the input at fault."""

    def __init__(self, message: str, name: str | None = None, *, advice: str = "") -> None:
        super().__init__(f"{message} {advice}".strip())
        self.problem, self.advice, self.name = message, advice, name


class ShapeError(InputError):
    """A feed has another rank or size than the model declares."""


class DownloadError(AudionnxError, OSError):
    """A file in the manifest could not be had, or is not the file that the manifest names."""


class MissingExtraError(AudionnxError, ImportError):
    """An optional package is not installed."""


class RuntimeFailure(AudionnxError, RuntimeError):
    """A runtime refused a model, crashed or hung. `message` is the runtime's own text."""

    def __init__(
        self, runtime: str, stage: Stage, message: str, kind: FailureKind = "error"
    ) -> None:
        super().__init__(runtime, stage, message, kind)
        self.runtime, self.stage, self.message, self.kind = runtime, stage, message, kind

    def __str__(self) -> str:
        return f"{self.runtime} could not {self.stage} the model: {self.message}"


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, which the package extra called `extra` installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name or module} is not installed. In a clone of audionnx, run: "
            f'pip install ".[{extra}]"'
        ) from error
