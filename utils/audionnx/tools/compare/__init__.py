"""Differences between runtimes, and between a streaming loop and its model."""
