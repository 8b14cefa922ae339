"""Run Silero VAD 3.1 in tract."""

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer

CHUNK = 1536  # 96 ms at 16 kHz


def prepare_silero_3(source, target):
    """Do this once. It writes a copy of the model that tract loads."""
    model = ir.load(source)
    if (names := [value.name for value in model.graph.inputs]) != ["input", "h0", "c0"]:
        raise ValueError(f"This is not Silero 3.1, whose inputs are input, h0 and c0: {names}.")
    model.graph.inputs[0].shape = ir.Shape([1, CHUNK])  # 1. Set the input shape.
    for node in model.graph.all_nodes():  # 2. Clear the shapes that were stored for any length.
        for value in node.outputs:
            value.shape = None
    onnxscript.optimizer.fold_constants(  # 3. Fold the If away.
        model,
        onnx_shape_inference=True,
        should_fold=lambda node: node.op_type == "ConstantOfShape" or None,  # the Pad needs this
    )
    ir.save(model, target)


def speech_probabilities(prepared, audio):
    """One probability for each chunk of `audio`: mono floats at 16 kHz, between -1 and 1."""
    import tract  # here, because prepare_silero_3 does not need it

    if audio.ndim != 1 or audio.dtype.kind != "f" or np.abs(audio).max(initial=0) > 32:
        raise ValueError("Give mono floats of shape (n,). Divide int16 values by 32768.")
    runnable = tract.onnx().load(prepared).into_model().into_runnable()
    padded = np.pad(np.float32(audio), (0, -len(audio) % CHUNK))  # zeros fill the last chunk
    h = c = np.zeros((2, 1, 64), np.float32)
    probabilities = []
    for chunk in padded.reshape(-1, 1, CHUNK):  # tract takes and gives its arrays by position
        classes, h, c = (output.to_numpy() for output in runnable.run([chunk, h, c]))
        probabilities.append(classes[0, 1, 0])  # [1, 2, 1]: no speech, then speech
    return np.array(probabilities)
