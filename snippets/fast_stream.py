"""Stream with a folded graph and buffers that are bound once."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from onnxscript import optimizer


def folded_session(path, feeds, constants):
    """A session for these shapes and constants alone, and the outputs of one call."""
    model, options = ir.load(path), ort.SessionOptions()
    options.intra_op_num_threads = 1
    names = [value.name for value in model.graph.outputs]
    wanted = ort.InferenceSession(path, options).run(names, feeds | constants)
    # Set each input's shape, and store the constants in the model.
    for value in [value for value in model.graph.inputs if not value.is_initializer()]:
        value.shape = ir.Shape((feeds | constants)[value.name].shape)
        if value.name in constants:
            model.graph.inputs.remove(value)
            value.const_value = ir.tensor(constants[value.name], name=value.name)
            model.graph.register_initializer(value)
    # Clear the shape annotations, which may be outdated, and fold.
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=lambda node: True)
    optimizer.remove_unused_nodes(model)
    # Check that the outputs are still the same.
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    for before, after in zip(wanted, session.run(names, feeds), strict=True):
        np.testing.assert_allclose(after, before, 1e-3, 1e-4, False, "Folding changed it.")
    return session, dict(zip(names, wanted, strict=True))


# %%
def fast_stream(path, chunk, state, state_map, constants=None):
    """`chunk` (one call's inputs), the first `state` and `constants` are each {name: array}.
    `state_map` is {state input: the output that becomes it on the next call}."""
    session, outputs = folded_session(path, chunk | state, constants or {})
    inputs = {name: array.copy() for name, array in chunk.items()}
    results = {name: array for name, array in outputs.items() if name not in state_map.values()}
    # Two copies of the state: each call reads one and writes the other.
    first, second = ({name: array.copy() for name, array in state.items()} for _ in range(2))
    turns = [(session.io_binding(), first, second), (session.io_binding(), second, first)]
    for binding, old, new in turns:  # the arrays must live as long as their bindings
        for name, array in (inputs | old).items():
            binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
        for name, array in (results | {state_map[name]: new[name] for name in new}).items():
            binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(array))

    def step(feeds):
        for name, buffer in inputs.items():
            if feeds[name].shape != buffer.shape:
                raise ValueError(f"{name} must have the shape {buffer.shape}.")
            buffer[...] = feeds[name]
        session.run_with_iobinding(turns[0][0])
        turns.reverse()
        return {name: array.copy() for name, array in results.items()}

    return step
