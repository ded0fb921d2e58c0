"""Runs the benchmarks of lm-evaluation-harness on our own workers.

The harness is an extra. Only `loading` and `language_model` import it, and they are imported only once a job names a
benchmark.
"""

#: The variable by which Hugging Face's libraries ask for consent to run the code that a model has written.
CODE_CONSENT = "HF_ALLOW_CODE_EVAL"
