"""Drawing an RL step's prompts and sampling their answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..datasets.chat import Renderer
from ..datasets.prepared import Record
from ..modeling.groups import Sample, Sampling
from ..rewards.totals import Reward
from .answers import differ
from .context import Context
from .fitting import endless_slice
from .sampling import as_groups, requests_for
from .scoring import Scorers

#: Keeps these random numbers apart from the other stages'.
PROMPTS = 2


@dataclass(frozen=True)
class Draw:
    """Prompts, each with its answers."""

    records: Sequence[Record]
    samples: Sequence[Sequence[Sample]]
    #: Each answer's reward, where choosing the prompts has needed it.
    rewards: Sequence[Reward] | None = None
    #: The rewards of the first batch, which is not biased by that choice.
    first_rewards: Sequence[Reward] | None = None
    batches: int = 1


class Drawing:
    def __init__(self, context: Context, remotes: Mapping[str, Any], renderer: Renderer, rewards: Scorers) -> None:
        self.context, self.ppo, self.remotes, self.rewards = context, context.params.ppo, remotes, rewards
        self.prompts = context.training_data("prompts")
        self.sampling = Sampling(self.ppo.max_new_tokens, self.ppo.temperature, renderer.stop_ids)
        self.count = self.ppo.rollout_batch_size // self.ppo.samples

    def _batch(self, number: int, syncs: bool) -> Draw:
        """Answer the run's batch of prompts with this number."""
        seed, first = self.context.params.seed, number * self.count
        if syncs:
            self.context.report.emit("activity", name="syncing weights")
            self.remotes["sampler"].load_weights(self.remotes["policy"])
        records = self.prompts.take(endless_slice(len(self.prompts), first, self.count, seed, PROMPTS))
        requests = requests_for(records, first, self.ppo.samples, seed, PROMPTS)
        self.context.report.emit("activity", name="sampling")
        return Draw(records, self.remotes["sampler"].generate(requests, self.sampling))

    def _with_replacements(self, step: int, most_batches: int) -> Draw:
        """Draw batches until enough prompts have answers that differ. Those that do not fill what is still missing."""
        records: list[Record] = []
        samples: list[Sequence[Sample]] = []
        rewards: list[Reward] = []
        for batch in range(most_batches):
            # A sampler that has slept while a reward model scored has dropped its weights.
            drawn = self._batch(step * most_batches + batch, syncs=batch == 0 or bool(self.rewards.models))
            self.context.report.emit("activity", name="scoring")
            scored = self.rewards.score(self.remotes, drawn.records, as_groups(drawn.records, drawn.samples), step)
            records += drawn.records
            samples += drawn.samples
            rewards += scored.result()
            if differ(rewards, self.ppo.samples).sum() >= self.count:
                break
        size = self.ppo.samples
        kept = np.argsort(~differ(rewards, size), kind="stable")[: self.count]
        kept_rewards = [reward for i in kept for reward in rewards[i * size : (i + 1) * size]]
        first_rewards = rewards[: self.ppo.rollout_batch_size]
        return Draw([records[i] for i in kept], [samples[i] for i in kept], kept_rewards, first_rewards, batch + 1)

    def __call__(self, step: int) -> Draw:
        """Sync the sampler, and draw the step's answers. They depend on the step's number and the weights alone."""
        resamples = self.ppo.part("max_resamples")
        return self._with_replacements(step, 1 + resamples) if resamples else self._batch(step, syncs=True)
