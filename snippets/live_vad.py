"""Run Silero's voice activity detector on audio that arrives in pieces of any size."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
import numpy as np
import onnxruntime as ort


class LiveVad:
    """Silero 5 or 6, for one recording. At 8 kHz use the stock file: others may ignore `sr`."""

    def __init__(self, model_path, sample_rate=16_000):
        self.session = ort.InferenceSession(model_path)
        self.chunk, self.context = {16_000: (512, 64), 8000: (256, 32)}[sample_rate]
        shapes = {value.name: value.shape for value in self.session.get_inputs()}
        self.sr = {"sr": np.array(sample_rate, np.int64)} if "sr" in shapes else {}
        names = [name for name in shapes if name not in ("input", "sr")]  # state, or h and c
        if {shapes[name][-1] for name in names} != {128} or not (self.sr or sample_rate == 16_000):
            raise ValueError(f"This is not Silero 5 or 6 for {sample_rate} Hz. It takes {shapes}.")
        self.state = {name: np.zeros((shapes[name][0], 1, 128), np.float32) for name in names}
        state_map = {"state": "stateN", "h": "hn", "c": "cn"}  # input: the output that feeds it
        self.outputs = [self.session.get_outputs()[0].name, *(state_map[name] for name in names)]
        self.waiting = np.zeros(self.context, np.float32)

    def push(self, samples):
        samples = np.asarray(samples)  # the limit below lets floats pass 1 a little
        if samples.ndim != 1 or samples.dtype.kind != "f" or not np.all(np.abs(samples) <= 32):
            raise ValueError("Give mono floats of shape (n,), with no NaN. Divide int16 by 32768.")
        self.waiting = np.concatenate([self.waiting, samples], dtype=np.float32)
        probabilities = []  # one for each chunk that is now complete
        while len(self.waiting) >= self.context + self.chunk:
            feeds = {"input": self.waiting[None, : self.context + self.chunk]}
            probability, *state = self.session.run(self.outputs, feeds | self.state | self.sr)
            self.state = dict(zip(self.state, state, strict=True))
            probabilities.append(probability.item())
            self.waiting = self.waiting[self.chunk :]  # what stays begins with the next context
        return probabilities

    def finish(self):  # zeros fill out the last chunk
        return self.push(np.zeros((self.context - len(self.waiting)) % self.chunk))
