"""Set the shapes and values of a model's inputs, and fold the constants."""

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer


def fix_and_fold(source, target, shapes, values):
    """Write a copy of a model with these input shapes, and these inputs made constant."""
    model = ir.load(source)
    names = [value.name for value in model.graph.inputs]
    if unknown := [name for name in (*shapes, *values) if name not in names]:
        raise ValueError(f"The model has no input called {unknown}. It has {names}.")
    onnxscript.optimizer.inline(model)
    for value in list(model.graph.inputs):
        if value.name in shapes:
            if value.shape is not None and len(value.shape) != len(shapes[value.name]):
                raise ValueError(f"Give a size for each axis of {value.name}: {value.shape}.")
            value.shape = ir.Shape(shapes[value.name])
        if value.name in values:
            model.graph.inputs.remove(value)
            array = np.asarray(values[value.name], value.dtype.numpy())
            value.const_value = ir.tensor(array, name=value.name)
            model.graph.register_initializer(value)
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None  # out of date now, and tract would enforce them
    onnxscript.optimizer.fold_constants(  # not optimize(), which deletes tiny constants
        model,
        onnx_shape_inference=True,
        should_fold=lambda node: True if node.op_type == "ConstantOfShape" else None,
    )
    onnxscript.optimizer.remove_unused_nodes(model)
    ir.save(model, target)
