"""Counts the bytes that each worker, node and device holds under one layout."""
