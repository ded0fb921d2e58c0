"""Runs one stage: checks its inputs, plans its memory, restarts it after a failure, and publishes its outputs."""
