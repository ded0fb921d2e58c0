"""One module per group of `rlhf` commands. Slow imports, such as Prefect and torch, stay in the functions."""
