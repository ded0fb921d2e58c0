"""The table of stages, and one module for each stage. A stage knows nothing of DVC or Ray."""
