"""Front ends as ONNX graphs, and a check of features made by other code. See notebook 16."""
