"""Runs the benchmarks of lm-evaluation-harness on our own workers.

The harness is an extra. Only `loading` and `language_model` import it, and they are imported only once a job names a
benchmark.
"""
