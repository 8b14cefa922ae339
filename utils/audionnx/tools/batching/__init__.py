"""Turn a one-chunk model into one that takes many chunks, or many streams, a call. Notebook 13."""

from audionnx.tools.batching.transform import batch_over_streams, batch_over_time, streamline

__all__ = ["batch_over_streams", "batch_over_time", "streamline"]
