"""Lower a model to an older opset. See notebook 20 and docs/precision.md."""
