"""Decoupled clip and dynamic sampling policy optimisation (Yu et al. 2025).

Its functions are GRPO's. Its row sets what differs: a higher upper clip, new prompts in place of those whose answers
all score the same, a penalty near the length limit, and no KL.
"""

from .grpo import advantage, loss

__all__ = ["advantage", "loss"]
