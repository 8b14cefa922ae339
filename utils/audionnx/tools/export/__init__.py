"""Export a PyTorch module, and check the file against it. docs/export.md has the rules.

`procedure` runs in the user's process, and only reads the module. Whatever calls or patches it runs
in a `child`: `survey` chooses the inputs and notes PyTorch's answers, and `routes` writes a file.
"""
