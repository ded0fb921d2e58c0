"""The code that reaches past the public interfaces of Ray, DeepSpeed, torch and transformers: one module for each.

These are the modules to read when one of those libraries is upgraded. vLLM's is `workers/sync/vllm_backend.py`, since
vLLM has to import it in its own processes.
"""
