"""Load, describe and edit ONNX graphs without running them."""
