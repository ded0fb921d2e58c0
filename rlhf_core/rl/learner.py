"""One step of every RL algorithm: from scored answers to advantages, and from those to updates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..algorithms.advantages import Moments, overlong
from ..algorithms.rl_objectives import estimate_advantages
from ..algorithms.selection import rl_function, rl_needs_reference
from ..cluster.worker_group import Pending
from ..datasets.render.renderer import Renderer
from ..rewards.totals import totals, with_neutral_scores
from ..stage_inputs.context import Context
from ..storage.samples import Answer
from ..trajectories import Group
from ..workers.specs import AnswerOutput
from .distillation import with_teacher
from .experience import Experience, PerToken, padded, per_token
from .metrics import answer_statistics, describe_all, reward_statistics, sameness
from .rollout_source import Rollouts
from .scoring import Scorers
from .sync_check import as_groups, prove_sync
from .updates import CriticUpdates, PolicyUpdates, mean_statistics


@dataclass
class TrainerState:
    """What the driver carries from step to step. Random numbers and data order come from the step's number."""

    kl_coef: float
    moments: list[Any] = field(default_factory=list)
    history: list[dict[str, float]] = field(default_factory=list)
    #: The validation of the policy that the run began with, as a row of step 0.
    first_validation: dict[str, float] | None = None
    #: The steps in which no answer's reward gave it an advantage over another.
    steps_without_signal: int = 0
    #: By sign: the step where it `began`, and its `text`.
    alarms: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: The seconds that the learner and the sampler have waited, by name.
    waits: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> Self:
        """Read the state from a checkpoint, which may hold more than this."""
        return cls(**{each.name: saved[each.name] for each in fields(cls) if each.name in saved})

    @property
    def rows(self) -> list[dict[str, float]]:
        """The history, after the row of step 0 if that was validated."""
        return [self.first_validation, *self.history] if self.first_validation else self.history


def _total(rows: PerToken) -> float:
    return sum(float(row.sum(dtype=np.float64)) for row in rows)


def _token_statistics(experience: Experience, is_stale: bool) -> dict[str, float]:
    """Measure the entropy and, with a reference, the KL. Both are those of the policy that drew the answers."""
    log_prob = _total(experience.sampled_log_probs if is_stale else experience.old_log_probs)
    statistics = {}
    if experience.reference_log_probs is not None:
        statistics["kl"] = (log_prob - _total(experience.reference_log_probs)) / len(experience.lengths)
    return statistics | {"kl_coef": experience.kl_coef, "entropy": -log_prob / sum(experience.lengths)}


class Learner:
    def __init__(self, context: Context, remotes: Mapping[str, Any], renderer: Renderer, rewards: Scorers) -> None:
        self.context, self.ppo = context, context.params.ppo
        self.remotes, self.renderer, self.rewards = remotes, renderer, rewards
        self.advantage = rl_function(context.root, self.ppo, "advantage")
        self.needs_reference = rl_needs_reference(context.root, self.ppo)
        self.policy = remotes["policy"]
        self.policy_updates = PolicyUpdates(context, self.policy)
        self.critic_updates = CriticUpdates(context, remotes["critic"], self.policy) if "critic" in remotes else None

    def _shaped(self, state: TrainerState, scores: Tensor, answers: Sequence[Answer], drawn: Rollouts) -> Tensor:
        if self.ppo.normalise_reward:
            moments = Moments(*state.moments).including(scores)
            state.moments = [moments.count, moments.mean, moments.variance]
            scores = moments.standardise(scores)
        if self.ppo.reward_clip:
            share = float((scores.abs() > self.ppo.reward_clip).float().mean())
            if share > 0.5:
                self.context.report.warn_once(
                    "clipped",
                    f"{share:.0%} of the rewards lie beyond ppo.reward_clip ({self.ppo.reward_clip:g}), and so count "
                    "as equal. Raise it, lower the reward's weight, or set ppo.normalise_reward.",
                )
            scores = scores.clamp(-self.ppo.reward_clip, self.ppo.reward_clip)
        finished = torch.tensor([answer["finished"] for answer in answers])
        samples = [each for own in drawn.samples for each in own]
        lengths = torch.tensor([len(each.tokens) for each in samples])
        too_long = overlong(lengths, self.ppo.max_new_tokens, self.ppo.part("overlong_share"))
        shaped = scores - self.ppo.missing_eos_penalty * ~finished - self.ppo.overlong_penalty * too_long
        # Crashing the environment must be no way around a penalty.
        shaped[torch.tensor([each.has_failed for each in samples])] = torch.nan
        return torch.tensor(with_neutral_scores(shaped.numpy(), self.ppo.samples), dtype=torch.float32)

    def _reference_pass(self, groups: list[Group]) -> Pending[list[list[AnswerOutput]]] | None:
        """Start the pass for the first policy's log-probs, if anything reads them."""
        if not self.needs_reference:
            return None
        if "reference" in self.remotes:
            return self.remotes["reference"].infer(groups, self.ppo.temperature)
        return self.policy.infer(groups, self.ppo.temperature, without_adapters=True)

    def collect(
        self, step: int, drawn: Rollouts, state: TrainerState
    ) -> tuple[Experience, dict[str, float], list[Answer]]:
        """Have every model read the step's answers. Returns what the losses need, statistics, and a row for each."""
        ppo, records, samples = self.ppo, drawn.records, drawn.samples
        groups = as_groups(records, samples)

        self.context.report.emit("activity", name="scoring")
        by_policy = self.policy_updates.old_log_probs(step, groups)
        by_critic = self.critic_updates.values(step, groups) if self.critic_updates else None
        by_reference = self._reference_pass(groups)
        by_teacher = self.remotes["teacher"].infer(groups, ppo.temperature) if "teacher" in self.remotes else None
        rewards = drawn.rewards.result()
        if by_teacher:
            rewards = with_teacher(rewards, samples, by_teacher.result(), is_total=not self.rewards)
        answers = describe_all(records, samples, rewards, self.renderer)

        # Without the policy's pass, the sampler's log-probs stand in, and the update reports the true figures.
        gap = drawn.gap
        if gap is None:
            gap = prove_sync(self.context, samples, by_policy.result()) if by_policy else 0.0
        sampled_log_probs = [sample.log_probs for group in samples for sample in group]
        scores = torch.tensor(with_neutral_scores(totals(rewards), ppo.samples), dtype=torch.float32)
        is_scored = any(each.total is not None for each in rewards)
        shaped = self._shaped(state, scores, answers, drawn) if is_scored else scores
        experience = Experience(
            groups=groups,
            sampled_log_probs=sampled_log_probs,
            old_log_probs=per_token(by_policy.result()) if by_policy else sampled_log_probs,
            rewards=shaped,
            kl_coef=state.kl_coef,
            is_scored=is_scored,
            reference_log_probs=per_token(by_reference.result()) if by_reference else None,
            teacher_log_probs=per_token(by_teacher.result()) if by_teacher else None,
            values=by_critic.result() if by_critic else None,
        )
        statistics = {
            **reward_statistics(drawn.first_rewards or rewards, ppo),
            **({"batches": drawn.batches} if ppo.part("max_resamples") else {}),
            **({"shaped_reward": float(shaped.mean())} if is_scored else {}),
            **answer_statistics(answers),
            "sameness": sameness(samples),
            **_token_statistics(experience, is_stale=ppo.max_staleness > 0),
            "sampler_gap": gap,
            "staleness": step - float(np.mean([each.version for own in samples for each in own])),
        }
        return experience, statistics, answers

    def _advantages(self, experience: Experience, values: PerToken | None) -> PerToken:
        """Call the advantage function. Only what it reads is padded for it."""
        available = {
            "values": values,
            "old_log_probs": experience.old_log_probs,
            "teacher_log_probs": experience.teacher_log_probs,
        }
        read = {name: padded(rows) for name, rows in available.items() if rows and self.advantage.may_read(name)}
        token_rewards = experience.token_rewards if self.advantage.takes("token_rewards") else None
        if read or token_rewards is not None or self.advantage.may_read("mask"):
            mask = experience.mask
        else:  # it gives one advantage for each answer
            mask = torch.ones(len(experience.rewards), 1, dtype=torch.bool)
        advantages = estimate_advantages(self.advantage, self.ppo, experience.rewards, token_rewards, mask, **read)
        return experience.unpadded(advantages)

    def _differ(self, experience: Experience) -> bool:
        """Whether any answers that the algorithm compares have different rewards. A lone answer has none to equal."""
        size = self.ppo.samples if self.ppo.needs.group_size > 1 else len(experience.rewards)
        groups = experience.rewards.view(-1, size)
        return size == 1 or bool((groups != groups[:, :1]).any())

    def learn(self, step: int, experience: Experience, state: TrainerState) -> dict[str, float]:
        """Update the critic and the policy. Returns the means of their statistics. Unscored answers update neither."""
        if not (experience.is_scored or self.ppo.needs.teacher):
            state.steps_without_signal += 1
            return {}
        self.context.report.emit("activity", name="learning")
        values, updates = self.critic_updates.start(step, experience) if self.critic_updates else (None, [])
        advantages = self._advantages(experience, values)
        has_advantages = any(row.any() for row in advantages)
        # A critic's errors and the KL penalty give advantages too, which say nothing about the reward.
        has_signal = has_advantages and (self.ppo.needs.teacher or bool(self.ppo.advantage) or self._differ(experience))
        state.steps_without_signal += not has_signal
        if step == 0 and not has_advantages and experience.rewards.std() > 0:
            self.context.report.warn(
                "Every advantage is 0, so the reward teaches nothing. Check that the rewards differ and, if the "
                f"advantage compares a prompt's answers, ppo.samples_per_prompt ({self.ppo.samples})."
            )
        # The KL penalty is in `token_rewards`. Where the advantage does not read those, it goes into the loss.
        kl_coef = 0.0 if self.advantage.takes("token_rewards") else state.kl_coef
        updates += self.policy_updates.start(step, experience, advantages, kl_coef)
        return mean_statistics(updates)
