"""Trace a failure back to its cause. Start at procedure.py. See notebooks 09 and 10."""
