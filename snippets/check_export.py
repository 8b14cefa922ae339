"""Check an exported file against its PyTorch module, at many lengths and levels."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
import numpy as np
import onnxruntime as ort
import torch


def check_export(module, path, make_inputs, length, hop=1, min_snr=70):
    """The worst SNR in dB of the file against `module`. It raises if the file is wrong.

    `make_inputs(n)` gives the module's arguments for a length of n: a tuple of tensors.
    `hop` is the module's total stride. Pass any state as arguments: hidden state is not reset.
    """
    session, worst = ort.InferenceSession(path), np.inf
    names = [given.name for given in session.get_inputs()]
    whole_hops = -(-length // hop) * hop  # the next length that leaves no remainder
    lengths = [*range(length, length + 16), whole_hops, whole_hops + hop, 5 * length + 1]
    for n, gain in [*((n, 1) for n in lengths), (length, 0), (length, 10)]:  # 0 is silence
        inputs = [x * gain if x.is_floating_point() else x for x in make_inputs(n)]
        got = session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})
        with torch.no_grad():
            wanted = module.eval()(*inputs)
        wanted = list(wanted.values()) if isinstance(wanted, dict) else wanted
        for ours, theirs in zip(got, [wanted] if torch.is_tensor(wanted) else wanted, strict=True):
            theirs, where = theirs.double().numpy(), f"At length {n} and gain {gain}"
            if ours.shape != theirs.shape or not ours.size:
                raise ValueError(
                    f"{where}, the shape is {ours.shape}. PyTorch gives {theirs.shape}."
                )
            error = np.sum((ours - theirs) ** 2)
            snr = np.inf if error == 0 else 10 * np.log10(np.sum(theirs**2) / error + 1e-30)
            if not snr >= min_snr:  # written so that NaN fails too
                raise ValueError(f"{where}, the SNR is only {snr:.0f} dB.")
            worst = min(worst, snr)
    return worst
