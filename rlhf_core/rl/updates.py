"""The optimiser steps that the policy and the critic take on one RL step's experience."""

import numpy as np

from ..algorithms.advantages import gae
from ..algorithms.objectives import LanguageModelling, Objective
from ..algorithms.rl_objectives import OnPolicyGradient, OnPolicyValueRegression, PolicyGradient, ValueRegression
from ..algorithms.schedule import rate_factor
from ..algorithms.selection import rl_function
from ..cluster.worker_group import Pending
from ..config.ppo import PpoSettings
from ..config.tasks import longest_answer
from ..datasets.prepared import PreparedSplit
from ..stage_inputs.context import Context
from ..training.data_order import Stream, endless_slice, shuffled
from ..workers.remote import RemoteModel
from ..workers.specs import LossTask, TrainingExample
from .experience import Experience, PerToken, padded, per_token
from .state import Metrics

#: Optimiser steps that are under way. Each gives its metrics.
Updates = list[Pending[Metrics]]


def learning_rate(ppo: PpoSettings, step: int) -> float:
    """Return the policy's learning rate in a step."""
    return ppo.learning_rate * rate_factor(ppo, step, ppo.steps)


def updates_once(ppo: PpoSettings, step: int) -> bool:
    """Return whether a step has a single update, on answers that the current policy wrote.

    That update computes the old log-probs or values itself, so no pass for them is needed before it.
    """
    return ppo.has_one_on_policy_update and step >= ppo.critic_warmup_steps


def minibatches(context: Context, step: int, groups: int) -> list[list[int]]:
    """Shuffle and split a step's groups, once for each epoch. Returns the groups' indices for each optimiser step."""
    ppo = context.params.ppo
    batches = []
    for epoch in range(ppo.epochs):
        order = shuffled(groups, context.params.seed, Stream.MINIBATCHES, step, epoch)
        batches += [part.tolist() for part in np.array_split(order, ppo.minibatches)]
    return batches


def mean_metrics(updates: Updates) -> Metrics:
    """Wait for the updates. Returns the mean of each metric, and as `skipped` the number that were skipped."""
    results = [update.result() for update in updates]
    values: dict[str, list[float]] = {}
    for result in results:
        for name, value in result.items():
            values.setdefault(name, []).append(value)

    means = {name: float(np.mean(series)) for name, series in values.items()}
    means["skipped"] = sum(result["skipped"] for result in results)
    return means


class PolicyUpdates:
    """Starts the policy's optimiser steps."""

    def __init__(self, context: Context, policy: RemoteModel) -> None:
        self.context = context
        self.ppo = context.params.ppo
        # Dr. GRPO divides by the length limit. In a mix that is the longest, so that all tokens weigh the same.
        self.loss_settings = self.ppo.model_copy(update={"max_new_tokens": longest_answer(context.params.rl_tasks)})
        self.policy = policy
        self.loss = rl_function(context.root, self.ppo, "loss")
        self.pretraining_data: PreparedSplit | None = None
        if self.ppo.ptx_coef:
            self.pretraining_data = context.training_data("pretrain")

    def start(self, step: int, experience: Experience, advantages: PerToken, kl_coef: float) -> Updates:
        """Start an update for each minibatch. `kl_coef` is the weight of a KL term in the loss."""
        ppo = self.ppo
        if step < ppo.critic_warmup_steps:
            return []

        inputs = {"sampled_log_probs": experience.sampled_log_probs, "advantages": advantages}
        if experience.has_policy_pass:
            inputs["old_log_probs"] = experience.old_log_probs
        if experience.reference_log_probs is not None:
            inputs["reference_log_probs"] = experience.reference_log_probs

        rate = learning_rate(ppo, step)
        batches = minibatches(self.context, step, len(experience.groups))
        updates = []
        for number, indices in enumerate(batches, start=step * len(batches)):
            objective = self._objective(experience, indices, kl_coef)
            examples = experience.examples(indices, **inputs)
            task = LossTask(objective, examples, ppo.temperature, with_entropy=ppo.entropy_coef > 0)
            updates.append(self.policy.step([task, *self._pretraining_tasks(number)], rate))
        return updates

    def _objective(self, experience: Experience, indices: list[int], kl_coef: float) -> Objective:
        answers = len(indices) * self.ppo.group_size
        gradient = PolicyGradient(self.loss, self.loss_settings, experience.tokens(indices), answers, kl_coef)
        if experience.has_policy_pass:
            return gradient
        return OnPolicyGradient(gradient)

    def _pretraining_tasks(self, update: int) -> list[LossTask]:
        """Make the language-model term that `ppo.ptx_coef` adds to an update, if there is one."""
        data = self.pretraining_data
        if data is None:
            return []
        size = self.ppo.ptx_batch_size
        rows = endless_slice(len(data), update * size, size, self.context.params.seed, Stream.PRETRAINING)
        groups = [record.group for record in data.take(rows)]
        tokens = sum(group.trained_tokens for group in groups)
        objective = LanguageModelling(tokens, self.ppo.ptx_coef, "ptx_loss")
        return [LossTask(objective, [TrainingExample(group) for group in groups])]


def _as_critic_metrics(metrics: Metrics) -> Metrics:
    """Rename the critic's gradient norm, to keep it apart from the policy's."""
    new_names = {"grad_norm": "critic_grad_norm"}
    return {new_names.get(name, name): value for name, value in metrics.items()}


class CriticUpdates:
    """Starts the critic's optimiser steps."""

    def __init__(self, context: Context, critic: RemoteModel) -> None:
        self.context = context
        self.ppo = context.params.ppo
        self.critic = critic

    def start(self, step: int, experience: Experience) -> tuple[PerToken, Updates]:
        """Start an update for each minibatch. Returns the values from before the updates, and the updates."""
        ppo = self.ppo
        rate = ppo.critic_learning_rate * rate_factor(ppo, step, ppo.steps)
        if experience.values is None:
            return self._update_once(experience, rate)

        _, padded_returns = gae(experience.token_rewards, padded(experience.values), ppo.gamma, ppo.lam)
        returns = experience.unpadded(padded_returns)
        updates = []
        for indices in minibatches(self.context, step, len(experience.groups)):
            objective = ValueRegression(experience.tokens(indices), ppo.value_clip)
            examples = experience.examples(indices, old_values=experience.values, returns=returns)
            update = self.critic.step([LossTask(objective, examples)], rate)
            updates.append(update.then(_as_critic_metrics))
        return experience.values, updates

    def _update_once(self, experience: Experience, rate: float) -> tuple[PerToken, Updates]:
        """Take the step's only update, whose forward pass also gives the values."""
        indices = range(len(experience.groups))
        regression = ValueRegression(experience.tokens(indices), self.ppo.value_clip)
        objective = OnPolicyValueRegression(regression, self.ppo.gamma, self.ppo.lam)
        examples = experience.examples(indices, token_rewards=experience.unpadded(experience.token_rewards))
        metrics, outputs = self.critic.step_with_outputs(LossTask(objective, examples), rate)
        return per_token(outputs), [Pending(lambda: _as_critic_metrics(metrics))]
