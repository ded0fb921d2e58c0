"""The optimiser steps that the policy and the critic take on one RL step's answers.

With one epoch and one minibatch, a model's only update computes what a pass before it would, so that pass is left out.
"""

import numpy as np

from ..algorithms.advantages import gae
from ..algorithms.objectives import LanguageModelling
from ..algorithms.rl_objectives import OnPolicyGradient, OnPolicyValueRegression, PolicyGradient, ValueRegression
from ..algorithms.schedule import rate_factor
from ..algorithms.selection import rl_function
from ..cluster.worker_group import Pending
from ..config.ppo import PpoSettings
from ..stage_inputs.context import Context
from ..training.supervised_loop import endless_slice, shuffled
from ..trajectories import Group
from ..workers.remote import RemoteModel
from ..workers.specs import AnswerOutput, LossTask, TrainingExample
from .experience import Experience, PerToken, padded, per_token
from .extending import learning_rate

#: Keep these random numbers apart from each other, and from the other stages'.
MINIBATCHES, PRETRAINING = 3, 4

Updates = list[Pending[dict[str, float]]]


def updates_once(ppo: PpoSettings, step: int) -> bool:
    # The log-probs of an older policy cannot stand in for this one's.
    return ppo.epochs == ppo.minibatches == 1 and step >= ppo.critic_warmup_steps and not ppo.max_staleness


def minibatches(context: Context, step: int, groups: int) -> list[list[int]]:
    """Split the step's groups into shuffled minibatches, for all epochs: a list of indices per optimiser step."""
    ppo = context.params.ppo
    orders = (shuffled(groups, context.params.seed, MINIBATCHES, step, epoch) for epoch in range(ppo.epochs))
    return [part.tolist() for order in orders for part in np.array_split(order, ppo.minibatches)]


def mean_statistics(updates: Updates) -> dict[str, float]:
    """Wait for the updates. Returns the mean of each statistic, and the number that were skipped."""
    results = [update.result() for update in updates]
    names = dict.fromkeys(name for result in results for name in result)
    means = {name: float(np.mean([result[name] for result in results if name in result])) for name in names}
    return {**means, "skipped": sum(result["skipped"] for result in results)}


def _as_critics(statistics: dict[str, float]) -> dict[str, float]:
    return {"critic_grad_norm" if name == "grad_norm" else name: value for name, value in statistics.items()}


class PolicyUpdates:
    def __init__(self, context: Context, policy: RemoteModel) -> None:
        self.context, self.ppo, self.policy = context, context.params.ppo, policy
        self.loss = rl_function(context.root, self.ppo, "loss")
        self.pretraining = context.training_data("pretrain") if self.ppo.ptx_coef else None

    def old_log_probs(self, step: int, groups: list[Group]) -> Pending[list[list[AnswerOutput]]] | None:
        """Start the pass for the old log-probs, unless the update will give them."""
        return None if updates_once(self.ppo, step) else self.policy.infer(groups, self.ppo.temperature)

    def _pretraining_tasks(self, update: int) -> list[LossTask]:
        if self.pretraining is None:
            return []
        size = self.ppo.ptx_batch_size
        rows = endless_slice(len(self.pretraining), update * size, size, self.context.params.seed, PRETRAINING)
        groups = [record.group for record in self.pretraining.take(rows)]
        objective = LanguageModelling(sum(group.trained_tokens for group in groups), self.ppo.ptx_coef, "ptx_loss")
        return [LossTask(objective, [TrainingExample(group) for group in groups])]

    def start(self, step: int, experience: Experience, advantages: PerToken, kl_coef: float) -> Updates:
        """Start the step's updates. `kl_coef` weighs a KL term in the loss."""
        ppo = self.ppo
        if step < ppo.critic_warmup_steps:
            return []
        given = {"sampled_log_probs": experience.sampled_log_probs, "advantages": advantages}
        if not updates_once(ppo, step):
            given["old_log_probs"] = experience.old_log_probs
        if experience.reference_log_probs is not None:
            given["reference_log_probs"] = experience.reference_log_probs
        rate = learning_rate(ppo, step)
        parts = minibatches(self.context, step, len(experience.groups))
        updates = []
        for number, part in enumerate(parts, start=step * len(parts)):
            gradient = PolicyGradient(self.loss, ppo, experience.tokens(part), len(part) * ppo.samples, kl_coef)
            objective = OnPolicyGradient(gradient) if updates_once(ppo, step) else gradient
            task = LossTask(
                objective, experience.examples(part, **given), ppo.temperature, with_entropy=ppo.entropy_coef > 0
            )
            updates.append(self.policy.step([task, *self._pretraining_tasks(number)], rate))
        return updates


class CriticUpdates:
    def __init__(self, context: Context, critic: RemoteModel, policy: RemoteModel) -> None:
        self.context, self.ppo, self.critic = context, context.params.ppo, critic
        self.takes_turns = critic.ranks.pool == policy.ranks.pool

    def values(self, step: int, groups: list[Group]) -> Pending[PerToken] | None:
        """Start the pass for the values, unless the update will give them.

        The policy's update then waits for the critic's, which costs nothing only where the two take turns anyway.
        """
        return None if updates_once(self.ppo, step) and self.takes_turns else self.critic.infer(groups).then(per_token)

    def start(self, step: int, experience: Experience) -> tuple[PerToken, Updates]:
        """Start the step's updates. Also returns the values from before them."""
        ppo = self.ppo
        rate = ppo.critic_learning_rate * rate_factor(ppo, step, ppo.steps)
        if experience.values is None:
            everything = range(len(experience.groups))
            regression = ValueRegression(experience.tokens(everything), ppo.value_clip)
            examples = experience.examples(everything, token_rewards=experience.unpadded(experience.token_rewards))
            task = LossTask(OnPolicyValueRegression(regression, ppo.gamma, ppo.lam), examples)
            statistics, outputs = self.critic.step_with_outputs(task, rate)
            return per_token(outputs), [Pending(lambda: _as_critics(statistics))]
        _, returns = gae(experience.token_rewards, padded(experience.values), ppo.gamma, ppo.lam)
        updates = []
        for part in minibatches(self.context, step, len(experience.groups)):
            examples = experience.examples(part, old_values=experience.values, returns=experience.unpadded(returns))
            task = LossTask(ValueRegression(experience.tokens(part), ppo.value_clip), examples)
            updates.append(self.critic.step([task], rate).then(_as_critics))
        return experience.values, updates
