"""Move between a caller's ModelProto and an onnx-ir copy that is safe to edit."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir

from audionnx.graph.load import ModelLike, as_model


def editable(model: ModelLike) -> ir.Model:
    """A private copy. onnx-ir tensors write through to their proto, so that is copied first."""
    copy = onnx.ModelProto()
    copy.CopyFrom(as_model(model))
    with quiet_libraries():
        return ir.from_proto(copy)


def forget_shapes(model: ir.Model) -> None:
    """Drop the recorded shapes of computed values. They go stale, and tract enforces them."""
    for graph in model.graphs():
        for node in graph:
            for value in node.outputs:
                value.shape = None


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide the warnings that the graph libraries log for each node that they pass over."""
    loggers = map(logging.getLogger, ("onnxscript", "onnx_ir", "onnx_shape_inference"))
    levels = {logger: logger.level for logger in loggers}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
