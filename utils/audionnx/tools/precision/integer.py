"""Dynamic int8 quantization for every node but some.

ONNX Runtime's quantizer gets each node as a model of its own, once. Any mixture of converted and
float32 nodes can then be put together in milliseconds, inside subgraphs too.

Without VNNI, an x86 CPU adds each pair of uint8 by int8 products in 16 bits, which saturates. So
weights are unsigned, or else have only 7 bits.
"""

import logging
import math
import tempfile
from collections.abc import Collection
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from audionnx.core.errors import InputError
from audionnx.core.nodes import attribute, operator, subgraphs
from audionnx.tools.precision.source import Source, set_nodes

logger = logging.getLogger(__name__)

# For each operator, the inputs that hold its weights.
WEIGHTS = {"MatMul": [1, 0], "Gemm": [1], "Conv": [1], "ConvTranspose": [1], "Gather": [0]}
WEIGHTS |= {"LSTM": [1, 2], "GRU": [1, 2], "RNN": [1, 2]}
SMALLEST_TABLE = 1024  # a Gather from fewer numbers is no embedding
BLOCK = 32
_INTEGER_PRODUCTS = """
    ConvInteger DynamicQuantizeLSTM DynamicQuantizeMatMul MatMulInteger MatMulIntegerToFloat QGemm
    QLinearConv QLinearMatMul
    """.split()


class Int8:
    """`candidates` are the nodes that have weights. Each output channel gets its own scale."""

    def __init__(self, source: Source, *, unsigned: bool) -> None:
        _refuse_signed_weights(source)
        self.source, self.unsigned = source, unsigned
        self.candidates = [name for name, node in source.nodes.items() if self.weights_of(node)]
        self.unconverted: dict[str, str] = {}
        self._tensors: dict[str, onnx.TensorProto] = {}
        self._versions: dict[tuple[str, bool], list[onnx.NodeProto]] = {}

    def weights_of(self, node: onnx.NodeProto) -> list[str]:
        source, least = self.source, SMALLEST_TABLE if node.op_type == "Gather" else 2
        return [
            name
            for name in (node.input[index] for index in WEIGHTS.get(operator(node), ()))
            if name in source.weights and source.is_float(name)
            if len(dims := source.weights[name].dims) > 1 and math.prod(dims) >= least
        ]

    def build(self, kept: Collection[str], packed: Collection[str] = ()) -> onnx.ModelProto:
        """Those of `kept` that are `packed` compute in float32, but store their weights in int8."""
        chosen = [name for name in self.candidates if name not in kept or name in packed]
        versions = {name: self._version(name, name not in kept) for name in chosen}

        def convert(graph: onnx.GraphProto, made: set[str]) -> None:
            nodes = []
            for node in graph.node:
                for _, body in subgraphs(node):
                    convert(body, set(made))
                for new in versions.get(node.name, [node]):
                    if made.isdisjoint(filter(None, new.output)):  # two nodes may share an input
                        made.update(new.output)
                        nodes.append(new)
            set_nodes(graph, nodes)

        model = self.source.rebuilt(lambda graph: convert(graph, set()), self._tensors.values())
        domains = {node.domain for nodes in versions.values() for node in nodes} - {"", "ai.onnx"}
        for domain in domains - {opset.domain for opset in model.opset_import}:
            model.opset_import.add(domain=domain, version=1)
        return model

    def _version(self, name: str, is_integer: bool) -> list[onnx.NodeProto]:
        if (name, is_integer) not in self._versions:
            node = self.source.nodes[name]
            nodes = self._quantized(node) if is_integer and self._has_kernel(node) else None
            self._versions[name, is_integer] = nodes or self._packed(node)
        return self._versions[name, is_integer]

    def _has_kernel(self, node: onnx.NodeProto) -> bool:
        """ConvInteger is slower than Conv when the channels are in groups."""
        if node.op_type == "Conv":
            is_stored = all(name in self.source.weights for name in node.input[1:] if name)
            return is_stored and attribute(node, "group", 1) == 1
        if node.op_type == "Gemm":
            plain = {"alpha": 1, "beta": 1, "transA": 0}
            return all(attribute(node, key, value) == value for key, value in plain.items())
        if node.op_type == "MatMul":
            weight = self.source.weights.get(node.input[1])
            return weight is not None and len(weight.dims) == 2
        return node.op_type == "Gather" or (
            node.op_type == "LSTM" and len(self.weights_of(node)) == 2
        )

    def _store(self, name: str, array: np.ndarray) -> str:
        self._tensors[name] = numpy_helper.from_array(array, name)
        return name

    def _packed(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """A scale for each block of weights, undone by nodes that a runtime folds as it loads.

        DequantizeLinear would run at every call, and has blocks only from opset 21.
        """
        nodes, copy = [], deepcopy(node)
        for name in self.weights_of(node):
            weight, new = self.source.array(name), f"{name}/unpacked"
            sizes = (size for size in range(BLOCK, weight.size) if weight.size % size == 0)
            blocks = weight.reshape(-1, next(sizes, weight.size))
            scale = _peaks(blocks) / 127
            steps = self._store(f"{name}/int8", np.round(blocks / scale).astype(np.int8))
            scales = self._store(f"{name}/scales", scale)
            shape = self._store(f"{name}/shape", np.array(weight.shape, np.int64))
            nodes += [
                helper.make_node("Cast", [steps], [f"{name}/steps"], to=onnx.TensorProto.FLOAT),
                helper.make_node("Mul", [f"{name}/steps", scales], [f"{name}/blocks"]),
                helper.make_node("Reshape", [f"{name}/blocks", shape], [new]),
            ]
            copy.input[:] = [new if given == name else given for given in copy.input]
        return [*nodes, copy]

    def _quantized(self, node: onnx.NodeProto) -> list[onnx.NodeProto] | None:
        source, alone = self.source, deepcopy(node)
        after: list[onnx.NodeProto] = []
        stored = {name: source.weights[name] for name in self.weights_of(node)}
        if node.op_type == "Conv":  # ConvInteger has one scale, so each channel's is taken out
            weight, result = source.array(node.input[1]), node.output[0]
            peaks, level = _peaks(weight), f"{node.input[1]}/level"
            stored = {level: numpy_helper.from_array(weight / peaks, level)}
            alone.input[1:], alone.output[0] = [level], f"{result}/level"
            steps = [("Mul", peaks)] + [("Add", source.array(b)) for b in node.input[2:] if b]
            for index, (kind, operand) in enumerate(steps, 1):
                column = self._store(f"{result}/{kind}_by", operand.reshape(peaks.shape[:-1]))
                last = after[-1].output[0] if after else alone.output[0]
                made = result if index == len(steps) else f"{result}/{kind}"
                after.append(helper.make_node(kind, [last, column], [made]))
        fed = [name for name in dict.fromkeys(alone.input) if name and name not in stored]
        graph = helper.make_graph(
            [alone],
            "alone",
            [helper.make_tensor_value_info(n, source.element(n) or 1, None) for n in fed],
            [helper.make_tensor_value_info(n, 1, None) for n in alone.output if n],
            list(stored.values()),
        )
        try:
            graph = _quantize(graph, self.unsigned or node.op_type in ("Conv", "Gather"))
        except Exception as error:  # its weights can still be stored in int8
            logger.debug("The quantizer passed over %s: %r", node.name, error)
            return None
        if any(new.op_type == node.op_type != "Gather" for new in graph.node):
            return None
        # One weight may be quantized in two ways, as an embedding and as a matrix.
        way = f"/{node.op_type}{attribute(node, 'transB', '')}"
        renamed = {tensor.name: tensor.name + way for tensor in graph.initializer}
        for tensor in graph.initializer:
            tensor.name = renamed[tensor.name]
            self._tensors[tensor.name] = tensor
        for new in graph.node:
            new.input[:] = [renamed.get(name, name) for name in new.input]
        return [*graph.node, *after]


def _refuse_signed_weights(source: Source) -> None:
    """In a model that is partly quantized already, they would saturate in the result too."""
    for name, node in source.nodes.items():
        if node.op_type in _INTEGER_PRODUCTS:
            stored = (source.array(given) for given in node.input if given in source.weights)
            if any(a.dtype == np.int8 and np.abs(a.astype(int)).max() > 64 for a in stored):
                raise InputError(
                    f"The node {source.names[name]!r} already has signed int8 weights, which "
                    "saturate on an x86 CPU without VNNI.",
                    advice="Start from the float32 model.",
                )


def _quantize(graph: onnx.GraphProto, unsigned: bool) -> onnx.GraphProto:
    from onnxruntime.quantization import QuantType, quant_utils, quantize_dynamic

    model = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 14)])
    quant_utils.add_pre_process_metadata(model)  # or it logs advice for every node
    with tempfile.TemporaryDirectory(prefix="audionnx-") as folder:
        path = Path(folder) / "int8.onnx"
        is_signed = not unsigned or graph.node[0].op_type == "LSTM"  # it has no other LSTM
        kind = QuantType.QInt8 if is_signed else QuantType.QUInt8
        quantize_dynamic(model, path, per_channel=True, reduce_range=not unsigned, weight_type=kind)
        graph = onnx.load(path).graph
    for tensor in graph.initializer:
        if unsigned and tensor.data_type == onnx.TensorProto.INT8:  # weights and zero points alike
            shifted = numpy_helper.to_array(tensor).astype(np.int16) + 128
            tensor.CopyFrom(numpy_helper.from_array(shifted.astype(np.uint8), tensor.name))
    return graph


def _peaks(weight: np.ndarray) -> np.ndarray:
    """The largest magnitude in each slice along the first axis."""
    peaks = np.abs(weight).max(axis=tuple(range(1, weight.ndim)), keepdims=True)
    return np.where(peaks > 1e-30, peaks, np.float32(1))
