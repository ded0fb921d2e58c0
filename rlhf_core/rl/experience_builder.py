"""Turns a step's rollouts into experience: every model reads the answers, and the rewards are shaped."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..algorithms.advantages import Moments, overlong_share
from ..algorithms.selection import rl_needs_reference
from ..cluster.worker_group import Pending
from ..datasets.render.renderer import Renderer
from ..rewards.totals import Reward, totals, with_neutral_scores
from ..stage_inputs.context import Context
from ..storage.samples import Answer
from ..trajectories import Group
from . import updates
from .distillation import with_teacher
from .experience import Experience, PerToken, per_token, sampled_log_probs
from .generation import as_groups, flattened
from .metrics import describe_all
from .rollout_source import Rollouts
from .scoring import Scorers
from .state import TrainerState


def _result_of(model_pass: Pending[PerToken] | None) -> PerToken | None:
    if model_pass is None:
        return None
    return model_pass.result()


def _neutral_by_task(scores: np.ndarray, tasks: np.ndarray, group_size: int) -> Tensor:
    """Replace each NaN with the mean score of its prompt, or else of its task, or else of the batch."""
    filled = with_neutral_scores(scores, group_size)
    for task in np.unique(tasks[~np.isnan(scores)]):
        filled[tasks == task] = with_neutral_scores(scores[tasks == task], group_size)
    return torch.tensor(filled, dtype=torch.float32)


def _standardised(scores: Tensor, tasks: np.ndarray, is_scored: np.ndarray, state: TrainerState) -> Tensor:
    """Standardise each task's scores by its own rewards so far, so that no task's scale drowns the others."""
    result = torch.zeros_like(scores)
    for task in np.unique(tasks[is_scored]).tolist():
        is_own = torch.from_numpy(tasks == task)
        moments = Moments(*state.moments.get(task, [])).including(scores[is_own])
        state.moments[task] = [moments.count, moments.mean, moments.variance]
        result[is_own] = moments.standardise(scores[is_own])
    return result


class ExperienceBuilder:
    """Runs the forward passes of the policy, the critic, the reference and the teacher over a step's answers."""

    def __init__(self, context: Context, models: Mapping[str, Any], renderer: Renderer, scorers: Scorers) -> None:
        self.context = context
        self.ppo = context.params.ppo
        self.models = models
        self.renderer = renderer
        self.scorers = scorers
        self.limits = {task.name: task.max_new_tokens for task in context.tasks}
        self.needs_reference = rl_needs_reference(context.root, self.ppo)

    def build(self, step: int, rollouts: Rollouts, state: TrainerState) -> Experience:
        """Gather all that the losses need. The passes start together, so models on different devices overlap."""
        groups = as_groups(rollouts.records, rollouts.samples)
        self.context.report.emit("activity", name="scoring")
        policy_pass = self._start_policy(step, groups)
        critic_pass = self._start_critic(step, groups)
        reference_pass = self._start_reference(groups)
        teacher_pass = self._start_teacher(groups)

        rewards = rollouts.rewards.result()
        from_sampler = sampled_log_probs(rollouts.samples)
        from_teacher = _result_of(teacher_pass)
        if from_teacher is not None:
            rewards = with_teacher(rewards, from_sampler, from_teacher, is_total=not self.scorers)
        answers = describe_all(rollouts.records, rollouts.samples, rewards, self.renderer)

        from_policy = _result_of(policy_pass)
        return Experience(
            groups=groups,
            answers=answers,
            raw_rewards=rewards,
            rewards=self._shaped(rewards, rollouts, answers, state),
            kl_coef=state.kl_coef,
            sampled_log_probs=from_sampler,
            old_log_probs=from_policy or from_sampler,
            has_policy_pass=from_policy is not None,
            reference_log_probs=_result_of(reference_pass),
            teacher_log_probs=from_teacher,
            values=_result_of(critic_pass),
        )

    def _start_policy(self, step: int, groups: list[Group]) -> Pending[PerToken] | None:
        """Start the pass for the old log-probs, unless the update will compute them."""
        if updates.updates_once(self.ppo, step):
            return None
        return self.models["policy"].infer(groups, self.ppo.temperature).then(per_token)

    def _start_critic(self, step: int, groups: list[Group]) -> Pending[PerToken] | None:
        """Start the pass for the values, unless the update will compute them.

        The policy's update must then wait for the critic's. That is free only where they share their devices.
        """
        critic = self.models.get("critic")
        if critic is None:
            return None
        shares_devices = critic.ranks.pool == self.models["policy"].ranks.pool
        if shares_devices and updates.updates_once(self.ppo, step):
            return None
        return critic.infer(groups).then(per_token)

    def _start_reference(self, groups: list[Group]) -> Pending[PerToken] | None:
        """Start the pass for the first policy's log-probs, if anything reads them."""
        if not self.needs_reference:
            return None
        if "reference" in self.models:
            outputs = self.models["reference"].infer(groups, self.ppo.temperature)
        else:  # with its adapters off, a LoRA policy is its own reference
            outputs = self.models["policy"].infer(groups, self.ppo.temperature, without_adapters=True)
        return outputs.then(per_token)

    def _start_teacher(self, groups: list[Group]) -> Pending[PerToken] | None:
        if "teacher" not in self.models:
            return None
        return self.models["teacher"].infer(groups, self.ppo.temperature).then(per_token)

    def _shaped(
        self, rewards: Sequence[Reward], rollouts: Rollouts, answers: Sequence[Answer], state: TrainerState
    ) -> Tensor:
        """Normalise and clip the rewards, and take off the penalties for unfinished and overlong answers."""
        ppo = self.ppo
        samples = flattened(rollouts.samples)
        tasks = np.repeat([record.task for record in rollouts.records], ppo.group_size)
        raw_scores = totals(rewards)
        scores = _neutral_by_task(raw_scores, tasks, ppo.group_size)
        if all(reward.total is None for reward in rewards):
            return scores

        if ppo.normalise_reward:
            scores = _standardised(scores, tasks, ~np.isnan(raw_scores), state)
        if ppo.reward_clip:
            scores = self._clipped(scores, ppo.reward_clip)

        is_unfinished = torch.tensor([not answer["finished"] for answer in answers])
        lengths = torch.tensor([sample.new_tokens for sample in samples])
        limits = torch.tensor([self.limits[task] for task in tasks])
        excess_length = overlong_share(lengths, limits, ppo.resolved("overlong_share"))
        shaped = scores - ppo.missing_eos_penalty * is_unfinished - ppo.overlong_penalty * excess_length

        # A failed episode gets its group's mean, so that crashing the environment is no way around a penalty.
        has_failed = torch.tensor([sample.has_failed for sample in samples])
        shaped[has_failed] = torch.nan
        return _neutral_by_task(shaped.numpy(), tasks, ppo.group_size)

    def _clipped(self, scores: Tensor, limit: float) -> Tensor:
        """Clip the scores, and warn once if that makes most of them equal."""
        share = float((scores.abs() > limit).float().mean())
        if share > 0.5:
            self.context.report.warn_once(
                "clipped",
                f"{share:.0%} of the rewards lie beyond ppo.reward_clip ({limit:g}), and so count "
                "as equal. Raise it, lower the reward's weight, or set ppo.normalise_reward.",
            )
        return scores.clamp(-limit, limit)
