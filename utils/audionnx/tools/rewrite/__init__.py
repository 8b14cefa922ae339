"""Rewrite what a runtime cannot run. Start at `rule.py`; docs/rewrites.md is the manual."""
