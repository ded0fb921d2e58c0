"""Scoring the policy on held-out prompts during RL. It shares no random numbers and no state with the training."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..datasets.render.renderer import Renderer
from ..errors import InputError, RunError
from ..rewards.totals import Reward, part_means
from ..rounds.prompts import validation_prompts
from ..stage_inputs.context import Context
from ..storage.samples import Answer
from .distillation import with_teacher
from .generation import AnswerGenerator
from .metrics import describe_all, episode_statistics
from .scoring import Scorers
from .sync_check import as_groups, requests_for

#: Keeps these random numbers apart from the other stages'. Every validation gets the same ones.
STREAM = 6


class Validation:
    def __init__(self, context: Context, renderer: Renderer, rewards: Scorers) -> None:
        self.context, self.ppo, self.renderer, self.rewards = context, context.params.ppo, renderer, rewards
        self.answering = AnswerGenerator(context, renderer, self.ppo.max_new_tokens, self.ppo.temperature)
        self.records = validation_prompts(context.root, self.ppo)
        if self.ppo.validate_every and not self.records:
            raise InputError(
                "ppo.validate_every needs at least two held-out prompts, since the evaluation gets others than "
                "validation does. Raise data.held_out."
            )

    def is_due(self, done: int) -> bool:
        every = self.ppo.validate_every
        return bool(every and (done % every == 0 or done == self.ppo.steps))

    def _score(self, remotes: Mapping[str, Any], first: int, done: int) -> list[Answer]:
        """Answer and score as many prompts as a training step has answers, which is what the memory plan counts."""
        records = self.records[first : first + self.ppo.rollout_batch_size]
        remotes["sampler"].load_weights(remotes["policy"])
        requests = requests_for(records, first, 1, self.context.params.seed, STREAM)
        samples = self.answering(remotes["sampler"], requests)
        rewards: list[Reward] = self.rewards.score(remotes, records, samples, done, lane="validation").result()
        if "teacher" in remotes:
            outputs = remotes["teacher"].infer(as_groups(records, samples), self.ppo.temperature).result()
            rewards = with_teacher(rewards, samples, outputs, is_total=not self.rewards)
        return [row | {"group": first + row["group"]} for row in describe_all(records, samples, rewards, self.renderer)]

    def __call__(self, remotes: Mapping[str, Any], done: int) -> tuple[dict[str, float], list[Answer]]:
        """Validate the policy after `done` steps. Returns the statistics and the answers."""
        self.context.report.emit("activity", name="validating")
        starts = range(0, len(self.records), self.ppo.rollout_batch_size)
        answers = [answer for first in starts for answer in self._score(remotes, first, done)]
        if not (scores := [answer["reward"] for answer in answers if answer["reward"] is not None]):
            raise RunError(
                f"None of the {len(answers)} validation answers has a reward: no function applies, or they failed."
            )
        parts = part_means([answer["parts"] for answer in answers])
        return {
            "validation_reward": float(np.mean(scores)),
            **{f"validation_reward/{name}": mean for name, mean in parts.items()},
            "validation_length": float(np.mean([answer["length"] for answer in answers])),
            **{f"validation_{name}": value for name, value in episode_statistics(answers).items()},
        }, answers
