"""Export each module of export_zoo.py and export_siblings.py, and check the result afresh.

    python benchmarks/export.py [NAME ...]

A file is right if ONNX Runtime gives PyTorch's shapes and over 70 dB at lengths that `ax.export`
was not given. It exits with 1 if a wrong file is called verified.
"""

import sys
import time
from typing import Any

import export_siblings  # noqa: F401  (it adds its modules to CASES)
import numpy as np
import torch
from export_zoo import CASES, LENGTHS

import audionnx as ax


def worst_snr(result: Any, name: str) -> float:
    module, make_inputs = CASES[name]()
    example, others = LENGTHS[name]
    names = [value.name for value in result.model.graph.input]
    state = {
        value.name: np.zeros(
            [size.dim_value for size in value.type.tensor_type.shape.dim],
            np.float32 if value.type.tensor_type.elem_type == 1 else np.int64,
        )
        for value in result.model.graph.input
        if value.name in result.state
    }
    scores = []
    with ax.Session(result.model) as session, torch.no_grad():
        for length in (*others, *range(2 * example, 2 * example + 17)):
            inputs = make_inputs(length)
            wanted = module.eval()(*inputs)
            got = session.run(dict(zip(names, (x.numpy() for x in inputs), strict=False)) | state)
            state = {name: got[following] for name, following in result.state.items()}
            wanted = wanted if isinstance(wanted, tuple) else (wanted,)
            for ours, theirs in zip(got.values(), wanted, strict=False):
                scores.append(
                    ax.snr(theirs.numpy(), ours) if ours.shape == theirs.shape else -np.inf
                )
    return min(scores)


def main() -> int:
    names, right, wrong = sys.argv[1:] or list(CASES), 0, 0
    for name in names:
        module, make_inputs = CASES[name]()
        example, others = LENGTHS[name]
        start = time.perf_counter()
        result = ax.export(module, [make_inputs(example), make_inputs(others[1])], timeout=120)
        line = f"{name:26} {time.perf_counter() - start:4.0f} s  "
        if result.verified:
            score = worst_snr(result, name)
            right, wrong = right + (score > 70), wrong + (not score > 70)
            print(f"{line}verified, {score:.0f} dB, after {list(result.tried)}", flush=True)
        else:
            print(f"{line}not verified\n{result}", flush=True)
    print(f"torch {torch.__version__}: {right} of {len(names)} verified and right, {wrong} wrong")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
