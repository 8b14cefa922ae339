"""The rules, a file for each family. Every file here is read into the table in `rule.py`."""
