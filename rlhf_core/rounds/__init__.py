"""Rounds of training: their history, each one's prompts, and the promotion gate. No torch, git or DVC."""
