"""How long `diagnose` takes to trace Piper's /Reshape_1 error, against a plain load and run.

python benchmarks/diagnose_piper.py
"""

import contextlib

import numpy as np
import onnxruntime as ort
from paired import best_seconds

import audionnx as ax

TARGET = 8.0
ROUNDS = 5


def main() -> None:
    path = ax.model_path("en_US-ljspeech-medium")
    ids = np.array([[1, *[14, 0, 26, 0, 27, 0] * 20]])
    good = {"input": ids, "input_lengths": np.array([ids.size])}
    good["scales"] = np.array([0.667, 1, 0.333], np.float32)
    bad = good | {"scales": np.array([0.667, np.nan, 0.333], np.float32)}
    ort.set_default_logger_severity(4)

    def plain(feeds: dict[str, np.ndarray]) -> None:
        ort.InferenceSession(path).run(None, feeds)

    def plain_failure() -> None:
        with contextlib.suppress(Exception):
            plain(bad)

    def diagnose() -> None:
        found = ax.diagnose(path, bad)
        assert (found.failing_node, found.origin) == ("/Reshape_1", "scales"), found

    contenders = {"load and run": lambda: plain(good), "load and fail": plain_failure}
    seconds = best_seconds(contenders | {"diagnose": diagnose}, ROUNDS)
    print(f"diagnose: {seconds['diagnose']:.2f} s, origin 'scales'")
    for name in contenders:
        ratio = seconds["diagnose"] / seconds[name]
        print(f"{name}: {seconds[name]:.2f} s, ratio {ratio:.1f} (target: at most {TARGET:g})")


if __name__ == "__main__":
    main()
