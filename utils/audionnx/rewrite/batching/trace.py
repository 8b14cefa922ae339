"""Give every number in a one-chunk model an id, and follow the ids through the moving operators.

A Reshape, Slice or Concat computes nothing, so running it on ids shows exactly where each number
goes. After that only the computing nodes are left, and "this slice of the state input is that
LSTM's last hidden state" is a comparison of two arrays.
"""

import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnx_shape_inference import infer_symbolic_shapes

from audionnx.errors import InputError
from audionnx.graph.edit import editable, forget_shapes, quiet_libraries
from audionnx.graph.facts import fix_inputs, fold
from audionnx.graph.signature import input_specs
from audionnx.graph.state import MOVES, data_inputs
from audionnx.rewrite.batching.lstm_cell import fuse_lstm_cells
from audionnx.rewrite.batching.store import ZERO
from audionnx.rewrite.conv_to_gemm import conv_to_gemm

OPSET = 18
MAX_NUMBERS = 50_000_000


def in_the_way(node: ir.Node, reason: str) -> InputError:
    name = node.name or node.outputs[0].name
    return InputError(f"Cannot batch past the {node.op_type} node {name!r}: {reason}.")


def prepare(model: onnx.ModelProto, *, gemm: bool, fuse_cells: bool) -> ir.Model:
    """A folded copy at one opset, in which every value has a static shape."""
    for spec in input_specs(model).values():
        if spec.shape is None or not all(isinstance(size, int) for size in spec.shape):
            raise InputError(
                f"Input {spec.name!r} is {spec}, but batching needs one fixed chunk. "
                "Give it a shape with fix_inputs first.",
                spec.name,
            )
    model = fix_inputs(model)
    for node in editable(model).graph:
        if node.domain or node.op_type in ("If", "Loop", "Scan"):
            advice = "bind the input that decides it with fix_inputs, or try rewrite"
            raise in_the_way(node, "it is not a standard operator" if node.domain else advice)
        if node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial"):
            raise in_the_way(node, "it draws new numbers for each chunk. Make its noise an input")
    if any(opset.version < OPSET for opset in model.opset_import if not opset.domain):
        try:
            model = onnx.version_converter.convert_version(model, OPSET)
        except RuntimeError as error:
            raise InputError(f"Cannot bring the model to opset {OPSET}: {error}") from error
    edited = _with_static_shapes(editable(model))
    if fuse_cells:
        fuse_lstm_cells(edited.graph)
    if gemm:
        conv_to_gemm.apply_to_model(edited)
    RemoveUnusedNodesPass()(edited)
    return _with_static_shapes(edited)


def _with_static_shapes(model: ir.Model) -> ir.Model:
    def first_open() -> ir.Node | None:
        used = ((n, v) for n in model.graph for v in n.outputs if v.uses() or v.is_graph_output())
        return next((n for n, v in used if v.shape is None or v.shape.is_dynamic()), None)

    forget_shapes(model)
    fold(model, everything=True)
    if _fold_splits(model):
        fold(model, everything=True)
    if first_open():
        with quiet_libraries():
            infer_symbolic_shapes(model, warn_on_missing=False)
        fold(model, everything=True)
    if node := first_open():
        raise in_the_way(node, "the size of its result is not the same for every chunk")
    return model


def _fold_splits(model: ir.Model) -> bool:
    """onnxscript leaves a Split of constants, such as attention's packed weights."""
    folded = False
    for node in [node for node in model.graph if node.op_type == "Split"]:
        given = {str(v.name): v.const_value for v in node.inputs if v is not None}
        feeds = {name: tensor.numpy() for name, tensor in given.items() if tensor is not None}
        if len(feeds) == len(given) and not any(v.is_graph_output() for v in node.outputs):
            parts = ReferenceEvaluator(ir.to_proto(node), opsets=model.opset_imports).run(
                None, feeds
            )
            for old, part in zip(node.outputs, parts, strict=True):
                constant = ir.node("Constant", [], {"value": ir.tensor(np.array(part, order="C"))})
                model.graph.insert_before(node, constant)
                old.replace_all_uses_with(constant.outputs[0])
            model.graph.remove(node, safe=True)
            folded = True
    return folded


class Trace:
    """`ids[value]` has the value's shape. `computing` lists the nodes that make new numbers."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.count = ZERO + 1
        self.ids: dict[ir.Value, np.ndarray] = {}
        self.computing: list[ir.Node] = []
        for value in model.graph.inputs:
            self._number(value)
        for node in model.graph:
            if not self._follow(node):
                self.computing.append(node)
                for value in node.outputs:
                    if value.shape is not None and value.shape.is_static():
                        self._number(value)

    def varying(self, node: ir.Node) -> list[ir.Value]:
        """The inputs of a node that change from chunk to chunk."""
        return [value for value in node.inputs if value is not None and value in self.ids]

    def _number(self, value: ir.Value) -> None:
        assert value.shape is not None
        size = math.prod(value.shape.numpy())
        if not size or self.count + size > MAX_NUMBERS:
            raise InputError(
                f"Cannot batch {value.name!r} of shape {value.shape}: a chunk must have no empty "
                f"tensor, and at most {MAX_NUMBERS:,} numbers in all. Use smaller chunks."
            )
        self.ids[value] = np.arange(self.count, self.count + size).reshape(value.shape.numpy())
        self.count += size

    def _follow(self, node: ir.Node) -> bool:
        """Run a moving node on ids. False if the node computes."""
        first, result = node.inputs[0] if node.inputs else None, node.outputs[0]
        reduces_nothing = node.op_type in ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
        if reduces_nothing and first in self.ids and result.shape is not None:
            if self.ids[first].size != math.prod(result.shape.numpy()):
                return False
            self.ids[result] = self.ids[first].reshape(result.shape.numpy())
            return True
        if node.op_type not in MOVES or node.attributes.get_string("reduction", "none") != "none":
            return False
        if node.attributes.get_string("mode", "constant") != "constant":
            return False  # a reflection would have to be gathered one number at a time
        data, feeds = data_inputs(node), {}
        for slot, value in enumerate(node.inputs):
            if value is None:
                continue
            is_data = value in data or (node.op_type == "Pad" and slot == 2)
            if value.const_value is None:
                if value not in data or value not in self.ids:
                    return False
                feeds[str(value.name)] = self.ids[value]
            elif not is_data:
                feeds[str(value.name)] = value.const_value.numpy()
            elif value.const_value.numpy().any():
                return False
            else:
                feeds[str(value.name)] = np.full(value.const_value.shape.numpy(), ZERO)
        evaluator = ReferenceEvaluator(ir.to_proto(node), opsets=self.model.opset_imports)
        self.ids.update(zip(node.outputs, map(np.asarray, evaluator.run(None, feeds)), strict=True))
        return True
