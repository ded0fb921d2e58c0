"""Scores the policy on held-out prompts during RL. It shares no random numbers and no state with the training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..datasets.render.renderer import Renderer
from ..errors import InputError, RunError
from ..rewards.totals import Reward, part_means
from ..rounds.prompts import validation_prompts
from ..stage_inputs.context import Context
from ..storage.samples import Answer, Outcome
from ..training.data_order import Stream
from .distillation import with_teacher
from .experience import per_token, sampled_log_probs
from .generation import AnswerGenerator, as_groups, requests_for
from .metrics import by_task, describe_all, episode_metrics
from .outcomes import outcomes_of
from .scoring import Scorers
from .state import Metrics, TrainerState, best_step


@dataclass(frozen=True)
class ValidationResult:
    """The metrics and the answers of the policy after `step` steps."""

    step: int
    metrics: Metrics
    answers: list[Answer]
    outcomes: list[Outcome]
    #: Whether its reward beats that of every earlier validation.
    is_best: bool


def _figures(answers: Sequence[Answer]) -> Metrics:
    """Return the validation metrics of these answers. They have no `validation_reward` if none is scored."""
    metrics = {}
    scores = [answer["reward"] for answer in answers if answer["reward"] is not None]
    if scores:
        metrics["validation_reward"] = float(np.mean(scores))
    for name, mean in part_means([answer["parts"] for answer in answers]).items():
        metrics[f"validation_reward/{name}"] = mean
    metrics["validation_length"] = float(np.mean([answer["length"] for answer in answers]))
    for name, value in episode_metrics(answers).items():
        metrics[f"validation_{name}"] = value
    return metrics


def validation_metrics(answers: Sequence[Answer], weights: Mapping[str, float]) -> Metrics:
    """Return the metrics of all answers and of each named task's.

    The tasks have even shares of the prompts, so `validation_reward` weighs their rewards as training does.
    """
    metrics = _figures(answers)
    rewards = {}
    for task, task_answers in by_task(answers).items():
        figures = _figures(task_answers)
        for name, value in figures.items():
            metrics[f"task/{task}/{name}"] = value
        if weights[task] and "validation_reward" in figures:
            rewards[task] = figures["validation_reward"]

    if rewards:
        total_weight = sum(weights[task] for task in rewards)
        metrics["validation_reward"] = sum(weights[task] / total_weight * rewards[task] for task in rewards)
    return metrics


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
        self.weights = {task.name: task.weight for task in context.tasks}
        left_out = sorted(self.weights.keys() - {record.task for record in self.records})
        if self.ppo.validate_every and left_out:
            context.report.warn(
                f"Validation leaves out {', '.join(left_out)}: a task needs two held-out prompts. Raise data.held_out."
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

        metrics: Metrics = {"step": step, **validation_metrics(answers, self.weights)}
        if "validation_reward" not in metrics:
            raise RunError(
                f"None of the {len(answers)} validation answers has a reward: no function applies, or they failed."
            )

        rewards = [Reward(answer["reward"], answer["parts"]) for answer in answers]
        outcomes = outcomes_of(range(len(self.records)), self.records, rewards)
        is_best = best_step([*state.rows, metrics]) == step
        return ValidationResult(step, metrics, answers, outcomes, is_best)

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
