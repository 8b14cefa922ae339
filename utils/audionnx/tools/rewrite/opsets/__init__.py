"""Lower a model to an older opset. See notebook 19 and docs/precision.md."""
