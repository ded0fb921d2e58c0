"""Computes each RL step's metrics, adds them to the history, and reports them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from ..diagnostics import throughput
from ..diagnostics.collapse import CollapseWatch
from ..errors import RunError
from ..planner.model_uses import role_of
from ..planner.pools import pool_sizes
from ..rewards.totals import Reward
from ..stage_inputs.context import Context
from .experience import Experience, PerToken
from .generation import flattened
from .metrics import answer_metrics, reward_metrics, sameness, task_metrics
from .outcomes import curriculum_metrics
from .rollout_source import Rollouts
from .state import Metrics, TrainerState
from .updates import learning_rate
from .validation import ValidationResult
from .wait_clock import WaitClock
from .weight_sync import sync_tolerance

#: The metrics on a step's progress line.
SHOWN = ("reward", "kl", "length", "turns", "bad_calls", "failed_episodes")
#: A run stops if none of its first so many steps has a reward.
MOST_UNSCORED_STEPS = 20


def _total(rows: PerToken) -> float:
    return sum(float(row.sum(dtype=np.float64)) for row in rows)


class StepMonitor:
    """Measures the RL loop's steps, and watches them for signs of collapse."""

    def __init__(self, context: Context, models: Mapping[str, Any], waits: WaitClock) -> None:
        self.ppo = context.params.ppo
        self.report = context.report
        self.task_names = [task.name for task in context.tasks]
        self.policy = models["policy"]
        self.waits = waits
        self.collapse_watch = CollapseWatch(self.ppo, sync_tolerance(context))
        roles = [role_of(name) for name in models]
        self.devices = sum(pool_sizes(context.cluster, roles).values())
        self._step_began = time.monotonic()

    def begin_step(self) -> None:
        """Start the step's clock."""
        self._step_began = time.monotonic()

    def measure(self, step: int, rollouts: Rollouts, experience: Experience, sampler_gap: float) -> Metrics:
        """Compute the metrics that are known before the step learns."""
        metrics: Metrics = {"step": step + 1, "learning_rate": learning_rate(self.ppo, step)}
        first_rewards = rollouts.first_rewards or experience.raw_rewards
        metrics |= reward_metrics(first_rewards, self.ppo)
        if self.ppo.resolved("max_resamples"):
            metrics["batches"] = rollouts.batches
        if experience.is_scored:
            metrics["shaped_reward"] = float(experience.rewards.mean())

        metrics |= answer_metrics(experience.answers)
        metrics["sameness"] = sameness(rollouts.samples)
        metrics |= self._token_metrics(experience)
        metrics["sampler_gap"] = sampler_gap
        versions = [sample.version for sample in flattened(rollouts.samples)]
        metrics["staleness"] = step - float(np.mean(versions))

        metrics |= task_metrics(experience.answers)
        metrics |= self._task_rewards(rollouts, first_rewards)
        if self.ppo.curriculum != "none":
            first_batch = slice(len(rollouts.records))
            metrics |= curriculum_metrics(rollouts.draws[first_batch], rollouts.outcomes.result()[first_batch])
        return metrics

    def _task_rewards(self, rollouts: Rollouts, first_rewards: Sequence[Reward]) -> Metrics:
        """Measure each named task's rewards as the whole step's are: on the first batch, before any replacing."""
        rewards_by_task: dict[str, list[Reward]] = {}
        for number, reward in enumerate(first_rewards):
            task = rollouts.draws[number // self.ppo.group_size].task
            if task:
                rewards_by_task.setdefault(task, []).append(reward)

        metrics = {}
        for task, rewards in rewards_by_task.items():
            for name, value in reward_metrics(rewards, self.ppo).items():
                metrics[f"task/{task}/{name}"] = value
        return metrics

    def record(self, metrics: Metrics, experience: Experience, state: TrainerState) -> None:
        """Add a step to the history, and report it. Speeds stay out of the history, which must repeat exactly."""
        state.history.append(metrics)
        self._require_some_reward(state)

        waits = self.waits.take()
        for name, waited in waits.items():
            state.waits[name] = state.waits.get(name, 0) + waited

        seconds = time.monotonic() - self._step_began
        tokens = sum(group.unshared_tokens for group in experience.groups)
        speed = throughput.learning_speed(self.policy.take_effort())
        speed["step_tokens_per_device_second"] = tokens / seconds / self.devices
        self.report.emit("step", values=metrics | waits | speed)

        shown = {name: metrics[name] for name in SHOWN if name in metrics}
        shown["answers/s"] = self.ppo.rollout_batch_size / seconds
        self.report.advance(1, shown | throughput.progress_figures(speed))
        self._report_new_alarms(state)

    def record_validation(self, result: ValidationResult, state: TrainerState) -> None:
        """Add a validation to the history, and report it."""
        state.add_validation(result.metrics)
        self.report.emit("step", values=result.metrics)

        text = f"Validation reward after step {result.step}: {result.metrics['validation_reward']:.3g}"
        by_task = []
        for task in self.task_names:
            name = f"task/{task}/validation_reward"
            if name in result.metrics:
                by_task.append(f"{task} {result.metrics[name]:.3g}")
        if by_task:
            text += f" ({', '.join(by_task)})"
        if result.is_best:
            text += ", the best so far"
        self.report.note(f"{text}.")

    def _token_metrics(self, experience: Experience) -> Metrics:
        """Measure the entropy and, with a reference, the KL. Both are those of the policy that wrote the answers."""
        if self.ppo.max_staleness:
            log_prob = _total(experience.sampled_log_probs)
        else:
            log_prob = _total(experience.old_log_probs)

        metrics = {}
        if experience.reference_log_probs is not None:
            metrics["kl"] = (log_prob - _total(experience.reference_log_probs)) / len(experience.lengths)
        metrics["kl_coef"] = experience.kl_coef
        metrics["entropy"] = -log_prob / sum(experience.lengths)
        return metrics

    def _require_some_reward(self, state: TrainerState) -> None:
        """Stop a run whose reward applies to nothing. A single step with no reward is normal in a mix of prompts."""
        has_run_long_enough = state.steps_done >= min(self.ppo.steps, MOST_UNSCORED_STEPS)
        if has_run_long_enough and not any("reward" in row for row in state.history):
            raise RunError(
                f"None of the answers of {state.steps_done} steps has a reward: "
                "each function gave None, or they failed."
            )

    def _report_new_alarms(self, state: TrainerState) -> None:
        for alarm in self.collapse_watch.alarms(state.history):
            if alarm.sign not in state.alarms:
                state.alarms[alarm.sign] = {"began": alarm.began, "text": alarm.text}
                self.report.emit("warning", **asdict(alarm))
