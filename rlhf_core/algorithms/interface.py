"""The arguments that a loss or an advantage function can take, and what it must return.

The built-in algorithms and the user's own functions are called in the same way. A function is given the arguments
that it names, out of one of the classes below. A function that takes `**kwargs` is given all of them.

A loss is called on one micro-batch at a time. It must not average across the batch, because the caller does that
over the whole optimiser step.
"""

from typing import TYPE_CHECKING, NotRequired, TypedDict

if TYPE_CHECKING:  # the memory plan reads the names of these arguments, and must not load torch
    from torch import Tensor


class PreferenceLossArguments(TypedDict):
    """The arguments of a `dpo.loss` function, which returns a tensor with one loss for each pair.

    Every tensor has one number for each pair. The user's own loss can name any of these arguments:

        def dpo(chosen, rejected, reference_chosen, reference_rejected, beta):
            margin = (chosen - reference_chosen) - (rejected - reference_rejected)
            return -logsigmoid(beta * margin)
    """

    #: The policy's log-probs, summed over the answer. They carry the gradient.
    chosen: "Tensor"
    rejected: NotRequired["Tensor"]
    #: The same sums under the reference model. A loss that names neither loads no reference model.
    reference_chosen: NotRequired["Tensor"]
    reference_rejected: NotRequired["Tensor"]
    #: The number of trained tokens in the answer.
    chosen_lengths: "Tensor"
    rejected_lengths: NotRequired["Tensor"]
    #: The mean of `chosen_lengths` over the whole optimiser step.
    mean_chosen_length: float
    #: The `dpo` settings of these names.
    beta: float
    margin: float
    label_smoothing: float


class UnpairedLossArguments(TypedDict):
    """The arguments of a built-in loss on single answers, such as KTO. It returns one loss for each answer."""

    #: The log-probs of the policy and of the reference model, summed over each answer.
    log_probs: "Tensor"
    reference: "Tensor"
    #: Whether each answer is labelled as good.
    is_good: "Tensor"
    #: An estimate of the policy's KL to the reference model, over the whole optimiser step.
    kl: float
    #: `dpo.beta`.
    beta: float


class AdvantageArguments(TypedDict):
    """The arguments of a `ppo.advantage` function, which returns one advantage for each answer or for each token.

    It is called once for each step, with all of that step's answers. The answers to one prompt are adjacent.
    Per-token tensors are [answers, longest answer], and hold 0 after an answer's end.

        def centred(rewards, group_size):
            groups = rewards.view(-1, group_size)
            return (groups - groups.mean(1, keepdim=True)).flatten()
    """

    #: One reward for each answer, after normalising, clipping and the penalty for not finishing.
    rewards: "Tensor"
    #: The KL penalty on every token, plus the reward on the last. `**kwargs` does not get it: the function names it.
    token_rewards: NotRequired["Tensor"]
    #: True for each real token, and False for padding.
    mask: "Tensor"
    #: The critic's value for each token, if the algorithm has a critic.
    values: NotRequired["Tensor"]
    #: The policy's log-prob for each token.
    old_log_probs: NotRequired["Tensor"]
    #: The teacher's log-prob for each token, under `distill`.
    teacher_log_probs: NotRequired["Tensor"]
    #: The number of answers to each prompt.
    group_size: int
    #: The `ppo` settings of these names.
    gamma: float
    lam: float


class PolicyLossArguments(TypedDict):
    """The arguments of a `ppo.loss` function, which returns one loss for each token or for each answer.

    Every tensor is [answers, longest answer]. Losses after an answer's end are ignored.

        def reinforce(log_probs, advantages):
            return -advantages * log_probs
    """

    #: The policy's log-probs. They carry the gradient.
    log_probs: "Tensor"
    #: The policy's log-probs from before this step's updates.
    old_log_probs: "Tensor"
    #: The first policy's log-probs. A loss that names them, or takes `**kwargs`, gets a reference model.
    reference_log_probs: NotRequired["Tensor"]
    #: `exp(log_probs - old_log_probs)`, kept finite.
    ratio: "Tensor"
    advantages: "Tensor"
    #: True for each real token, and False for padding.
    mask: "Tensor"
    #: `ppo.clip`, and the lower and upper bounds that are in force.
    clip: float
    clip_low: float
    clip_high: float
