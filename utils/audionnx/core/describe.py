"""A summary of a model that counts inside subgraphs too. See notebook 02."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import onnx

from audionnx.core.model import ModelLike, as_model, external_location, is_external, load_model
from audionnx.core.nodes import all_nodes, all_tensors, bodies, operator
from audionnx.core.report import Block, Field, Report, Table, shape_text
from audionnx.core.signature import TensorSpec, input_specs, output_specs


@dataclass(frozen=True)
class Description(Report):
    """`operators` and `nodes` count every subgraph; `weights` counts every stored number."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    producer: str
    ir_version: int
    opsets: dict[str, int]
    operators: dict[str, int]
    nodes: int
    top_level_nodes: int
    nesting: int
    weights: int
    external_files: list[str]

    def blocks(self) -> Iterator[Block]:
        ends = [("input", s) for s in self.inputs] + [("output", s) for s in self.outputs]
        yield Table(
            ["role", "name", "dtype", "shape"],
            [(role, s.name, s.dtype or "non-tensor", shape_text(s.shape)) for role, s in ends],
        )
        opsets = ", ".join(f"{domain} {version}" for domain, version in self.opsets.items())
        yield Field("Format", f"IR {self.ir_version}, opset {opsets}, made by {self.producer}")
        inside = f" ({self.top_level_nodes:,} at the top level; subgraphs {self.nesting} deep)"
        yield Field("Nodes", f"{self.nodes:,}{inside if self.nesting else ''}")
        place = ", ".join(self.external_files) or "the model file"
        yield Field("Weights", f"{self.weights:,} numbers, in {place}")
        yield Field("Operators", ", ".join(f"{op} {n}" for op, n in self.operators.items()))


def describe(model: ModelLike) -> Description:
    """A model's inputs, outputs, operators and opsets. See notebook 02.

    Args:
        model: A path or an `onnx.ModelProto`. External weights are listed, but not read.

    Example:
        >>> import audionnx as ax
        >>> model = ax.parse_model("g (float[N] x) => (float[N] y) { [minus] y = Neg(x) }")
        >>> ax.describe(model).operators
        {'Neg': 1}
    """
    if not isinstance(model, onnx.ModelProto):
        is_path = isinstance(model, str) or hasattr(model, "__fspath__")
        model = load_model(model, external_data=False) if is_path else as_model(model)
    operators = Counter(map(operator, all_nodes(model)))
    tensors = list(all_tensors(model))
    return Description(
        inputs=list(input_specs(model).values()),
        outputs=list(output_specs(model).values()),
        producer=f"{model.producer_name} {model.producer_version}".strip() or "an unnamed tool",
        ir_version=model.ir_version,
        opsets={opset.domain or "ai.onnx": opset.version for opset in model.opset_import},
        operators=dict(operators.most_common()),
        nodes=operators.total(),
        top_level_nodes=len(model.graph.node),
        nesting=max(depth for _, depth in bodies(model)),
        weights=sum(math.prod(tensor.dims) for tensor in tensors),
        external_files=sorted({external_location(t) for t in tensors if is_external(t)}),
    )
