"""Scores the policy on held-out prompts during RL. It shares no random numbers and no state with the training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..datasets.render.renderer import Renderer
from ..errors import InputError, RunError
from ..rewards.totals import part_means
from ..rounds.prompts import validation_prompts
from ..stage_inputs.context import Context
from ..storage.samples import Answer
from ..training.data_order import Stream
from .distillation import with_teacher
from .experience import per_token, sampled_log_probs
from .generation import AnswerGenerator, as_groups, requests_for
from .metrics import describe_all, episode_metrics
from .scoring import Scorers
from .state import Metrics, TrainerState, best_step


@dataclass(frozen=True)
class ValidationResult:
    """The metrics and the answers of the policy after `step` steps."""

    step: int
    metrics: Metrics
    answers: list[Answer]
    #: Whether its reward beats that of every earlier validation.
    is_best: bool


class Validation:
    """Has the policy answer each validation prompt once, always with the same seeds."""

    def __init__(self, context: Context, renderer: Renderer, scorers: Scorers) -> None:
        self.context = context
        self.ppo = context.params.ppo
        self.renderer = renderer
        self.scorers = scorers
        self.generator = AnswerGenerator(context, renderer, self.ppo.temperature)
        self.records = validation_prompts(context.root, self.ppo)
        if self.ppo.validate_every and not self.records:
            raise InputError(
                "ppo.validate_every needs at least two held-out prompts, since the evaluation gets others than "
                "validation does. Raise data.held_out."
            )

        #: The numbers of finished steps at which the policy is validated.
        self.steps: set[int] = set()
        if self.ppo.validate_every:
            self.steps = {*range(0, self.ppo.steps, self.ppo.validate_every), self.ppo.steps}

    def is_due(self, state: TrainerState) -> bool:
        """Return whether the policy is to be validated now. A checkpoint may hold the result already."""
        has_result = state.history and "validation_reward" in state.history[-1]
        return state.steps_done in self.steps and not has_result

    def run(self, models: Mapping[str, Any], state: TrainerState) -> ValidationResult:
        """Sync the sampler, and have it answer the validation prompts."""
        step = state.steps_done
        self.context.report.emit("activity", name="validating")
        answers = []
        for first in range(0, len(self.records), self.ppo.rollout_batch_size):
            answers += self._scored_answers(models, first, step)

        scores = [answer["reward"] for answer in answers if answer["reward"] is not None]
        if not scores:
            raise RunError(
                f"None of the {len(answers)} validation answers has a reward: no function applies, or they failed."
            )

        metrics: Metrics = {"step": step, "validation_reward": float(np.mean(scores))}
        for name, mean in part_means([answer["parts"] for answer in answers]).items():
            metrics[f"validation_reward/{name}"] = mean
        metrics["validation_length"] = float(np.mean([answer["length"] for answer in answers]))
        for name, value in episode_metrics(answers).items():
            metrics[f"validation_{name}"] = value
        is_best = best_step([*state.rows, metrics]) == step
        return ValidationResult(step, metrics, answers, is_best)

    def _scored_answers(self, models: Mapping[str, Any], first: int, step: int) -> list[Answer]:
        """Answer and score one batch of prompts. It has as many answers as a training step, as the plan assumes."""
        records = self.records[first : first + self.ppo.rollout_batch_size]
        sampler = models["sampler"]
        sampler.load_weights(models["policy"])
        requests = requests_for(records, first, 1, self.context.params.seed, Stream.VALIDATION)
        samples = self.generator.generate(sampler, requests)

        rewards = self.scorers.score(models, records, samples, step, lane="validation").result()
        if "teacher" in models:
            outputs = models["teacher"].infer(as_groups(records, samples), self.ppo.temperature).result()
            rewards = with_teacher(rewards, sampled_log_probs(samples), per_token(outputs), is_total=not self.scorers)

        answers = describe_all(records, samples, rewards, self.renderer)
        for answer in answers:
            answer["group"] += first
        return answers
