"""One dict-in, dict-out way to run a model in ONNX Runtime, tract or OpenVINO."""
