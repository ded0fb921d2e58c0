"""The table of stages, the supervisor that runs one, and one loop for each. A loop knows nothing of DVC or Ray."""
