"""Experiments and sweeps. An experiment is a run's result under a name, stored as DVC stores its own."""
