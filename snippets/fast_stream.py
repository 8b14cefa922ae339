"""Stream with a folded graph and buffers that are bound once."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from onnxscript import optimizer


def folded_session(path, chunk, state, constants):
    """A session for these shapes and constants alone, and the outputs of one call."""
    model, constants, options = ir.load(path), constants or {}, ort.SessionOptions()
    names, options.intra_op_num_threads = [value.name for value in model.graph.outputs], 1
    wanted = ort.InferenceSession(path, options).run(names, chunk | state | constants)
    for value in [value for value in model.graph.inputs if not value.is_initializer()]:
        value.shape = ir.Shape((chunk | state | constants)[value.name].shape)
        if value.name in constants:
            model.graph.inputs.remove(value)
            value.const_value = ir.tensor(constants[value.name], name=value.name)
            model.graph.register_initializer(value)
    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=lambda node: True)
    optimizer.remove_unused_nodes(model)
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    for before, after in zip(wanted, session.run(names, chunk | state), strict=True):
        np.testing.assert_allclose(after, before, 1e-3, 1e-4, False, "Folding changed it.")
    return session, dict(zip(names, wanted, strict=True))


# %%
def fast_stream(path, chunk, state, wiring, constants=None):
    session, outputs = folded_session(path, chunk, state, constants)
    fed, *states = ({name: a.copy() for name, a in x.items()} for x in (chunk, state, state))
    results = {n: a for n, a in outputs.items() if n not in wiring.values()}
    turns = [(session.io_binding(), *states), (session.io_binding(), *states[::-1])]
    for binding, old, new in turns:  # the arrays must live as long as their bindings
        for name, array in (fed | old).items():
            binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
        for name, array in (results | {wiring[name]: new[name] for name in new}).items():
            binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(array))

    def step(feeds):
        for name, buffer in fed.items():
            if feeds[name].shape != buffer.shape:
                raise ValueError(f"{name} must have the shape {buffer.shape}.")
            buffer[...] = feeds[name]
        session.run_with_iobinding(turns[0][0])
        turns.reverse()
        return {name: array.copy() for name, array in results.items()}

    return step
