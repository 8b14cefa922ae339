"""Run a model chunk by chunk, carrying its state."""
