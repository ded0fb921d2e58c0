"""One file for each preference loss and RL algorithm, in pure torch.

`interface.py` lists the arguments that a loss or an advantage function can take. `config/algorithms.py` has a row for
each algorithm, which says what it needs.
"""
