"""Gives each sampled answer its reward: a weighted sum of reward models, functions, services and LLM judges."""

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from ..cluster.worker_group import Pending
from ..config.reward_kinds import reward_kind_of
from ..datasets.prepared import PreparedRow
from ..datasets.render.renderer import Renderer
from ..errors import RunError
from ..models.files import find_model
from ..rewards.external import open_reward
from ..rewards.interface import ExternalReward
from ..rewards.sources import short_name
from ..rewards.totals import Reward, RewardPart, combine_parts
from ..runtime.threads import run_in_threads
from ..stage_inputs.context import Context
from ..trajectories import Trajectory
from ..workers.remote import WorkerSpec
from .generation import flattened
from .model_scorer import ModelScorer
from .reward_inputs import Scorable, reward_inputs, scorables
from .trial_answers import TrialAnswers

MAIN_LANE = 0
#: The name of the part of the reward that an environment gives.
ENVIRONMENT = "environment"


class Scorers:
    """The parts of a reward, with their weights. Start the workers in `specs`, and then call `score`.

    Functions, services and judges are the external parts. They are opened once for each lane, and one thread at a
    time uses a lane. So several steps can be scored at once, and validation shares no state with training.
    """

    def __init__(self, context: Context, renderer: Renderer, trial_root: Path | None = None) -> None:
        """External rewards are tried on the prepared prompts of the workspace, or on those under `trial_root`."""
        self.context = context
        self.renderer = renderer
        self.trial_root = trial_root or context.root
        #: These three are keyed by the parts' names, which the metrics use.
        self.weights: dict[str, float] = {}
        self.models: dict[str, ModelScorer] = {}
        self.external_sources: dict[str, str] = {}
        #: The tasks that each part scores. With None it scores all.
        self.tasks: dict[str, Collection[str] | None] = {}
        self._lanes: dict[Hashable, dict[str, ExternalReward]] = {}
        self._has_environment = False

    def __bool__(self) -> bool:
        return bool(self.weights)

    @property
    def specs(self) -> dict[str, WorkerSpec]:
        """The reward models' specs, by the names of their workers."""
        return {scorer.name: scorer.spec for scorer in self.models.values()}

    def add(
        self,
        name: str,
        source: str,
        weight: float = 1.0,
        label: str | None = None,
        folder: Path | None = None,
        tasks: Collection[str] | None = None,
    ) -> None:
        """Add a part. If it is a model, `name` is that of its workers, and `folder` may say where its files are."""
        context = self.context
        part = short_name(source)
        if part in self.weights:
            part = f"{part}-{len(self.weights) + 1}"
        self.weights[part] = weight
        self.tasks[part] = tasks

        if reward_kind_of(source) == "model":
            folder = folder or find_model(context.root, context.uses[name].source)
            self.models[part] = ModelScorer(context, name, folder, self.renderer, label)
        else:
            self.external_sources[part] = source
            self.open_lane(MAIN_LANE)

    def add_environment(self) -> None:
        """Add the reward that each episode's environment gives."""
        self.weights[ENVIRONMENT] = 1.0
        self._has_environment = True

    def open_lane(self, lane: Hashable) -> dict[str, ExternalReward]:
        """Return a lane's external rewards, and open those that it lacks. A function gets a process for each lane."""
        context = self.context
        opened = self._lanes.setdefault(lane, {})
        for part, source in self.external_sources.items():
            if part not in opened:
                reward = open_reward(context.root, source, context.cluster, context.report.warn)
                opened[part] = reward
                context.cleanup.callback(reward.close)
                reward.adapt_to(TrialAnswers(self.trial_root, self.renderer.tokenizer, self.tasks[part]).made_up())
        return opened

    def score(
        self,
        models: Mapping[str, Any],
        records: Sequence[PreparedRow],
        samples: Sequence[Sequence[Trajectory]],
        step: int | None = None,
        lane: Hashable = MAIN_LANE,
        external: Future[dict[str, RewardPart]] | None = None,
    ) -> Pending[list[Reward]]:
        """Start to compute each answer's reward. `step` is that of the RL loop.

        The external parts are called while the models compute, unless they are already under way as `external`.
        """
        model_parts = self._start_models(models, records, samples)

        def total() -> list[Reward]:
            parts = {}
            if external:
                parts.update(external.result())
            else:
                parts.update(self.external_parts(records, samples, step, lane))
            for part, pending in model_parts.items():
                parts[part] = pending.result()
            return self._add_up(parts, flattened(samples))

        return Pending(total)

    def external_parts(
        self, records: Sequence[PreparedRow], samples: Sequence[Sequence[Trajectory]], step: int | None, lane: Hashable
    ) -> dict[str, RewardPart]:
        """Call the external rewards side by side. Any thread may call this for a lane that is open."""
        opened = self.open_lane(lane)
        if not opened:
            return {}
        steps = self.context.params.ppo.steps
        if step is None:
            step = steps
        answers = scorables(records, samples)

        calls = {}
        for part, reward in opened.items():
            inputs = reward_inputs(self._scored_by(part, answers), self.renderer, progress=(step, steps))
            if inputs:
                calls[part] = functools.partial(reward, inputs)

        parts = {}
        for part, scores in zip(calls, run_in_threads(list(calls.values())), strict=True):
            parts[part] = self._spread(part, answers, scores, opened[part].may_not_apply)
        return parts

    def _covers(self, part: str, scorable: Scorable) -> bool:
        tasks = self.tasks[part]
        return tasks is None or scorable.record.task in tasks

    def _scored_by(self, part: str, answers: Sequence[Scorable]) -> list[Scorable]:
        return [scorable for scorable in answers if self._covers(part, scorable)]

    def _spread(
        self, part: str, answers: Sequence[Scorable], scores: Sequence[float | None], may_not_apply: bool = False
    ) -> RewardPart:
        """Put a part's scores in their places among all answers. Those of other tasks get None."""
        covers = []
        for scorable in answers:
            covers += [self._covers(part, scorable)] * len(scorable.texts)

        remaining = iter(scores)
        rewards = [next(remaining) if is_covered else None for is_covered in covers]
        return RewardPart(self.weights[part], rewards, may_not_apply, covers)

    def _start_models(
        self, models: Mapping[str, Any], records: Sequence[PreparedRow], samples: Sequence[Sequence[Trajectory]]
    ) -> dict[str, Pending[RewardPart]]:
        if not self.models:
            return {}
        answers = scorables(records, samples)

        started = {}
        for part, scorer in self.models.items():
            own_answers = self._scored_by(part, answers)
            if own_answers:
                as_part = functools.partial(self._model_part, part, answers)
                started[part] = scorer.score(models, own_answers).then(as_part)
        return started

    def _model_part(self, part: str, answers: Sequence[Scorable], scores: list[float]) -> RewardPart:
        if not np.isfinite(scores).all():
            name = self.models[part].name
            raise RunError(f"The {name} model gave a NaN or infinite score, so nothing was published.")
        return self._spread(part, answers, scores)

    def _add_up(self, parts: dict[str, RewardPart], samples: list[Trajectory]) -> list[Reward]:
        """Return a reward for each sample. The parts have no score for failed episodes, which stay unscored."""
        scored = [sample for sample in samples if not sample.has_failed]
        if self._has_environment:
            earned = [sample.transcript.reward if sample.transcript else None for sample in scored]
            parts[ENVIRONMENT] = RewardPart(1.0, earned, may_not_apply=True)

        sums = []
        if scored:
            sums = combine_parts(parts, len(scored))
        self._warn_of_unscored(sums)

        remaining = iter(sums)
        return [Reward(None, {}) if sample.has_failed else next(remaining) for sample in samples]

    def _warn_of_unscored(self, rewards: Sequence[Reward]) -> None:
        unscored = sum(1 for reward in rewards if reward.total is None)
        if self.weights and unscored:
            self.context.report.warn_once(
                f"unscored by {list(self.weights)}",
                f"{unscored} of {len(rewards)} answers are unscored: no reward applies to them, or a verdict "
                "could not be read. They are not taken as 0. The metrics count all such answers as `unscored`.",
            )


def training_rewards(context: Context, renderer: Renderer) -> Scorers:
    """Build the reward that training optimises: what the `reward` stage made or was given, plus the other parts."""
    scorers = Scorers(context, renderer)
    if context.plays_episodes:
        scorers.add_environment()
    for name, part in context.locations.rewards.items():
        scorers.add(name, part.source, part.weight, tasks=part.tasks)
    return scorers
