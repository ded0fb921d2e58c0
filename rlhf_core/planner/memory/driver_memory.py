"""What the driver holds of a stage's sampled answers, in bytes for each of their tokens.

Token ids and log-probs are arrays of four bytes to a token. What goes to a worker or comes from one lies in Ray's
object store. `benchmarks/driver.py` measures the sum.
"""

from ...config.cluster import SamplerRole
from ...config.ppo import PpoSettings
from ..model_uses import Held

NUMBER = 4
#: An answer's text, and its copy on the way to a reward. Python holds a text with any emoji in four bytes a character.
TEXT = 16
#: A token in a list of Python's, and in the JSON of a checkpoint.
LISTED = 56
#: The tensors of a whole step that exist at once, where advantages are computed for each token. It is measured.
PADDED = 8
#: A token as it comes from the sampler, in the object store: its id, its log-prob and its text.
SAMPLED = 2 * NUMBER + TEXT / 2
#: The batches that keep vLLM's engines busy for most of a call, and the most tokens that one engine writes in a call.
VLLM_BATCHES = 4
CALL_TOKENS = 2**22


def call_size(role: SamplerRole, engine: str, new_tokens: int) -> int:
    """Count the answers that a stage asks for at a time, where its result does not depend on that.

    They keep every engine busy. A checkpoint waits for a whole call, so long answers come in smaller ones.
    """
    batches = VLLM_BATCHES if engine == "vllm" else 1
    per_engine = min(batches * role.layout().batch_size, CALL_TOKENS // new_tokens)
    return role.worker_count * max(1, per_engine)


def rl_step(ppo: PpoSettings, has_reference: bool, reward_models: int) -> Held:
    """Count the answers of the batches that are in flight, and all that one step computes for its own."""
    batches = 1 + ppo.max_staleness + ppo.part("max_resamples")
    # Each model that reads the answers is sent their tokens, and returns a number for each. A reward model only reads.
    readers = 1 + has_reference + ppo.needs.critic + ppo.needs.teacher
    read = 2 * readers + reward_models
    given = len(("tokens", "sampled log-probs", "old log-probs", "advantages")) + has_reference
    if ppo.needs.critic:
        given += len(("tokens", "old values", "returns"))
    shared = batches * SAMPLED + NUMBER * (read + ppo.epochs * given)
    padded = PADDED if ppo.needs.by_token or ppo.advantage else 1
    # One minibatch's arrays are joined at a time.
    private = batches * TEXT + NUMBER * (padded + given / ppo.minibatches)
    return Held("ppo.rollout_batch_size", ppo.rollout_batch_size, private, shared, is_whole_call=True)


def pairs(prompts: int) -> Held:
    """Count each prompt's best and worst answer, which `rollout` keeps until it ends."""
    return Held("rollout.prompts", 2 * prompts, LISTED + TEXT)


def texts(setting: str, answers: int) -> Held:
    """Count answers of which only the text is kept."""
    return Held(setting, answers, 2 * TEXT)
