"""Uploads a model to the Hugging Face hub, for `rlhf export MODEL hf://ORG/NAME`."""
