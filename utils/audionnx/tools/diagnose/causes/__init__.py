"""Reason from a trace and from a runtime's complaint to the cause of a failure."""
