"""Samples the pairs that the labelling page shows."""
