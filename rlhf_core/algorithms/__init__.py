"""One file for each preference loss and RL algorithm, in pure torch. `config/algorithms.py` has a row for each."""
