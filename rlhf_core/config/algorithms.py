"""The built-in preference losses and RL algorithms, with what each needs.

A row names its file in `rlhf_core.algorithms`. The needs stand here so that the settings and the memory plan know
them without importing torch.
"""

from dataclasses import dataclass
from typing import Literal

#: What an RL loss is a mean over: the step's tokens, its answers' own means, or a constant length for each answer.
Averaging = Literal["token", "answer", "constant"]


@dataclass(frozen=True)
class PreferenceLoss:
    """A value of `dpo.loss`. Its file has the function `loss`."""

    file: str
    #: It reads a reference model's log-probs.
    reference: bool = False
    #: It takes `dpo.label_smoothing`.
    smoothing: bool = False
    #: It compares means over each answer's tokens, so the reported accuracy and margin do too.
    per_token: bool = False
    #: It never sees the rejected answer, which is then not computed.
    chosen_only: bool = False
    #: It learns from single answers that are good or bad: people's ratings, and the halves of pairs.
    unpaired: bool = False


@dataclass(frozen=True)
class RLAlgorithm:
    """A value of `ppo.algorithm`. Its file has the functions `advantage` and `loss`."""

    file: str
    critic: bool = False
    #: It learns from the log-probs of `ppo.teacher`, and not from the reward.
    teacher: bool = False
    #: Its advantage reads a number for each token, and not only each answer's reward.
    by_token: bool = False
    #: Its advantage reads `ppo.gamma`.
    discounts: bool = False
    #: Its loss has a lower bound on the probability ratio.
    clips_below: bool = True
    #: The default of `ppo.samples_per_prompt`. Above 1, the algorithm compares a prompt's answers with each other.
    group_size: int = 1
    #: The defaults of the `ppo` settings of these names. With no bounds of its own, it takes `ppo.clip` for both.
    clip_low: float | None = None
    clip_high: float | None = None
    averaging: Averaging = "token"
    max_resamples: int = 0
    overlong_share: float = 0.0
    kl_penalty: bool = True


PREFERENCE_LOSSES = {
    "dpo": PreferenceLoss("dpo", reference=True, smoothing=True),
    "ipo": PreferenceLoss("ipo", reference=True, per_token=True),
    "simpo": PreferenceLoss("simpo", smoothing=True, per_token=True),
    "orpo": PreferenceLoss("orpo", per_token=True),
    "best_of_n": PreferenceLoss("best_of_n", chosen_only=True),
    "kto": PreferenceLoss("kto", reference=True, unpaired=True),
}

RL_ALGORITHMS = {
    "ppo": RLAlgorithm("ppo", critic=True, by_token=True, discounts=True),
    "grpo": RLAlgorithm("grpo", group_size=4),
    "rloo": RLAlgorithm("rloo", by_token=True, group_size=4),
    "reinforce++": RLAlgorithm("reinforce_plus_plus", by_token=True, discounts=True),
    "dapo": RLAlgorithm("dapo", group_size=8, clip_high=0.28, max_resamples=3, overlong_share=0.2, kl_penalty=False),
    "dr_grpo": RLAlgorithm("dr_grpo", group_size=8, averaging="constant", kl_penalty=False),
    "gspo": RLAlgorithm("gspo", group_size=8, clip_low=3e-4, clip_high=4e-4, averaging="answer", kl_penalty=False),
    "cispo": RLAlgorithm("cispo", clips_below=False, group_size=8, clip_high=4.0, kl_penalty=False),
    "distill": RLAlgorithm("distill", teacher=True, by_token=True, kl_penalty=False),
}
