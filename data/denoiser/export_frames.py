"""Export our denoiser with its Fourier transforms inside, for notebooks 24 and 25.

python data/denoiser/export_frames.py
"""

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from train import HERE, Denoiser


class FrameDenoiser(Denoiser):
    """512 samples in, and the windowed, cleaned frame out, ready for overlap-add at hop 256."""

    def forward(self, frame: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        window = torch.sin(torch.pi * torch.arange(512) / 512)
        spectrum = torch.view_as_real(torch.fft.rfft(frame * window))
        mask, next_state = super().forward(spectrum.square().sum(-1)[:, None], state)
        cleaned = torch.view_as_complex(spectrum * mask[:, 0, :, None])
        return torch.fft.irfft(cleaned) * window, next_state


def main() -> None:
    model = FrameDenoiser().eval()
    weights = np.load(HERE / "weights.npz")
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    example = (torch.ones(1, 512), torch.zeros(2, 1, 96))
    program = torch.onnx.export(
        model, example, input_names=["frame", "state"], output_names=["cleaned", "next_state"]
    )
    ClearMetadataAndDocStringPass()(program.model)  # the exporter records local paths
    ir.save(program.model, HERE / "frame_denoiser.onnx")


if __name__ == "__main__":
    main()
