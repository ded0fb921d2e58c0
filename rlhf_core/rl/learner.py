"""The learning part of an RL step: from rewards to advantages, and from those to optimiser steps."""

from collections.abc import Mapping
from typing import Any

import torch

from ..algorithms.advantages import adapted_kl_coef
from ..algorithms.rl_objectives import estimate_advantages
from ..algorithms.selection import rl_function
from ..stage_inputs.context import Context
from .experience import Experience, PerToken, padded
from .state import Metrics, TrainerState
from .updates import CriticUpdates, PolicyUpdates, Updates, mean_metrics


class Learner:
    """Updates the policy, and the critic if there is one, with the algorithm's advantage function and loss."""

    def __init__(self, context: Context, models: Mapping[str, Any]) -> None:
        self.context = context
        self.ppo = context.params.ppo
        self.policy = models["policy"]
        self.advantage = rl_function(context.root, self.ppo, "advantage")
        self.policy_updates = PolicyUpdates(context, self.policy)
        self.critic_updates: CriticUpdates | None = None
        if "critic" in models:
            self.critic_updates = CriticUpdates(context, models["critic"])

    def learn(self, step: int, experience: Experience, state: TrainerState) -> Metrics:
        """Take the step's optimiser steps, and return the means of their metrics."""
        if not (experience.is_scored or self.ppo.needs.teacher):
            state.steps_without_signal += 1
            return {}
        self.context.report.emit("activity", name="learning")

        values = None
        updates: Updates = []
        if self.critic_updates:
            values, updates = self.critic_updates.start(step, experience)

        advantages = self._advantages(experience, values)
        self._check_signal(step, experience, advantages, state)

        # The KL penalty is part of the token rewards. It goes into the loss if the advantage does not read those.
        kl_coef = 0.0 if self.advantage.takes("token_rewards") else state.kl_coef
        updates += self.policy_updates.start(step, experience, advantages, kl_coef)
        return mean_metrics(updates)

    def end_step(self, metrics: Metrics, state: TrainerState) -> None:
        """Update the moving average of the weights and the weight of the KL penalty, where the settings ask."""
        ppo = self.ppo
        if ppo.ema_decay:
            self.policy.update_average()
        if ppo.kl_target:
            state.kl_coef = adapted_kl_coef(
                state.kl_coef, metrics["kl"], ppo.kl_target, ppo.rollout_batch_size, ppo.kl_horizon
            )

    def _advantages(self, experience: Experience, values: PerToken | None) -> PerToken:
        """Call the advantage function. Padding copies a whole step, so only what the function reads is padded."""
        available = {
            "values": values,
            "old_log_probs": experience.old_log_probs,
            "teacher_log_probs": experience.teacher_log_probs,
        }
        inputs = {name: padded(rows) for name, rows in available.items() if rows and self.advantage.may_read(name)}

        token_rewards = None
        if self.advantage.takes("token_rewards"):
            token_rewards = experience.token_rewards

        if inputs or token_rewards is not None or self.advantage.may_read("mask"):
            mask = experience.mask
        else:  # the function gives one advantage for each answer
            mask = torch.ones(len(experience.rewards), 1, dtype=torch.bool)

        advantages = estimate_advantages(self.advantage, self.ppo, experience.rewards, token_rewards, mask, **inputs)
        return experience.unpadded(advantages)

    def _check_signal(self, step: int, experience: Experience, advantages: PerToken, state: TrainerState) -> None:
        """Count a step whose rewards teach nothing, and warn if the first step has no advantages at all."""
        has_advantages = any(row.any() for row in advantages)
        # A critic's errors and the KL penalty give advantages too, and those say nothing about the reward.
        is_informative = self.ppo.needs.teacher or self.ppo.advantage or self._compares_unequal_rewards(experience)
        if not (has_advantages and is_informative):
            state.steps_without_signal += 1

        if step == 0 and not has_advantages and experience.rewards.std() > 0:
            self.context.report.warn(
                "Every advantage is 0, so the reward teaches nothing. Check that the rewards differ and, if the "
                f"advantage compares a prompt's answers, ppo.samples_per_prompt ({self.ppo.group_size})."
            )

    def _compares_unequal_rewards(self, experience: Experience) -> bool:
        """Return whether the rewards differ among any answers that the algorithm compares with each other."""
        compares_within_groups = self.ppo.needs.group_size > 1
        size = self.ppo.group_size if compares_within_groups else len(experience.rewards)
        if size == 1:  # a lone answer has no other whose reward it could equal
            return True
        groups = experience.rewards.view(-1, size)
        return bool((groups != groups[:, :1]).any())
