"""Make the capstone's files: our frame denoiser with three faults, and PyTorch's output to match.

python data/denoiser/make_broken.py
"""

import numpy as np
import onnx
import soundfile
import torch
from export_frames import FrameDenoiser
from train import HERE


def broken_model() -> onnx.ModelProto:
    model = onnx.load(HERE / "frame_denoiser.onnx")
    for value in [*model.graph.input, *model.graph.output]:
        for size in value.type.tensor_type.shape.dim:
            size.Clear()
    # As if the file had once been made for a batch of eight.
    model.graph.ClearField("value_info")
    windowed = next(node.output[0] for node in model.graph.node if "frame" in node.input)
    record = onnx.helper.make_tensor_value_info(windowed, onnx.TensorProto.FLOAT, [8, 512])
    model.graph.value_info.append(record)
    model.ir_version = 20
    return model


@torch.no_grad()
def denoised_by_pytorch(noisy: np.ndarray) -> np.ndarray:
    model = FrameDenoiser().eval()
    weights = np.load(HERE / "weights.npz")
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    padded, state = torch.from_numpy(np.pad(noisy, (256, 0))), torch.zeros(2, 1, 96)
    total = np.zeros(len(padded), np.float32)
    for start in range(0, len(noisy), 256):
        cleaned, state = model(padded[None, start : start + 512], state)
        total[start : start + 512] += cleaned[0].numpy()
    return total[: len(noisy)]


def main() -> None:
    onnx.save(broken_model(), HERE / "broken_denoiser.onnx")
    speech = soundfile.read(HERE.parent / "speech.flac")[0][16_000 : 16_000 + 200 * 256]
    noisy = np.float32(speech + np.random.default_rng(0).normal(0, 0.02, len(speech)))
    np.savez(HERE / "capstone.npz", noisy=noisy, expected=denoised_by_pytorch(noisy))


if __name__ == "__main__":
    main()
