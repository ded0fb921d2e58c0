"""Weights from the policy to the sampler, through vLLM's four calls. The driver only gives the word."""
