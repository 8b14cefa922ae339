"""Turn a one-chunk model into one that takes many chunks, or many streams, a call. Notebook 19."""
