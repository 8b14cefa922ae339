"""Trace a run, and judge it. This is the one place that says whether a result is right."""
