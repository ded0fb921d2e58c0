"""The tables of the built-in preference losses and RL algorithms.

Each row names its module in `rlhf_core.algorithms` and says what it needs. The tables are here, so that the settings
and the memory plan can read them without importing torch.
"""

from dataclasses import dataclass
from typing import Literal

#: What an RL loss is averaged over: all tokens of the step, each answer's own mean, or a constant length per answer.
Averaging = Literal["token", "answer", "constant"]


@dataclass(frozen=True)
class PreferenceLoss:
    """Describes one value of `dpo.loss`."""

    #: The module that defines the function `loss`.
    file: str
    #: Whether it needs a reference model's log-probs.
    reference: bool = False
    #: Whether it takes `dpo.label_smoothing`.
    smoothing: bool = False
    #: Whether it averages log-probs over each answer's tokens. The reported accuracy and margin then do the same.
    per_token: bool = False
    #: Whether it ignores the rejected answer, which then needs no forward pass.
    chosen_only: bool = False
    #: Whether it learns from single answers that are good or bad: annotators' ratings, and the halves of pairs.
    unpaired: bool = False


@dataclass(frozen=True)
class RLAlgorithm:
    """Describes one value of `ppo.algorithm`."""

    #: The module that defines the functions `advantage` and `loss`.
    file: str
    #: Whether it trains a critic.
    critic: bool = False
    #: Whether it learns from the log-probs of `ppo.teacher` instead of the reward.
    teacher: bool = False
    #: Whether its advantage reads per-token values, and not only each answer's reward.
    by_token: bool = False
    #: Whether its advantage reads `ppo.gamma`.
    discounts: bool = False
    #: Whether its loss has a lower bound on the probability ratio.
    clips_below: bool = True
    #: The default of `ppo.samples_per_prompt`. Above 1, the algorithm compares a prompt's answers with each other.
    group_size: int = 1

    # The rest are the defaults of the `ppo` settings of the same names. A clip bound of None means `ppo.clip`.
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
