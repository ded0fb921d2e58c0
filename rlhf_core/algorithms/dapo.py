"""Decoupled clip and dynamic sampling policy optimisation (Yu et al. 2025).

It uses GRPO's functions. Its row in `config/algorithms.py` sets what differs: a higher upper clip, new prompts in
place of those whose answers all score the same, a penalty near the length limit, and no KL.
"""

from . import grpo

advantage = grpo.advantage
loss = grpo.loss
