"""Put Whisper's log-mel feature extractor inside a model."""

import numpy as np
import onnx
from torchaudio.functional import melscale_fbanks

LOG_MEL = """<opset_import: ["": 11]> log_mel (float[1, samples] audio) => (float[1, ?, frames] mel)
<int64[3] row = {1, 1, -1}, int64[6] edges = {0, 0, 200, 0, 0, 40}, float floor = {1e-10},
 float ln_10 = {2.302585093}, float four = {4}, float eight = {8}> {
    signal = Reshape(audio, row)                      # 1. Frames
    mirrored = Pad <mode = "reflect"> (signal, edges) #    40, not 200, drops the last frame
    parts = Conv <strides = [160], kernel_shape = [400]> (mirrored, waves)  # 2. Spectrum
    squares = Mul(parts, parts)
    energies = MatMul(filters, squares)               # 3. Mel filters
    floored = Max(energies, floor)                    # 4. Logarithm
    ln = Log(floored)
    logs = Div(ln, ln_10)
    peak = ReduceMax(logs)                            # 5. Scale
    lowest = Sub(peak, eight)
    clamped = Max(logs, lowest)
    raised = Add(clamped, four)
    mel = Div(raised, four)
}"""


def with_whisper_features(model, input_name, n_mels=80):
    """A copy of `model` that takes `audio` [1, samples], at 16 kHz and between -1 and 1.
    Whisper's own encoder needs the audio padded with zeros to 480000 samples."""
    front = onnx.parser.parse_model(LOG_MEL)
    matrix = np.fft.rfft(np.diag(np.hanning(401)[:400])).T  # complex: [201, 400]
    waves = np.vstack([matrix.real, matrix.imag])[:, None]
    filters = melscale_fbanks(201, 0, 8000, n_mels, 16_000, "slaney", "slaney").numpy().T
    for name, weight in {"waves": waves, "filters": np.hstack([filters, filters])}.items():
        front.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(weight), name))
    front = onnx.compose.add_prefix(front, "log_mel/", rename_inputs=False)
    front.ir_version = model.ir_version  # merging needs the same versions in both
    front.ClearField("opset_import")
    front.opset_import.extend(model.opset_import)
    return onnx.compose.merge_models(front, model, [("log_mel/mel", input_name)])
