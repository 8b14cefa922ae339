"""Lower a model to an older opset. See notebook 21 and docs/old-runtimes.md."""
