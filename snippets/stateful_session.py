"""Carry any streaming model's state from call to call."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
import numpy as np
import onnxruntime as ort


class StatefulSession:
    """Carries float32 state between calls. `state_map` is {input name: output name}.

    For any other start, such as an empty attention cache or an int64 counter, set `state`.
    """

    def __init__(self, model_path, state_map):
        self.session, self.state_map = ort.InferenceSession(model_path), state_map
        self.shapes = {value.name: value.shape for value in self.session.get_inputs()}
        self.outputs = [value.name for value in self.session.get_outputs()]
        if set(state_map) - set(self.shapes) or set(state_map.values()) - set(self.outputs):
            raise ValueError(f"Map inputs {list(self.shapes)} to outputs {self.outputs}.")
        self.reset()

    def reset(self):
        self.state = {
            name: np.zeros([n if isinstance(n, int) else 1 for n in self.shapes[name]], np.float32)
            for name in self.state_map
        }

    def step(self, feeds):
        results = self.session.run(self.outputs, feeds | self.state)
        outputs = dict(zip(self.outputs, results, strict=True))
        self.state = {name: outputs[source] for name, source in self.state_map.items()}
        return outputs
