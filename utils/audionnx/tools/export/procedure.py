"""The public `export`. PyTorch is imported only when it is called."""

from typing import Any

from audionnx.core.errors import InputError, require
from audionnx.tools.export.result import Exported


def export(module: Any, examples: list[tuple[Any, ...]], *, timeout: float = 600.0) -> Exported:
    """Export a PyTorch module to one ONNX file, and check it against PyTorch. See notebook 03.

    It tries both exporters, with patches where they need them, and keeps the first file that is
    right. The file's inputs are the arguments and then the state, which starts as zeros. Its
    outputs are the module's tensors and then the state. The module is left as it was.

    Args:
        module: A `torch.nn.Module` on the CPU. It is exported as in `eval()` mode.
        examples: A list of argument tuples. The axes on which they differ become dynamic.
        timeout: Seconds allowed for PyTorch's own runs, and for each way of exporting.

    Example:
        >>> import torch
        >>> import audionnx as ax
        >>> examples = [(torch.randn(1, 2, 20),), (torch.randn(1, 2, 31),)]
        >>> ax.export(torch.nn.Conv1d(2, 4, 3), examples).verified
        True
    """
    for package in ("torch", "cloudpickle"):
        require(package, "export")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise InputError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    from audionnx.tools.export.search import best_file
    from audionnx.tools.export.subject import Subject

    return best_file(Subject(module, examples), timeout)
