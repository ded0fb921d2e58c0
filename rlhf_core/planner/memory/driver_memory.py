"""Counts what the driver holds of a stage's sampled answers, in bytes for each of their tokens.

Token ids and log-probs are arrays of four bytes to a token. What goes to a worker or comes from one lies in Ray's
object store. `benchmarks/driver.py` measures the sum.
"""

from ...config.cluster import SamplerRole
from ...config.ppo import PpoSettings
from ..model_uses import HeldAnswers

#: A token's id, its log-prob, or any other number in an array.
NUMBER_BYTES = 4
#: An answer's text, and its copy on the way to a reward. Python holds a text with any emoji in four bytes a character.
TEXT_BYTES = 16
#: A token in a Python list, and in the JSON of a checkpoint.
LISTED_TOKEN_BYTES = 56
#: A token as it comes from the sampler, in the object store: its id, its log-prob and its text.
SAMPLED_TOKEN_BYTES = 2 * NUMBER_BYTES + TEXT_BYTES / 2
#: The tensors of a whole step that exist at once, where advantages are computed for each token. It is measured.
PADDED_TENSORS = 8

#: The batches that keep vLLM's engines busy for most of a call.
VLLM_BATCHES = 4
#: The most tokens that one engine writes in a call.
CALL_TOKENS = 2**22


def call_size(role: SamplerRole, engine: str, new_tokens: int) -> int:
    """Return how many answers a stage asks the sampler for at a time, where its result does not depend on that.

    They keep every engine busy. A checkpoint waits for a whole call, so long answers come in smaller calls.
    """
    batches = VLLM_BATCHES if engine == "vllm" else 1
    per_engine = min(batches * role.layout().batch_size, CALL_TOKENS // new_tokens)
    return role.worker_count * max(1, per_engine)


def held_in_rl_step(ppo: PpoSettings, has_reference: bool, reward_models: int) -> HeldAnswers:
    """Count what the driver holds in an RL step: the batches in flight, and all that it computes for one of them."""
    batches_in_flight = 1 + ppo.max_staleness + ppo.resolved("max_resamples")

    # The policy reads the answers, and learns from their tokens, sampled log-probs, old log-probs and advantages.
    readers = 1
    learner_arrays = 4
    if has_reference:
        readers += 1
        learner_arrays += 1  # its log-probs
    if ppo.needs.critic:
        readers += 1
        learner_arrays += 3  # the critic learns from tokens, old values and returns
    if ppo.needs.teacher:
        readers += 1
    # Each of those readers is sent the tokens, and returns a number for each. A reward model is only sent them.
    reader_arrays = 2 * readers + reward_models

    sampled = batches_in_flight * SAMPLED_TOKEN_BYTES
    exchanged = NUMBER_BYTES * (reader_arrays + ppo.epochs * learner_arrays)

    answer_texts = batches_in_flight * TEXT_BYTES
    step_tensors = PADDED_TENSORS if ppo.needs.by_token or ppo.advantage else 1
    joined_arrays = learner_arrays / ppo.minibatches  # one minibatch's arrays are joined at a time
    computed = NUMBER_BYTES * (step_tensors + joined_arrays)

    return HeldAnswers(
        "ppo.rollout_batch_size",
        ppo.rollout_batch_size,
        private_bytes=answer_texts + computed,
        shared_bytes=sampled + exchanged,
        includes_current_call=True,
    )


def held_pairs(prompts: int) -> HeldAnswers:
    """Count each prompt's best and worst answer, which the `rollout` stage keeps until it ends."""
    return HeldAnswers("rollout.prompts", 2 * prompts, private_bytes=LISTED_TOKEN_BYTES + TEXT_BYTES)


def held_texts(setting: str, answers: int) -> HeldAnswers:
    """Count answers of which only the text is kept."""
    return HeldAnswers(setting, answers, private_bytes=2 * TEXT_BYTES)
