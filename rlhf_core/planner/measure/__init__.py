"""Measures a model's sizes and this machine's hardware."""
