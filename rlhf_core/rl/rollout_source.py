"""Gives each RL step its rollouts: prompts, their sampled answers, and the answers' rewards.

Batches are sampled up to `ppo.max_staleness` steps ahead of learning. With a staleness of k, step s learns from the
policy as it was after max(0, s - k) steps, however long anything takes. A staleness of 0 is the synchronous loop.
"""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..cluster.worker_group import Pending
from ..datasets.prepared import PreparedRow
from ..datasets.render.renderer import Renderer
from ..rewards.totals import Reward, RewardPart
from ..runtime.threads import in_background
from ..stage_inputs.context import Context
from ..stage_inputs.snapshots import PPO_ROUND, read_snapshot
from ..storage.samples import Outcome
from ..training.data_order import Stream
from .curriculum import CURRICULA
from .generation import AnswerGenerator, Samples, requests_for
from .in_flight import InFlight
from .metrics import rewards_differ
from .outcomes import outcomes_of
from .prompt_source import Draw
from .scoring import Scorers
from .training_prompts import TrainingPrompts
from .wait_clock import WaitClock
from .weight_sync import WeightSync


@dataclass(frozen=True)
class Rollouts:
    """A step's prompts, each with its answers, and the reward of each answer."""

    records: Sequence[PreparedRow]
    samples: Samples
    rewards: Pending[list[Reward]]
    #: Every prompt that was drawn for the step, including those that were replaced. The first batch comes first.
    draws: Sequence[Draw]
    #: The outcome of each of those.
    outcomes: Pending[list[Outcome]]
    #: How many batches were sampled. It is above 1 where prompts were replaced.
    batches: int = 1
    #: Where prompts can be replaced: the rewards of the first batch, which that choice has not biased.
    first_rewards: Sequence[Reward] | None = None


@dataclass
class RolloutBatch:
    """A batch of prompts on its way through sampling and scoring."""

    step: int
    draws: Sequence[Draw]
    records: Sequence[PreparedRow]
    pending_samples: Pending[Samples]
    #: What functions, services and judges give. A thread calls them as soon as the answers are there.
    external_rewards: Future[dict[str, RewardPart]] | None = None
    #: The answers, once the driver has waited for them.
    samples: Samples | None = None
    #: The whole rewards, once scoring has begun.
    rewards: Pending[list[Reward]] | None = None


def _outcomes(draws: Sequence[Draw], records: Sequence[PreparedRow], rewards: Sequence[Reward]) -> list[Outcome]:
    return outcomes_of([draw.row for draw in draws], records, rewards)


def _useful_first(draws: Sequence[Draw], is_useful: np.ndarray, shares: Mapping[str, int]) -> list[int]:
    """Return the indices of as many prompts of each task as its share, with the useful ones preferred."""
    places = dict(shares)
    kept = []
    for index in np.argsort(~is_useful, kind="stable"):
        task = draws[index].task
        if places[task]:
            places[task] -= 1
            kept.append(index)
    return kept


class RolloutSource:
    """Chooses each step's prompts, and has them answered and scored."""

    def __init__(
        self,
        context: Context,
        models: Mapping[str, Any],
        renderer: Renderer,
        scorers: Scorers,
        weight_sync: WeightSync,
        waits: WaitClock,
    ) -> None:
        self.context = context
        self.ppo = context.params.ppo
        self.models = models
        self.scorers = scorers
        self.weight_sync = weight_sync
        self.waits = waits
        self.generator = AnswerGenerator(context, renderer, self.ppo.temperature)
        self.in_flight = InFlight(self.ppo.max_staleness, renderer)

        self.prompts_per_batch = self.ppo.rollout_batch_size // self.ppo.group_size
        self.most_batches = 1 + self.ppo.resolved("max_resamples")
        self.seed = [context.params.seed, Stream.RL_PROMPTS.value]
        ppo_round = read_snapshot(context.root, PPO_ROUND)
        if ppo_round:  # each round whose candidate this is draws other prompts and answers
            self.seed.append(int(ppo_round[0]))
        self.prompts = TrainingPrompts(context, renderer, self.seed)
        weights = {task.name: task.weight for task in context.tasks}
        self.prompt_source = CURRICULA[self.ppo.curriculum](
            self.prompts.rows_by_task(), weights, self.prompts_per_batch, self.most_batches, self.seed
        )

        #: The first batch of each step that has been started and not yet learnt from.
        self._started: dict[int, RolloutBatch] = {}
        # Steps that are scored at the same time use different lanes.
        self._lanes = 1 + self.ppo.max_staleness
        for lane in range(self._lanes):
            scorers.open_lane(lane)

    def finish_earlier_batches(self) -> None:
        """Wait for the answers that earlier steps have asked for, and start to score them."""
        for batch in self._started.values():
            if batch.step < self.ppo.steps:
                self._start_scoring(batch)

    def sample(self, step: int) -> RolloutBatch:
        """Start the batches that this step's weights are to write, and wait for the step's own answers."""
        if self.most_batches > 1:
            # Replacements are needed in this step, so they must not queue behind a later step's batch.
            self._start_batches(step, last=step)
        else:
            self._start_batches(step, last=step + self.ppo.max_staleness)
        batch = self._started[step]
        self._wait_for_samples(batch)
        return batch

    def score(self, batch: RolloutBatch) -> Rollouts:
        """Start to score a step's batch. Under `ppo.max_resamples`, replace the prompts that would teach nothing."""
        if self.most_batches > 1:
            rollouts = self._with_replacements(batch)
            self._start_batches(batch.step, last=batch.step + self.ppo.max_staleness)
        else:
            samples = self._wait_for_samples(batch)
            rewards = self._start_scoring(batch)
            outcomes = Pending(functools.cache(lambda: _outcomes(batch.draws, batch.records, rewards.result())))
            rollouts = Rollouts(batch.records, samples, rewards, batch.draws, outcomes)
        del self._started[batch.step]
        return rollouts

    def _start_batches(self, current_step: int, last: int) -> None:
        """Start the first batch of each step up to `last` that has none yet."""
        # A run that may be extended samples past its end, as the longer run would have.
        if not self.context.cluster.keep_last_checkpoint:
            last = min(last, self.ppo.steps - 1)
        for step in range(current_step, last + 1):
            if step not in self._started:
                draws = self.prompt_source.first_batch(step)
                batch = self._start_batch(step, 0, draws, current_step, self._restored_samples(step))
                self._started[step] = batch
                self.in_flight.batches[step] = batch.pending_samples

    def _restored_samples(self, step: int) -> Pending[Samples] | None:
        """Return a checkpoint's answers for this step, unless so many failed that every resume would stop at them."""
        restored = self.in_flight.batches.get(step)
        if restored and self.generator.has_too_many_failures(restored.result()):
            self.context.report.warn(f"Step {step + 1} is sampled again, by newer weights, as its episodes had failed.")
            return None
        return restored

    def _start_batch(
        self, step: int, number: int, draws: Sequence[Draw], current_step: int, restored: Pending[Samples] | None = None
    ) -> RolloutBatch:
        """Start to sample batch `number` of a step, and to call its external rewards."""
        first = (step * self.most_batches + number) * self.prompts_per_batch
        records = self.prompts.take([draw.row for draw in draws])
        pending_samples = restored or self._start_sampling(records, first, current_step)

        def call_external_rewards() -> dict[str, RewardPart]:
            samples = pending_samples.from_thread()
            self.waits.sampler_finished()
            return self.scorers.external_parts(records, samples, step, lane=step % self._lanes)

        batch = RolloutBatch(step, draws, records, pending_samples)
        if step < self.ppo.steps:
            batch.external_rewards = in_background(call_external_rewards)
        return batch

    def _start_sampling(self, records: Sequence[PreparedRow], first: int, current_step: int) -> Pending[Samples]:
        """Start to answer prompts with the current weights."""
        self.weight_sync.ensure_synced(current_step)
        self.waits.sampler_started()

        def with_version(samples: Samples) -> Samples:
            return [[replace(sample, version=current_step) for sample in answers] for answers in samples]

        requests = requests_for(records, first, self.ppo.group_size, *self.seed)
        pending = self.generator.start(self.models["sampler"], requests).then(with_version)
        timed_result = functools.cache(lambda: self.waits.wait_for(pending.result))
        return replace(pending, result=timed_result)

    def _wait_for_samples(self, batch: RolloutBatch) -> Samples:
        if batch.samples is None:
            self.context.report.emit("activity", name="sampling")
            batch.samples = batch.pending_samples.result()
            self.generator.count_failures(batch.samples)
        return batch.samples

    def _start_scoring(self, batch: RolloutBatch) -> Pending[list[Reward]]:
        """Wait for a batch's answers, and have the reward models start on them."""
        if batch.rewards is not None:
            return batch.rewards

        samples = self._wait_for_samples(batch)
        pending = self.scorers.score(self.models, batch.records, samples, external=batch.external_rewards)
        if self.scorers.models:
            self.weight_sync.forget()

        def wait_for_rewards() -> list[Reward]:
            self.context.report.emit("activity", name="scoring")
            return self.waits.wait_for(pending.result)

        batch.rewards = Pending(functools.cache(wait_for_rewards))
        return batch.rewards

    def _with_replacements(self, first_batch: RolloutBatch) -> Rollouts:
        """Sample more batches until enough prompts have answers with different rewards, as DAPO does.

        A prompt is replaced by one of its own task, so the tasks keep their shares. If the batches run out first,
        prompts with equal rewards fill the rest of the step.
        """
        step = first_batch.step
        shares = Counter(draw.task for draw in first_batch.draws)
        draws = list(first_batch.draws)
        records = list(first_batch.records)
        samples = list(self._wait_for_samples(first_batch))
        first_rewards = self._start_scoring(first_batch).result()
        rewards = list(first_rewards)

        batches = 1
        while batches < self.most_batches:
            useful = Counter(draws[index].task for index in np.flatnonzero(rewards_differ(rewards, self.ppo)))
            lacking = shares - useful
            if not lacking:
                break
            batch = self._start_batch(step, batches, self.prompt_source.batch(step, batches, lacking, draws), step)
            draws += batch.draws
            records += batch.records
            samples += self._wait_for_samples(batch)
            rewards += self._start_scoring(batch).result()
            batches += 1

        kept = _useful_first(draws, rewards_differ(rewards, self.ppo), shares)
        size = self.ppo.group_size
        kept_rewards = []
        for index in kept:
            kept_rewards += rewards[index * size : (index + 1) * size]
        outcomes = _outcomes(draws, records, rewards)
        return Rollouts(
            records=[records[index] for index in kept],
            samples=[samples[index] for index in kept],
            rewards=Pending(lambda: kept_rewards),
            draws=draws,
            outcomes=Pending(lambda: outcomes),
            batches=batches,
            first_rewards=first_rewards,
        )
