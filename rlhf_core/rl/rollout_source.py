"""Gives each RL step its scored answers, which are sampled up to `ppo.max_staleness` steps ahead.

With a staleness of k, step s learns from the policy as it was after max(0, s - k) steps, however long anything takes.
A staleness of 0 is the synchronous loop.
"""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from ..cluster.worker_group import Pending
from ..datasets.prepared import Record
from ..datasets.render.renderer import Renderer
from ..rewards.totals import Reward, RewardPart
from ..runtime.threads import in_background
from ..stage_inputs.context import Context
from ..stage_inputs.snapshots import PPO_ROUND, read_snapshot
from ..training.supervised_loop import endless_slice
from ..trajectories import SamplingOptions, Trajectory
from .generation import AnswerGenerator, Samples
from .in_flight import InFlight
from .metrics import differ
from .scoring import Scorers
from .sync_check import as_groups, log_prob_gap, requests_for, require_small_gap

#: Keeps these random numbers apart from the other stages'.
PROMPTS = 2
#: What each engine writes to prove a sync, where the step's own answers are too old for that.
PROBE_ANSWERS, PROBE_TOKENS = 4, 16

T = TypeVar("T")


@dataclass(frozen=True)
class Rollouts:
    """A step's prompts, each with its answers."""

    records: Sequence[Record]
    samples: Sequence[Sequence[Trajectory]]
    rewards: Pending[list[Reward]]
    #: Where prompts were replaced: the rewards of the first batch, which is not biased by that choice.
    first_rewards: Sequence[Reward] | None = None
    batches: int = 1
    #: The gap between the sampler's log-probs and the policy's, if a probe has measured it.
    gap: float | None = None


@dataclass
class _Batch:
    records: Sequence[Record]
    samples: Pending[Samples]
    #: What functions, services and judges give. A thread calls them as soon as the answers are there.
    external: Future[dict[str, RewardPart]] | None = None
    rewards: Pending[list[Reward]] | None = None


class RolloutSource:
    def __init__(self, context: Context, remotes: Mapping[str, Any], renderer: Renderer, rewards: Scorers) -> None:
        self.context, self.ppo, self.remotes, self.rewards = context, context.params.ppo, remotes, rewards
        self.sampler, self.policy = remotes["sampler"], remotes["policy"]
        self.prompts = context.training_data("prompts")
        self.answering = AnswerGenerator(context, renderer, self.ppo.max_new_tokens, self.ppo.temperature)
        self.count = self.ppo.rollout_batch_size // self.ppo.samples
        self.most_batches = 1 + self.ppo.part("max_resamples")
        # Each round whose candidate this is draws other prompts and answers.
        self.seed = (context.params.seed, PROMPTS, *map(int, read_snapshot(context.root, PPO_ROUND)[:1]))
        self.in_flight = InFlight(self.ppo.max_staleness, renderer)
        #: The first batch of each step that has been started and not yet taken.
        self._ahead: dict[int, _Batch] = {}
        #: The step whose weights the sampler holds. It drops them if it sleeps while a reward model scores.
        self._synced: int | None = None
        self._idle_since: float | None = None
        self._waits = {"learner_waited": 0.0, "sampler_waited": 0.0}
        for lane in range(1 + self.ppo.max_staleness):
            rewards.open_lane(lane)

    def _waiting(self, result: Callable[[], T], activity: str | None = None) -> T:
        if activity:
            self.context.report.emit("activity", name=activity)
        began = time.monotonic()
        found = result()
        self._waits["learner_waited"] += time.monotonic() - began
        return found

    def take_waits(self) -> dict[str, float]:
        """The seconds since the last call that the learner waited for answers or rewards, and the sampler for work."""
        waits, self._waits = self._waits, dict.fromkeys(self._waits, 0.0)
        return waits

    def _sync(self, step: int) -> None:
        if self._synced != step:
            self.context.report.emit("activity", name="syncing weights")
            self.sampler.load_weights(self.policy)
            self._synced = step

    def _sample(self, records: Sequence[Record], first: int, now: int) -> Pending[Samples]:
        self._sync(now)
        self._waits["sampler_waited"] += time.monotonic() - self._idle_since if self._idle_since else 0.0
        self._idle_since = None
        requests = requests_for(records, first, self.ppo.samples, *self.seed)
        pending = self.answering.start(self.sampler, requests)
        pending = pending.then(lambda samples: [[replace(each, version=now) for each in own] for own in samples])
        return replace(pending, result=functools.cache(lambda: self._waiting(pending.result)))

    def _start(self, step: int, batch: int, now: int, saved: Pending[Samples] | None = None) -> _Batch:
        """Start to sample and score one of a step's batches, with the weights after `now` steps."""
        first = (step * self.most_batches + batch) * self.count
        rows = endless_slice(len(self.prompts), first, self.count, *self.seed)
        records = self.prompts.take(rows)
        samples = saved or self._sample(records, first, now)

        def score() -> dict[str, RewardPart]:
            drawn = samples.from_thread()
            self._idle_since = time.monotonic()
            return self.rewards.external_parts(records, drawn, step, lane=step % (1 + self.ppo.max_staleness))

        return _Batch(records, samples, in_background(score) if step < self.ppo.steps else None)

    def _saved(self, step: int) -> Pending[Samples] | None:
        """A checkpoint's batch for this step, unless so much of it failed that every resume would stop at it."""
        saved = self.in_flight.batches.get(step)
        if saved and self.answering.would_stop(saved.result()):
            self.context.report.warn(f"Step {step + 1} is sampled again, by newer weights, as its episodes had failed.")
            return None
        return saved

    def _start_through(self, last: int, now: int) -> None:
        # A run that may be extended samples past its end, as the longer run would have.
        last = last if self.context.cluster.keep_last_checkpoint else min(last, self.ppo.steps - 1)
        for step in [step for step in range(now, last + 1) if step not in self._ahead]:
            self._ahead[step] = self._start(step, 0, now, self._saved(step))
            self.in_flight.batches[step] = self._ahead[step].samples

    def _scoring(self, batch: _Batch) -> Pending[list[Reward]]:
        """Wait for a batch's answers, and have the reward models start on them."""
        if batch.rewards is None:
            self.context.report.emit("activity", name="sampling")
            samples = self.answering.checked(batch.samples.result())
            rewards = self.rewards.score(self.remotes, batch.records, samples, external=batch.external)
            batch.rewards = Pending(lambda: self._waiting(rewards.result, "scoring"))
            self._synced = None if self.rewards.models else self._synced
        return batch.rewards

    def _with_replacements(self, step: int, batch: _Batch) -> Rollouts:
        """Draw batches until enough prompts have answers that differ. Those that do not fill what is still missing."""
        records: list[Record] = []
        samples: Samples = []
        rewards: list[Reward] = []
        size = self.ppo.samples
        for number in range(self.most_batches):
            batch = self._start(step, number, step) if number else batch
            rewards += self._scoring(batch).result()
            records += batch.records
            samples += batch.samples.result()
            if differ(rewards, self.ppo).sum() >= self.count:
                break
        kept = np.argsort(~differ(rewards, self.ppo), kind="stable")[: self.count]
        kept_rewards = Pending(lambda: [reward for i in kept for reward in rewards[i * size : (i + 1) * size]])
        first_rewards = rewards[: self.ppo.rollout_batch_size]
        return Rollouts([records[i] for i in kept], [samples[i] for i in kept], kept_rewards, first_rewards, number + 1)

    def _probe(self, step: int) -> Pending[float]:
        """Have each engine write a few tokens. The result proves that all of them have this step's weights."""
        self._sync(step)
        records = self.prompts.take([step % len(self.prompts)]) * len(self.sampler.ranks)
        sampling = SamplingOptions(min(PROBE_TOKENS, self.ppo.max_new_tokens), self.ppo.temperature, [])
        pending = self.sampler.start(requests_for(records, 0, PROBE_ANSWERS, step), sampling)

        def prove(samples: Samples) -> float:
            outputs = self.policy.infer(as_groups(records, samples), self.ppo.temperature).result()
            gaps = [log_prob_gap([drawn], [read]) for drawn, read in zip(samples, outputs, strict=True)]
            return require_small_gap(self.context, float(np.max(gaps)))

        return pending.then(prove)

    def take(self, step: int) -> Rollouts:
        """Sync the sampler, start the batches that these weights are to sample, and return this step's."""
        last = step + self.ppo.max_staleness
        for batch in [batch for batch in self._ahead.values() if batch.external]:
            self._scoring(batch)
        probe = self._probe(step) if self.ppo.max_staleness else None
        # Replacements are needed now, so they must not queue behind a later step's batch.
        self._start_through(step if self.most_batches > 1 else last, step)
        batch = self._ahead[step]
        if self.most_batches > 1:
            drawn = self._with_replacements(step, batch)
        else:
            rewards = self._scoring(batch)
            drawn = Rollouts(batch.records, batch.samples.result(), rewards)
        self._start_through(last, step)
        del self._ahead[step]
        return replace(drawn, gap=self._waiting(probe.result) if probe else None)
