"""What the driver holds of a stage's sampled answers, in bytes for each of their tokens.

Token ids and log-probs are arrays of four bytes to a token. What goes to a worker or comes from one lies in Ray's
object store. `benchmarks/driver.py` measures the sum.
"""

from ..config.ppo import Ppo
from .uses import Held

NUMBER = 4
#: An answer's text, and its copy on the way to a reward. Python holds a text with any emoji in four bytes a character.
TEXT = 16
#: A token in a list of Python's, and in the JSON of a checkpoint.
LISTED = 56


def rl_step(ppo: Ppo, has_reference: bool, reward_models: int) -> Held:
    """Count the answers of the batches that are in flight, and all that one step computes for its own."""
    batches = 1 + ppo.max_staleness + ppo.part("max_resamples")
    readers = 1 + has_reference + ppo.needs.critic + ppo.needs.teacher
    # The tokens go to each model, and numbers come back. The updates then get the tokens and up to four arrays.
    passes = 2 * readers + reward_models
    updates = ppo.epochs * (4 + has_reference + 3 * ppo.needs.critic)
    shared = batches * (2 * NUMBER + TEXT / 2) + NUMBER * (passes + updates)
    # Advantages are padded. Where they are computed for each token, so are their inputs and the steps on the way.
    is_by_token = ppo.needs.by_token or bool(ppo.advantage)
    padded = 8 if is_by_token else 2
    private = batches * TEXT + NUMBER * (padded + updates / (ppo.epochs * ppo.minibatches))
    return Held("ppo.rollout_batch_size", ppo.rollout_batch_size, private, shared)


def pairs(prompts: int) -> Held:
    """Count each prompt's best and worst answer, which `rollout` keeps until it ends."""
    return Held("rollout.prompts", 2 * prompts, LISTED + TEXT)


def texts(setting: str, answers: int) -> Held:
    """Count answers of which only the text is kept."""
    return Held(setting, answers, 2 * TEXT)
