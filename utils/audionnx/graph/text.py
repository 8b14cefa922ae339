"""Small models written in ONNX's text syntax, for examples and experiments."""

import onnx


def parse_model(graph_text: str, opset: int = 17) -> onnx.ModelProto:
    """A small model from ONNX's text syntax, for examples and experiments.

    Args:
        graph_text: The graph: its name, inputs, outputs and nodes.
        opset: The version of the standard operators.

    Example:
        >>> import audionnx as ax
        >>> ax.describe(ax.parse_model("g (float[N] x) => (float[N] y) { y = Neg(x) }")).nodes
        1
    """
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]>\n{graph_text}')


parse = parse_model
