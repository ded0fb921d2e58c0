"""Reinforcement learning. `trainer.py` has the loop, and the other modules are its parts."""
