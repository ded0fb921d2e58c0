"""The `rlhf` commands, in one module for each group.

A command's docstring is its help text. Slow imports, such as Prefect and torch, stay inside the functions.
"""
