"""The trainer alone on long rows, beside TRL and beside prime-rl's published figures."""
