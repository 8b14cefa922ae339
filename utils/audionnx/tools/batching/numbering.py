"""Give every number in a one-chunk model an id, and follow the ids through the moving operators.

A Reshape, Slice or Concat computes nothing, so running it on ids shows exactly where each number
goes. After that only the computing nodes are left, and "this slice of the state input is that
LSTM's last hidden state" is a comparison of two arrays.
"""

import math

import numpy as np
import onnx
import onnx_ir as ir

from audionnx.core.errors import InputError
from audionnx.core.model import editable
from audionnx.core.nodes import MOVES, RANDOM, attribute, constant, data_inputs, is_used, node_name
from audionnx.core.signature import input_specs
from audionnx.graph.edit import forget_shapes, remove_unused
from audionnx.graph.facts import fix_inputs
from audionnx.graph.fold import evaluated, fold
from audionnx.tools.batching.fusions import convs_to_gemms, fuse_lstm_cells
from audionnx.tools.batching.store import ZERO

OPSET = 18
MAX_NUMBERS = 50_000_000


def in_the_way(node: ir.Node, reason: str) -> InputError:
    return InputError(f"Cannot batch past the {node.op_type} node {node_name(node)!r}: {reason}.")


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
        if node.op_type in RANDOM or node.op_type == "Dropout":
            raise in_the_way(node, "it draws new numbers for each chunk. Make its noise an input")
        if node.op_type == "BatchNormalization" and (
            attribute(node, "training_mode") or any(node.outputs[1:])
        ):
            raise in_the_way(node, "it is in training mode. Export the model after eval()")
    if any(opset.version < OPSET for opset in model.opset_import if not opset.domain):
        try:
            model = onnx.version_converter.convert_version(model, OPSET)
        except RuntimeError as error:
            raise InputError(f"Cannot bring the model to opset {OPSET}: {error}") from error
    edited = editable(model)
    for node in edited.graph:  # from opset 18 it must say so, and the converter forgets
        if node.op_type == "Split" and not any(node.inputs[1:]):
            node.attributes.add(ir.AttrInt64("num_outputs", len(node.outputs)))
    edited = _with_static_shapes(edited)
    if fuse_cells:
        fuse_lstm_cells(edited.graph)
    if gemm:
        convs_to_gemms(edited.graph)
    remove_unused(edited.graph)
    return _with_static_shapes(edited)


def _with_static_shapes(model: ir.Model) -> ir.Model:
    forget_shapes(model)
    fold(model, everything=True)
    for node in model.graph:
        if any(is_used(v) and (v.shape is None or v.shape.is_dynamic()) for v in node.outputs):
            raise in_the_way(node, "the size of its result is not the same for every chunk")
    return model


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
                if not self.varying(node):
                    raise in_the_way(node, "it reads nothing that is fed, and cannot be folded")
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
        data, arrays = data_inputs(node), list[np.ndarray | None]()
        for slot, value in enumerate(node.inputs):
            is_data = value in data or (node.op_type == "Pad" and slot == 2)
            stored = constant(value)
            if value is None or (stored is not None and not is_data):
                arrays.append(stored)
            elif stored is not None and not stored.any():
                arrays.append(np.full(stored.shape, ZERO))
            elif value in data and value in self.ids:
                arrays.append(self.ids[value])
            else:
                return False
        moved = evaluated(node, arrays, self.model.opset_imports[""])
        for value, ids in zip(node.outputs, moved, strict=True):
            if ids.size or value.dtype is None:
                self.ids[value] = ids
            else:  # an empty tensor is the same for every chunk
                value.const_value = ir.tensor(np.zeros(ids.shape, value.dtype.numpy()))
        return True
