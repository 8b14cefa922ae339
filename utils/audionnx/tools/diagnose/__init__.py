"""Trace a failure back to its cause. Start at procedure.py. See notebooks 06 and 07."""
